"""Under which keys a store has one request's objects, and under which it gets new ones.

usual.py      the present keys, and their copies with a time to live
migrating.py  release 0.1.0's keys as well, for `migrate_from`
choice.py     which of the two a lookup or a job gets
"""

from vllm_kvpool.transfer.naming.choice import choose_naming
from vllm_kvpool.transfer.naming.usual import Naming

__all__ = ["Naming", "choose_naming"]
