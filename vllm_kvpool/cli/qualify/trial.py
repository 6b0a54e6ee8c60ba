"""Which engines run, in which order, and what each is asked.

The first engine saves, and the second loads. vllm-ascend's connector then takes the second's place,
and last comes an engine with no pool. Only the first lends memory, so every load crosses the link.
"""

import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

from vllm_kvpool.cli._progress import progress
from vllm_kvpool.cli.engines import servers
from vllm_kvpool.cli.engines.client import EngineError
from vllm_kvpool.cli.qualify import timing, verdict
from vllm_kvpool.cli.qualify.cases import WORDS, Cases, Prompt
from vllm_kvpool.cli.qualify.engine import FOR_PREFILL, Answer, Engine, wait_until
from vllm_kvpool.cli.qualify.flags import VISIBLE_DEVICES, Flags
from vllm_kvpool.cli.qualify.lending import Lending
from vllm_kvpool.cli.qualify.pool import Pool
from vllm_kvpool.cli.qualify.report import SELF_TEST_FAILED, Row
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.telemetry.hit_rule import read_hit_rule

FIRST, SECOND, BUILT_IN, PLAIN = "first", "second", "built-in", "no-pool"
# The first lets the command empty a prefix cache, and put an engine to sleep.
_ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": "", "VLLM_LOGGING_LEVEL": "INFO"}
# These would mix the run's metrics with a live engine's, and send its log elsewhere.
_DROPPED_ENV = ("PROMETHEUS_MULTIPROC_DIR", "VLLM_LOGGING_CONFIG_PATH", "VLLM_CONFIGURE_LOGGING")
# By default a CPU engine takes most of the host's memory. The operator's flags override these.
_CPU_FLAGS = ("--enforce-eager", *servers.SMALL_CACHE, *servers.CPU_FLAGS)


class StepError(Exception):
    """Names the step alone, since an engine's own words may quote a prompt or a credential."""

    def row(self, check: str) -> Row:
        return Row(check, "fail", f"this step failed: {self}", "The cause is printed above.")


@contextmanager
def _step(doing: str) -> Iterator[None]:
    try:
        with progress(doing):
            yield
    except (OSError, HTTPException) as error:
        print(error, file=sys.stderr)
        raise StepError(doing) from error


class Trial:
    """Call `stop` however `run` ends."""

    def __init__(
        self, model: str, flags: Flags, pool: Pool, shares: Sequence[str], folder: Path
    ) -> None:
        """`shares` has the NPUs of each engine that may run at one time. Logs go to `folder`."""
        self.rows: list[Row] = []
        self.built_in_has_failed = False  # which fails no row, but its log is of use
        self._model = model
        self._flags = flags
        self._pool = pool
        self._shares = shares
        self._folder = folder
        self._lending = Lending(pool.settings.backends, folder, pool.settings.ucm_settings)
        self._running: dict[Engine, str] = {}  # with the NPUs of each
        self._answers: dict[str, dict[Prompt, Answer]] = {}  # from the pool, by check
        self._timings: dict[str, timing.Timing] = {}

    def run(self) -> None:
        """Adds to `rows`. Raises `StepError` where it cannot go on."""
        for name in _DROPPED_ENV:
            os.environ.pop(name, None)
        if self._lending.drops_ssd:
            self._note("settings", "SSD offload was off, since live engines may use its files")
        cases = self._try_the_pool()
        if not servers.on_cpu():
            self._time_the_hosts_connector(cases)
        self.stop()
        self._judge(cases)
        self.rows += timing.rows(self._timings)

    def stop(self) -> None:
        """The lender goes last."""
        for engine in reversed(list(self._running)):
            self._stop(engine)

    def _try_the_pool(self) -> Cases:
        with _step("Starting the first engine"):
            first = self._start(FIRST, self._pool.ours())
            cases = self._cases_for(first)
            self._warm_up(first, cases)
        second = self._start_second(cases) if len(self._shares) > 1 else None
        alone = {"block edge": cases.edge(), "tail": [cases.tail()], "long prompt": [cases.long()]}
        burst, handed_off = cases.burst(), cases.tail(hands_off=True)
        hint = None
        with _step("Saving prompts"):
            for prompt in itertools.chain(*alone.values(), burst):
                first.ask(replace(prompt, max_tokens=1))
                first.settle()
            if why := self._pool.why_no_hand_off:
                self._note("hand-off", f"not tried: {why}")
            else:
                hint = first.ask(replace(handed_off, max_tokens=1), FOR_PREFILL).transfer_params
        second = second or self._follow(first, cases)
        with _step("Loading them from the pool"):
            if hint is not None:  # at once, as from a router
                self._answers["hand-off"] = {handed_off: second.ask(handed_off, hint)}
            for check, prompts in alone.items():
                self._answers[check] = {prompt: second.ask(prompt) for prompt in prompts}
            self._answers["burst"] = dict(zip(burst, second.ask_together(burst), strict=True))
        with _step("Timing the pool"):
            self._timings[timing.OURS] = timing.measure(second, cases)
        if self._flags.sleeps:
            self._sleep_and_load(second, cases)
        self._stop(second)
        return cases

    def _follow(self, first: Engine, cases: Cases) -> Engine:
        """The engine that loads, where there are NPUs for only one."""
        with _step("Waiting for the last save"):
            first.forget()
        if self._lending.lends:
            detail = "one engine loaded its own saves, since the memory that it lends ends with it"
            self._note("engines", detail, "Name NPUs for two engines, to test their link.")
            return first
        self._stop(first)
        return self._start_second(cases)

    def _start_second(self, cases: Cases) -> Engine:
        """Not before the first is ready, since its self-test may need the first's memory."""
        with _step("Starting the second engine"):
            second = self._start(SECOND, self._pool.ours())
            self._warm_up(second, cases)
        return second

    def _cases_for(self, engine: Engine) -> Cases:
        if refusal := re.search(r"kvpool (saves|loads) nothing.*", engine.output()):
            raise ConfigError(f"this engine cannot be qualified. It says: {refusal[0]}")
        text = engine.post("/tokenize", {"model": engine.model, "prompt": "."})
        engine.ask(Prompt((*text["tokens"], WORDS[0]), 0))  # workers report in their first step
        rule = wait_until(lambda: read_hit_rule(engine.output()), "the pool did not start")
        tails, dp_size = self._pool.settings.tails, self._flags.sizes["DP"]
        return Cases(rule, text["tokens"], text["max_model_len"], tails=tails, dp_size=dp_size)

    def _warm_up(self, engine: Engine, cases: Cases) -> None:
        """Until each DP rank has saved a prompt, since a store may connect only then."""

        def saves(dp_rank: int) -> float:
            if SELF_TEST_FAILED in engine.output():
                raise EngineError("its self-test failed")
            engine.ask(replace(cases.tail(), dp_rank=dp_rank))
            engine.settle()
            return engine.metric("vllm:kvpool_saved_tokens_total", engine=str(dp_rank))

        for dp_rank in range(self._flags.sizes["DP"]):
            wait_until(partial(saves, dp_rank), "it saved nothing")

    def _sleep_and_load(self, engine: Engine, cases: Cases) -> None:
        """One prompt is saved before the sleep, and one after it."""
        if self._pool.settings.has_sibling_loader:
            self._note("sleep", "not tried: a sleep can make another connector empty its store")
            return
        before, after = cases.tail(), cases.tail()
        try:
            with _step("Sleeping and waking"):
                engine.ask(before)
                engine.settle()
                engine.post("/sleep?level=1")
                engine.post_and_await_checks("/wake_up")
                engine.ask(after)
                engine.forget()
                self._answers["sleep"] = {prompt: engine.ask(prompt) for prompt in (before, after)}
        except StepError as error:
            self.rows.append(error.row("sleep"))

    def _time_the_hosts_connector(self, cases: Cases) -> None:
        if not self._pool.host_has_it:
            self._note(BUILT_IN, "not timed: vllm-ascend's connector does not have this store")
            return
        # That connector has no namespace, but its keys start with the name of the model's folder.
        model = self._model
        if os.path.isdir(model):
            model = str(self._folder / f"{self._pool.namespace}-{Path(model).resolve().name}")
            os.symlink(os.path.abspath(self._model), model)
        else:
            detail = "its objects stay until they are evicted, since the model is not a folder"
            self._note(BUILT_IN, detail)
        try:
            with _step("Timing vllm-ascend's own connector"):
                env = {"KVPOOL_USE_HOST_CONNECTOR": "1"}
                engine = self._start(BUILT_IN, self._pool.hosts(), model, env)
                self._timings[timing.HOSTS] = timing.measure(engine, cases)
            self.built_in_has_failed = self._timings[timing.HOSTS].hit_s is None
        except StepError:
            self.built_in_has_failed = True
            self._note(BUILT_IN, "not timed: vllm-ascend's connector did not start, or failed")

    def _judge(self, cases: Cases) -> None:
        with _step("Starting an engine with no pool"):
            engine = self._start(PLAIN, self._pool.without_store())
        with _step("Learning the model's noise"):
            prompts = list(itertools.chain(*self._answers.values()))
            sparse = self._pool.settings.sparse_decode is not None
            reference = verdict.learn(engine, prompts, cases, sparse=sparse)
        self.rows.append(reference.row())
        self.rows += (verdict.judge(*each, reference) for each in self._answers.items())
        with _step("Timing it with no pool"):
            self._timings[timing.NO_POOL] = timing.measure(engine, cases, has_pool=False)

    def _start(
        self, name: str, kv: Mapping[str, Any], model: str = "", env: Mapping[str, str] = {}
    ) -> Engine:
        flags = [*self._flags.words, "--enable-prompt-tokens-details"]
        has_lender = self._lending.lends and self._running
        env = {**_ENV, **(self._lending.borrower if has_lender else self._lending.lender), **env}
        if servers.on_cpu():
            flags, env = [*_CPU_FLAGS, *flags], {**servers.CPU_ENV, **env}
        taken = list(self._running.values())
        if share := next((share for share in self._shares if share not in taken), ""):
            env = {**env, VISIBLE_DEVICES: share}
        log = self._folder / f"{name}.log"
        engine = Engine(model or self._model, *flags, log=log, kv=kv, env=env)
        if name in (FIRST, SECOND) and self._pool.settings.on_reset == "isolate":
            engine.num_weight_checks = self._flags.sizes["DP"]
        self._running[engine] = share
        engine.wait()
        return engine

    def _stop(self, engine: Engine) -> None:
        engine.stop()
        del self._running[engine]

    def _note(self, check: str, detail: str, fix: str = "") -> None:
        self.rows.append(Row(check, "note", detail, fix))
