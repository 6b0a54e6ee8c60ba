from vllm_kvpool.ascend_store.engine.patches import mend_scheduler  # noqa: F401
