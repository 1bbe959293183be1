"""Counts a batch's tokens, and the padding among them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsInt

from ..results.errors import SettingError
from .counting import shape_of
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
    """None if there is none."""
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
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_sequence or str(attribute(value, "dtype")) == "object"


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
    """Whether each position is attended to. A mask of floats may be additive, with 0 for those."""
    kept = mask == mask.max() if "float" in str(mask.dtype) else mask != 0
    shape = kept.shape
    return kept.reshape(shape[0], -1, shape[-1]).any(1) if len(shape) > 2 else kept


def _attended(mask: Any) -> tuple[Any, int]:
    """The positions that are attended to, and all of them."""
    if isinstance(mask, numbers.Number):
        return int(bool(mask)), 1
    if isinstance(mask, list) and mask and isinstance(mask[0], numbers.Number):
        return len(mask) - mask.count(0), len(mask)
    if _is_ragged(mask):
        rows = [*map(_attended, mask)]
        return sum(real for real, _ in rows), sum(size for _, size in rows)
    if not (size := _size(mask)) or not hasattr(mask, "max"):
        return (size and (mask != 0).numpy().sum()), size  # TensorFlow's
    kept = _kept(mask)
    return kept.sum(), _size(kept)


def _are_lengths(value: Any, samples: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == samples and isinstance(value[0], numbers.Number)
    return shape_of(value) == (samples,) and not _is_ragged(value)


def holds_tokens(batch: object) -> bool:
    """In the usual field."""
    try:
        return _size(field_of(batch, USUAL_FIELD)) > 0
    except SettingError:
        return False


class TokenCounter:
    def __init__(self, field: TokenField) -> None:
        self._field, self._running = field, Track()
        self._running.add(0, 0)
        self._samples = self._tokens = self._masked = self._unmasked = 0
        self._pending: list[tuple[int, Any, Any]] = []
        """Sums on a GPU, which reading at once would wait for."""

    def add(self, batch: Any, samples: int) -> SupportsInt:
        """Return the positions that a model computes on, padding included.

        They may lie on a GPU, for which `int` would wait.
        """
        if not samples:
            return 0
        value, mask = self._value(batch), field_of(batch, _MASK)
        real, slots = (0, 0) if mask is None else _attended(mask)
        positions: SupportsInt
        if callable(self._field) and _are_lengths(value, samples):
            value = value.sum() if hasattr(value, "sum") else sum(value)
        if callable(self._field) and (isinstance(value, numbers.Number) or shape_of(value) == ()):
            tokens = value
            positions = slots or value
        else:
            positions = _size(value)
            tokens = real if slots == positions else positions
        self._samples, self._masked = self._samples + samples, self._masked + slots
        self._pending.append((self._samples, tokens, real))
        if len(self._pending) >= MOST_PENDING:
            self._settle()
        return positions

    def _value(self, batch: Any) -> Any:
        field = self._field
        value = field(batch) if callable(field) else field_of(batch, field)
        if value is None:
            has = (
                f", which has {', '.join(map(str, batch.keys()))}" if hasattr(batch, "keys") else ""
            )
            raise SettingError(
                f"found no {'tokens' if callable(field) else repr(field)} in a batch of type "
                f"{type(batch).__name__}{has}; pass tokens=, a field or a function of the batch"
            )
        return value

    def _settle(self) -> None:
        pending, self._pending = self._pending, []
        for samples, tokens, real in pending:
            self._tokens, self._unmasked = self._tokens + int(tokens), self._unmasked + int(real)
            self._running.add(samples, self._tokens)

    def so_far(self) -> Tokens:
        """Changes nothing, so that any thread may ask."""
        tokens, unmasked, running = self._tokens, self._unmasked, Track()
        running.times, running.values = self._running.times[:], self._running.values[:]
        for samples, more, real in self._pending[:]:
            tokens, unmasked = tokens + int(more), unmasked + int(real)
            running.add(samples, tokens)
        return Tokens(tokens, 1 - unmasked / self._masked if self._masked else None, running)
