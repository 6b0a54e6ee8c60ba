"""What vllm-ascend's own connector does on a driver before HDK 26.1, which the pool follows.

Its makers report that an engine otherwise hangs at start-up. They do not name the cause.
"""

from typing import Any

from vllm_kvpool import versions
from vllm_kvpool.backends.base import Backend
from vllm_kvpool.backends.zero_copy import DeviceLink, ZeroCopyBackend
from vllm_kvpool.device import driver
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import facts, releases

FIRST_GOOD_DRIVER = "26.1.0"


def check_role(vllm_config: Any, role: str, backend: Backend) -> None:
    """Refuse a consumer where the host's connector does. Earlier releases run one on any driver."""
    if role != "kv_consumer" or not _link(backend) or not _may_have_old_driver(vllm_config):
        return
    version = driver.driver_version()
    if version and facts.ascend_has(releases.CONSUMER_NEEDS_NEW_DRIVER):
        raise ConfigError(
            f"A kv_consumer cannot use {backend.describe()} with Ascend driver {version}, as "
            f"vllm-ascend {facts.ascend_version()} itself requires. Upgrade the driver to HDK "
            f"{FIRST_GOOD_DRIVER} or later, or use a store that needs no NPU link."
        )


def must_connect_late(vllm_config: Any, backend: Backend) -> bool:
    """Whether the store may be set up only after the model has run for a request."""
    if _link(backend) is not DeviceLink.FABRIC or not _may_have_old_driver(vllm_config):
        return False
    model = vllm_config.model_config
    configs = (model.hf_text_config, model.hf_config)
    is_compressed = any(getattr(each, "compress_ratios", None) is not None for each in configs)
    has_8_bit_kv = vllm_config.cache_config.cache_dtype in ("fp8", "int8")
    is_qwen4 = any(
        "Qwen4ExpForConditionalGeneration" in (getattr(each, "architectures", None) or ())
        for each in configs
    )
    return is_compressed or is_qwen4 or (facts.has_indexer(vllm_config) and has_8_bit_kv)


def _link(backend: Backend) -> DeviceLink | None:
    return backend.device_link() if isinstance(backend, ZeroCopyBackend) else None


def _may_have_old_driver(vllm_config: Any) -> bool:
    """A5's drivers are numbered apart, and have no such fault."""
    if not facts.on_npu(vllm_config):
        return False
    version = driver.driver_version()
    return (version is None or _is_old(version)) and facts.chip(vllm_config) != "A5"


def _is_old(driver_version: str) -> bool:
    """As for the host, a release candidate is older than its release."""
    return versions.parse(driver_version.lower()) < versions.parse(FIRST_GOOD_DRIVER)
