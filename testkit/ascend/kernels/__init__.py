"""A torch reference for each kernel that the tiny models reach.

A reference names the arguments that it understands, so one that it does not is a TypeError. A
kernel with no reference raises too: see standins/absent.py.
"""
