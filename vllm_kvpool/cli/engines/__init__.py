"""Real engines, for `kvpool demo`, `kvpool qualify`, the tests and the benchmarks.

servers.py  starts and stops them
client.py   talks to them
"""
