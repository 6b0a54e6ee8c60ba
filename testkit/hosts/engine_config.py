"""The config of an engine of the installed vLLM, with no engine."""

import json
from pathlib import Path

from vllm import ModelRegistry
from vllm.engine.arg_utils import EngineArgs


def engine_config(path, **arguments):
    for name in json.loads(Path(path, "config.json").read_text())["architectures"]:
        # Given the class itself, vLLM does not inspect it in a subprocess.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    defaults = {"dtype": "float32", "max_model_len": 512, "skip_tokenizer_init": True}
    return EngineArgs(model=str(path), **defaults | arguments).create_engine_config()
