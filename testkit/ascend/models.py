"""Small seeded models for vllm-ascend's worker alone. testkit/models.py has the rest."""

import hashlib
from pathlib import Path

from testkit import models

_RECIPE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
_NUM_LIKELY_WORDS = 3


def model(kind):
    """The folder of a `gated_delta` or an `mtp` model."""
    save = {"gated_delta": _save_gated_delta, "mtp": _save_mtp}[kind]

    def save_seeded(folder):
        import torch

        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            save(folder)
        tokenizer = models._tokenizer()
        tokenizer.chat_template = None  # or vLLM 0.35 looks for letters in Qwen3.5's vocabulary
        tokenizer.save_pretrained(folder)

    return models._built(f"{kind}-{_RECIPE}", save_seeded)


def _save_gated_delta(folder):
    """Qwen3.5, with a recurrent layer and one of attention. It needs --language-model-only."""
    import transformers as hf

    text = models._SHAPE | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 2,
        "head_dim": 64,
        # The state is a multiple of 4,096 bytes, as Qwen3.5's is, so that the device can check it.
        "linear_num_key_heads": 32,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
    }
    eyes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    eyes["out_hidden_size"] = text["hidden_size"]
    network = hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(text_config=text, vision_config=eyes)
    )
    for name, weight in network.named_parameters():
        if name.endswith("A_log"):  # the default decay forgets so fast that it hides a stale state
            weight.fill_(-7)
    network.save_pretrained(folder)


def _save_mtp(folder):
    """DeepSeek-V3 with two layers, and a third that drafts.

    Only a few words are ever likely, so that a drafter with random weights is sometimes right.
    """
    import torch
    import transformers as hf
    from safetensors.torch import save_file

    config = models._config("mla")
    config.num_hidden_layers = 3
    weights = hf.AutoModelForCausalLM.from_config(config).state_dict()
    likely = torch.randn(_NUM_LIKELY_WORDS, config.hidden_size) * config.initializer_range
    head = weights["lm_head.weight"].zero_()
    head[models.FIRST_WORD :][:_NUM_LIKELY_WORDS] = likely - likely.mean(0)
    drafter = {
        "embed_tokens": weights["model.embed_tokens.weight"].clone(),
        "eh_proj": torch.randn(config.hidden_size, 2 * config.hidden_size) * 0.05,
        "shared_head.head": head.clone(),
        **{norm: torch.ones(config.hidden_size) for norm in ("enorm", "hnorm", "shared_head.norm")},
    }
    weights |= {f"model.layers.2.{name}.weight": weight for name, weight in drafter.items()}
    save_file(weights, folder / "model.safetensors")
    config.architectures = ["DeepseekV3ForCausalLM"]
    config.num_hidden_layers, config.num_nextn_predict_layers = 2, 1
    config.save_pretrained(folder)
