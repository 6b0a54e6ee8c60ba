"""What the fork server of the CPU engines holds: vLLM, imported once for all of them.

To see what an engine still imports by itself, set PYTHONPROFILEIMPORTTIME=1 and read its log.
"""

from pathlib import Path

import torch
import vllm
from vllm.platforms.cpu import CpuPlatform

from testkit import forking

MODULES = [
    "distributed.elastic_ep.elastic_execute",
    "entrypoints.cli.benchmark.main",
    "entrypoints.cli.collect_env",
    "entrypoints.cli.launch",
    "entrypoints.cli.main",
    "entrypoints.cli.openai",
    "entrypoints.cli.run_batch",
    "entrypoints.cli.serve",
    "entrypoints.launchers.run_batch",
    "entrypoints.llm",
    "model_executor.layers.quantization.online.base",
    "model_executor.models.llama",
    "v1.attention.backends.cpu_attn",
    "v1.core.sched.scheduler",
    "v1.engine.async_llm",
    "v1.engine.core",
    "v1.executor.multiproc_executor",
    "v1.worker.cpu_worker",
]
SERVER_MODULES = [
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.http.httptools_impl",
    "uvicorn.protocols.websockets.websockets_sansio_impl",
]


def _routers():
    """The modules of the server's routes. Defining a route builds the schema of its request."""
    package = Path(vllm.__file__).parent
    for path in sorted(package.glob("entrypoints/**/api_router.py")):
        yield ".".join(path.relative_to(package.parent).with_suffix("").parts)


# With AMX, vLLM picks an MLA backend that refuses the models' float32.
torch.cpu._is_amx_tile_supported = lambda: False

forking.preload([*(f"vllm.{module}" for module in MODULES), *_routers(), *SERVER_MODULES])
# Each worker would search all modules for the Triton kernels that the CPU replaces.
CpuPlatform.register_triton_kernel_overrides()
CpuPlatform.register_triton_kernel_overrides = staticmethod(lambda: None)
