"""A whole engine's connectors on the mock NPU, called only through vLLM's connector interface.

The installed vLLM supplies the base classes. The pretended host supplies its version numbers,
the shape of its cache groups and, through testkit/npu/npu_layouts.py, its tensors.
"""

import copy
import re
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace as Fields
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from testkit.npu import npu_layouts
from testkit.npu.device_store import DeviceStore, device_pool
from testkit.npu.mock_npu import mock_npu
from testkit.npu.npu_layouts import BLOCKS, NEW, OLD
from testkit.npu.torch_on_mock import TorchOnMock
from tests.release import recorded
from vllm_kvpool.ascend_store.connector import AscendStoreConnector
from vllm_kvpool.host import facts, fingerprint
from vllm_kvpool.host.weights import live

ASCEND_VERSIONS = {OLD: "0.23.0", NEW: "0.35.0rc1"}
TAIL_TOKENS = 5


def checkpoint(folder, num_tensors=3, tensor_bytes=100_000):
    """Writes fixed weights, and returns their folder."""
    folder.mkdir()
    weights = {
        f"weight.{n}": torch.frombuffer(
            recorded.noise(f"{folder.name} {n}", tensor_bytes), dtype=torch.bfloat16
        )
        for n in range(num_tensors)
    }
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def hf_config(**fields):
    provenance = {"_name_or_path": "/anywhere", "transformers_version": "1.0"}
    settings = {"architectures": ["Model"], "rms_norm_eps": 1e-6, **provenance, **fields}
    return Fields(to_dict=lambda: settings)


def request(tokens, params=None, **fields):
    sampling = SamplingParams(extra_args={"kv_transfer_params": params})
    return Request("request", tokens, sampling, None, **fields)


class Scheduler:
    """Builds the scheduler side as vLLM's class of this name does, which the connector expects."""

    def __init__(self, config, cache_config, cache_manager):
        self.connector = AscendStoreConnector(config, KVConnectorRole.SCHEDULER, cache_config)
        self.kv_cache_manager = cache_manager
        self.connector.bind_kv_cache_manager(cache_manager)

    def add_request(self, request):
        raise AssertionError("requests go straight to the connector here")

    def update_from_output(self, connector_output):
        self.connector.update_connector_output(connector_output)
        return {}

    def finish_requests(self, request_ids, status):
        raise AssertionError("no request is aborted here")


class NpuEngine(ExitStack):
    """Edit `config` if need be, then call `start` and `prefill`. It saves, and never loads."""

    def __init__(self, folder, host, layout, *, tp=1, pp=1, heads=4, layers=61, **options):
        super().__init__()
        self.folder, self._host, self._layout = folder, host, layout
        self._heads, self._num_layers = heads, layers
        self._on_device = options.get("zero_copy") or options.get("backend") == "device_memory"
        if self._on_device:
            options["backend"] = "device_memory"
        else:
            options |= {"fs_storage_path": str(folder / "pool"), "staging_size": "1MB"}
        options = {"enable_lookup": False, "discard_partial_chunks": False, **options}
        self.config = self._config(options, tp, pp)
        self.events = []

    def _config(self, options, tp, pp):
        text_config = hf_config(num_key_value_heads=self._heads)
        return Fields(
            instance_id=uuid.uuid4().hex,
            kv_transfer_config=KVTransferConfig(
                kv_connector="AscendStoreConnector",
                kv_role="kv_producer",
                kv_connector_extra_config=options,
            ),
            model_config=Fields(
                model=checkpoint(self.folder / "model"),
                served_model_name="organisation/model",
                revision=None,
                seed=0,
                hf_config=text_config,
                hf_text_config=text_config,
                dtype=torch.bfloat16,
                quantization=None,
                model_impl="auto",
                runner_type="generate",
                max_model_len=4096,
                disable_sliding_window=False,
                enable_sleep_mode=False,
                is_hybrid=False,
                multimodal_config=None,
                using_transformers_backend=lambda: False,
                architecture="",
                registry=Fields(models={}),
                get_total_num_hidden_layers=lambda: self._num_layers,
                get_total_num_kv_heads=lambda: self._heads,
            ),
            cache_config=Fields(
                cache_dtype="auto",
                mamba_ssm_cache_dtype="auto",
                mamba_cache_mode="align",
                enable_prefix_caching=True,
            ),
            parallel_config=Fields(
                tensor_parallel_size=tp,
                pipeline_parallel_size=pp,
                world_size=tp * pp,
                local_world_size=tp * pp,
                data_parallel_size=1,
                data_parallel_index=0,
                enable_expert_parallel=False,
                decode_context_parallel_size=1,
                prefill_context_parallel_size=1,
                distributed_executor_backend="mp",
            ),
            scheduler_config=Fields(max_num_seqs=1, async_scheduling=False),
            device_config=Fields(device_type="npu"),
            load_config=Fields(load_format="auto", download_dir=None),
            attention_config=Fields(),
            additional_config={},
            quant_config=None,
            lora_config=None,
            speculative_config=None,
            kv_events_config=None,
            max_concurrent_batches=1,
        )

    def start(self):
        self._pretend_host()
        in_memory = Fields(advance=lambda: "0" * 32)  # there is no model to digest
        self.enter_context(mock.patch.object(live, "LiveDigest", lambda *_: in_memory))
        self._npu = self.enter_context(mock_npu())
        self._objects_on_device = self.enter_context(device_pool())
        parallel = self.config.parallel_config
        self._workers, specs_by_group = [], {}
        for rank in range(parallel.world_size):
            model = self._start_worker(*divmod(rank, parallel.tensor_parallel_size))
            specs_by_group = model.groups | specs_by_group  # the first stage's, as in vLLM
        self.block_sizes = [_block_size(specs) for _, specs in sorted(specs_by_group.items())]
        # Saves may hold half of a pool, so this one has spare blocks that no request gets.
        pool = BlockPool(2 * BLOCKS, False, min(self.block_sizes))
        self._blocks = pool.get_new_blocks(BLOCKS - 1)
        self._tables = [
            Fields(get_num_skipped_tokens=lambda _: 0, req_to_blocks={}) for _ in self.block_sizes
        ]
        manager = Fields(block_pool=pool, coordinator=Fields(single_type_managers=self._tables))
        scheduler = Scheduler(self.config, self._cache_config(specs_by_group), manager)
        self._host_scheduler, self._scheduler = scheduler, scheduler.connector
        self.callback(self._scheduler.shutdown)
        self._step_until_idle()

    def _pretend_host(self):
        """Puts the host's version numbers, and the zero-copy store, where pip would."""
        site = self.folder / "site"
        versions = {"vllm": f"{self._host}+empty", "vllm_ascend": ASCEND_VERSIONS[self._host]}
        for name, version in {**versions, "store": "1"}.items():
            (info := site / f"{name}-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (site / "store-1.dist-info/entry_points.txt").write_text(
            f"[vllm_kvpool.backends]\ndevice_memory = {DeviceStore.__module__}:DeviceStore\n"
        )
        self.enter_context(mock.patch.object(sys, "path", [str(site), *sys.path]))
        name = "vllm_ascend.quantization.utils"
        sys.modules[name] = npu_layouts.host_functions(
            self._host, "quantization/utils.py", "get_model_file", Path=Path
        )
        self.callback(sys.modules.pop, name)

    def _start_worker(self, stage, tp_rank):
        parallel = self.config.parallel_config
        model = npu_layouts.Model(self._npu, max(1, self._heads // parallel.tensor_parallel_size))
        self._layout(model)
        for number, allocation in enumerate(model.allocations):
            noise = recorded.noise(f"{stage} {tp_rank} {number}", len(allocation))
            self._npu.peek(allocation).copy_(torch.frombuffer(noise, dtype=torch.uint8))
        for specs in model.groups.values():
            for name in [name for name in specs if self._stage_of(name) != stage]:
                del specs[name], model.caches[name]
        config = copy.copy(self.config)
        config.compilation_config = Fields(static_forward_context=model.layers)
        ranks = {"_TP": Fields(rank_in_group=tp_rank), "_PP": Fields(rank_in_group=stage)}
        with mock.patch.multiple(parallel_state, **ranks):
            cache_config = self._cache_config(model.groups)
            fingerprint.begin(config)
            worker = AscendStoreConnector(config, KVConnectorRole.WORKER, cache_config)
            self.callback(worker.shutdown)
            worker.register_kv_caches(model.caches)
            with TorchOnMock(self._npu), mock.patch.object(facts, "chip", lambda _: "A3"):
                worker.on_warmed_up()
        self._workers.append(worker)
        return model

    def _stage_of(self, layer_name):
        """vLLM's own split. Draft layers are on the last stage."""
        stages = self.config.parallel_config.pipeline_parallel_size
        if number := re.match(r"model\.layers\.(\d+)", layer_name):
            for stage in range(stages):
                if int(number[1]) in range(*get_pp_indices(self._num_layers, stage, stages)):
                    return stage
        return stages - 1

    def _cache_config(self, specs_by_group):
        groups = []
        for _, specs in sorted(specs_by_group.items()):
            rules = Fields(block_size=_block_size(specs), kv_cache_specs=specs)
            if self._host == NEW:
                distinct = tuple(specs.values())
                rules.manager_cls, rules.distinct_specs = type(distinct[0]), distinct
                groups.append(rules)
            else:
                groups.append(Fields(kv_cache_spec=rules, layer_names=list(specs)))
        return Fields(num_blocks=BLOCKS, kv_cache_groups=groups)

    def prefill(self, prompt=None):
        """Computes a request, by default two blocks and a tail, in steps of one block."""
        step = max(self.block_sizes)
        prompt = prompt or request(list(range(2 * step + TAIL_TOKENS)))
        name = prompt.request_id
        for table in self._tables:
            table.req_to_blocks[name] = self._blocks
        assert self._scheduler.get_num_new_matched_tokens(prompt, 0) == (0, False)
        self._scheduler.update_state_after_alloc(prompt, None, 0)
        while (computed := prompt.num_computed_tokens) < prompt.num_tokens:
            count = min(step, prompt.num_tokens - computed)
            self._step({name: count}, {name: computed} if computed else {})
            prompt.num_computed_tokens += count
            self._step_until_idle()
        self._scheduler.request_finished(prompt, None)
        self._step_until_idle()

    def _step(self, scheduled, computed):
        running = Fields(req_ids=list(computed), num_computed_tokens=list(computed.values()))
        plan = self._scheduler.build_connector_meta(
            Fields(num_scheduled_tokens=scheduled, scheduled_cached_reqs=running)
        )
        merged = None
        for worker in self._workers:
            worker.bind_connector_metadata(plan)
            worker.start_load_kv(None)
            worker.wait_for_save()
            worker.get_finished(set())
            if report := worker.build_connector_worker_meta():
                merged = merged.aggregate(report) if merged else report
        self._host_scheduler.update_from_output(
            Fields(kv_connector_worker_meta=merged, finished_recving=None)
        )
        self.events += self._scheduler.take_events()

    def _step_until_idle(self):
        deadline = time.monotonic() + 60
        while self._scheduler.has_pending_push_work():
            assert time.monotonic() < deadline
            self._step({}, {})
            time.sleep(0.001)

    def files(self):
        return sorted((self.folder / "pool").rglob("kvp?:*.safetensors"))

    def objects(self):
        """The bytes of the KV in the store, by key."""
        if self._on_device:
            return self._objects_on_device()
        return {file.stem: file.read_bytes() for file in self.files()}


def _block_size(specs):
    return next(iter(specs.values())).block_size
