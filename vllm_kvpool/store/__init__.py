"""The layers between a mover and a `Backend`. open.py stacks them.

A lookup or a job sees the store through a `StoreView` (view.py), which these add to:

retention/   erasure and pins
trail.py     notes each tier's part in a job
replicas.py  has a host read once what several of its ranks load
tiers.py     fills each tier that lacks an object
recency.py   keeps a prefix in order of eviction, where a store does not
resolve/     finds an object under another key: one that expires, or an older one

Each call for a batch of keys then passes through these:

tiers.py  several stores as one
guarded/  the circuit breaker, and the blame for a read that fails
calls.py  a thread and a deadline

capabilities.py alone reads a backend's flags. jobs.py and chunks.py have what is moved.
removal.py takes objects out of every tier.
"""
