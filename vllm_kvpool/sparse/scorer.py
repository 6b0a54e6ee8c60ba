"""Chooses the middle blocks to which a query gives the most attention.

A layer multiplies the step's query by the prompt's cached keys, takes a softmax for each head, and
sums over the heads and over each block's tokens. So each layer and TP rank has a choice of its own,
which its heads share. There is no index to build, and a pool hit needs no extra work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_kvpool.settings.sparse import Middle
from vllm_kvpool.sizes import cdiv
from vllm_kvpool.sparse.kernel import Kernel

# The most keys that one operation reads. vLLM has set aside no memory for copies of them.
MAX_PIECE_BYTES = 32 << 20


class Chooser(NamedTuple):
    """A request that chooses its blocks in this step."""

    row: int  # in the batch
    num_prompt_tokens: int
    middle: Middle


class Scorer:
    """Scores all of a step's choosers together, so that a layer's operations stay few.

    The indexes are the same in every layer, and are made once. They refer to a grid that has a
    line for each chooser, and a column for each block of the longest prompt.
    """

    def __init__(
        self, choosers: Sequence[Chooser], kernel: Kernel, metadata: Any, block_size: int
    ) -> None:
        table = getattr(metadata, kernel.table_field)
        device = table.device
        nums_blocks = [cdiv(chooser.num_prompt_tokens, block_size) for chooser in choosers]
        self._block_size = block_size
        self._grid_shape = len(choosers), max(nums_blocks)
        self._max_kept = max(chooser.middle.num_kept for chooser in choosers)

        facts = [(c.row, c.num_prompt_tokens, c.middle.start, c.middle.stop) for c in choosers]
        rows, prompt_ends, starts, stops = kernel.upload(facts, device).unbind(1)
        all_columns = torch.arange(max(nums_blocks), device=device)
        self._is_outside_middle = (all_columns < starts[:, None]) | (all_columns >= stops[:, None])

        # From here on, one entry for each block of each prompt.
        self._cells = kernel.upload(_first_cells(nums_blocks), device)
        lines, columns = self._cells // max(nums_blocks), self._cells % max(nums_blocks)
        self._block_ids = table[rows[lines], columns].long()
        self._query_tokens = metadata.query_start_loc[rows[lines]].long()
        num_tokens = prompt_ends[lines] - columns * block_size
        self._is_past_prompt = torch.arange(block_size, device=device) >= num_tokens[:, None, None]

        nums_kept = [chooser.middle.num_kept for chooser in choosers]
        self._kept_ranks = kernel.upload(_first_cells(nums_kept), device)

    def choose(self, kernel: Kernel, impl: Any, query: torch.Tensor, cache: Any) -> torch.Tensor:
        """In one layer, the indexes of the blocks to keep: all of one chooser's, then the next."""
        log_masses = self._log_masses(kernel, impl, query, cache)
        num_lines, num_columns = self._grid_shape
        grid = log_masses.new_full((num_lines * num_columns, impl.num_heads), -torch.inf)
        grid.index_copy_(0, self._cells, log_masses)
        # Each head has one unit of attention to give to its prompt's blocks.
        shares = grid.view(num_lines, num_columns, -1).softmax(1).sum(2)
        # Were NaN to win outside the middle, the block table would get a column that is not in use.
        shares = shares.nan_to_num(0).masked_fill(self._is_outside_middle, -1)
        return shares.topk(self._max_kept).indices.flatten().index_select(0, self._kept_ranks)

    def _log_masses(
        self, kernel: Kernel, impl: Any, query: torch.Tensor, cache: Any
    ) -> torch.Tensor:
        """For each block and query head, the log of the sum of exp(logit) over its tokens."""
        block_bytes = self._block_size * impl.num_kv_heads * impl.head_size * query.element_size()
        piece_size = max(1, MAX_PIECE_BYTES // block_bytes)
        pieces = []
        for start in range(0, len(self._block_ids), piece_size):
            piece = slice(start, start + piece_size)
            queries = query.index_select(0, self._query_tokens[piece]) * impl.scale
            logits = kernel.logits(cache, self._block_ids[piece], queries).float()
            pieces.append(logits.masked_fill_(self._is_past_prompt[piece], -torch.inf).logsumexp(2))
        return torch.cat(pieces)


def _first_cells(counts: Sequence[int]) -> list[int]:
    """In a flat grid whose lines are as long as the largest count, so many cells of each line."""
    width = max(counts)
    cells: list[int] = []
    for line, count in enumerate(counts):
        cells += range(line * width, line * width + count)
    return cells
