"""colocated_trainer MODEL CONFIG PROMPT NAME FOLDER: write one weight as TRL's colocated mode does.

answers.json gets two answers from before the update, two from after it, and one after its undoing.
"""

import json
import sys
from pathlib import Path

from offline_llm import answers, open_llm
from safetensors.torch import load_file

if __name__ == "__main__":
    checkpoint, config, prompt, name, trained = sys.argv[1:]
    llm = open_llm(checkpoint, config)
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model

    def update(folder):
        model.load_weights([(name, load_file(Path(folder, "model.safetensors"))[name])])
        llm.reset_prefix_cache()

    def answer(times):
        return [answers(llm, [prompt], 4)[0] for _ in range(times)]

    found = answer(2)
    update(trained)
    found += answer(2)
    update(checkpoint)
    Path("answers.json").write_text(json.dumps(found + answer(1)))
