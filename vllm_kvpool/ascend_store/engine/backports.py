from vllm_kvpool.ascend_store.engine.patches import backport_hooks  # noqa: F401
