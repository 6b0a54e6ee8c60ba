"""A launch's flags, read by the host's own parser."""

import functools
import json
import re
from unittest import mock

from vllm import EngineArgs
from vllm.config import SpeculativeConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser


def engine_arguments(launch):
    """The fields of `EngineArgs` that the launch sets."""
    argv = []
    for name, value in launch.flags.items():
        field, dot, key = name.partition(".")
        flag = f"--{field.replace('_', '-')}{dot}{key}"
        if isinstance(value, dict):  # a shell variable in a published command has no value here
            value = json.dumps({k: v for k, v in value.items() if not str(v).startswith("$")})
        if value is not False:
            argv += [flag] if value is True else [flag, str(value)]
    given, defaults = vars(_parser().parse_args(argv)), vars(_parser().parse_args([]))
    if given["enable_prefix_caching"] is False:  # the host checks it although nothing then uses it
        given.pop("prefix_cache_retention_interval", None)
    if given.get("enable_fault_tolerance") and given["data_parallel_rank"] is None:
        given["data_parallel_rank"] = 0  # it needs one, and a launch names no node
    return {name: value for name, value in given.items() if value != defaults[name]}


def additional_config(launch):
    """Less the split of weights, which must fit sizes that a published launch may leave open."""
    given = launch.additional_config or {}
    return {name: value for name, value in given.items() if name != "finegrained_tp_config"}


def stated_partition(launch):
    """The layers in each of the prefiller's stages, if an option gives them. The model must fit."""
    for each in launch.connectors:
        options = each.get("kv_connector_extra_config")
        if isinstance(options, dict) and (stated := options.get("prefill_pp_layer_partition")):
            return [int(number) for number in re.findall(r"\d+", str(stated))]
    return []


def drafter_without_layers():
    """A context in which `--speculative-config` needs no drafter's checkpoint."""

    def create(arguments, target_model_config, target_parallel_config):
        if not (asked := arguments.speculative_config):
            return None
        speculation = SpeculativeConfig(
            method="ngram",  # the one that needs no checkpoint
            prompt_lookup_max=2,
            num_speculative_tokens=asked.get("num_speculative_tokens", 1),
            target_model_config=target_model_config,
            target_parallel_config=target_parallel_config,
        )
        method = asked.get("method", "mtp")
        speculation.method = "mtp" if method.endswith("_mtp") else method
        return speculation

    return mock.patch.object(EngineArgs, "create_speculative_config", create)


@functools.cache
def _parser():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = _raise
    return parser


def _raise(message):
    raise ValueError(f"vllm serve: {message}")
