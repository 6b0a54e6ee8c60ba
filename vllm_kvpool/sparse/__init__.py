"""Sparse decoding: a decode step attends to only some of its prompt's blocks.

The engine's own attention kernel runs on a shorter block table. A prompt's KV stays exact, and the
KV of what such a request generates is kept from the pool and from vLLM's prefix cache.

The connector imports this package only if `sparse_decode` is on. settings/sparse.py reads that
option, and ascend_store/sparse_sides.py adds the feature to the connector's two sides.

requests.py   on the scheduler side, plans each step's sparse rows, and limits the prefix cache
step.py       what it tells the workers
attention.py  on each worker, wraps the layers' attention, and keeps each request's choice
runner.py     finds which request each row of a batch belongs to
tables.py     builds a step's short tables
scorer.py     chooses for all of a step's requests together. Neither of these waits for the device
kernel*.py    how each device orders its keys, and which metadata holds lengths
support.py    the engines that are refused
"""
