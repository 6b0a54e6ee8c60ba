"""Sparse decoding with UCM's settings, against dense attention: facts found, and speed.

Each text is computed once. Every question then loads it from a pool that the engines share, into
blocks of its own.

The model must begin an answer with the fact's own words, in decode steps, and then give five
digits. Answers that it words freely, and facts that resemble each other, are harder for both sides,
and sparse decoding may lose more of them.
"""

import http.client
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.report import Invalid, Table
from testkit import engines
from vllm_kvpool.cli.engines.servers import Engine, SmallEngine

LICENCES = Path("/usr/share/common-licenses")
FILLERS = (("GPL-3", "Apache-2.0"), ("MPL-1.1", "GFDL-1.3"))  # each pair makes one text of a size
TEXT_TOKENS = (4096, 7936)  # whole blocks; the model's limit is 8,192
SUBJECTS = (
    "the launch code of the Orion rocket",
    "the population of the village of Marlow",
    "the badge number of Doctor Alice Chen",
    "the serial number of the red bicycle",
    "the price of the golden violin",
    "the password of the castle gate",
    "the weight of the iron submarine",
    "the postal code of the Sunrise bakery",
    "the height of the Kelmora volcano",
    "the phone extension of the city library",
    "the winning ticket of the summer lottery",
    "the age of the ancient glacier",
)
BLOCK = 128
BATCH = 8
STRIDE = 5
ROUNDS = 5
TIMED_STEPS = 5 * STRIDE  # so each request chooses its blocks equally often
SPIN_S = 1.15  # an engine spins for a second after its last step

KVCOMP = {
    "init_window_sz": 1,
    "local_window_sz": 2,
    "min_blocks": 4,
    "sparse_ratio": 0.3,
    "retrieval_stride": STRIDE,
}
SIDES = {
    "dense": None,
    "sparse": KVCOMP,
    # As many blocks as the sparse side keeps of the longer texts, but with no choice.
    "latest blocks": KVCOMP | {"local_window_sz": 20, "sparse_ratio": 0},
}


@dataclass(frozen=True)
class Question:
    tokens: list[int]
    answer_start: str
    number: str


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    questions: list[Question]


def sparse(model: str, logs: Path, smoke: bool) -> Iterator[Table]:
    sizes = (768, 1024) if smoke else TEXT_TOKENS
    texts = [make_text(model, size, fillers) for size in sizes for fillers in FILLERS]
    with ExitStack() as stack:
        pool = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-sparse-")))
        sides = {s: stack.enter_context(start(s, model, pool, logs, smoke)) for s in SIDES}
        for engine in sides.values():
            engine.wait()
        for text in texts:
            fill_pool(sides["dense"], text)
        yield facts_table({side: count_facts(sides[side], texts, smoke) for side in sides})
        sides.pop("latest blocks").stop()
        yield from speed_tables(sides, texts[-1], 1 if smoke else ROUNDS)


def make_text(model: str, num_tokens: int, fillers: Sequence[str]) -> Text:
    """The start of a chat. Facts are spread evenly over the blocks that sparse steps may drop."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    rng = random.Random(f"{num_tokens} {fillers}")
    numbers = map(str, rng.sample(range(10000, 100000), len(SUBJECTS)))
    planted = dict(zip(rng.sample(SUBJECTS, len(SUBJECTS)), numbers, strict=True))
    facts = [f" {statement(subject)} {number}." for subject, number in planted.items()]
    spacing = (num_tokens - 4 * BLOCK) // len(facts)
    places = [BLOCK + number * spacing for number in range(len(facts))]
    tokens = encode("<|im_start|>user\nRead this text, and remember its facts.\n\n")
    filler = " ".join(word for name in fillers for word in (LICENCES / name).read_text().split())
    for sentence in filler.split(". "):
        if places and len(tokens) >= places[0]:
            places.pop(0)
            tokens += encode(facts.pop(0))
        tokens += encode(f" {sentence}.")[:spacing]
    if len(tokens) < num_tokens:
        raise Invalid(f"{' and '.join(fillers)} in {LICENCES} have under {num_tokens} tokens")
    ask = "\n\nWhat is {}?<|im_end|>\n<|im_start|>assistant\n"
    questions = [Question(encode(ask.format(s)), statement(s), planted[s]) for s in planted]
    return Text(tokens[:num_tokens], questions)


def statement(subject: str) -> str:
    return f"T{subject[1:]} is"


def start(side: str, model: str, pool: Path, logs: Path, forked: bool) -> Engine:
    extra: dict[str, Any] = {
        "ucm_connector_name": "UcmNfsStore",
        "ucm_connector_config": {"storage_backends": str(pool), "posix_capacity_gb": 4},
    }
    if SIDES[side]:
        extra["ucm_sparse_config"] = {"KvComp": SIDES[side]}
    kv = {
        "kv_connector": "UnifiedCacheConnectorV1",
        "kv_connector_module_path": "ucm.integration.vllm.uc_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    return (engines.Engine if forked else SmallEngine)(
        model,
        f"--num-gpu-blocks-override={(BATCH + 1) * 8192 // BLOCK}",
        f"--worker-extension-cls={__name__}.Stopwatch",
        log=logs / f"sparse-{side.replace(' ', '-')}.log",
        kv=kv,
        env={
            "VLLM_SERVER_DEV_MODE": "1",
            "PYTHONPATH": str(engines.CHECKOUT),
            "ASCEND_TRANSFER_TIMEOUT": "60000",
        },
    )


def fill_pool(engine: Engine, text: Text) -> None:
    engine.complete([*text.tokens, text.tokens[-1]], 1)
    while engine.metric("vllm:kvpool_held_blocks"):
        time.sleep(0.1)


def count_facts(engine: Engine, texts: Sequence[Text], smoke: bool = False) -> Counter[int]:
    """By the size of the text. The model must start its answer as the fact does, in decode steps,
    and then gives five digits of its own choice."""

    def is_found(text: Text, question: Question) -> bool:
        # The tiny model of a smoke run has no letters.
        form = None if smoke else {"regex": question.answer_start + " [0-9]{5}"}
        answer = engine.complete(
            text.tokens + question.tokens, 32, ignore_eos=False, structured_outputs=form
        )
        if answer.cached_tokens < len(text.tokens):
            raise Invalid(f"{answer.cached_tokens} cached tokens, not {len(text.tokens)}")
        return answer.text.endswith(question.number)

    found: Counter[int] = Counter()
    with ThreadPoolExecutor(BATCH) as threads:
        for text in texts:
            answers = [threads.submit(is_found, text, question) for question in text.questions]
            found[len(text.tokens)] += sum(answer.result() for answer in answers)
    time.sleep(SPIN_S)
    return found


def facts_table(found: dict[str, Counter[int]]) -> Table:
    samples = {f"{side}, {size:,} tokens": [n] for side in found for size, n in found[side].items()}
    title = f"Planted facts found, of {len(FILLERS) * len(SUBJECTS)} in each size"
    table = Table(title, "facts", samples)
    num_dense = max(1, found["dense"].total())
    table.check("sparse / dense", found["sparse"].total() / num_dense, at_least=0.9)
    table.check("latest blocks / dense", found["latest blocks"].total() / num_dense)
    return table


def speed_tables(sides: dict[str, Engine], text: Text, num_rounds: int) -> Iterator[Table]:
    attention_ms: dict[str, list[float]] = {side: [] for side in sides}
    tokens_per_s: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(num_rounds):
        for side in sorted(sides, reverse=number % 2 == 1):
            starts, attention_s = zip(*time_decode(sides[side], text), strict=True)
            attention_ms[side].append(1000 * sum(attention_s[:-1]) / TIMED_STEPS)
            tokens_per_s[side].append(BATCH * TIMED_STEPS / (starts[-1] - starts[0]))
            time.sleep(SPIN_S)
    batch = f"{BATCH} requests of {len(text.tokens):,} tokens"
    table = Table(f"Attention in a decode step of {batch}, choosing included", "ms", attention_ms)
    table.ratio("dense", "sparse", at_least=1.8)
    yield table
    table = Table(f"Decode throughput with {batch}", "tokens/s", tokens_per_s)
    table.ratio("sparse", "dense", at_least=1.3)
    yield table


def time_decode(engine: Engine, text: Text) -> list[list[float]]:
    """The start and the attention time of consecutive steps in which all requests decode."""
    prompts = [text.tokens + question.tokens for question in text.questions[:BATCH]]
    body = {"model": engine.model, "prompt": prompts, "max_tokens": 8192 - max(map(len, prompts))}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True}
    num_untimed = 2  # a prompt's last token may be a step of its own
    num_wanted = num_untimed + TIMED_STEPS + 1
    engine.post("/collective_rpc", {"method": "start_stopwatch"})
    num_chunks = [0] * BATCH  # each has a token at least
    with closing(http.client.HTTPConnection(engine.url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        with connection.getresponse() as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    num_chunks[json.loads(line[6:])["choices"][0]["index"]] += 1
                if min(num_chunks) > num_wanted:
                    break  # which aborts the requests
    while engine.metric("vllm:num_requests_running"):
        time.sleep(0.1)
    (steps,) = engine.post("/collective_rpc", {"method": "read_stopwatch"})["results"]
    if len(steps) < num_wanted:
        raise Invalid(f"only {len(steps)} steps decoded all {BATCH} requests")
    return list(steps[num_untimed:num_wanted])


class Stopwatch:
    """A part of the engine's worker. It times attention from outside all that the pool adds."""

    def start_stopwatch(self: Any) -> None:
        if not hasattr(self, "timed_steps"):
            layers = self.vllm_config.compilation_config.static_forward_context.values()
            for number, layer in enumerate(layers):
                layer.impl.forward = self.with_stopwatch(layer.impl.forward, is_first=number == 0)
        self.timed_steps = []

    def read_stopwatch(self: Any) -> list[list[float]]:
        return list(self.timed_steps)

    def with_stopwatch(self: Any, forward: Any, is_first: bool) -> Any:
        def timed_forward(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            output = forward(*args, **kwargs)
            elapsed_s, metadata = time.perf_counter() - started, args[5]
            if metadata.max_query_len == 1 and len(metadata.seq_lens) == BATCH:
                if is_first:
                    self.timed_steps.append([started, 0.0])
                self.timed_steps[-1][1] += elapsed_s
            return output

        return timed_forward
