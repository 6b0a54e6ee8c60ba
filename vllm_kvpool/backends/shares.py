"""The option `salt_share`: whose object goes when a store needs room.

A *tenant* is one salt, or all requests that have none. Free room is anyone's. After that:

1. An object that nobody has used for a day goes first.
2. A tenant that the new object would take past its share gives up its own oldest. If it has none
   to give, or the new object is older still, as the end of a long prompt is, that is not stored.
3. Otherwise the largest tenant that is past its share gives up its oldest.
4. If there is none, the store evicts as it does without the option.

Keys name their tenants, so the store keeps no account. It takes a *census* of a bounded sample of
its objects, and then follows its own changes. The rule must run under the lock with which the store
evicts, or two writers would count on the same room. So file/shares.py applies it to a folder, and
csrc/arena/shares.cpp to an arena.
"""

import re
from typing import Annotated

from vllm_kvpool.schema import NUMBER, Schema, kind

_POOL_KEY = re.compile(r"kvp[0-9]:[0-9a-f]{8}:(?:([0-9a-f]{16})-)?")


class ShareOptions(Schema):
    salt_share: Annotated[
        float | None, kind("a number from 0 to 1, such as 0.25", ge=0, le=1), NUMBER
    ] = None
    """The fraction of a full `file` or `memory` store that [one tenant](tutorials/tenants.md) may
    hold."""


def tenant_of(key: str) -> str | None:
    """The salt's tag, or empty for no salt. None for a mark or a probe, which no share limits."""
    return (match[1] or "") if (match := _POOL_KEY.match(key)) else None
