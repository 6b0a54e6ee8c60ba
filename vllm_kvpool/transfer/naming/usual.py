"""The present keys of a request's objects, and their copies with a time to live."""

from collections.abc import Iterable, Sequence

from vllm_kvpool.format.keys import tagged_prefix
from vllm_kvpool.transfer.chunks import Chunk
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.jobs import SaveJob
from vllm_kvpool.transfer.retention import expiring
from vllm_kvpool.transfer.retention.erasure import Erasure


class Naming:
    """Serves one lookup or one job. An object's usual key starts with `prefix`.

    A store that lacks that key may have a copy under another, such as one with a time to live.
    """

    num_prefixes = 1  # under which `find_copies` searches

    def __init__(self, store: GuardedStore, pool_prefix: str, erasure: Erasure) -> None:
        self.store = store
        self.erasure = erasure
        self.prefix = tagged_prefix(pool_prefix, erasure.tag)

    @property
    def may_have_copies(self) -> bool:
        return self.store.backend.keeps_expiry

    def find_copies(
        self, stems: Sequence[str], deadline: float | None = None, min_life_s: float = 0.0
    ) -> expiring.Copies | None:
        """The copies of the objects with these usual keys. None if the store did not answer."""
        return expiring.find_copies(self.store, stems, deadline, min_life_s)

    def for_load(self, whole: Chunk, copies: expiring.Copies) -> Iterable[Chunk]:
        """The chunk, with the keys of these copies."""
        return [expiring.renamed(whole, copies.live | copies.expired)]

    def for_save(self, lacking: Chunk, job: SaveJob) -> Iterable[Chunk] | None:
        """The chunk, with the keys to write. None if the store did not answer.

        Blocks that came from the pool are left out, since the request does not own their expiry.
        """
        if loaded_ids := set(job.loaded_block_ids):
            lacking = lacking.keeping(each not in loaded_ids for each in lacking.block_of_objects())
        return [expiring.with_expiry(lacking, job.retention.expires_ms)]

    def on_written(self) -> None:
        """The job's puts have ended."""
