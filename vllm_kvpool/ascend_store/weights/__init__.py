"""Which weights an engine runs, and when they change. docs/upgrades.md has the operator's view.

On the scheduler side:
hooks.py     hears of the calls after which the weights may be different
checks.py    asks the ranks which weights they have now
versions.py  decides, by `on_reset`, which keys the engine uses and what it may save

On each rank:
rank.py      answers those checks
live.py      digests the tensors that the model computes with
peers.py     adds the answers of the data-parallel engines whose experts this one uses
"""
