"""The checks need vllm-ascend, so a run of all tests leaves them to a subprocess."""

collect_ignore = ["checks"]
