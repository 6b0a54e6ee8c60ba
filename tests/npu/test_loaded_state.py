"""A request goes on from recurrent state that was loaded before the step that first runs it.

The release's own code picks the block that the first step copies the state from.
"""

import itertools
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch

from testkit.hosts.selected import SELECTED, between
from testkit.npu import release_layouts
from testkit.npu.mock_npu import mock_npu
from testkit.npu.npu_layouts import PAGE, host_functions
from testkit.npu.npu_rank import Rank
from testkit.npu.release_layouts import V1, V2
from vllm_kvpool.sizes import cdiv

BLOCK = 3 * PAGE
LOADED = 2 * BLOCK  # tokens
STATE = 1  # the number of the recurrent group


def first_copy_on_v1(release, num_scheduled, num_drafts):
    """The columns of the block table that the state is copied from and to, and its offset."""
    copies = []
    host = host_functions(
        release,
        "patch/worker/patch_mamba_utils.py",
        "preprocess_mamba",
        itertools=itertools,
        cdiv=cdiv,
        mamba_utils=Fields(collect_mamba_copy_meta=lambda *args: copies.append(args[4:7])),
        _reset_layerwise_copy_meta=lambda _: None,
        _can_launch_triton_batch_memcpy=lambda: False,
    )
    step = Fields(
        finished_req_ids=set(),
        preempted_req_ids=set(),
        scheduled_cached_reqs=Fields(resumed_req_ids=set()),
        num_scheduled_tokens={"loaded": num_scheduled},
    )
    spec = Fields(block_size=BLOCK, num_speculative_blocks=num_drafts)
    host.preprocess_mamba(
        step,
        kv_cache_config=None,
        cache_config=None,
        mamba_state_idx={},
        input_batch=Fields(req_ids=["loaded"], num_accepted_tokens_cpu=[1]),
        requests={"loaded": Fields(num_computed_tokens=LOADED)},
        forward_context=None,
        mamba_state_copy_funcs=None,
        copy_bufs=Fields(mamba_group_ids=[STATE], mamba_spec=spec),
    )
    (copy,) = copies
    return copy


class Pointer:
    """What a Triton kernel takes a tensor for."""

    def __init__(self, tensor, offsets=0):
        self.tensor, self.offsets = tensor, offsets

    def __add__(self, offsets):
        return Pointer(self.tensor, self.offsets + offsets)

    def load(self, mask, other):
        return np.where(mask, self.tensor.numpy()[self.offsets], other)

    def store(self, values, mask):
        self.tensor.numpy()[self.offsets[mask]] = np.broadcast_to(values, mask.shape)[mask]


TRITON = Fields(
    jit=lambda kernel=None, **_: kernel or (lambda kernel: kernel),
    program_id=lambda axis: 0,
    arange=np.arange,
    maximum=np.maximum,
    load=Pointer.load,
    store=Pointer.store,
)


def first_copy_on_v2(release, num_scheduled, num_drafts):
    """As on v1. The runner's slot still has the values of an earlier request."""
    state_column, num_accepted = torch.tensor([9]), torch.tensor([1 + num_drafts])
    cache = Fields(block_size=BLOCK, mamba_block_size=BLOCK)
    model_state = Fields(
        _mamba_state_idx_gpu=state_column,
        num_accepted_tokens_gpu=num_accepted,
        cache_config=cache,
        prefix_caching=True,
        _align_mode=True,
    )
    host = host_functions(
        release,
        "../vllm/v1/worker/gpu/model_states/mamba_hybrid.py",
        "add_request",
        super=lambda: Fields(add_request=lambda *_: None),
    )
    host.add_request(model_state, 0, Fields(num_computed_tokens=LOADED))

    name = "preprocess_mamba_align_fused_kernel"
    host = host_functions(
        release, "../vllm/v1/worker/mamba_utils.py", name, triton=TRITON, tl=TRITON
    )
    source_column, offset = torch.tensor([-1]), torch.tensor([-1])
    slots, computed, starts = map(torch.tensor, ([0], [LOADED], [0, num_scheduled]))
    tensors = slots, state_column, computed, starts, num_accepted, source_column, offset
    getattr(host, name)(*map(Pointer, tensors), 1, BLOCK_SIZE=1, MAMBA_BLOCK_SIZE=BLOCK)
    return int(source_column), int(state_column), int(offset)


FIRST_COPY = {V1: first_copy_on_v1, V2: first_copy_on_v2}
RUNNERS = [
    (release, runner)
    for release in SELECTED
    for runner in release_layouts.runners(release)
    if runner == V1 or release in between("0.27.1rc1")  # before that, v2 has no recurrent state
]


@pytest.mark.parametrize(("release", "runner"), RUNNERS)
def test_the_first_step_starts_from_the_loaded_state(release, runner, tmp_path):
    def layout(model):
        release_layouts.hybrid(release, runner, model)

    options = {"fs_storage_path": str(tmp_path), "staging_size": "1MB"}
    table = [None, 4, 5, 0]  # a load fills only the block in which its tokens end
    with mock_npu() as npu:
        source, target = Rank(npu, layout, options), Rank(npu, layout, options)
        try:
            assert source.save({STATE: [2]}).failure is None
            # The step that starts a load first zeroes its new blocks, and does not wait for that.
            npu.launch(lambda: [npu.peek(memory).zero_() for memory in target.model.allocations])
            assert target.load({STATE: [table[LOADED // BLOCK - 1]]}).failure is None
            npu.synchronize()
            # The rest of the prompt: one token, one with drafts, part of a block, and two blocks.
            for num_scheduled, num_drafts in [(1, 0), (1, 3), (4, 3), (17, 0), (2 * BLOCK, 3)]:
                column, new_column, offset = FIRST_COPY[runner](release, num_scheduled, num_drafts)
                assert torch.equal(target.block(table[column], STATE), source.block(2, STATE))
                assert (new_column, offset) == ((LOADED + num_scheduled - 1) // BLOCK, 0)
        finally:
            source.worker.close()
            target.worker.close()
