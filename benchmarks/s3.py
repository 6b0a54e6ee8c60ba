"""The `s3` backend on a local MinIO, with and without a proxy that adds 30 ms to each request.

Lookups and loads run the worker's own code, with checksums. MinIO keeps its objects in /dev/shm.
"""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from multiprocessing import get_context

import torch

from benchmarks.report import Invalid, Table
from testkit.s3 import Bucket, Minio, Proxies, Proxy, round_trips
from testkit.servers import Arena
from vllm_kvpool.ascend_store.messages import BandShards, GroupQuery, Query
from vllm_kvpool.ascend_store.worker import answers
from vllm_kvpool.ascend_store.worker.data_path import open_transfers
from vllm_kvpool.backends import Outcome
from vllm_kvpool.device.device import Device
from vllm_kvpool.device.layout import ObjectLayout, view_of
from vllm_kvpool.device.sharding import place_rank
from vllm_kvpool.format import keys
from vllm_kvpool.format.header import Labels
from vllm_kvpool.store.jobs import GroupBlocks, LoadJob, SaveJob
from vllm_kvpool.store.open import Store
from vllm_kvpool.store.tiers import Tiers
from vllm_kvpool.telemetry.metrics import Recorder

DELAY_S = 0.03
NEAR, FAR = "no proxy", "behind 30 ms"
PREFIX = keys.pool_prefix("", "0" * 32)
LAYERS, KV_HEADS, HEAD_SIZE = 36, 8, 128  # Qwen3-8B


def s3(smoke: bool) -> Iterator[Table]:
    rounds = 1 if smoke else 5
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        bucket = Bucket(stack.enter_context(Minio(folder))).create()
        proxies = stack.enter_context(Proxies(ctx=get_context("spawn")))
        proxy = proxies.Proxy(bucket.server.port, DELAY_S)
        urls = {NEAR: bucket.server.url, FAR: proxy.url()}
        yield from _lookups(bucket, proxy, 4096 if smoke else 128 << 10, rounds)
        arena = stack.enter_context(Arena("256MB"))
        for block_size, tier in ((128, None), (16, None), (128, arena)):
            yield _loads(bucket, urls, tier, 512 if smoke else 8192, block_size, rounds)


def _lookups(bucket: Bucket, proxy: Proxy, num_tokens: int, rounds: int) -> Iterator[Table]:
    """Blocks of 128 tokens, each with an object of one byte for each KV head."""
    num_blocks = num_tokens // 128
    hashes = _hashes("stored", num_blocks)
    names = [keys.object_key(PREFIX, 0, 0, i, each) for each in hashes for i in range(KV_HEADS)]
    with closing(bucket.backend(600)) as near:
        outcomes = near.put(names, [memoryview(bytearray(1))] * len(names), [0] * len(names))
        _require(set(outcomes) == {Outcome.OK}, near.last_error)

    trips, counts, times = defaultdict(list), defaultdict(list), defaultdict(list)
    with closing(Store(bucket.backend(60, AWS_ENDPOINT_URL=proxy.url()))) as store:
        store.open()

        def look_up(side: str, num_hits: int, is_exact: bool = False) -> None:
            asked = hashes[:num_hits] + _hashes("new", num_blocks - num_hits)
            query = GroupQuery(0, [BandShards(0, KV_HEADS)], 128, [*range(num_blocks)], asked, True)
            proxy.take_requests()
            started = time.perf_counter()
            asked = Query(0, keys.KeySpace(), None, [query])
            answer = answers.look_up(store, keys.KeyPrefix(PREFIX), asked, is_exact=is_exact)
            (present,), failure = answer.present, answer.failure
            times[side].append(1000 * (time.perf_counter() - started))
            _require(not failure and present.rstrip(b"\0") == b"\1" * num_hits, f"lookup: {side}")
            requests = proxy.take_requests()
            trips[side].append(round_trips(requests))
            counts[side].append(len(requests))

        for turn in range(rounds):
            look_up("miss", 0)
            look_up("partial hit", num_blocks * (2 * turn + 1) // (2 * rounds) + turn)
            look_up("whole hit", num_blocks)
        sampled = list(trips)
        look_up("whole hit, asking for every object", num_blocks, is_exact=True)

    title = f"A lookup of {num_tokens:,} tokens in {len(names):,} objects, {FAR}"
    table = Table(title, "round trips in sequence", trips)
    table.check("the most of a sampled lookup", max(max(trips[s]) for s in sampled), at_most=12)
    yield from (table, Table(title, "requests", counts), Table(title, "ms", times))


def _loads(
    bucket: Bucket,
    urls: dict[str, str],
    arena: Arena | None,
    num_tokens: int,
    block_size: int,
    rounds: int,
) -> Table:
    """One rank of eight, and one load at a time. `arena` is a first tier, emptied before each."""
    case = f"blocks of {block_size}" + (", through memory" if arena else "")
    num_blocks = num_tokens // block_size
    kv = torch.empty(2 * LAYERS, num_blocks, block_size, 1, HEAD_SIZE, dtype=torch.bfloat16)
    data = kv.view(-1).view(torch.uint8).numpy().data
    data[:] = saved = os.urandom(len(data))
    views = tuple(view_of(tensor, "thd", num_blocks) for tensor in kv)
    placement = place_rank(KV_HEADS, 8, 0, repack=True)
    layout = ObjectLayout(0, 0, placement, block_size, num_blocks, views)
    blocks = range(num_blocks)
    groups = [GroupBlocks(0, blocks, list(blocks), _hashes(case, num_blocks))]
    device, speeds = Device(), defaultdict(list)

    def run(submit, job, transfers) -> float:
        started = time.perf_counter()
        submit(job, keys.KeyPrefix(PREFIX), device.fence())
        _require(transfers.results.get().failure is None, f"{type(job).__name__} failed")
        return len(data) / 2**20 / (time.perf_counter() - started)

    with ExitStack() as stack:
        sides = {}
        for side, url in urls.items():
            backend = bucket.backend(60, AWS_ENDPOINT_URL=url)
            if arena:
                backend = Tiers(backend.context, [arena.backend(60), backend], device)
            store = stack.enter_context(closing(Store(backend)))
            transfers = open_transfers(store, [layout], device, Recorder(), labels=Labels())
            sides[side] = stack.enter_context(closing(transfers))
        run(sides[NEAR].save, SaveJob(0, groups, num_tokens, 0), sides[NEAR])
        for turn in range(1 + rounds):  # the first opens the connections
            for side, transfers in sides.items():
                kv.zero_()
                if arena:
                    time.sleep(0.2)  # for the last load's promotions
                    with closing(arena.backend()) as tier:
                        tier.clear("")
                job = LoadJob(0, groups, num_tokens, 0, request_id="")
                speed = run(transfers.load, job, transfers)
                _require(bytes(data) == saved, "a load gave other bytes")
                speeds[side] += [speed] if turn else []

    title = f"A load of {len(data) >> 20} MiB, in objects of {len(data) // num_blocks >> 10:,} KiB"
    table = Table(title, "MiB/s", speeds)
    table.ratio(FAR, NEAR, f"{FAR} / {NEAR}, {case}", at_least=0.5)
    return table


def _hashes(name: str, count: int) -> list[keys.BlockHash]:
    return [keys.BlockHash(keys.digest(name, index)) for index in range(count)]


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise Invalid(what)
