"""A worker's KV tensors, as layouts. layouts.py puts the other modules together.

The pool can serve a cache whose blocks depend only on the tokens up to their end. Under a manager
that it knows, a new attention class needs no change, and moves as opaque pages. To admit another
manager, or to give a class tails and sharing across TP sizes:

1. Add its spec or manager to `_SERVED_KINDS` in host/support.py.
2. Have `describe_layer` in formats_npu.py or formats_cpu.py give a `View` of each tensor. Label any
   byte order that the strides do not show, since labels enter the fingerprint.
3. Change layouts.py and placement.py only if ranks cut it otherwise than by head, token or layer.
4. List each setting that changes its values in host/fingerprint/host_settings.py.
5. Add a small model of it to testkit/families/catalogue.py.

Movers and backends see only views and bytes. The scheduler side asks vLLM's manager which blocks a
hit needs. Only a cache that is overwritten in place needs a rule there for when it is final.
"""
