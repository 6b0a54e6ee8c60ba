"""Puts engine commands through the connector's start-up checks, with no NPU and no store.

`python -m tests.hosts.launches FILE` counts those that are accepted. Each goes through the host's
own config, planner and `MultiConnector`, with a small model of its family. No drafter's layers are
built and no request is served, so this shows only that the engine starts.

file.py       reads the launches
verdicts.py   runs them, in one process for each host
engine.py     starts one launch's scheduler and workers, in such a process
flags.py      turns a launch into the host's `EngineArgs`
known.py      the model, for a family of testkit/families
described.py  the model, for any other family and on vllm-ascend 0.23
absent.py     stand-ins for the driver and the other connectors
stores.py     the backends, without their servers
"""
