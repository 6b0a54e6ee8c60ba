"""A point-to-point connector, to stand beside the pool under MultiConnector.

It has the KV of each request whose params say `do_remote_prefill`, or say what `peer` does: it
"loads", "breaks" its load, or "breaks at once", which is a load within the step. It has no
recurrent state.
"""

from dataclasses import dataclass, field
from functools import partial

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from testkit.sim import loop
from testkit.sim.engine.batch import Slots
from testkit.sim.engine.executor import Rank

HANDOFF = {"do_remote_prefill": True, "remote_engine_id": "peer"}


@dataclass
class Orders(base.KVConnectorMetadata):
    loads: list = field(default_factory=list)
    sends: list = field(default_factory=list)


class Peer(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._rank = Rank.building
        self._orders, self._local, self._served = Orders(), {}, set()
        self._sent, self._received, self._bad = set(), set(), set()

    def get_num_new_matched_tokens(self, request, local):
        params, name = request.kv_transfer_params or {}, request.request_id
        has = params.get("do_remote_prefill") or params.get("peer")
        if self._rank.engine.model.recurrent:
            return 0, False
        if not has or name in self._served or request.sampling_params.prompt_logprobs == 0:
            return 0, False
        self._local[name] = local
        tokens = request.num_prompt_tokens - 1 - local
        return tokens, tokens > 0 and has != "breaks at once"

    def update_state_after_alloc(self, request, blocks, tokens):
        name = request.request_id
        self._served.add(name)
        if tokens:
            reply = self._rank.engine.replies[name]
            tables = [[None if b.is_null else b.block_id for b in part] for part in blocks.blocks]
            if reply.ask.params.get("peer") == "breaks at once":
                engine = self._rank.engine
                engine.bad_blocks.update(tables[0][self._local[name] // engine.model.block :])
                reply.broke_at_once = True
            start, end = self._local[name], self._local[name] + tokens
            hits = {b.block_id for part in blocks.blocks for b in part if b.block_hash}
            self._orders.loads.append((name, tables, hits, start, end))

    def build_connector_meta(self, scheduler_output):
        orders, self._orders = self._orders, Orders()
        return orders

    def request_finished(self, request, block_ids):
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not wanted or request.status.name != "FINISHED_LENGTH_CAPPED":
            return False, None
        self._orders.sends.append(request.request_id)
        return True, dict(HANDOFF)

    request_finished_all_groups = request_finished

    def start_load_kv(self, forward_context, **_):
        orders = self._get_connector_metadata()
        for name, tables, hits, start, end in orders.loads:
            way = self._rank.engine.replies[name].ask.params.get("peer", "loads")
            bad = tables[0][start // self._rank.engine.model.block :]
            if way == "loads":
                fence = self._rank.memory.queued
                load = partial(self._load, fence, name, tables, hits, start, end)
                loop.Loop.current.spawn(load, "peer")
            elif way == "breaks":
                loop.Loop.current.spawn(partial(self._break, name, bad), "peer")
            else:
                self._bad.update(bad)
        for name in orders.sends:
            loop.Loop.current.spawn(partial(self._send, name), "peer")

    def _send(self, name):
        self._sent.add(name)

    def _break(self, name, blocks):
        self._bad.update(blocks)
        self._received.add(name)

    def _load(self, fence, name, tables, hits, start, end):
        """As vllm-ascend's Mooncake connectors do, it fills every block that is no hit. A scheduler
        may count tokens as local although a window has lost their blocks."""
        memory, reply = self._rank.memory, self._rank.engine.replies[name]
        memory.run_until(fence)
        for group, layer, view, words in memory.layers:
            slots, table = Slots(), tables[group]
            positions = [
                p
                for p in range(end)
                if (block := table[p // layer.block]) is not None
                and (p >= start or block not in hits)
            ]
            states = [reply.states[position + layer.draft] for position in positions]
            slots.add(name, table, layer.block, positions, states)
            slots.freeze()
            view[slots.blocks, :, slots.offsets] = slots.states + words
        reply.by_peer = True
        self._received.add(name)

    def get_finished(self, finished_req_ids):
        done, self._sent, self._received = (self._sent, self._received), set(), set()
        return done

    def get_block_ids_with_load_errors(self):
        bad, self._bad = self._bad, set()
        return bad

    def _nothing(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


KVConnectorFactory.register_connector("Peer", __name__, "Peer")
