"""`kvpool qualify`: whether the pool is right and fast with one engine command, on this machine.

command.py  the arguments, and what comes before and after the engines
flags.py    the operator's `vllm serve` flags, and which NPUs each engine gets
pool.py     the operator's pool, as each of the run's engines is told of it
lending.py  which engine lends the store memory
trial.py    which engines run, in which order, and what each is asked
engine.py   one of those engines
cases.py    the prompts, and the hit that each must get
verdict.py  whether an answer from the pool is right
timing.py   how fast an engine is
cleanup.py  removes the run's objects
report.py   the table and the JSON
"""

from vllm_kvpool.cli.qualify.command import add_arguments, run

__all__ = ["add_arguments", "run"]
