"""The settings with which an operator selects each scheduler of vllm-ascend.

The host's own platform turns a setting into a class. This table only says where each one applies.
"""

from dataclasses import dataclass, field

from testkit.sim.engine import host

ON = {"enabled": True}
MIXED = (None, "kv_both")
DECODER = ("kv_consumer",)
PREFILLS = (*MIXED, "kv_producer")
ROLES = (*PREFILLS, *DECODER)


@dataclass(frozen=True)
class Choice:
    settings: dict = field(default_factory=dict)  # for --additional-config
    roles: tuple = ROLES
    minors: range = range(23, 100)  # the releases that have it
    needs: dict = field(default_factory=dict)  # the least value of some fields of `Setup`
    data_parallel: int = 1  # the simulated engine is the first rank
    fcfs_only: bool = False

    def fits(self, setup):
        return (
            setup.role in self.roles
            and not (self.fcfs_only and setup.priority)
            and all(getattr(setup, name) >= least for name, least in self.needs.items())
        )


_RECOMPUTE = {"recompute_scheduler_enable": True}
_SHORT_FIRST = {"short_request_first_config": ON | {"threshold": 16}}
_BATCH_JOB = {"batch_job_sched_config": ON}
_PROFILING = {"profiling_chunk_config": ON | {"min_chunk": 8}}
_DYNTRA = {"dyntra_lb_config": ON}
_APPEND = {"decoder_append_prefill_enable": True}
_CACHED = {"prefix_cache": True}
_ALL = {
    "default": Choice(),
    "balance": Choice({"enable_balance_scheduling": True}, MIXED),
    "recompute": Choice(_RECOMPUTE, DECODER),
    "profiling_chunk": Choice(_PROFILING, minors=range(23, 35), needs={"pp": 2}),
    "short_first": Choice(_SHORT_FIRST, PREFILLS, range(25, 100), fcfs_only=True),
    "short_first_recompute": Choice(
        _SHORT_FIRST | _RECOMPUTE, DECODER, range(24, 25), fcfs_only=True
    ),
    "batch_job": Choice(_BATCH_JOB, minors=range(25, 100), fcfs_only=True),
    "dyntra": Choice(_DYNTRA, DECODER, range(27, 100), data_parallel=2),
    "dyntra_recompute": Choice(_DYNTRA | _RECOMPUTE, DECODER, range(27, 100), data_parallel=2),
    "append": Choice(_APPEND, DECODER, range(35, 100), _CACHED),
    "append_recompute": Choice(_APPEND | _RECOMPUTE, DECODER, range(35, 100), _CACHED),
}
# Those of this host.
CHOICES = {
    name: choice
    for name, choice in _ALL.items()
    if name == "default" or (host.ASCEND and host.MINOR in choice.minors)
}
# On 0.23 this selects a class that fails in its own constructor, even with no connector.
DYNAMIC_BATCH = {"SLO_limits_for_dynamic_batch": 50}


def additional_config(name):
    settings = CHOICES[name].settings
    return {"scheduler_config": settings} if settings and host.MINOR >= 25 else settings
