"""Boots the host with no device, and says which one it is.

With vllm-ascend, its own platform and all of its platform patches load, over a mock of torch_npu.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import logging
import os
import sys
import tempfile
from unittest.mock import MagicMock

import torch

from testkit.hosts import launch, releases

NAME = os.environ.get(launch.HOST_VARIABLE, launch.STOCK)
ASCEND = NAME != launch.STOCK
MINOR = int(importlib.metadata.version("vllm").split(".")[1])  # and so vllm-ascend's too
FOLDER = tempfile.TemporaryDirectory(prefix="kvpool-sim-")


class MockDriver(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes a mock of each module that needs an NPU."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch_npu", "acl"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _boot_ascend():
    assert importlib.metadata.version("vllm_ascend") == NAME
    assert importlib.metadata.version("vllm") == releases.VLLM_OF[NAME]
    sys.meta_path.append(MockDriver())
    torch.npu = sys.modules["torch.npu"] = MagicMock()
    torch.utils.rename_privateuse1_backend("npu")
    # 0.35's platform asks this patch one question. Importing it would load every model's kernels.
    patch = MagicMock(enable_dense_sp=lambda _: False)
    sys.modules["vllm_ascend.patch.worker.patch_qwen3_5"] = patch

    from vllm.platforms import current_platform

    assert type(current_platform).__name__ == "NPUPlatform"
    _quiet_ascend()
    current_platform.pre_register_and_update()  # applies the patches, as `vllm serve` does first
    # What it adds for the v2 runner's kernels needs real process groups.
    type(current_platform).set_additional_forward_context = classmethod(lambda *_, **__: {})
    if MINOR == 30:  # it imports scipy to fit the times of real steps, which nothing reports here
        sys.modules["scipy.optimize"] = MagicMock()
        importlib.import_module("vllm_ascend.core.profiling_chunk_predictor")
        del sys.modules["scipy.optimize"]


def _quiet_ascend():
    from vllm_ascend import logger

    assert logger._LOG_DIR
    logger._LOG_DIR = FOLDER.name  # instead of the user's home
    logging.getLogger("vllm_ascend").handlers = [logging.NullHandler()]
    logging.getLogger("vllm_ascend").propagate = False
    if hasattr(logger, "apply_ascend_log_level"):  # it walks all loggers for each engine
        logger.apply_ascend_log_level = lambda *_, **__: None


def forget_requests():
    """0.25 counts the tokens in flight by request id, in a global, and each world reuses ids."""
    if ASCEND and MINOR == 25:
        sys.modules["vllm_ascend.patch.platform.patch_swa_inflight_free"]._inflight.clear()


def _boot_stock():
    import vllm.platforms
    from vllm.platforms.interface import UnspecifiedPlatform

    class PlainPlatform(UnspecifiedPlatform):
        """The CPU platform would turn async scheduling off, and MLA's prefix cache too."""

        device_type = "cpu"

        @classmethod
        def support_hybrid_kv_cache(cls):
            return True

        @classmethod
        def is_pin_memory_available(cls):
            return False

    vllm.platforms._current_platform = PlainPlatform()


importlib.metadata.version = functools.cache(importlib.metadata.version)  # each call reads a file
if ASCEND:
    _boot_ascend()
else:
    _boot_stock()
logging.getLogger("vllm").setLevel(logging.CRITICAL)
