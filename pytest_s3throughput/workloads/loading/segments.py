"""Shared memory for batches, used again once the training process has let go of it.

A fresh segment for each batch costs a page fault for every 4 KB: a tenth of decoding's time. A
segment's last byte says whether it is in use. The worker sets it, and the receiver clears it when
the batch and all its views are gone.
"""

from __future__ import annotations

import math
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ...model.errors import PipelineError

_MOST_KEPT = 8
_forks = 0


def _note_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_note_fork)


def new_shared(size: int) -> torch.Tensor:
    try:  # as default_collate does: what is made in shared memory need not be copied there
        storage = torch.UntypedStorage._new_shared(size)  # noqa: SLF001
    except RuntimeError as error:
        raise PipelineError(f"a worker could not allocate a batch: {error}") from None
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass(frozen=True)
class Lease:
    """Arrives in another process as a plain tensor."""

    segment: torch.Tensor
    shape: tuple[int, ...]

    @property
    def tensor(self) -> torch.Tensor:
        return self.segment[: math.prod(self.shape)].view(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.segment, self.shape)


class SegmentPool:
    """One worker's."""

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []

    def lease(self, shape: tuple[int, ...]) -> Lease:
        size = math.prod(shape) + 1
        self._kept = [one for one in self._kept if len(one) >= size]
        segment = next((one for one in self._kept if not one[-1]), None)
        if segment is None:
            segment = new_shared(size)
            if len(self._kept) < _MOST_KEPT:
                self._kept.append(segment)
        segment[-1] = 1
        return Lease(segment, shape)


def _receive(segment: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    whole = segment.numpy()
    pixels = whole[: math.prod(shape)].reshape(shape)
    # The tensor's storage keeps this array, for as long as any view of it lives.
    weakref.finalize(pixels, _release, whole, _forks).atexit = False
    return torch.from_numpy(pixels)


def _release(whole: Any, forks: int) -> None:
    if forks == _forks:  # or the other side of the fork may still hold the batch
        whole[-1] = 0
