"""The simulation on real model families, with one worker for each rank. See `make sim`.

The host builds each family's model, plans its groups and cuts its tensors. Its worker patches must
load for that, so these scenarios run in a process of their own.
"""
