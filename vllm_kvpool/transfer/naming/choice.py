"""The `Naming` of one lookup or job."""

from collections.abc import Sequence

from vllm_kvpool.format.keys import OlderPrefix
from vllm_kvpool.transfer.guarded import GuardedStore
from vllm_kvpool.transfer.naming.migrating import MigratingNaming
from vllm_kvpool.transfer.naming.usual import Naming
from vllm_kvpool.transfer.retention.erasure import find_erasure


def choose_naming(
    store: GuardedStore,
    prefix: str,
    salt_tag: str,
    older: Sequence[OlderPrefix],
    deadline: float | None = None,
) -> Naming | None:
    """From a request's `pool_prefix`. Only an engine with `migrate_from` has `older` ones.

    For a salt it asks the store about erasures, and gives None unless every tier answers. One
    that does not may have a mark for the objects in the others.
    """
    erasure = find_erasure(store, salt_tag, deadline)
    if not erasure.is_certain:
        return None
    if older and not erasure.erased_ms:  # release 0.1.0's objects all precede any mark
        return MigratingNaming(store, prefix, erasure, older)
    return Naming(store, prefix, erasure)
