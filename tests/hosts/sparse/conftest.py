"""The checks boot vllm-ascend, so a run of all tests leaves them to subprocesses."""

collect_ignore = ["checks"]
