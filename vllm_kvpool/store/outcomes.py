"""What a key's `Outcome` says of the store."""

from vllm_kvpool.backends.outcome import Outcome

LACKING = frozenset((Outcome.ABSENT, Outcome.DAMAGED))  # it has no object that a load could use
ANSWERS = LACKING | {Outcome.OK}  # it works
FAULTS = (Outcome.ABANDONED, Outcome.FAILED, Outcome.FULL)  # all the others, worst first
