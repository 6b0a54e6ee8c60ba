"""What the scheduler side knows of one request.

fields.py       what its client asks of the pool
identity.py     what names its blocks in the pool
explanation.py  how far it hit, and why no further
tracked.py      those three, its phase, and the rest of its state
tracker.py      makes and keeps that state
own_cache.py    ends its blocks in vLLM's prefix cache, at an expiry or an erasure
"""
