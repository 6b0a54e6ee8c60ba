"""UCM's stages on Mooncake and Yuanrong, as the values that those backends read from files."""

import os
from typing import Annotated, Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.schema import NUMBER, Schema, Switch, Text, kind
from vllm_kvpool.settings.ucm.kinds import Milliseconds, WholeGigabytes
from vllm_kvpool.settings.ucm.translation import Translation

# These tune UCM's own queues, buffers and metrics, or its transfers to and from the device.
NO_EFFECT = frozenset(
    """share_buffer_capacity_gb host_buf_pool_size dump_queue_depth load_queue_depth
    yuanrong_enable_remote_h2d yuanrong_memory_alignment yuanrong_waiting_queue_depth
    yuanrong_load_worker_count yuanrong_dump_prerequisite_worker_count yuanrong_recovery_batch_size
    yuanrong_host_buffer_count yuanrong_h2d_stream_count yuanrong_backfill_worker_count
    yuanrong_backfill_queue_depth yuanrong_reaper_queue_depth yuanrong_posix_max_inflight_gb
    yuanrong_resource_metrics_enable yuanrong_resource_log_path
    yuanrong_resource_metrics_interval_sec""".split()  # noqa: SIM905
)
_NAME_OR_IPV6 = r"^([A-Za-z0-9_.-]+|([0-9A-Fa-f]*:){2}[A-Za-z0-9:.%]*)$"


class Stage(Schema):
    """One stage's keys in `ucm_connector_config`, with UCM's defaults."""

    def apply(self, translation: Translation) -> None:
        raise NotImplementedError


class Mooncake(Stage):
    """Keys of any type are mooncake.json's too, and the backend checks them."""

    master_server_address: Any = "127.0.0.1:50088"
    master_metrics_address: Any = None  # not UCM's, but `kvpool stats` and `clear` need it
    metadata_server: Any = None
    protocol: Any = "ascend"
    device_name: Any = None
    global_segment_size: Any = "30GB"
    local_buffer_size: Any = "1GB"
    global_segment_size_gb: WholeGigabytes = 0
    local_buffer_size_gb: WholeGigabytes = 0
    """As in mooncake.json, with UCM's defaults. Each rank lends 30 GiB in a pipeline."""
    local_hostname: Text = ""
    replica_num: Annotated[int, kind("a whole number from 1", ge=1), NUMBER] = 1
    with_soft_pin: Switch = False
    """Ignored, with a warning."""

    def apply(self, translation: Translation) -> None:
        translation.ucm_settings = {
            "master_server_address": self.master_server_address,
            "master_metrics_address": self.master_metrics_address,
            "metadata_server": self.metadata_server,
            "protocol": self.protocol,
            "device_name": self.device_name,
            "global_segment_size": self.global_segment_size_gb << 30 or self.global_segment_size,
            "local_buffer_size": self.local_buffer_size_gb << 30 or self.local_buffer_size,
        }
        if self.local_hostname not in ("", os.environ.get("VLLM_HOST_IP")):
            translation.warnings.append(
                f"local_hostname={self.local_hostname!r} has no effect; set VLLM_HOST_IP to choose "
                "the address at which Mooncake listens and other hosts reach this one"
            )
        if self.replica_num > 1:
            translation.warnings.append(
                f"replica_num={self.replica_num} has no effect; Mooncake gets one copy of each "
                "block, which ends with the engine that lent its memory"
            )
        if self.with_soft_pin:
            translation.warnings.append(
                "with_soft_pin has no effect; Mooncake evicts the pool's blocks like any others"
            )


class OlderMooncake(Mooncake):
    """`UcmMooncakeStore`, which came before the pipelines, has other defaults."""

    master_server_address: Any = None
    protocol: Any = "tcp"
    global_segment_size: Any = "3200MB"


class Yuanrong(Stage):
    yuanrong_host: Annotated[
        str, kind('a host with no port, such as "10.0.0.1"', pattern=_NAME_OR_IPV6)
    ] = ""
    yuanrong_port: Annotated[int, kind("a port, such as 18483", gt=0, lt=2**16), NUMBER] = 18483
    """The worker."""
    yuanrong_namespace: Annotated[
        str, kind("text of at most 64 characters, in quotes", max_length=64)
    ] = ""
    yuanrong_timeout_ms: Milliseconds = None
    """`namespace`, and the transfer timeout."""

    def apply(self, translation: Translation) -> None:
        if not self.yuanrong_host:
            raise ConfigError(
                "yuanrong_host is missing. Give the address of this host's Yuanrong worker, in "
                "ucm_connector_config."
            )
        host = f"[{self.yuanrong_host}]" if ":" in self.yuanrong_host else self.yuanrong_host
        translation.ucm_settings = {"worker_addr": f"{host}:{self.yuanrong_port}"}
        if self.yuanrong_timeout_ms:
            translation.transfer_timeout_ms = self.yuanrong_timeout_ms
        if self.yuanrong_namespace:
            _set_namespace(self.yuanrong_namespace, translation)


def stage_of(store: object, backends: tuple[str, ...]) -> type[Stage] | None:
    if "mooncake" in backends:
        return OlderMooncake if store == "UcmMooncakeStore" else Mooncake
    return Yuanrong if "yuanrong" in backends else None


def _set_namespace(namespace: str, translation: Translation) -> None:
    """The pool's own wins, since `kvpool qualify` adds one to the operator's settings."""
    own = translation.options.get("namespace") or translation.options.get("cache_prefix")
    if not own:
        translation.options["namespace"] = namespace
    elif own != namespace:
        translation.warnings.append(
            f"yuanrong_namespace={namespace!r} has no effect, since the pool's namespace is {own!r}"
        )
