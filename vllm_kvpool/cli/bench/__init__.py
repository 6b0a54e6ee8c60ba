"""`kvpool bench`: how fast a store is, or how large a pool must be.

speed.py       times saves and loads
room.py        keeps those from evicting anything
npu.py         times the NPU's driver and link
shape.py       a model's KV, from its config.json
trace.py       replays a trace
trace_file.py  reads one
"""

from vllm_kvpool.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
