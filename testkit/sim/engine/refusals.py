"""The set-ups that must not start. Any other refusal fails its test, as does a missing one."""

from typing import NamedTuple

from testkit.sim.engine import host
from vllm_kvpool.errors import ConfigError


class Refusal(NamedTuple):
    error: type  # the product raises `ConfigError`, and the host anything else
    words: str  # a part of the message


class RefusedAsExpected(Exception):
    pass


def expected_refusal(model, setup):
    if not host.ASCEND:
        return None
    return _by_the_host(model, setup) or (_by_the_product(model, setup) if setup.pooled else None)


def failed_load_fails_request(model, setup):
    is_forced = setup.options.get("enable_lookup") and _cannot_recompute(model, setup)
    return bool(is_forced) or setup.options.get("on_load_failure") == "fail"


def _by_the_host(model, setup):
    pipelined_mtp = model.speculation == "mtp" and setup.pp > 1
    if pipelined_mtp and setup.role != "kv_producer" and host.MINOR == 23:
        return Refusal(ValueError, "PP+MTP is only supported on PD-disaggregated P nodes")
    return None


def _by_the_product(model, setup):
    is_pipelined_async = setup.pp > 1 and setup.overlap
    if host.MINOR == 23 and is_pipelined_async and setup.role == "kv_both":
        return Refusal(ConfigError, "Add --no-async-scheduling")
    # Beside a connector that loads, the product turns its own loads off, unless it is told to load.
    if setup.peer or setup.options.get("enable_lookup"):
        return None
    return _cannot_recompute(model, setup)


def _cannot_recompute(model, setup):
    if not host.ASCEND or setup.role != "kv_consumer":
        return None
    if (
        host.MINOR <= 24
        and model.recurrent
        and model.speculation
        and "recompute" in setup.scheduler
    ):
        return Refusal(ConfigError, "Set recompute_scheduler_enable to false")
    if 25 <= host.MINOR <= 27 and model.sparse:
        return Refusal(ConfigError, "Set kv_role to kv_both")
    return None
