"""Mooncake and MemCache keep objects in memory that engines lend, and in files beside it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_kvpool.backends.mooncake.config import read_config
from vllm_kvpool.text import read_settings

_MEMCACHE_SETTING = r"^[ \t]*ock\.mmc\.local_service\.{}[ \t]*=[ \t]*(.*)$"
_DRAM, _HBM, _SSD = "dram.size", "hbm.size", "storage.enabled"


class Lending:
    """The environments of an engine that lends as the operator says, and of one that lends nothing.

    Neither spills to SSD, since it would take over the files of a live engine.
    """

    def __init__(
        self, backends: Sequence[str], folder: Path, ucm_settings: Mapping[str, Any] | None = None
    ) -> None:
        self.lends = False  # then the first engine's objects may end with it
        self.drops_ssd = False
        self.lender: dict[str, str] = {}
        self.borrower: dict[str, str] = {}
        self._folder = folder
        if "mooncake" in backends:
            self._read_mooncake(ucm_settings)
        if "memcache" in backends:
            self._read_memcache()

    def _read_mooncake(self, ucm_settings: Mapping[str, Any] | None) -> None:
        name, config = "MOONCAKE_CONFIG_PATH", read_config(ucm_settings)
        self.lends |= config.global_segment_size > 0
        self.borrower["MOONCAKE_GLOBAL_SEGMENT_SIZE"] = "0"
        if config.enable_ssd_offload:
            self.drops_ssd = True
            text = json.dumps(json.loads(_read(name)) | {"enable_ssd_offload": False})
            self.lender[name] = self.borrower[name] = self._write("mooncake.json", text)

    def _read_memcache(self) -> None:
        name = "MMC_LOCAL_CONFIG_PATH"
        text = _read(name)
        # MemCache's default is to lend some DRAM, and no HBM.
        self.lends |= bool(re.search("[1-9]", _get(text, _DRAM, "1") + _get(text, _HBM, "0")))
        if _get(text, _SSD, "false").lower() == "true":
            self.drops_ssd = True
            text = _set(text, _SSD, "false")
            self.lender[name] = self._write("mmc-lender.conf", text)
        text = _set(_set(text, _DRAM, "0GB"), _HBM, "0GB")
        self.borrower[name] = self._write("mmc-borrower.conf", text)

    def _write(self, name: str, text: str) -> str:
        (self._folder / name).write_text(text)
        return str(self._folder / name)


def _read(variable: str) -> str:
    return read_settings(os.environ[variable])


def _get(text: str, key: str, default: str) -> str:
    found = re.search(_MEMCACHE_SETTING.format(re.escape(key)), text, re.MULTILINE)
    return found[1].strip() if found else default


def _set(text: str, key: str, value: str) -> str:
    others = re.sub(_MEMCACHE_SETTING.format(re.escape(key)), "", text, flags=re.MULTILINE)
    return f"{others}\nock.mmc.local_service.{key} = {value}\n"
