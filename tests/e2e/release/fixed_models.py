"""Checkpoints whose weights are the same on every CPU, and so are their fingerprints.

torch's seeded normal distribution depends on the CPU's vector instructions.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from testkit import models
from tests.release import recorded

HEAD = 32
_ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": HEAD}
_TWO_LAYERS = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": HEAD}
# What makes the KV of each kind small enough to check in.
NARROW = {
    "gqa": _ONE_LAYER,
    "mla": {"num_hidden_layers": 1},  # the kernel fixes the width
    "sliding": _TWO_LAYERS
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32},
    "recurrent": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "hidden_size": 2 * HEAD,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_chunk_size": 32,
    },
}


def with_fixed_weights(source, folder):
    """A copy of a checkpoint or an adapter."""
    return _fix_weights(shutil.copytree(source, folder))


def narrow(kind, folder):
    """A model of `testkit.models`, with few and narrow layers."""
    import transformers as hf

    config = shutil.copytree(models.model(kind), folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | NARROW[kind]))
    network = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    for name, weight in network.named_parameters():
        if name.endswith("A_log"):  # as in the wide model, so that the state remembers
            weight.data.fill_(-7)
    network.save_pretrained(folder)
    return _fix_weights(folder)


def narrow_adapter(folder):
    """For the narrow `gqa`."""
    (path,) = shutil.copytree(models.adapter(1), folder).glob("*.safetensors")
    weights = {
        name: weight[: 2 * HEAD].contiguous()  # which leaves the short halves whole
        for name, weight in load_file(path).items()
        if ".layers.0." in name
    }
    save_file(weights, path)
    return _fix_weights(folder)


def _fix_weights(folder):
    (path,) = folder.glob("*.safetensors")
    weights = load_file(path)
    for name, weight in weights.items():
        if weight.min() != weight.max():  # norms and decays are constants, and stay
            noise = torch.frombuffer(recorded.noise(name, weight.numel()), dtype=torch.int8)
            weights[name] = (noise.view(weight.shape) / 1024).to(weight.dtype)
    save_file(weights, path, metadata={"format": "pt"})
    return folder
