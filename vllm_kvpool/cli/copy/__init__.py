"""`kvpool copy`: give a store the objects of another pool. The source is only read.

listing.py      which objects a command takes
destination.py  what the store that gets them can keep
erasures.py     keeps what was erased out of it
batches.py      checks and moves one batch
copying.py      the steps for one store
report.py       what became of its objects
"""

from vllm_kvpool.cli.copy.command import add_arguments, run

__all__ = ["add_arguments", "run"]
