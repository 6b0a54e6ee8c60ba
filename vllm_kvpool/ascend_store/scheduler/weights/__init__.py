"""Follows changes of the engine's weights. docs/tutorials/reinforcement-learning.md is the guide.

checks.py  asks the ranks which weights they have now
policy.py  decides, by `on_reset`, which keys the engine uses and what it may save
"""
