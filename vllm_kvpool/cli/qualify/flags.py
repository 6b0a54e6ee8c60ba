"""The operator's `vllm serve` flags, and which NPUs each engine gets."""

import math
import re
from collections.abc import Sequence

from vllm_kvpool.errors import ConfigError

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"

# Their product is the number of an engine's ranks. DCP and expert parallelism reuse those ranks.
_SIZES = {
    "TP": "--tensor-parallel-size",
    "PP": "--pipeline-parallel-size",
    "PCP": "--prefill-context-parallel-size",
    "DP": "--data-parallel-size",
}
_SHORT_NAMES = {
    **{f"-{short.lower()}": name for short, name in _SIZES.items()},
    "-n": "--nnodes",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
}
# None of these changes what an engine computes. They would take a live engine's address, send its
# router events, or keep the command from its requests and metrics.
_DROPPED = re.compile(
    r"--(host|port|uds|api-key|ssl-.*|served-model-name|kv-events-config|disable-log-stats"
    r"|max-logprobs|data-parallel-(address|rpc-port))"
)
_SEVERAL_HOSTS = re.compile(r"--(headless|data-parallel-(rank|start-rank|.*-lb))")
_ONE_HOST = "Each engine runs whole on this host, so give the flags of an engine that fits on it."
_REFUSED = {
    "--config": "Give the file's settings as flags, so that the command can read them.",
    "--device-ids": "Name the NPUs with --devices, before the --.",
    "--kv-transfer-config": "Give it to the command itself, before the --.",
}


class Flags:
    """Raises `ConfigError` for flags with which the engines cannot be kept to themselves."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words: list[str] = []  # for each engine
        self.dropped: list[str] = []
        self._values: dict[str, str] = {}
        for group in _groups(words):
            name, _, value = group[0].partition("=")
            name = name.partition(".")[0].replace("_", "-")  # as in --attention_config.backend
            name = _SHORT_NAMES.get(name, name)
            if _DROPPED.fullmatch(name):
                self.dropped.append(name)
            else:
                self.words += group
                self._values[name] = value or " ".join(group[1:])
        self.sizes = {short: self._number(name, 1) for short, name in _SIZES.items()}
        self._check()

    @property
    def names(self) -> list[str]:
        """With no values, which may be credentials."""
        return list(self._values)

    @property
    def sleeps(self) -> bool:
        return "--enable-sleep-mode" in self._values

    def share_out(self, devices: str) -> list[str]:
        """A value of `VISIBLE_DEVICES` for each of the one or two engines that fit at once."""
        if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", devices):
            raise ConfigError(f"--devices is {devices!r}. Give NPU numbers, such as 0,1,2,3.")
        numbers = sorted(map(int, devices.split(",")))
        if len(set(numbers)) < len(numbers):
            raise ConfigError(f"--devices is {devices!r}. Name each NPU once.")
        each = math.prod(self.sizes.values())
        if len(numbers) < each:
            sizes = " x ".join(f"{name} {size}" for name, size in self.sizes.items() if size > 1)
            raise ConfigError(
                f"one engine needs {each} NPUs for {sizes}, but --devices names {len(numbers)}. "
                "Name more, or lower those sizes."
            )
        shares = numbers[:each], numbers[each : 2 * each]
        return [",".join(map(str, share)) for share in shares if len(share) == each]

    def _number(self, name: str, default: int) -> int:
        value = self._values.get(name, str(default))
        if not re.fullmatch(r"[1-9][0-9]{0,5}", value):
            raise ConfigError(f"{name} is {value!r}. Give a whole number from 1.")
        return int(value)

    def _check(self) -> None:
        for name, value in self._values.items():
            if name in _REFUSED:
                raise ConfigError(f"{name} cannot be among the engine's flags. {_REFUSED[name]}")
            if _SEVERAL_HOSTS.fullmatch(name):
                raise ConfigError(f"{name} starts only part of an engine. {_ONE_HOST}")
            if name.endswith("-backend") and value == "ray":
                raise ConfigError(f"{name} is ray, which chooses its own NPUs. Use mp.")
        for name, whole in (("--nnodes", 1), ("--data-parallel-size-local", self.sizes["DP"])):
            if self._number(name, whole) != whole:
                raise ConfigError(f"{name} spreads the engine over several hosts. {_ONE_HOST}")


def _groups(words: Sequence[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise ConfigError(
                f"{word!r} is not a flag. Give the model once, and after the -- only the flags "
                "that follow it in `vllm serve MODEL`."
            )
    return groups
