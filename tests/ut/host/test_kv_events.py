"""The hashes by which KV events name a group's blocks."""

from types import SimpleNamespace

import pytest
from vllm.v1.core.block_pool import BlockPool

from vllm_kvpool.host.facts import CacheGroup
from vllm_kvpool.host.kv_events import event_hashes


@pytest.mark.parametrize(("block_size", "named"), [(128, [0, 1]), (32, []), (192, [])])
def test_only_blocks_that_vllm_hashes_have_events(block_size, named):
    """Without prefix caching, a hybrid engine may hash only where all its groups' blocks end."""
    cache = SimpleNamespace(block_pool=BlockPool(2, False, 128))
    request = SimpleNamespace(block_hashes=[b"a" * 32, b"b" * 32])
    group = CacheGroup(0, block_size, recurrent=False, specs={})
    assert list(event_hashes(cache, request, group, range(8), end_token=256)) == named
