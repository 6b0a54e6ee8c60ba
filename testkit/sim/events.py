"""Reads an engine's KV events as a router does."""

from collections import defaultdict

from msgspec.structs import asdict

PER_BLOCK = ("block_hashes", "extra_keys", "lookahead_token_ids")


def known(events):
    """By medium, the group and hash of each block. The pool must publish each change once."""
    blocks = defaultdict(set)
    for event in events:
        if (kind := type(event).__name__) == "AllBlocksCleared":
            blocks.clear()
            continue
        named, held = {(event.group_idx, each) for each in event.block_hashes}, blocks[event.medium]
        if kind == "BlockStored":
            assert event.medium == "GPU" or not named & held
            held |= named
        else:
            assert event.medium == "GPU" or named <= held
            held -= named
    return blocks


def by_block(events, medium):
    """Every other field of the `BlockStored` events, as if each block had an event of its own."""
    blocks = {}
    for event in events:
        if type(event).__name__ != "BlockStored" or event.medium != medium:
            continue
        fields, size = asdict(event) | {"medium": None}, event.block_size
        parents = [event.parent_block_hash, *event.block_hashes]
        for row, block_hash in enumerate(event.block_hashes):
            own = {name: fields[name][row] for name in PER_BLOCK if fields.get(name)}
            blocks[event.group_idx, block_hash] = fields | own
            chain = {
                "parent_block_hash": parents[row],
                "token_ids": event.token_ids[row * size : (row + 1) * size],
            }
            blocks[event.group_idx, block_hash] |= chain
        if len(event.token_ids) != size * len(event.block_hashes):
            # The engine left out blocks of a window, and did not say which.
            assert medium == "GPU"
            for block_hash in event.block_hashes:
                del blocks[event.group_idx, block_hash]
    return blocks
