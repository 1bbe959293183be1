"""Stands in for the step after a save: a few bits of every tensor change, and counters go up.

A save that goes on reading the state after it has returned stores these, and a load that hands
back what was in memory has them too.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...meter.forks import never_free_in_children
from .state import is_record, is_stateful, leaves

_STRIDE = 1 << 20
"""In bytes, so that every part of an upload has a changed bit."""
_COUNTER = re.compile(r"(?!.*per_)(.*_)?(step|epoch|iter|iteration|step_count|seen|consumed)")
"""Other numbers may be settings, which the load needs."""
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


class _Counter(NamedTuple):
    holder: dict[Any, Any]
    key: str
    before: int


def _counters(
    state: Any, name: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, _Counter]]:
    """By the names that `leaves` gives."""
    if id(state) in above or isinstance(state, torch.Tensor):
        return
    holder = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    parts = state.state_dict() if is_stateful(state) else vars(state) if is_record(state) else state
    parts = dict(enumerate(parts)) if isinstance(parts, list | tuple) else parts
    for key, part in parts.items() if isinstance(parts, dict) else ():
        own = f"{name}.{key}" if name else str(key)
        if not isinstance(part, int) or isinstance(part, bool):
            yield from _counters(part, own, (*above, id(state)))
        elif _COUNTER.fullmatch(str(key)) and holder.get(key) is part:
            yield own, _Counter(holder, key, holder[key])


class LaterStep:
    def __init__(self, state: object) -> None:
        never_free_in_children(self)
        self._changes: dict[str, _Change] = {}
        self.counters = dict(_counters(state))
        for name, leaf in leaves(state):
            if (bits := _bits(leaf)) is not None:
                flat = [*range(0, bits.numel() - 1, _STRIDE // bits.element_size())]
                indices = np.unravel_index([*flat, bits.numel() - 1], bits.shape)
                places = tuple(torch.tensor(one, device=bits.device) for one in indices)
                self._changes[name] = _Change(bits, places, bits[places], bits[places] ^ 1)

    def take(self) -> None:
        """From the last tensor on, which a writer comes to last."""
        for holder, key, before in self.counters.values():
            holder[key] = before + 1
        with torch.inference_mode():
            for change in reversed(self._changes.values()):
                change.bits[change.places] = change.after

    def undo(self) -> None:
        for holder, key, before in self.counters.values():
            holder[key] = before
        with torch.inference_mode():
            for change in self._changes.values():
                change.bits[change.places] = change.before

    def shows_in(self, loaded: object) -> dict[str, bool]:
        """What has its changes, by name, each with whether it is the state's own memory."""
        found = {
            name: theirs.holder is ours.holder
            for name, theirs in _counters(loaded)
            if (ours := self.counters.get(name)) and theirs.before == ours.before + 1
        }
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
