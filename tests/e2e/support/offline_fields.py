"""offline_fields MODEL CONFIG PROMPT: ask through vLLM's `LLM` class, into answers.json."""

import json
import sys
from pathlib import Path

from offline_llm import open_llm
from vllm import SamplingParams
from vllm.sampling_params import BeamSearchParams


def main(model, config, text):
    llm = open_llm(model, config)

    def ask(**extra_args):
        sampling = SamplingParams(temperature=0, max_tokens=3, extra_args=extra_args)
        try:
            (result,) = llm.generate(text, sampling)
        except ValueError as error:
            return str(error)
        return [list(result.outputs[0].token_ids), result.kv_transfer_params]

    deep = {}
    for _ in range(100):
        deep = {"a": deep}
    answers = [ask(kv_transfer_params=deep), ask(kvpool_ttl=60)]
    answers += [ask(kvpool_explain=1), ask(kvpool_explain=1), ask(kvpool_op="lookup")]
    beams = BeamSearchParams(beam_width=2, max_tokens=8, ignore_eos=True)
    llm.beam_search([{"prompt": text, "cache_salt": "beams"}], beams)
    ask()  # by whose end the beams' saves have ended too
    Path("answers.json").write_text(json.dumps(answers))
    llm.llm_engine.engine_core.shutdown()  # a forked script waits for its children before atexit


if __name__ == "__main__":
    main(*sys.argv[1:])
