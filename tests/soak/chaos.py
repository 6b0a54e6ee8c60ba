"""Real engines under load on Mooncake, while its master and a peer are killed and frozen.

Every answer is compared with that of an engine with no connector. The seed fixes the faults and
each client's choices, but not how they interleave.
"""

import argparse
import http.client
import json
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tqdm import tqdm

from testkit import models
from testkit.answers import difference
from testkit.engines import CHECKOUT, Engine
from testkit.servers import MooncakeMaster, MooncakePeer
from vllm_kvpool.cli.engines.servers import connector

LOGS = CHECKOUT / "build" / "chaos"
CLIENTS = 6
DISCONNECTS = 0.15  # of the requests
RECOVERY_S = 30
# Outages last from far less than the timeouts to several of them.
TIMEOUTS = {"ASCEND_CONNECT_TIMEOUT": "2000", "ASCEND_TRANSFER_TIMEOUT": "2000"}
OUTAGES_S, CALM_S = (0.05, 0.5, 1.5, 3, 8), (3, 25)
SMALL_CACHE = f"--kv-cache-memory-bytes={24 << 20}"  # 48 blocks, so that each is soon used again
WORDS = range(models.FIRST_WORD, models.VOCAB)
BUSY_GAUGES = ("kvpool_held_blocks", "kv_cache_usage_perc", "num_requests_running")


class Chaos(ExitStack):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.over = seed, threading.Event()
        self.counts, self.faults, self.problems = Counter(), Counter(), []
        self.slowest_s = 0.0
        self._lock = threading.Lock()
        self._history = []  # recent prompts, each with its answer

    def start(self, kind):
        shutil.rmtree(LOGS, ignore_errors=True)
        self.master = self.enter_context(MooncakeMaster(LOGS, client_ttl=3))
        self.peer = self.enter_context(MooncakePeer(self.master, "256MB"))
        model = models.model(kind)

        def engine(name, *flags, kv=None, **segment):
            env = self.master.env(**segment) | TIMEOUTS if kv else None
            log = LOGS / f"{name}.log"
            flags = SMALL_CACHE, "--max-model-len=2048", *flags
            return self.enter_context(Engine(model, *flags, log=log, kv=kv, env=env))

        self.plain = engine("plain")
        # Every cached token of the first is the pool's. The second has all that is optional.
        eager = connector(save_decode_cache=True, discard_partial_chunks=False)
        self.engines = [
            engine("first", kv=connector(), global_segment_size=0),
            engine("second", "--enable-prefix-caching", kv=eager, global_segment_size="64MB"),
        ]
        for server in (self.plain, *self.engines):
            server.wait()

    def run(self, seconds):
        jobs = [(self._disturb, "master", self.master), (self._disturb, "peer", self.peer)]
        jobs += [(self._use, number) for number in range(CLIENTS)]
        with ThreadPoolExecutor(len(jobs)) as threads:
            running = [threads.submit(*job) for job in jobs]
            try:
                for _ in tqdm(range(seconds), unit="s", leave=False, disable=None):
                    if self.over.wait(1) or any(job.done() for job in running):
                        break
            finally:
                self.over.set()
        for job in running:
            job.result()

    def _disturb(self, name, server):
        """Leaves the server running."""
        rng = random.Random(f"{self.seed} {name}")
        while not self.over.wait(rng.uniform(*CALM_S)):
            fault, outage_s = rng.choice(("killed", "frozen")), rng.choice(OUTAGES_S)
            with self._lock, (LOGS / "faults.log").open("a") as log:
                self.faults[f"{name} {fault}"] += 1
                print(f"{time.strftime('%T')} {name} {fault} for {outage_s} s", file=log)
            begin, end = (server.freeze, server.thaw)
            if fault == "killed":
                begin, end = server.kill, lambda: _start_again(server)
            begin()
            self.over.wait(outage_s)
            end()

    def _use(self, number):
        rng = random.Random(f"{self.seed} client {number}")
        while not self.over.is_set():
            engine, prompt, length = rng.choice(self.engines), self._prompt(rng), rng.randint(1, 24)
            if rng.random() < DISCONNECTS:
                self._hang_up(engine, prompt, after_s=rng.expovariate(10))
            elif answer := self.ask(engine, prompt, length):
                with self._lock:
                    self._history = [*self._history[-15:], prompt + answer.tokens]

    def _prompt(self, rng):
        """A new one, the next turn of a recent one, or a part of one with another ending."""
        history, choice = self._history, rng.random()
        if not history or choice < 0.2:
            return rng.choices(WORDS, k=rng.randint(1, 900))
        earlier = rng.choice(history)
        if choice < 0.6:
            earlier = earlier[: rng.randint(len(earlier) // 2 + 1, len(earlier))]
        return earlier[:1200] + rng.choices(WORDS, k=rng.choice((0, 1, 40, 200)))

    def ask(self, engine, prompt, length):
        """The answer if it is right. Anything else is a problem, which ends the run."""
        started = time.monotonic()
        try:
            answer = engine.complete(prompt, length)
        except (OSError, http.client.HTTPException) as error:
            return self._problem("failed requests", f"{engine.log.stem}: {error!r}")
        seconds = time.monotonic() - started
        with self._lock:
            self.slowest_s = max(self.slowest_s, seconds)
            self.counts["answers"] += 1
            self.counts["hits"] += answer.cached_tokens > 0
            self.counts["pool hits"] += answer.cached_tokens > 0 and engine is self.engines[0]
        if wrong := difference(answer, self.plain.complete(prompt, length)):
            where = f"{engine.log.stem}, {answer.cached_tokens} of {len(prompt)} tokens cached"
            return self._problem("wrong answers", f"{where}: {wrong}")
        return answer

    def _hang_up(self, engine, prompt, after_s):
        body = {"prompt": prompt, "max_tokens": 200, "ignore_eos": True, "stream": True}
        client = http.client.HTTPConnection(engine.url.removeprefix("http://"), timeout=60)
        try:
            headers = {"Content-Type": "application/json"}
            client.request("POST", "/v1/completions", json.dumps(body), headers)
            time.sleep(after_s)
        except OSError as error:
            self._problem("failed requests", f"{engine.log.stem}: {error!r}")
        finally:
            client.close()
        with self._lock:
            self.counts["disconnects"] += 1

    def _problem(self, kind, text):
        with self._lock:
            self.counts[kind] += 1
            self.problems.append(f"{time.strftime('%T')} {kind}: {text}")
        self.over.set()

    def check_end(self):
        if not self.faults or not self.counts["pool hits"]:
            self._problem("too short", "the run had no fault or no hit, so it shows nothing")
        rng, started = random.Random(f"{self.seed} end"), time.monotonic()

        def shares(writer, reader):
            prompt = rng.choices(WORDS, k=257)
            self.ask(writer, prompt, 2)
            time.sleep(0.5)
            answer = self.ask(reader, prompt, 2)
            return answer is None or answer.cached_tokens == 256

        if _within(RECOVERY_S, lambda: shares(*self.engines) and shares(*self.engines[::-1])):
            print(f"Hits were back, both ways, {time.monotonic() - started:.1f} s after the end.")
        else:
            self._problem("no recovery", f"no hits {RECOVERY_S} s after the last fault")
        if not _within(RECOVERY_S, lambda: not self._busy()):
            self._problem("held blocks", str(self._busy()))

    def _busy(self):
        return {
            f"{engine.log.stem} {gauge}": value
            for engine in self.engines
            for gauge in BUSY_GAUGES
            if (value := engine.metric(f"vllm:{gauge}"))
        }

    def report(self):
        def total(name):
            return f"{sum(engine.metric(f'vllm:{name}_total') for engine in self.engines):,.0f}"

        counts = self.counts
        print(
            f"Requests: {counts['answers']:,} answered, {counts['disconnects']:,} disconnected, "
            f"{counts['failed requests']} failed, {counts['wrong answers']} wrong\n"
            f"Slowest request: {self.slowest_s:.1f} s\n"
            f"Hits: {counts['hits']:,}, {counts['pool hits']:,} of them on the engine with no "
            "cache of its own\n"
            f"Faults: {', '.join(f'{name} {n}' for name, n in sorted(self.faults.items()))}"
        )
        if not counts["failed requests"]:
            print(
                f"Engines: {total('kvpool_loaded_tokens')} tokens loaded, "
                f"{total('kvpool_failed_loads')} failed loads, "
                f"{total('kvpool_dropped_saves')} dropped saves, "
                f"{total('kvpool_checksum_failures')} damaged objects, "
                f"{total('num_preemptions')} preemptions"
            )


def _start_again(server):
    """A peer cannot start while the master is down."""
    for attempts_left in reversed(range(20)):
        try:
            server.start()
            return
        except RuntimeError:
            if not attempts_left:
                raise
            time.sleep(1)


def _within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--model", choices=("gqa", "mla", "sliding"), default="gqa")
    args = parser.parse_args()
    if not 0 < args.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped
    print(f"{args.minutes:g} minutes on {args.model}, seed {args.seed}. Logs are in {LOGS}.")
    with Chaos(args.seed) as chaos:
        chaos.start(args.model)
        chaos.run(round(args.minutes * 60))
        if not chaos.problems:
            chaos.check_end()
        chaos.report()
    print("\n".join(chaos.problems) or "No wrong answer, failed request or held block.")
    return 1 if chaos.problems else 0


if __name__ == "__main__":
    sys.exit(main())
