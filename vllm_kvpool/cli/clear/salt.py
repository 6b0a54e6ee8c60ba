"""Erases one tenant, in every namespace. store/retention/erasure.py is the engines' half."""

from collections.abc import Sequence
from contextlib import suppress

from vllm_kvpool.cli import _marks
from vllm_kvpool.cli._store import CommandStore
from vllm_kvpool.cli.clear.clearing import Clearing
from vllm_kvpool.cli.clear.scopes import Scope, remove_in_one_namespace, take_steps
from vllm_kvpool.format import keys
from vllm_kvpool.runtime import wall_ms
from vllm_kvpool.settings import Settings
from vllm_kvpool.store.retention import marks
from vllm_kvpool.store.retention.erasure import ANY_NAMESPACE, Erasure, salt_prefixes


class Salt(Scope):
    name = "that salt"  # which is never printed

    def __init__(self, salt: str, settings: Settings) -> None:
        self._tag = keys.salt_tag(salt)
        self._namespace = settings.namespace
        self._erased_ms = 0

    def promises_erasure(self, clearing: Clearing) -> bool:
        return True

    def clear(self, clearings: Sequence[Clearing]) -> None:
        # The first removal makes room for the marks, which in a full store would evict others.
        take_steps(clearings, self._remove)
        # Also where that has failed, since a mark keeps engines from reading what is left.
        connected = [clearing for clearing in clearings if clearing.is_connected]
        for tag in (self._tag, marks.ANY_SALT):
            erased_ms = _mark(connected, tag)
            self._erased_ms = self._erased_ms or erased_ms
        take_steps(clearings, self._remove, self._check_the_rest)

    def _prefixes(self, clearing: Clearing) -> Sequence[str]:
        """Found anew for each step, since a request in flight may begin a namespace."""
        store = clearing.store
        if not store.can.list_by_folder:
            return keys.PREFIXES
        return store.call("list", lambda: salt_prefixes(store.backend, [self._tag]))

    def _remove(self, clearing: Clearing) -> None:
        if not clearing.remove_matching(f"{ANY_NAMESPACE}{self._tag}-", self._prefixes(clearing)):
            remove_in_one_namespace(clearing, self._namespace, f"{self._tag}-")

    def _check_the_rest(self, clearing: Clearing) -> None:
        erasure = Erasure(self._tag, self._erased_ms)
        num_untagged = num_left = 0
        try:
            for page in clearing.pages(self._prefixes(clearing)):
                num_untagged += sum(map(keys.may_hide_salt, page))
                num_left += sum(map(erasure.covers, page))
        except NotImplementedError:
            clearing.faults.append(
                f"{clearing.store.name} cannot list its objects, so that salt's may remain, as "
                f"outside the namespace {self._namespace!r}. Only emptying the store makes sure."
            )
            return
        clearing.num_untagged = num_untagged
        if num_left:
            clearing.faults.append(
                f"{clearing.where} still has {num_left:,} objects of that salt, which are in use "
                "or have just been written. Run this again."
            )
        if num_untagged:
            clearing.faults.append(
                f"{clearing.where} has {num_untagged:,} objects of release 0.1.0 whose keys do not "
                "say whether they have that salt. Remove them with `kvpool clear --older`."
            )


def _mark(clearings: Sequence[Clearing], salt_tag: str) -> int:
    """Give each store the same new mark, and return its time."""
    earlier = [_read_mark(clearing.store, salt_tag) for clearing in clearings]
    erased_ms = max(
        wall_ms(), max(earlier, default=0) + 1
    )  # whatever the last command's clock said
    for clearing, earlier_ms in zip(clearings, earlier, strict=True):
        try:
            _marks.replace(clearing.store, salt_tag, earlier_ms, erased_ms)
        except (OSError, NotImplementedError) as error:
            if salt_tag != marks.ANY_SALT or not clearing.faults:  # or it has been said
                cause = str(error) or "this command cannot write there"
                clearing.faults.append(
                    f"{clearing.where} took no mark ({cause}), so engines keep their own copies, "
                    "and the requests that they have can save again. Mend that, or else restart "
                    "the engines, and run this again."
                )
    return erased_ms


def _read_mark(store: CommandStore, salt_tag: str) -> int:
    with suppress(OSError):
        return _marks.read(store, [salt_tag])[0]
    return 0
