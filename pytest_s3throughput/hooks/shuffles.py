"""Notes the shuffle buffers of WebDataset, wherever in a loader they are at work.

Such a buffer reads two samples for each that it delivers, until it is full.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..runtime.roles import Role
from . import agent
from .channel import Slot
from .imports import when_imported

FRAME_ROLE = Role.PASSES_THROUGH

_MODULE = "webdataset.filters"


class Buffer(NamedTuple):
    samples: int


def buffered_samples(notes: Iterable[object]) -> int:
    """Return the samples in one worker's buffers. Each worker and each pass notes the same ones."""
    return sum({note.samples for note in notes if isinstance(note, Buffer)})


def is_shuffle(module: str, function: str) -> bool:
    """Return whether a frame is a buffer's, so that what runs beneath it fills that buffer."""
    return (module, function) == (_MODULE, "_shuffle")


@functools.cache
def install() -> None:
    when_imported(_MODULE, _follow_picks)


def _follow_picks(filters: Any) -> None:
    """Wrap `pick`. A patch of `_shuffle` would miss the pipelines, which hold the original."""
    pick = filters.pick
    last_noted_in: dict[int, int] = {}

    @functools.wraps(pick)
    def noted_pick(*args: Any, **kwargs: Any) -> Any:
        item = pick(*args, **kwargs)
        channel = agent.listening()
        if channel and not _is_shard(item):
            size = sys._getframe(1).f_locals.get("bufsize")  # noqa: SLF001
            epoch = channel.slots[Slot.EPOCH]
            if isinstance(size, int) and last_noted_in.get(size) != epoch:
                last_noted_in[size] = epoch
                agent.send(channel, Buffer(size))
        return item

    filters.pick = noted_pick


def _is_shard(item: object) -> bool:
    return isinstance(item, dict) and "url" in item and "__key__" not in item
