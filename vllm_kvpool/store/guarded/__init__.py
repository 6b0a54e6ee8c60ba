"""Keeps a sick store, or a sick key, from costing more than hits.

store.py       makes each call, and judges how it ended
breaker.py     keeps calls away from a sick store
failures.py    counts the calls that fail
blame.py       decides which keys are at fault for a read that fails
unreadable.py  hides the keys that the store lists and could not deliver
probe.py       the test that tells a sick store from a sick key
"""
