"""offline_llm MODEL CONFIG PROMPT...: answer with vLLM's `LLM` class, into answers.json."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig


def open_llm(model, config, **options):
    return LLM(
        model,
        kv_transfer_config=KVTransferConfig(**json.loads(config)),
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.1,
        **options,
    )


def answers(llm, prompts, max_tokens, **options):
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    found = []
    for result in llm.generate(prompts, sampling, **options):
        output = result.outputs[0]
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        found.append(
            {
                "tokens": list(output.token_ids),
                "logprobs": [step[token].logprob for token, step in pairs],
                "cached_tokens": result.num_cached_tokens,
            }
        )
    return found


if __name__ == "__main__":
    model, config, *prompts = sys.argv[1:]
    Path("answers.json").write_text(json.dumps(answers(open_llm(model, config), prompts, 4)))
