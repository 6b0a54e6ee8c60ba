"""The `vllm` command, with what a CPU engine lacks here to run DeepSeek-V4.

It must be forked from `testkit.preloaded`, whose engines fork too and so keep these changes.
"""

import collections
import inspect
import os
from unittest import mock

import torch
from vllm.entrypoints.cli.main import main
from vllm.models.deepseek_v4.cpu.cpu_mla import DeepseekV4CPUSparseSWAMetadataBuilder
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla import compressor_utils, indexer, sparse_swa
from vllm.v1.attention.ops import metadata

from tests.e2e.deepseek_v4 import NATIVE_VARIABLE, kernels


def replace_native_kernels():
    for name, function in inspect.getmembers(kernels, inspect.isfunction):
        if not name.startswith("_"):
            setattr(torch.ops._C, name, function)


def replace_triton_kernels():
    """They work out indices, and need a build of Triton for CPUs that PyPI does not have."""
    metadata.compute_token_to_req_indices = _number_requests
    compressor_utils._COMPRESSED_SLOT_MAPPING_KERNEL = _stand_in(_map_compressed_slots)
    indexer._BUILD_PREFILL_CHUNK_METADATA_KERNEL = _stand_in(_bound_visible_rows)
    # The CPU's attention does not read what these two write.
    sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL = _stand_in(lambda *_, **__: None)
    sparse_swa._COMPUTE_PREFILL_METADATA_KERNEL = _stand_in(lambda *_, **__: None)


def fix_missing_tile_plans():
    """vLLM 0.32.0 asks its CPU code for plans that it lacks, and dies on the first request."""
    no_plans = collections.defaultdict(lambda: None)
    DeepseekV4CPUSparseSWAMetadataBuilder.build_tile_scheduler = lambda *_: no_plans


def allow_chunked_prefill():
    """And prefix caching. vLLM turns both off for this model on a processor with no AMX."""
    update = CpuPlatform.check_and_update_config

    def update_as_with_amx(vllm_config):
        with mock.patch("torch.cpu._is_amx_tile_supported", return_value=True):
            update(vllm_config)

    CpuPlatform.check_and_update_config = staticmethod(update_as_with_amx)


def _stand_in(function):
    function.register_warmup = lambda **_: None
    return function


def _number_requests(query_starts, out, *_):
    requests = torch.repeat_interleave(query_starts.diff())
    out[: len(requests)] = requests
    return out[: len(requests)]


def _requests_and_positions(query_starts, lengths):
    """Of each token in the step."""
    requests = torch.repeat_interleave(query_starts.diff().long())
    return requests, (lengths - query_starts[1:])[requests] + torch.arange(len(requests))


def _map_compressed_slots(out, slots, query_starts, lengths, block_tables, rows, ratio, *_dcp):
    requests, positions = _requests_and_positions(query_starts, lengths)
    row = positions // ratio
    completes_row = ((positions + 1) % ratio == 0) & (slots[: len(row)] >= 0)
    out[: len(row)] = (block_tables[requests, row // rows] * rows + row % rows).where(
        completes_row, -1
    )


def _bound_visible_rows(
    query_starts, lengths, _, row_starts, __, starts_out, ends_out, first, end, *_dcp, **constants
):
    requests, positions = _requests_and_positions(query_starts, lengths)
    starts_out[:] = row_starts[requests[first:end]]
    ends_out[:] = starts_out + (positions[first:end] + 1) // constants["COMPRESS_RATIO"]


if __name__ == "__main__":
    if not os.environ.get(NATIVE_VARIABLE):
        replace_native_kernels()
    replace_triton_kernels()
    fix_missing_tile_plans()
    allow_chunked_prefill()
    main()
