"""The amount of data in an epoch, in the user's own unit, and the padding around it.

Tokens are one such unit. All that sets them apart is how their number is read from a batch.
"""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, SupportsInt

from ..results.errors import SettingError
from ..results.metrics import TOKENS
from .fields import is_sequence, shape_of
from .loaders import attribute
from .options import Key, ReadingOptions
from .probes import Track

USUAL_FIELD = "input_ids"
_MASK = "attention_mask"
_UNNAMED_UNIT = "units"
MOST_PENDING = 256
"""Values on a GPU are read once in this many batches, so that the wait for it is negligible."""
_ROUNDING = 0.01
"""A manifest rounds its durations, so an amount may exceed its padded size by this share."""
_FEWEST_BATCHES = 4
"""Fewer batches do not tell how much the padding varies."""


class Amount(NamedTuple):
    unit: str
    total: float
    padding: float | None
    padding_error: float | None
    running: Track
    """The running total of the amount, against the running total of samples."""


class _Reading(NamedTuple):
    """What one batch holds. Each value is one number or several, and may lie on a GPU."""

    amount: Any
    filled: Any = 0
    """The part of `padded` that is data. It equals the amount unless the batch has a mask."""
    padded: Any = 0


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
    """Return the number of elements in an array, or in nested lists."""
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


def _value(batch: Any, field: Key, argument: str) -> Any:
    value = field(batch) if callable(field) else field_of(batch, field)
    if value is not None:
        return value
    if callable(field):
        raise SettingError(f"the function of {argument}= returned None")
    text = f"found no {field!r} in a batch of type {type(batch).__name__}"
    if hasattr(batch, "keys"):
        text += f", which has {', '.join(map(str, batch.keys()))}"
    raise SettingError(f"{text}; pass {argument}=, a field or a function of the batch")


def read_tokens(batch: Any, field: Key, samples: int) -> tuple[_Reading, SupportsInt]:
    """Return a batch's tokens, and the positions that a model computes on, padding included."""
    value = _value(batch, field, "tokens")
    mask = field_of(batch, _MASK)
    attended, mask_positions = (0, 0) if mask is None else _attended(mask)
    if callable(field) and _are_lengths(value, samples):
        value = value.sum() if hasattr(value, "sum") else sum(value)
    if callable(field) and (isinstance(value, numbers.Number) or shape_of(value) == ()):
        return _Reading(value, attended, mask_positions), mask_positions or value
    positions = _size(value)
    tokens = attended if mask_positions == positions else positions
    return _Reading(tokens, attended, mask_positions), positions


def _numbers(batch: Any, field: Key, argument: str) -> Any:
    value = _value(batch, field, argument)
    shape = shape_of(value)
    if shape and len(shape) > 1:
        raise SettingError(
            f"{argument}= must give a number, or one for each sample, not an array of shape "
            f"{list(shape)}; pass a function that works the number out"
        )
    return value.clone() if _is_on_device(value) else value  # The loader may reuse its buffer.


def _is_on_device(value: object) -> bool:
    return getattr(value, "is_cuda", False) is True


def _total(value: Any, argument: str) -> float:
    """Add the numbers up as Python's, since a sum in float16 or int16 soon overflows."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    total = 0.0
    for item in value if is_sequence(value) or shape_of(value) else [value]:
        if not hasattr(item, "__float__") or isinstance(item, str) or shape_of(item):
            raise SettingError(
                f"{argument}= must give a number, or one for each sample, not {type(item).__name__}"
            )
        number = float(item)
        if not 0 <= number < math.inf:
            raise SettingError(
                f"{argument}= gave {number:g}; it must give finite numbers of 0 or more"
            )
        total += number
    return total


@dataclass
class _Sums:
    """Sums over the batches. The squares and the product give the error of the padding."""

    amount: float = 0.0
    batches: int = 0
    filled: float = 0.0
    padded: float = 0.0
    filled_squares: float = 0.0
    padded_squares: float = 0.0
    products: float = 0.0

    def add(self, amount: float, filled: float, padded: float) -> None:
        self.amount += amount
        self.batches += 1
        self.filled += filled
        self.padded += padded
        self.filled_squares += filled * filled
        self.padded_squares += padded * padded
        self.products += filled * padded

    def padding(self) -> float | None:
        return 1 - self.filled / self.padded if self.padded else None

    def padding_error(self) -> float | None:
        """Return the standard error of a ratio of two sums, for batches drawn at random."""
        if not self.padded or self.batches < _FEWEST_BATCHES:
            return None
        share = self.filled / self.padded
        residuals = self.filled_squares - 2 * share * self.products + share**2 * self.padded_squares
        return math.sqrt(max(residuals, 0) * self.batches / (self.batches - 1)) / self.padded


class AmountCounter:
    """Adds up the amount of one epoch, as `amount=` or `tokens=` gives it."""

    def __init__(self, options: ReadingOptions) -> None:
        self._options = options
        self._argument = "tokens" if options.amount is None else "amount"
        self.unit = TOKENS if options.amount is None else options.unit or _UNNAMED_UNIT
        self.positions: SupportsInt | None = None
        """The latest batch's tokens with their padding. On a GPU, `int` of it waits."""
        self._running = Track([0], [0])
        self._samples = 0
        self._sums = _Sums()
        self._pending: list[tuple[int, _Reading]] = []
        """The readings that have yet to be added, each with the samples up to its batch."""

    def add(self, batch: Any, samples: int) -> None:
        if not samples:
            self.positions = 0
            return
        reading = self._read(batch, samples)
        self._samples += samples
        self._pending.append((self._samples, reading))
        if len(self._pending) >= MOST_PENDING or not any(map(_is_on_device, reading)):
            self._settle()

    def _read(self, batch: Any, samples: int) -> _Reading:
        options = self._options
        if options.amount is None:
            field = USUAL_FIELD if options.tokens is None else options.tokens
            reading, self.positions = read_tokens(batch, field, samples)
        else:
            reading = _Reading(_numbers(batch, options.amount, "amount"))
        if options.padded is None:
            return reading
        return _Reading(reading.amount, reading.amount, _numbers(batch, options.padded, "padded"))

    def _checked(self, reading: _Reading) -> tuple[float, float, float]:
        """Return the totals of a reading, or raise SettingError if they make no sense."""
        amount = _total(reading.amount, self._argument)
        is_same = reading.filled is reading.amount
        filled = amount if is_same else _total(reading.filled, self._argument)
        padded = _total(reading.padded, "padded")
        if padded < filled * (1 - _ROUNDING):
            raise SettingError(
                f"padded= gave {padded:g} for a batch that holds {filled:g} {self.unit}; it must "
                "give the size of the whole batch with its padding, in the same unit"
            )
        return amount, filled, max(padded, filled)

    def _settle(self) -> None:
        pending = self._pending
        self._pending = []
        for samples, reading in pending:
            self._sums.add(*self._checked(reading))
            self._running.add(samples, self._sums.amount)

    def finish(self) -> None:
        """Read what is left on the GPU, and raise SettingError if the values make no sense."""
        self._settle()
        if self._options.amount is not None and self._samples and not self._sums.amount:
            raise SettingError(f"amount= gave 0 {self.unit} for every batch of the epoch")

    def so_far(self) -> Amount:
        """Return the totals. This changes nothing and raises nothing, so any thread may ask."""
        sums = replace(self._sums)
        running = copy.deepcopy(self._running)
        for samples, reading in self._pending[:]:
            try:
                sums.add(*self._checked(reading))
            except SettingError:  # `finish` reports it.
                continue
            running.add(samples, sums.amount)
        total = int(sums.amount) if sums.amount.is_integer() else sums.amount
        return Amount(self.unit, total, sums.padding(), sums.padding_error(), running)
