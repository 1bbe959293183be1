"""Counts a batch's tokens, and the padding among them."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsInt

from ..results.errors import SettingError
from .fields import is_sequence, shape_of
from .loaders import attribute
from .probes import Track

TokenField = Callable[[Any], object] | str | int
USUAL_FIELD = "input_ids"
_MASK = "attention_mask"
MOST_PENDING = 256
"""Values on a GPU are read once in this many batches, so that the wait for it is negligible."""


class Tokens(NamedTuple):
    total: int
    padding: float | None
    running: Track
    """Tokens so far, by samples so far."""


def field_of(batch: Any, name: str | int) -> Any:
    """Return the batch's field of that name, or None if it has none."""
    if isinstance(name, str) and isinstance(batch, list | tuple) and not hasattr(batch, name):
        rows = [field_of(sample, name) for sample in batch if isinstance(sample, Mapping)]
        return rows if rows and all(row is not None for row in rows) else None
    if isinstance(name, str) and hasattr(batch, "column_names"):  # a table of Arrow's
        return batch[name].to_pylist() if name in batch.column_names else None
    if isinstance(name, str) and not hasattr(batch, "keys"):
        return attribute(batch, name)
    try:
        return batch[name]
    except (LookupError, TypeError):
        return None


def _is_ragged(value: Any) -> bool:
    return is_sequence(value) or str(attribute(value, "dtype")) == "object"


def _size(value: Any) -> int:
    if _is_ragged(value):
        is_flat = not len(value) or isinstance(next(iter(value)), numbers.Number)
        return len(value) if is_flat else sum(map(_size, value))
    if attribute(value, "is_nested") is True:
        return int(value.numel())
    if (shape := shape_of(value)) is None:
        raise SettingError(
            f"tokens= must give token IDs or their number, not {type(value).__name__}"
        )
    return math.prod(shape)


def _kept(mask: Any) -> Any:
    """Return whether each position is attended to."""
    # A mask of floats may be additive, with 0 for those positions and less for the others.
    kept = mask == mask.max() if "float" in str(mask.dtype) else mask != 0
    shape = kept.shape
    return kept.reshape(shape[0], -1, shape[-1]).any(1) if len(shape) > 2 else kept


def _attended(mask: Any) -> tuple[Any, int]:
    """Return the number of positions that are attended to, and of all positions."""
    if isinstance(mask, numbers.Number):
        return int(bool(mask)), 1
    if isinstance(mask, list) and mask and isinstance(mask[0], numbers.Number):
        return len(mask) - mask.count(0), len(mask)
    if _is_ragged(mask):
        rows = [*map(_attended, mask)]
        return sum(real for real, _ in rows), sum(size for _, size in rows)
    size = _size(mask)
    if not size:
        return 0, 0
    if not hasattr(mask, "max"):  # It is a tensor of TensorFlow's.
        return (mask != 0).numpy().sum(), size
    kept = _kept(mask)
    return kept.sum(), _size(kept)


def _are_lengths(value: Any, samples: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == samples and isinstance(value[0], numbers.Number)
    return shape_of(value) == (samples,) and not _is_ragged(value)


def holds_tokens(batch: object) -> bool:
    """Return whether the batch has tokens in the usual field."""
    try:
        return _size(field_of(batch, USUAL_FIELD)) > 0
    except SettingError:
        return False


class TokenCounter:
    """Adds up the tokens of one epoch."""

    def __init__(self, field: TokenField) -> None:
        self._field = field
        self._running = Track()
        self._running.add(0, 0)
        self._samples = 0
        self._tokens = 0
        self._mask_positions = 0
        self._attended = 0
        self._pending: list[tuple[int, Any, Any]] = []
        """The samples so far, and a batch's tokens and attended positions, perhaps on a GPU."""

    def add(self, batch: Any, samples: int) -> SupportsInt:
        """Return the positions that a model computes on, padding included.

        They may lie on a GPU, for which `int` would wait.
        """
        if not samples:
            return 0
        value = self._value(batch)
        mask = field_of(batch, _MASK)
        attended, mask_positions = (0, 0) if mask is None else _attended(mask)
        positions: SupportsInt
        if callable(self._field) and _are_lengths(value, samples):
            value = value.sum() if hasattr(value, "sum") else sum(value)
        if callable(self._field) and (isinstance(value, numbers.Number) or shape_of(value) == ()):
            tokens = value
            positions = mask_positions or value
        else:
            positions = _size(value)
            tokens = attended if mask_positions == positions else positions
        self._samples += samples
        self._mask_positions += mask_positions
        self._pending.append((self._samples, tokens, attended))
        if len(self._pending) >= MOST_PENDING:
            self._settle()
        return positions

    def _value(self, batch: Any) -> Any:
        field = self._field
        value = field(batch) if callable(field) else field_of(batch, field)
        if value is not None:
            return value
        wanted = "tokens" if callable(field) else repr(field)
        text = f"found no {wanted} in a batch of type {type(batch).__name__}"
        if hasattr(batch, "keys"):
            text += f", which has {', '.join(map(str, batch.keys()))}"
        raise SettingError(f"{text}; pass tokens=, a field or a function of the batch")

    def _settle(self) -> None:
        pending = self._pending
        self._pending = []
        for samples, tokens, attended in pending:
            self._tokens += int(tokens)
            self._attended += int(attended)
            self._running.add(samples, self._tokens)

    def so_far(self) -> Tokens:
        """Return the totals. This changes nothing, so that any thread may ask."""
        total = self._tokens
        all_attended = self._attended
        running = copy.deepcopy(self._running)
        for samples, tokens, attended in self._pending[:]:
            total += int(tokens)
            all_attended += int(attended)
            running.add(samples, total)
        padding = 1 - all_attended / self._mask_positions if self._mask_positions else None
        return Tokens(total, padding, running)
