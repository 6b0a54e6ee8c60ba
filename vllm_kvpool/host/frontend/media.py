"""Tells the media that vLLM has hashed from those that a client has named.

A client's name can look like any hash. So each item that vLLM's processor hashes gets a mark, on
its placeholder, which vLLM passes on to the engine request. An item that takes another way, such
as one with a precomputed hash, has no mark.
"""

import contextlib
import re
import uuid
from typing import Any

from vllm_kvpool.host.fingerprint.media import PreprocessingWatch
from vllm_kvpool.host.patches.installer import Inner, install, installed

# The form of a hash of the content, after an adapter's name or vLLM's tag if there is one.
CONTENT_HASH = re.compile(r"(.*:)?[0-9a-f]{64,}", re.DOTALL)
_MARK = "_kvpool_content_hash"
_EXIF_IMAGE_ID = 0x800D
_watches: dict[int, PreprocessingWatch] = {}  # by the id of the model's config, which each holds


class ClaimedHashes:
    """The hashes that clients have given as names.

    vLLM's caches may hold other media under such a hash, and serve them to a request that has the
    real content. Its KV must not spread. The set has a fixed size, so it may contain a hash that
    was never added: one in 17, after a million.

    Each of those caches needs a set. Only an API server sees a request that fills its processor's
    cache and then fails, or is only rendered. Only the scheduler side sees the requests of all API
    servers, which share the engine core's caches.
    """

    _NUM_BITS = 1 << 24

    def __init__(self) -> None:
        self._bits = bytearray(self._NUM_BITS // 8)

    def add(self, name: object) -> None:
        if isinstance(name, str) and CONTENT_HASH.fullmatch(name):
            byte, bit = divmod(hash(name) % self._NUM_BITS, 8)
            self._bits[byte] |= 1 << bit

    def __contains__(self, name: object) -> bool:
        byte, bit = divmod(hash(name) % self._NUM_BITS, 8)
        return bool(self._bits[byte] >> bit & 1)


def is_hashed(feature: Any) -> bool:
    mark = getattr(feature.mm_position, _MARK, None)
    return mark is not None and mark == feature.mm_hash


def mark_hashed_media(renderer: Any, vllm_config: Any) -> None:
    if (processor := getattr(renderer, "mm_processor", None)) is not None:
        _watches[id(vllm_config.model_config)] = PreprocessingWatch(vllm_config)
        # Some releases have two processors of this class.
        if not installed(processor.__class__, "apply"):
            install({"BaseMultiModalProcessor": processor.__class__}, MarkHashedMedia())
    if renderer is not None:
        install({"Renderer": renderer}, MarkEmbeddings())


class MarkEmbeddings:
    """Prompt embeddings bypass the processor. No client can name them, so all are marked."""

    def apply_prompt_embeds_to_engine_input(
        self, inner: Inner, engine_input: Any, *args: Any, **kwargs: Any
    ) -> None:
        inner(engine_input, *args, **kwargs)
        _mark(engine_input, "prompt_embeds")


class MarkHashedMedia:
    """Only the processor sees both the client's names and the hashes that it has made."""

    def __init__(self) -> None:
        self._claimed = ClaimedHashes()

    def apply(self, inner: Inner, processor: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        claimed = self._claimed
        named = _named_items(inputs)
        for name in named.values():  # first, since a request that fails may have filled the cache
            claimed.add(name)
        result = inner(processor, inputs, *args, **kwargs)
        hashes = result["mm_hashes"]
        watch = _watches.get(id(processor.info.ctx.model_config))
        if hashes and (watch is None or watch.files_have_changed()):
            return result
        if any(len(hashes.get(kind, ())) != len(inputs.mm_data_items[kind]) for kind, _ in named):
            return result  # the processor has regrouped the items, so any could be a named one
        for kind, index in named:
            claimed.add(hashes[kind][index])
        for kind, of_kind in hashes.items():
            unsure = {n for n, name in enumerate(of_kind) if (kind, n) in named or name in claimed}
            _mark(result, kind, but=unsure)
        return result


def _named_items(inputs: Any) -> dict[tuple[str, int], object]:
    """Their names, by modality and index. An engine that caches no media numbers them all."""
    named: dict[tuple[str, int], object] = {}
    for kind, items in inputs.mm_data_items.items():
        names = (inputs.mm_uuid_items or {}).get(kind) or [None] * len(items)
        for index, name in enumerate(names):
            if name is not None or (kind == "image" and _has_exif_name(items.get(index))):
                named[kind, index] = name
    return named


def _has_exif_name(image: Any) -> bool:
    """vLLM hashes such an id, which only an offline caller can set, in place of the pixels."""
    with contextlib.suppress(Exception):  # it is no PIL image, or its EXIF is malformed
        return isinstance(image.getexif().get(_EXIF_IMAGE_ID), uuid.UUID)
    return False


def _mark(engine_input: Any, kind: str, but: frozenset[int] | set[int] = frozenset()) -> None:
    places = engine_input["mm_placeholders"].get(kind, ())
    for index, (place, name) in enumerate(zip(places, engine_input["mm_hashes"][kind])):  # noqa: B905
        if index not in but:
            object.__setattr__(place, _MARK, name)  # it is frozen
