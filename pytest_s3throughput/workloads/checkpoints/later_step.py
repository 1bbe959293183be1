"""Stands in for the training step that follows a save: changes a few bits of every tensor.

A save that goes on reading the tensors after it has returned stores these, and a load that hands
back what was in memory has them too.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch

from .state import leaves

_STRIDE = 1 << 20
"""In bytes, so that every part of an upload has a changed bit."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Change(NamedTuple):
    bits: torch.Tensor
    places: tuple[torch.Tensor, ...]
    before: torch.Tensor
    after: torch.Tensor


def _bits(leaf: Any) -> torch.Tensor | None:
    """The same memory as integers, without a word to autograd."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf = torch.from_numpy(leaf)
        if isinstance(leaf, torch.Tensor) and leaf.numel() and 0 not in leaf.stride():
            data = torch.view_as_real(leaf.data) if leaf.is_complex() else leaf.data
            is_plain = not (data.is_meta or data.is_quantized) and data.layout is torch.strided
            return data.view(_INTEGERS[data.element_size()]).unsqueeze(0) if is_plain else None
    return None


class LaterStep:
    def __init__(self, state: object) -> None:
        self._changes: dict[str, _Change] = {}
        for name, leaf in leaves(state):
            if (bits := _bits(leaf)) is not None:
                flat = [*range(0, bits.numel() - 1, _STRIDE // bits.element_size())]
                indices = np.unravel_index([*flat, bits.numel() - 1], bits.shape)
                places = tuple(torch.tensor(one, device=bits.device) for one in indices)
                self._changes[name] = _Change(bits, places, bits[places], bits[places] ^ 1)

    def take(self) -> None:
        """From the last tensor on, which a writer comes to last."""
        with torch.inference_mode():
            for change in reversed(self._changes.values()):
                change.bits[change.places] = change.after

    def undo(self) -> None:
        with torch.inference_mode():
            for change in self._changes.values():
                change.bits[change.places] = change.before

    def shows_in(self, loaded: object) -> dict[str, bool]:
        """The tensors that have its bits, each with whether it is the state's own memory."""
        found = {}
        for name, leaf in leaves(loaded):
            change, bits = self._changes.get(name), _bits(leaf)
            if change and bits is not None and _are_alike(bits, change.bits):
                seen = bits[tuple(one.to(bits.device) for one in change.places)].cpu()
                is_changed = seen == change.after.cpu()
                if is_changed.any() and (is_changed | (seen == change.before.cpu())).all():
                    found[name] = bits.data_ptr() == change.bits.data_ptr()
        return found


def _are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype
