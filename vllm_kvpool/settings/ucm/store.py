"""A store of UCM's, as one backend for each stage: its DRAM is `memory`, and its folder `file`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Any

from pydantic import Field

from vllm_kvpool.backends.memory.options import MIN_CAPACITY_BYTES
from vllm_kvpool.backends.memory.shared_file import SharedFile
from vllm_kvpool.errors import ConfigError, Mistakes
from vllm_kvpool.schema import Schema, Size, Switch, kind
from vllm_kvpool.settings.ucm import servers
from vllm_kvpool.settings.ucm.kinds import Gigabytes, Milliseconds
from vllm_kvpool.settings.ucm.translation import Translation
from vllm_kvpool.sizes import format_size

_PIPELINE_STORE = "UcmPipelineStore"
STORES: dict[str, tuple[str, ...]] = {
    "UcmNfsStore": ("file",),
    "UcmPcStore": ("file",),
    "UcmPcStoreV1": ("file",),
    "UcmDramStore": ("memory",),
    "UcmMooncakeStore": ("mooncake",),
}
PIPELINES = {
    "Cache|Posix": ("memory", "file"),
    "Cache|Ds3fs": ("memory", "file"),
    "Cache|Compress|Posix": ("memory", "file"),
    "Posix": ("file",),
    "Cache|Empty": ("memory",),
    "Cache": ("memory",),
    "Mooncake": ("mooncake",),
    "Mooncake|Posix": ("mooncake", "file"),
    "YuanRong": ("yuanrong",),
    "YuanRong|Posix": ("yuanrong", "file"),
    "Empty": (),
}
_DIFFERENCES = {
    "Cache|Ds3fs": "3FS is used through its mount, and not through its own client",
    "Cache|Compress|Posix": "KV is stored whole, and not compressed",
    "Empty": "it keeps nothing, so this engine has no pool",
}
# These tune UCM's own threads, buffers and files. So do all others that start with "posix_".
NO_EFFECT = servers.NO_EFFECT.union(
    """transferStreamNumber stream_number cache_stream_number buffer_number io_direct use_direct
    transferIoDirect kv_block_size io_size shard_data_dir data_dir_shard_bytes use_scatter_gather
    use_scatter_gatter recycle_enable recycleEnable recycle_threshold_ratio recycleThresholdRatio
    waiting_queue_depth running_queue_depth share_buffer_enable cpu_affinity_cores local_rank_size
    store_health use_gdr use_dpc cache_sdma_direct cache_io_aggregation ior_depth ior_entries
    cache_load_exclusive_buffer_number numa_id compress_ratio data_type
    decompress_thread_num""".split()  # noqa: SIM905
)


class _Store(Schema):
    ucm_connector_name: Any = "UcmNfsStore"
    ucm_connector_config: Annotated[dict[Any, Any], kind("an object")] = Field(default_factory=dict)


class Config(Schema):
    """`ucm_connector_config`. A capacity of 0 is not set."""

    store_pipeline: Any = None
    """One of the pipelines above."""
    storage_backends: Annotated[str | None, kind("a path, in quotes")] = None
    """`fs_storage_path`; only one folder."""
    posix_capacity_gb: Gigabytes = 0
    storage_capacity: Size = 0
    storageCapacity: Size = 0
    """`fs_capacity`."""
    cache_buffer_capacity_gb: Gigabytes = 0
    max_cache_size: Size = 0
    """`memory_capacity`, for the whole host."""
    cache_load_backend_only: Switch = False
    """`true` leaves out the `memory` tier."""
    timeout_ms: Milliseconds = None
    """The transfer timeout."""


def translate(given: Mapping[str, Any], translation: Translation) -> None:
    store = _Store.read({name: value or None for name, value in given.items()})
    name = store.ucm_connector_name
    mistakes = Mistakes()
    config = Config.read(store.ucm_connector_config, mistakes=mistakes)
    stages = mistakes.check(_stages, name, config.store_pipeline) or ()
    heeded, server = list(Config.model_fields), None
    if schema := servers.stage_of(name, stages):
        heeded += schema.model_fields
        server = schema.read(store.ucm_connector_config, mistakes=mistakes)
    for setting, value in store.ucm_connector_config.items():
        is_known = setting in NO_EFFECT or setting in heeded
        if value is not None and not is_known and not str(setting).startswith("posix_"):
            mistakes.check(translation.pass_over, setting, "ucm_connector_config", heeded)
    mistakes.raise_any()
    if name == _PIPELINE_STORE and (difference := _DIFFERENCES.get(config.store_pipeline)):
        translation.warnings.append(f"store_pipeline is {config.store_pipeline!r}: {difference}")
    translation.chose_store = True
    translation.has_store = bool(stages)
    if stages:
        _set_backends(name, list(stages), config, translation)
        translation.transfer_timeout_ms = config.timeout_ms
    if server:
        server.apply(translation)


def _stages(name: object, pipeline: object) -> tuple[str, ...]:
    if name == _PIPELINE_STORE:
        setting, value, known = "store_pipeline", pipeline, PIPELINES
        fix = f"Use {', '.join(PIPELINES)}. docs/stores.md lists the other stores."
    else:
        setting, value, known = "ucm_connector_name", name, STORES
        fix = f"Use {', '.join(STORES)} or {_PIPELINE_STORE}."
    if str(value) in known:
        return known[str(value)]
    raise ConfigError(f"{setting}={value!r} is not supported. {fix}")


def _set_backends(name: str, stages: list[str], config: Config, translation: Translation) -> None:
    if "file" in stages:
        _set_folder(name, config, translation)
        skips_cache = config.cache_load_backend_only and "memory" in stages
        if skips_cache or translation.options.get("backend") == "file":
            stages = ["file"]
    if "memory" in stages:
        try:
            _set_arena(config, translation)
        except ConfigError as error:
            if "file" not in stages:
                raise ConfigError(f"UCM's cache in DRAM cannot be made: {error}") from None
            translation.warnings.append(f"the folder has no cache in DRAM before it: {error}")
            translation.absent_arena = translation.options.pop("memory_name")
            stages = ["file"]
    translation.set("backend", stages if len(stages) > 1 else stages[0], f"store {name}")


def _set_folder(name: str, config: Config, translation: Translation) -> None:
    if config.storage_backends is not None or "fs_storage_path" not in translation.options:
        folders = [folder for folder in (config.storage_backends or "").split(":") if folder]
        if len(folders) != 1:
            raise ConfigError(
                f"storage_backends={config.storage_backends!r} names {len(folders)} folders. Give "
                f'{name} one, in ucm_connector_config, such as "/mnt/nfs".'
            )
        translation.set("fs_storage_path", folders[0], "storage_backends")
    capacities = {
        "posix_capacity_gb": int(config.posix_capacity_gb * 2**30),
        "storage_capacity": config.storage_capacity,
        "storageCapacity": config.storageCapacity,
    }
    for setting, num_bytes in capacities.items():
        if num_bytes:
            translation.set("fs_capacity", num_bytes, setting)
    if translation.options.get("fs_capacity") is None:
        translation.warnings.append(
            "UCM's settings give no capacity, so a new folder holds at most 32 GiB; set "
            "posix_capacity_gb in ucm_connector_config"
        )


def _set_arena(config: Config, translation: Translation) -> None:
    """UCM's buffers need not lie in /dev/shm, so a host that ran UCM may have no room for as large
    an arena. It then gets the default one. Raises if that does not fit either."""
    options = translation.options
    name = options.get("memory_name") or _arena_name(options.get("fs_storage_path"))
    options["memory_name"] = name
    if options.get("memory_capacity") is None:
        arena, used_bytes = SharedFile(name), 0
        with suppress(OSError, ValueError):
            used_bytes = 512 * os.lstat(arena.path).st_blocks
        if not used_bytes:
            with suppress(OSError):  # it connects once a killed engine's files are deleted
                arena.check_room(arena.default_capacity())
        if asked_bytes := int(config.cache_buffer_capacity_gb * 2**30) or config.max_cache_size:
            try:
                arena.check_room(asked_bytes, used_bytes)
                options["memory_capacity"] = max(asked_bytes, MIN_CAPACITY_BYTES)
            except (ConfigError, OSError) as error:
                translation.warnings.append(
                    f"UCM's cache in DRAM is smaller than the {format_size(asked_bytes)} that it "
                    f"was given: {error}"
                )


def _arena_name(folder: object) -> str:
    """Engines that were kept apart by their folders must not meet in one arena."""
    if folder is None:
        return "ucm"
    path = os.path.abspath(os.path.expanduser(str(folder)))
    return f"ucm-{sha256(path.encode(errors='backslashreplace')).hexdigest()[:16]}"
