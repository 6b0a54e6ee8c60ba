"""Asks a store as the first worker does. It imports vLLM, which the NFS guest cannot map."""

from vllm_kvpool.ascend_store.messages import Query
from vllm_kvpool.ascend_store.worker import answers
from vllm_kvpool.format.keys import KeyPrefix, KeySpace
from vllm_kvpool.store.retention.terms import Retention


def look_up(store, prefix, groups, retention=Retention(), is_exact=False):  # noqa: B008
    prefix = KeyPrefix(prefix) if isinstance(prefix, str) else prefix
    query = Query(0, KeySpace(), None, groups, retention)
    return answers.look_up(store, prefix, query, is_exact=is_exact)
