"""The option `sparse_decode`, and what it means for a prompt of a given length."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from vllm_kvpool.errors import Mistakes
from vllm_kvpool.schema import NUMBER, Schema, kind, suggestion
from vllm_kvpool.sizes import cdiv

_NumBlocks = Annotated[int, kind("a whole number of blocks, from 0", ge=0), NUMBER]


class Middle(NamedTuple):
    """The blocks of a prompt between its two windows. A decode step attends to only some."""

    start: int
    stop: int
    num_kept: int

    @property
    def num_dropped(self) -> int:
        return self.stop - self.start - self.num_kept


class SparseDecode(Schema):
    """The fields' docstrings are the rows of docs/options.md."""

    first_blocks: _NumBlocks = 1
    """The prompt's first blocks, which are always attended."""
    last_blocks: _NumBlocks = 2
    """Its last blocks, which are always attended."""
    min_blocks: _NumBlocks = 4
    """A prompt with fewer blocks stays dense."""
    keep_ratio: Annotated[float, kind("the share to keep, from 0 to 1", ge=0, le=1), NUMBER] = 0.3
    """The share of other blocks that is kept."""
    stride: Annotated[int, kind("a whole number of steps, from 1", ge=1), NUMBER] = 5
    """Decode steps between choices of blocks."""

    def middle(self, num_prompt_tokens: int, block_size: int) -> Middle | None:
        """None if such a prompt loses no block, and so decodes with dense attention."""
        num_whole_blocks = num_prompt_tokens // block_size
        # A partial block is kept even with no last window, since generated tokens share it.
        stop = min(cdiv(num_prompt_tokens, block_size) - self.last_blocks, num_whole_blocks)
        if num_whole_blocks < self.min_blocks or stop <= self.first_blocks:
            return None
        middle = Middle(self.first_blocks, stop, int((stop - self.first_blocks) * self.keep_ratio))
        return middle if middle.num_dropped else None

    def describe(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in self)
        return f"sparse decoding is on, so long prompts get approximate answers ({fields})"


class _Switched(Schema):
    is_on: Annotated[bool, kind('true, false or an object such as {"keep_ratio": 0.3}')]


def read(name: str, value: object) -> SparseDecode | None:
    if isinstance(value, Mapping):
        return read_fields(name, value, {field: field for field in SparseDecode.model_fields})
    return SparseDecode() if _Switched.read({"is_on": value}, lambda _: name).is_on else None


def read_fields(where: str, given: Mapping[Any, Any], fields: Mapping[str, str]) -> SparseDecode:
    """`fields` says which field each name stands for. Errors use the names that the user wrote."""
    mistakes = Mistakes()
    for name, value in given.items():
        if name not in fields:
            mistakes.add(
                f"{where}.{name}={value!r} is not a setting. {suggestion(name, fields)} "
                f"The settings are {', '.join(fields)}."
            )
    names = {field: f"{where}.{name}" for name, field in fields.items()}
    values = {field: given.get(name) for name, field in fields.items()}
    decode = SparseDecode.read(values, names.__getitem__, mistakes)
    mistakes.raise_any()
    return decode
