"""The stores' own settings, read so that each mistake names its line or its variable."""

import json
import logging
import os
import re
from collections.abc import Collection
from typing import Annotated, Any

from vllm_kvpool.errors import ConfigError
from vllm_kvpool.schema import Schema, checked_by, suggestion
from vllm_kvpool.text import read_settings

logger = logging.getLogger("vllm.kvpool")


class JsonFile:
    """The JSON object in the file that an environment variable names."""

    def __init__(self, variable: str, known: Collection[str]) -> None:
        self.path = os.environ.get(variable, "")
        if not self.path:
            raise ConfigError(f"{variable} is not set. Set it to the store's JSON settings file.")
        try:
            self._text = read_settings(self.path)
        except OSError as error:
            raise ConfigError(
                f"{variable}={self.path!r} cannot be read: {error.strerror}. Name a readable file."
            ) from None
        if (at := self._text.find("\ufffd")) >= 0:
            raise ConfigError(f"{self.path}, line {self._line(at)}: save the file as UTF-8.")
        try:
            self.values = json.loads(self._text)
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{self.path}, line {error.lineno}, column {error.colno}: {error.msg}. Write plain "
                "JSON: double quotes, no comments, and a comma between entries only."
            ) from None
        if not isinstance(self.values, dict):
            raise ConfigError(f'{self.path}, line 1: write one JSON object, {{"key": value}}.')
        for key in self.values:
            if key not in known:
                fix = suggestion(key, known)
                logger.warning("%s is unknown and has no effect. %s", self.where(key), fix)

    def where(self, key: str) -> str:
        """The file, line and name of a setting, for the start of a message."""
        found = list(re.finditer(rf'"{re.escape(key)}"\s*:', self._text))
        if not found:
            return f"{self.path}: {key}"
        return f"{self.path}, line {self._line(found[-1].start())}: {key}"

    def _line(self, at: int) -> int:
        return self._text.count("\n", 0, at) + 1


def host_and_port(name: str, address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        found = f"is {address!r}" if address else "is missing"
        raise ConfigError(f'{name} {found}. Write host:port, such as "10.0.0.1:50051".')
    return match[1] or match[2], int(match[3])


def checked_qos(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or not 0 <= value <= 7):
        raise ConfigError(f"{name} is {value!r}. Use a whole number from 0 to 7.")
    return value


class LinkOptions(Schema):
    """Of the stores that use an NPU's links."""

    qos_priority: Annotated[int | None, checked_by(checked_qos)] = None
    """The transport priority, 0 to 7, for `mooncake` and `memcache`."""
