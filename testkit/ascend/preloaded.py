"""What the fork server of one release holds: its vLLM and vllm-ascend, imported once.

vllm-ascend patches vLLM in two rounds, for the platform and for the worker. The order here is that
of an engine whose server, scheduler and worker share a process.
"""

from testkit import forking  # isort: skip

from vllm.platforms import current_platform
from vllm_ascend.utils import adapt_patch

COMMANDS = ["benchmark.main", "collect_env", "launch", "main", "openai", "run_batch", "serve"]

forking.preload(f"vllm.entrypoints.cli.{command}" for command in COMMANDS)
current_platform.pre_register_and_update()
forking.preload(["vllm.v1.engine.core", "vllm_ascend.worker.worker"])
adapt_patch()
forking.preload(["vllm_ascend.ops"])
