"""Brings up one rank's data path: its device, its layouts, its movers and its store."""

import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from vllm_kvpool import runtime
from vllm_kvpool.ascend_store.messages import Hello
from vllm_kvpool.ascend_store.worker import devices
from vllm_kvpool.ascend_store.worker.data_path import build_transfers
from vllm_kvpool.ascend_store.worker.runner import Transfers
from vllm_kvpool.ascend_store.worker.self_test.steps import SelfTest
from vllm_kvpool.device.layout import ObjectLayout
from vllm_kvpool.device.sharding import Seat
from vllm_kvpool.device.task_queue import has_ended_queue
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.header import Labels
from vllm_kvpool.format.keys import ObjectFormat
from vllm_kvpool.host import facts, fingerprint, old_drivers, releases
from vllm_kvpool.host.fingerprint import older
from vllm_kvpool.host.tensors.band import Band
from vllm_kvpool.host.tensors.layouts import OrderCheck, build_layouts
from vllm_kvpool.settings import Settings
from vllm_kvpool.store.capabilities import check_time_to_live
from vllm_kvpool.store.fullness import Fullness
from vllm_kvpool.store.guarded.probe import new_test_key
from vllm_kvpool.store.notes import StoreFacts
from vllm_kvpool.store.open import Store, open_backend
from vllm_kvpool.store.retention.sweeper import Sweeper
from vllm_kvpool.telemetry.metrics import Recorder

logger = logging.getLogger("vllm.kvpool")


class SetUp:
    """Each step may refuse the engine: the constructor, then `register`, then `start`."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config
        self._settings = settings
        parallel = vllm_config.parallel_config
        self.rank = facts.worker_rank(vllm_config).in_engine(parallel)
        self.device = devices.open_device(vllm_config, settings)
        on_npu = facts.on_npu(vllm_config)
        shares_engine = on_npu and facts.ascend_has(releases.HAS_ONE_TRANSFER_ENGINE)
        context = settings.context(
            rank=parallel.data_parallel_index * parallel.world_size + self.rank,
            npu=self.device.npu,
            enter_thread=self.device.enter_thread,
            allows_own_transfer_engine=not shares_engine,
        )
        self.recorder = Recorder()
        # Under Ray the config does not know the hosts. An Ascend server has eight NPUs or more.
        is_placed_by_ray = parallel.distributed_executor_backend == "ray"
        seat = Seat(self.rank, 8 if is_placed_by_ray else parallel.local_world_size)
        backend = open_backend(settings.backends, context, self.device)
        self.store = Store(backend, self.recorder, seat)
        for tier in self.store.tiers:
            old_drivers.check_role(vllm_config, settings.role, tier.backend)
        self._object_format = self._choose_format()
        self._self_test = SelfTest(vllm_config, self.rank)
        self.transfers: Transfers | None = None  # until `start`
        self._caches: dict[str, Any] = {}
        self._unsent_hello: Hello | None = None  # from `register` until `start`
        self._connects_after_forward = False
        self._sweepers: list[Sweeper] = []  # one for each tier

    @property
    def is_due_to_start(self) -> bool:
        return self._unsent_hello is not None

    def register(self, caches: dict[str, Any]) -> None:
        """Take the KV tensors by layer name. vLLM 0.35 does that again once its cache has grown."""
        config, settings = self._vllm_config, self._settings
        self._caches = caches
        if self.transfers:  # the buffers, the threads and the store stay as they are
            built = self._build_layouts(confirms_order=self._self_test.confirms_order)
            self.transfers.use_layouts([layout for layout, _ in built])
            return
        self._build_layouts()
        parts = fingerprint.fingerprint_parts(config, settings, self.rank)
        parts["transfer"] = self._object_format
        older_parts = older.rank_parts(config, settings, self.rank, self._object_format)
        self._unsent_hello = Hello(self.rank, [], parts, StoreFacts(older_parts))

    def start(self) -> Hello:
        """Test the copies, and connect to the store.

        This comes after the warm-up. A store's set-up can fail while a graph is captured, and
        vllm-ascend ends the warm-up by moving each page that the rank has mapped to its NUMA node.
        """
        hello, self._unsent_hello = self._unsent_hello, None
        assert hello is not None
        bands, is_sound = self._build_and_test()
        assert self.transfers is not None
        has_peers = self._vllm_config.parallel_config.world_size > 1
        test_key = new_test_key(self.store.backend.context.rank)
        for tier in self.store.tiers:
            tier.require_self_test(test_key if has_peers else None)
        if is_sound:  # else the store stays down
            self._connect()
        self._start_sweepers()
        if self.rank == 0:
            store = self.store.backend.describe()
            logger.info("kvpool backend: %s; %s", store, self.transfers.mover.describe())
        store_facts = hello.store._replace(keeps_expiry=self.store.can.find_expiring)
        return replace(hello, bands=bands, store=store_facts, test_key=test_key)

    def read_from_peer(self, test_keys: Sequence[str]) -> None:
        """The last step of the self-test, once every rank has left an object in the store."""
        for tier in self.store.tiers:
            tier.read_from_peer(test_keys[self.rank - 1])

    def on_forward(self) -> None:
        """The model has run for a request."""
        if self._connects_after_forward and self.transfers:
            self._connects_after_forward = False
            self.store.open_after(self.device.fence(), self.transfers.mover.register_memory)

    def close(self) -> None:
        if self.transfers:
            self.transfers.close()
        for sweeper in self._sweepers:
            sweeper.close()
        self.store.close()

    def _choose_format(self) -> ObjectFormat:
        object_format = devices.choose_format(self.store.backend, self._settings)
        sleeps = self._vllm_config.model_config.enable_sleep_mode
        if object_format == "zero_copy" and sleeps and not facts.HAS_SLEEP_HOOKS:
            raise ConfigError(
                "zero_copy cannot follow KV memory through sleep on this vLLM version; leave out "
                "zero_copy, or --enable-sleep-mode"
            )
        return object_format

    def _start_sweepers(self) -> None:
        parallel = self._vllm_config.parallel_config
        is_placed_by_ray = parallel.distributed_executor_backend == "ray"  # on any host
        is_first_on_host = is_placed_by_ray or self.rank % parallel.local_world_size == 0
        erasures = self.store.erasures if is_first_on_host else None
        for tier in self.store.tiers:
            fullness = Fullness(tier, self.recorder, tells_usage=self.rank == 0)
            runtime.start_thread("fullness", fullness.record)  # for the engine's first step
            self._sweepers.append(Sweeper(tier, erasures, fullness.record))

    def _build_layouts(self, **checks: OrderCheck) -> list[tuple[ObjectLayout, Band]]:
        config, caches = self._vllm_config, self._caches
        repack = self._object_format == "staged"  # only the host can cut blocks by head cheaply
        return build_layouts(
            config, self._kv_cache_config, caches, self._settings, repack=repack, **checks
        )

    def _build_and_test(self) -> tuple[list[Band], bool]:
        """Build the data path. Returns its bands, and whether it has passed the self-test."""
        self_test = self._self_test
        has_layouts = True
        try:
            built = self._build_layouts(confirms_order=self_test.confirms_order)
        except (ConfigError, RuntimeError) as error:  # no opaque pages either, or torch has failed
            if has_ended_queue(error):
                raise
            self_test.log_failure(f'at the step "byte order": {error}')
            built, has_layouts = self._build_layouts(), False
        layouts = [layout for layout, _ in built]
        model_name = str(self._vllm_config.model_config.served_model_name)
        self.transfers = build_transfers(
            self.store,
            layouts,
            self.device,
            self.recorder,
            labels=Labels(model_name, self._settings.namespace),
            staging_bytes=self._settings.staging_bytes,
            object_format=self._object_format,
        )
        is_sound = has_layouts and self_test.passes(
            layouts, self.device, self.transfers, self._object_format
        )
        return [band for _, band in built], is_sound

    def _connect(self) -> None:
        assert self.transfers is not None
        stores = [tier.backend for tier in self.store.tiers]
        is_late = any(old_drivers.must_connect_late(self._vllm_config, store) for store in stores)
        if is_late and self._settings.can_recompute:  # else no request could run first
            logger.info(
                "kvpool connects after the first request has begun, as this model needs with a "
                "driver before HDK %s. Until then the store counts as down",
                old_drivers.FIRST_GOOD_DRIVER,
            )
            self._connects_after_forward = True
            return
        self.store.open(self.transfers.mover.register_memory)
        for store in stores:  # again, since connecting can tell a store more
            check_time_to_live(store, self._settings.ttl_s)
