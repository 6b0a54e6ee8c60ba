"""The calls that a model runner makes to its connector in one step."""

from contextlib import contextmanager

import vllm.forward_context
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.outputs import ModelRunnerOutput

from testkit.sim.engine import host
from vllm_kvpool import plugin

HAS_V2_RUNNER = host.MINOR >= 35  # earlier releases of vllm-ascend default to the v1 runner

if HAS_V2_RUNNER:
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
else:
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin as Mixin


def runner_output(req_ids, sampled, transfers):
    index = (
        {}
        if HAS_V2_RUNNER
        else {"req_id_to_index": {req_id: i for i, req_id in enumerate(req_ids)}}
    )
    return ModelRunnerOutput(
        req_ids=req_ids, sampled_token_ids=sampled, kv_connector_output=transfers, **index
    )


class Hooks:
    """Calls one rank's connector through the model runner's own code, and so in its order."""

    def __init__(self, vllm_config, connector, caches, *, last_stage):
        self.config, self.connector = vllm_config, connector
        # vllm-ascend puts off the end of the step only on the stage that has the drafter.
        self.drafts = vllm_config.speculative_config is not None and (last_stage or not host.ASCEND)
        with self.selected():
            if HAS_V2_RUNNER:
                self.active = ActiveKVConnector(vllm_config, caches)
            else:
                connector.register_kv_caches(caches)
        plugin._tell_of_warm_up(connector)

    @contextmanager
    def selected(self):
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        try:
            yield
        finally:
            kv_transfer_state._KV_CONNECTOR_AGENT = None

    def step(self, scheduled, prepare, forward, draft):
        """Returns the step's `KVConnectorOutput`."""
        with self.selected():
            # vllm-ascend's v2 runner makes this call too, and then vLLM's code makes it again.
            self.connector.handle_preemptions(scheduled.kv_connector_metadata)
            prepare()
            step = self._step_v2 if HAS_V2_RUNNER else self._step_v1
            return step(scheduled, forward, draft)

    def _step_v1(self, scheduled, forward, draft):
        if not scheduled.total_num_scheduled_tokens:
            return Mixin.kv_connector_no_forward(scheduled, self.config).kv_connector_output
        with (
            vllm.forward_context.set_forward_context(None, self.config),
            Mixin.maybe_get_kv_connector_output(scheduled, defer_finalize=self.drafts) as output,
        ):
            forward()
        if self.drafts:
            draft()
            Mixin.finalize_kv_connector()
        return output

    def _step_v2(self, scheduled, forward, draft):
        if not scheduled.total_num_scheduled_tokens:
            return self.active.no_forward(scheduled).kv_connector_output
        self.active.pre_forward(scheduled)
        forward()
        self.active.finish_forward()
        take = self.active.transfer_results_taker()
        transfers = self.active.post_forward(scheduled.finished_req_ids, defer_finalize=self.drafts)
        if self.drafts:
            draft()
            self.active.finalize_step()
        output = runner_output([], [], transfers)
        if take:
            take(output)
        return output.kv_connector_output
