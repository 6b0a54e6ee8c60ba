"""Keeps an engine's prefill speeds for its next start, whose first request may be a hit."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec

from vllm_kvpool import runtime
from vllm_kvpool.format.fingerprint import short_digest
from vllm_kvpool.format.keys import digest
from vllm_kvpool.host.fingerprint.records import records_folder

_Speeds = dict[int, Annotated[float, msgspec.Meta(gt=0, lt=60)]]  # seconds per token, by size class


class SpeedRecord:
    """A file beside the digests of the weights. One that cannot be used costs only an estimate."""

    def __init__(self, vllm_config: Any) -> None:
        model, parallel = vllm_config.model_config, vllm_config.parallel_config
        hf_config = short_digest(model.hf_config.to_dict())  # its repr raises unless all is JSON
        kind_of_engine = (
            *(model.model, hf_config, model.dtype, model.quantization, model.enforce_eager),
            *(parallel.world_size, parallel.pipeline_parallel_size, parallel.data_parallel_size),
            vllm_config.device_config.device_type,
        )
        folder = records_folder()
        self._path = folder and folder / f"speeds-{digest(ascii(kind_of_engine)).hex()}.lasting"
        self._writer = runtime.DaemonPool("speeds", 1, enter_thread=lambda: None)

    def read(self) -> dict[int, float]:
        with suppress(OSError, msgspec.DecodeError):
            if self._path:
                self._path.touch()  # or it would be removed as unused
                return msgspec.json.decode(self._path.read_bytes(), type=_Speeds)
        return {}

    def write(self, speeds: dict[int, float]) -> None:
        """Does not wait for the filesystem."""
        text = msgspec.json.encode(speeds)
        if path := self._path:
            self._writer.call(lambda: path.write_bytes(text))

    def close(self) -> None:
        self._writer.close()
