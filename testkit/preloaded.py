"""What the fork server of the CPU engines holds: vLLM, imported once for all of them."""

import torch

from testkit import forking

MODULES = [
    "entrypoints.cli.benchmark.main",
    "entrypoints.cli.collect_env",
    "entrypoints.cli.launch",
    "entrypoints.cli.main",
    "entrypoints.cli.openai",
    "entrypoints.cli.run_batch",
    "entrypoints.cli.serve",
    "entrypoints.llm",
    "model_executor.models.llama",
    "v1.attention.backends.cpu_attn",
    "v1.engine.core",
    "v1.executor.multiproc_executor",
    "v1.worker.cpu_worker",
]

# With AMX, vLLM picks an MLA backend that refuses the models' float32.
torch.cpu._is_amx_tile_supported = lambda: False

forking.preload(f"vllm.{module}" for module in MODULES)
