"""Ranks on real stores, which look up, load and save as a worker has them do."""

import io
import json
import time
from contextlib import ExitStack, contextmanager, redirect_stdout

import torch

from testkit.commands import pool as pool_arguments
from testkit.servers import Arena
from testkit.stores import faulty, lookups
from vllm_kvpool.ascend_store.messages import BandShards, GroupQuery
from vllm_kvpool.backends import Context
from vllm_kvpool.cli.main import main
from vllm_kvpool.format import keys
from vllm_kvpool.format.keys import KeyPrefix
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.store.jobs import LoadJob, SaveJob
from vllm_kvpool.store.notes import Notes
from vllm_kvpool.store.open import open_backend
from vllm_kvpool.store.retention.terms import Retention

CAPACITY_BYTES = 1 << 20
BLOCK_BYTES = 2 * 3072  # of its two objects
HOUR_MS = 3_600_000


def in_an_hour():
    return wall_ms() + HOUR_MS


class Prompt:
    """A request that arrives now. Equal names have equal tokens and KV."""

    def __init__(self, name, num_blocks=4, *, salt="", namespace="", fingerprint="f", **retention):
        self.block_ids = list(range(1, num_blocks + 1))
        self.kv = torch.rand(
            num_blocks, faulty.BLOCK, 2, 32, generator=torch.Generator().manual_seed(name)
        )
        self.job = faulty.job(self.block_ids, salt=f"{name} {salt}".encode())
        self.retention = Retention(salt and keys.salt_tag(salt), arrived_ms=wall_ms(), **retention)
        self.prefix = keys.pool_prefix(namespace, fingerprint)
        self.arrived_ns = time.time_ns()

    def as_job(self, kind, **fields):
        job = self.job
        return kind(
            1, job.groups, job.end_token, self.arrived_ns, retention=self.retention, **fields
        )


class Rank(faulty.Rank):
    def start_save(self, prompt):
        self.kv[prompt.block_ids] = prompt.kv
        self.transfers.save(prompt.as_job(SaveJob), KeyPrefix(prompt.prefix), self.device.fence())

    def result(self):
        return self.transfers.results.get(timeout=60)

    def save(self, prompt):
        self.start_save(prompt)
        return self.result()

    def look_up(self, prompt, older=(), min_life_s=0.0, **how):
        (blocks,) = prompt.job.groups
        query = GroupQuery(0, [BandShards(0, 2)], faulty.BLOCK, blocks.indexes, blocks.hashes, True)
        retention = prompt.retention._replace(min_life_s=min_life_s)
        return lookups.look_up(
            self.store, KeyPrefix(prompt.prefix, older), [query], retention, **how
        )

    def load(self, prompt, has_other_keys=True):
        self.kv.zero_()
        job = prompt.as_job(LoadJob, request_id="r", notes=Notes(has_other_keys=has_other_keys))
        self.transfers.load(job, KeyPrefix(prompt.prefix), self.device.fence())
        return self.result()

    def hits(self, prompt):
        """Whether a lookup finds all of the prompt. Then its load must give the right KV."""
        found = self.look_up(prompt)
        assert found.failure is None
        if found.present != [b"\1" * len(prompt.block_ids)]:
            return False
        assert self.load(prompt, found.notes.has_other_keys).failure is None
        assert torch.equal(self.kv[prompt.block_ids], prompt.kv)
        return True


class Pool(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.names = options["backend"]

    @classmethod
    @contextmanager
    def on(cls, names, folder, capacity=CAPACITY_BYTES):
        """With that capacity in each of these stores. `file` uses the folder."""
        with ExitStack() as stack:
            options = {"backend": list(names)}
            if "file" in names:
                options |= {"fs_storage_path": str(folder), "fs_capacity": capacity}
            if "memory" in names:
                options = stack.enter_context(Arena(capacity)).options | options
            yield stack.enter_context(cls(options))

    def backend(self, *names, timeout_s=30):
        return open_backend(names or self.names, Context(self.options, timeout_s, timeout_s))

    def rank(self, backend=None):
        rank = Rank(backend or self.backend())
        self.callback(rank.store.close)
        self.callback(rank.transfers.close)
        return rank

    def keys(self):
        """Those of KV, in any tier."""
        found = set()
        for name in self.names:
            backend = self.backend(name)
            backend.connect()
            found.update(entry.key for each in keys.PREFIXES for entry in backend.entries(each))
            backend.close()
        return found

    def kvpool(self, *arguments, code=0):
        """Each store's report."""
        with redirect_stdout(io.StringIO()) as output:
            assert main([*arguments, "--json", *pool_arguments(**self.options)]) == code
        return json.loads(output.getvalue())["stores"]
