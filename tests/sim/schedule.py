"""A schedule: a model, engines, and all that happens to them. Hypothesis picks it."""

import gc
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture.engine import ConjectureRunner

from tests.sim.world import World  # isort: skip  # the first to import vLLM

from vllm.v1.core.sched.interface import PauseState

from tests.sim import host
from tests.sim.model import SHAPES, Ask, Model, extend
from tests.sim.store import FAULTS

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
LONGEST_PROMPT = host.MAX_TOKENS - 22
KINDS = ("plain",) * 8 + ("next turn",) * 3 + ("salt", "lora", "image", "logprobs", "private")


@dataclass(frozen=True)
class Schedule:
    """`play` replays its repr exactly."""

    model: Model
    engines: list[dict]  # each one's `Setup`
    events: list[tuple]  # a method of `Player`, the ticks after it, and its arguments
    faults: tuple[str, ...]  # what a store call may meet
    fault_rate: float
    turns: int
    seed: int  # of thread order, accepted drafts and which calls fail


def any_of(**choices):
    """One draw, with a byte for each field: Hypothesis's draws are slow, and its integers small."""

    def decode(data):
        pairs = zip(choices.items(), data, strict=True)
        return {name: values[byte % len(values)] for (name, values), byte in pairs}

    return st.binary(min_size=len(choices), max_size=len(choices)).map(decode)


MODELS = any_of(
    shape=(*SHAPES, "gqa", "recurrent"), heads=(2, 4), speculation=(None, "ngram", "mtp", None)
)
FLEETS = any_of(
    roles=(["kv_both"], ["kv_both"], ["kv_both"] * 2, ["kv_producer", "kv_consumer"]),
    stages=(1, 1, 1, 2, 3),
    flat_reader=(False, True),  # the second engine has one stage, and `prefill_pp_size`
    warm=(0, 2, 4, 6, 8),  # blocks of the common prefix that the pool starts with
    peer=(*[None] * 8, "first", "last"),
)
SETUPS = any_of(
    tp=(1, 1, 2, 2, 4),
    blocks=(1, 1, 1, 3),  # longest requests that fit
    chunk=(64, 8, 13, 20),
    prefix_cache=(False, True),
    overlap=(False, True),
    reserve=(True, False),
)
OPTIONS = any_of(
    save_decode_cache=(False, True),
    discard_partial_chunks=(None, False),
    on_reset=("isolate", "keep"),
    staging_size=("1MB", "1MB", "64KB"),
)
ASKS = any_of(
    kind=KINDS,
    shared=(*range(0, 33, 4), 1, 6, 11, 21, 26, 31),  # tokens that it has in common with others
    own=(1, 0, 2, 3, 4, 5, 8, 9),  # tokens after those
    length=(1, 2, 3, 5, 8, 12),
)
AFTERMATHS = any_of(
    ticks=(0, 0, 1, 2, 3, 5, 8, 13),
    upset=(*[None] * 24, *["abort", "evict", "damage"] * 3, "outage", "stall", "reset", "pause"),
    choice=range(64),
)
WEATHER = any_of(
    faults=[()] * 20 + [*itertools.combinations((*FAULTS, "device"), 2), (*FAULTS, "device")],
    fault_rate=(0.03, 0.1, 0.3),
    turns=(40, 200, 100, 8),
    seed=range(256),
)


@st.composite
def schedules(draw):
    model, fleet = Model(**draw(MODELS)), draw(FLEETS)
    engines = []
    for role in fleet["roles"]:
        setup = draw(SETUPS) | {"role": role, "pp": fleet["stages"], "options": {**draw(OPTIONS)}}
        setup["tp"] = min(setup["tp"], 4 if setup["pp"] == 1 else 2)  # ranks cost time
        if engines and fleet["flat_reader"]:
            setup["pp"], setup["options"]["prefill_pp_size"] = 1, fleet["stages"]
        if fleet["peer"] and not model.recurrent:
            setup["peer"] = fleet["peer"]
        engines.append(within_vllm(model, setup))
    events = [("warm", 0, 4 * fleet["warm"] + 1)] if fleet["warm"] else []
    for ask, then in draw(st.lists(st.tuples(ASKS, AFTERMATHS), min_size=4, max_size=12)):
        events.append(("ask", then["ticks"], *ask.values(), then["choice"]))
        if then["upset"]:
            events.append((then["upset"], then["choice"] % 3, then["choice"]))
    return Schedule(model, engines, events, **draw(WEATHER))


def within_vllm(model, setup):
    """Keeps to what vLLM serves right by itself."""
    groups = 1 if model.shape in ("gqa", "mla") else 3 if model.speculation == "mtp" else 2
    setup["blocks"] *= groups * (host.MAX_TOKENS // model.block + 2)
    if model.speculation and setup["pp"] > 1:  # else drafts come before the tokens they follow
        setup["overlap"] = True
    if host.OLD and setup["pp"] > 2:  # it repeats a token that is in flight at a preemption
        setup["blocks"] *= 24
    return setup


def tokens(seed, count):
    return tuple(state >> 8 & 255 for state in extend(seed, [1] * count))


class Player:
    def __init__(self, world, schedule):
        self.world, self.schedule, self.store = world, schedule, world.store
        self.engines = [world.start(schedule.model, **setup) for setup in schedule.engines]
        self.asked = []  # each request's engine and reply
        self.prefills = []  # with the request that goes to the decoder afterwards
        self.down_until = self.stalled_until = 0.0
        self.shared = True  # whether the engines can still share
        world.store.fault, world.after_step = self._fault, self._route
        world.device_fails = lambda: self._draw_fault() == "device"

    def _draw_fault(self):
        random, faults = self.world.random, self.schedule.faults
        return faults and random.random() < self.schedule.fault_rate and random.choice(faults)

    def _fault(self, operation, keys, rank):
        loop = self.world.loop
        if loop.now < self.down_until:
            return "fail"
        if loop.now < self.stalled_until and operation == "put":
            return lambda: loop.now >= self.stalled_until
        # Every request starts with a lookup, so a fault in each would hide all later ones.
        return (operation != "exists" or loop.random.random() < 0.2) and self._draw_fault()

    def _send(self, engine, ask):
        self.asked.append((engine, reply := engine.add(ask)))
        return reply

    def _route(self):
        for reply, ask in [pair for pair in self.prefills if pair[0].ended]:
            self.prefills.remove((reply, ask))
            if reply.ended == "answered":
                private = ask.params if self.engines[1].setup.peer else None  # else it is passed on
                self._send(self.engines[1], replace(ask, params=reply.params | (private or {})))

    def warm(self, length):
        faults, self.store.fault = self.store.fault, lambda *_: None
        turns, self.world.turns = self.world.turns, None
        self.world.serve(self.engines[0], Ask(tokens(0, length)))
        self.engines[0].scheduler.reset_prefix_cache()
        self.store.fault, self.world.turns = faults, turns

    def ask(self, kind, shared, own, length, choice):
        prompt = tokens(0, shared) + tokens(1 + choice % 3, own) or (1,)
        ask = Ask(prompt, length, stops=choice % 2 == 1, seed=choice // 32)
        if kind == "next turn" and self.asked:
            last = self.asked[-1 - choice % len(self.asked)][1].ask
            prompt = last.prompt + last.answer()[: last.length] + tokens(choice, own)
            ask = replace(last, prompt=prompt[:LONGEST_PROMPT], length=length, params=None)
        name, size = "ab"[choice // 3 % 2], min(3, (len(ask.prompt) + 1) // 2)
        ask = replace(
            ask,
            **{
                "salt": {"salt": name},
                "lora": {"lora": f"adapter {name}"},
                "image": {"image": (f"{name}{size:063}", len(ask.prompt) // 2, size)},
                "logprobs": {"prompt_logprobs": True},
                "private": {"params": {"kvpool_store": False}},
            }.get(kind, {}),
        )
        first = self.engines[0]
        if first.setup.role == "kv_producer":
            prefill = replace(ask, length=1, stops=False, params=PREFILL | (ask.params or {}))
            self.prefills.append((self._send(first, prefill), ask))
            return
        if first.setup.peer and choice % 5 < 2:
            way = "breaks" if choice % 5 and len(first.groups) == 1 else "loads"
            ask = replace(ask, params={"peer": way} | (ask.params or {}))
        self._send(self.engines[choice // 7 % len(self.engines)], ask)

    def abort(self, choice):
        live = [(engine, reply) for engine, reply in self.asked if not reply.ended]
        if live:
            engine, reply = live[-1 - choice % len(live)]
            engine.abort(reply)

    def _some_keys(self, choice):
        keys = list(self.store.sizes)
        return self.world.random.sample(keys, min(len(keys), 1 + choice % 8))

    def evict(self, choice):
        self.store.evict(*self._some_keys(choice))

    def damage(self, choice):
        keys = self._some_keys(choice)
        for key, other in zip(keys, keys[::-1], strict=True):
            value = self.store.read(key)
            value[-1 - choice * 37 % len(value)] ^= 1
            self.store.replace(key, (value, value[:-4], self.store.read(other))[choice % 3])

    def outage(self, choice):
        self.down_until = self.world.loop.now + 0.002 * (1 + choice)

    def stall(self, choice):
        self.stalled_until = self.world.loop.now + 0.1 * (1 + choice)

    def reset(self, choice):
        """`reset_prefix_cache` at any moment, with the same weights."""
        engine = self.engines[choice % len(self.engines)]
        engine.scheduler.reset_prefix_cache(reset_connector=True)
        self.shared &= engine.setup.options["on_reset"] == "keep"

    def pause(self, choice):
        """As vLLM pauses, in one of its three modes; then new weights, where that is allowed."""
        engine, mode = self.engines[choice % len(self.engines)], choice // 2 % 3
        self.world.after_step = lambda: None
        if mode == 0:
            for reply in engine.replies.values():
                engine.abort(reply)
        engine.scheduler.set_pause_state(PauseState(max(mode, 1)))
        self.world.until(lambda: not engine.busy)
        if not (engine.setup.peer and engine.parked()):  # vLLM refuses, under the peer's load
            assert engine.scheduler.reset_prefix_cache(True, reset_connector=True)
            if engine.setup.options["on_reset"] == "isolate":
                engine.retrain()
                self.shared = False
        engine.scheduler.set_pause_state(PauseState.UNPAUSED)
        self.world.after_step = self._route

    def check_hits_return(self):
        """Whatever came before, a healthy store serves hits within 30 s."""
        world, writer, reader = self.world, self.engines[0], self.engines[-1]
        world.store.fault, world.device_fails = lambda *_: None, lambda: False
        world.turns = None
        world.sleep(45)  # a hung call may take 15 s more
        pinned = self.schedule.model.recurrent and writer.setup.tp != reader.setup.tp
        if not self.shared or pinned or (reader.setup.peer and reader.setup.role != "kv_both"):
            reader = writer
        ask = Ask(tokens(99, 17))
        world.serve(writer, ask)
        assert reader.scheduler.reset_prefix_cache()
        assert world.serve(reader, ask).cached >= 8, "no hit on a healthy store"


def play(schedule):
    """Raises if an invariant breaks. Counts what happened, to show what was covered."""
    with World(schedule.seed, schedule.turns) as world:
        player = Player(world, schedule)
        for name, ticks, *arguments in schedule.events:
            getattr(player, name)(*arguments)
            world.progress()
            world.tick(ticks)
        world.settle()
        seen = _tally(player)
        if schedule.engines[0]["role"] and schedule.seed % 4 == 0:
            player.check_hits_return()
    return seen


def explore(count, seed, *, shrink=True, each=play):
    """Plays `count` schedules. Hypothesis raises the first failure, with a schedule for it."""
    seen = Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(schedules())
    def run(schedule):
        seen.update(each(schedule))

    gc.freeze()  # or each full collection walks all of vLLM
    # Else six in seven schedules are near copies of the one before.
    with mock.patch.object(ConjectureRunner, "generate_mutations_from"):
        run()
    gc.unfreeze()
    return seen


def _tally(player):
    seen = Counter(schedules=1, objects=player.store.puts.total())
    for _, reply in player.asked:
        seen[reply.ended] += 1
        seen["preemptions"] += reply.request.num_preemptions
        seen["loaded by the peer"] += reply.by_peer
    for engine in player.engines:
        seen[f"loads, {engine.model.shape}"] += len(engine.metrics["loaded_tokens"])
        for series, values in engine.metrics.items():
            if series.startswith(("failed_loads", "dropped_saves", "handoff", "checksum")):
                seen[series] += len(values)
    return seen
