"""Methods that tests add to each worker, with --worker-extension-cls, and call over HTTP."""

from testkit.ascend.standins import graphs, runtime


def _name(instance):
    return f"{type(instance).__module__}.{type(instance).__name__}"


class Probe:
    def what_runs(self):
        config = self.vllm_config
        return {
            "worker": _name(self),
            "runner": _name(self.model_runner),
            "graph_mode": config.compilation_config.cudagraph_mode.name,
            "async_scheduling": config.scheduler_config.async_scheduling,
            **{name: graphs.counts[name] for name in ("captures", "replays", "updates")},
        }

    def spoil_copies(self, copies, how):
        """The mock driver's `mockSpoil`. An empty `how` ends it."""
        runtime.driver.mockSpoil(copies.encode(), how.encode())
