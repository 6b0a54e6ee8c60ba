"""The only code, beside the connector, that knows the objects of vLLM and vllm-ascend.

facts.py         what their config says, in one form for all releases
releases.py      the tested releases, and how they differ
required.py      what an untested release must have
support*.py      the engines that are refused, or that cannot recompute
old_drivers.py   what an old driver forbids
parents.py       the objects that have built a connector
kv_cache.py      the scheduler's KV cache manager
prefix_cache.py  its cached blocks, for a request that will get none
kv_events.py     its events, for blocks in the pool
speed_record.py  an engine's prefill speeds, kept for its next start
tensors/         a worker's KV tensors, as layouts
fingerprint/     which weights and settings give an engine's KV its meaning
weights/         the digests of live weights and adapters
frontend/        what a client's request asks, read in the API server
patches/         all that the pool changes in their objects
"""
