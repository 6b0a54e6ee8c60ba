"""Ends each prefill step of a recurrent model where it leaves a state that can be cached.

In each split, `hits` are the request's local and external tokens. 0.27's balance scheduler passes
one value more.

A load of state needs no patch, on either model runner and with or without MTP. Its request reaches
the runner only after the load has ended, and then looks like a hit in the engine's own cache:

- A load of n tokens fills column (n - 1) // block_size, from which the first step copies the state.
- `requires_mamba_state_copy_after_load` is for a load within that step, so it stays unset.
- The runner queues the zeroing of new blocks before it starts loads, which wait for queued work.
- `has_initial_state` is true whenever tokens are computed, also if the rest runs as a decode.
"""

import inspect
from functools import partial
from typing import Any

from vllm_kvpool.host.facts import Request
from vllm_kvpool.host.patches.installer import Inner


class EndOnBoundary:
    """Makes a step that would pass a boundary end there, so that it leaves a state to save.

    vLLM ends steps on the state's own blocks. Under DCP, only few of those are boundaries.
    """

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment

    def mamba_block_aligned_split(
        self, inner: Inner, request: Request, num_new_tokens: int, *hits: int
    ) -> int:
        start = request.num_computed_tokens + sum(hits[:2])
        end: int = start + inner(request, num_new_tokens, *hits)
        last_token = min(end, request.num_prompt_tokens - 1)
        last_boundary = last_token - last_token % self._alignment
        return (last_boundary if last_boundary > start else end) - start


class DrafterSplit:
    """With EAGLE or MTP, older vLLM lets a step end anywhere in a prompt's last whole block, and
    caches that state as the block's last one. This is the rule of vLLM 0.27."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def mamba_block_aligned_split(
        self, inner: Inner, request: Request, num_new_tokens: int, *hits: int
    ) -> int:
        start = request.num_computed_tokens + sum(hits[:2])
        end: int = start + inner(request, num_new_tokens, *hits)
        if end < max(request.num_prompt_tokens, request.num_tokens - 1):
            end -= end % self._scheduler.cache_config.block_size
        return max(0, end - start)


class ConsumerSplit:
    """Has a consumer end its prefill steps on recurrent blocks' boundaries, as vLLM does.
    Otherwise it caches a state from inside a block as that block's last one."""

    def __init__(self, scheduler: Any) -> None:
        self._vllms_split = partial(
            inspect.unwrap(type(scheduler)._mamba_block_aligned_split), scheduler
        )
        self._is_consumer = scheduler.vllm_config.kv_transfer_config.is_kv_consumer

    def mamba_block_aligned_split(
        self, inner: Inner, request: Request, num_new_tokens: int, *hits: int
    ) -> Any:
        hits = hits[:2]
        num_tokens_left = request.num_tokens - request.num_computed_tokens - sum(hits)
        is_prefill = self._is_consumer and num_new_tokens and num_tokens_left > 1
        return (self._vllms_split if is_prefill else inner)(request, num_new_tokens, *hits)
