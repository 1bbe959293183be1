"""What an epoch's batches held: samples, keys, amount and bytes."""

from __future__ import annotations

import copy
import math
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsInt

from ..results.errors import SettingError
from ..results.labels import CacheState
from ..results.metrics import TOKENS
from ..results.traffic import Traffic
from ..results.units import plural
from .counting import BatchCounter, Tally, could_hold
from .fields import is_sequence, shape_of
from .loaders import LoaderFacts, attribute
from .options import Key, ReadingOptions
from .probes import Track

if TYPE_CHECKING:
    from ..datasets.index import Outline

# The amount of data in an epoch, in the user's own unit, and the padding around it.
#
# Tokens are one such unit. All that sets them apart is how their number is read from a batch.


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


# What the batches of one epoch held: their samples, keys, amount and bytes.


def keys_of(batch: Any, key: Any) -> list[Hashable]:
    return _listed(_key_field(batch, key))


def _key_field(batch: Any, key: Any) -> Any:
    if batch is None:  # A collate function has filtered every sample out.
        return []
    if isinstance(key, str) and not hasattr(batch, "keys") and hasattr(batch, key):
        return getattr(batch, key)
    return key(batch) if callable(key) else batch[key]


def _listed(keys: Any) -> list[Hashable]:
    if hasattr(keys, "to_pylist"):
        keys = keys.to_pylist()
    elif hasattr(keys, "tolist"):
        keys = keys.tolist()
    return [keys] if isinstance(keys, str | bytes | int) else list(keys)


class _Keys:
    """Counts keys in their order of arrival. Those on a GPU are read many batches later."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._on_device: list[Any] = []
        self._lock = threading.RLock()  # Another thread may report on an open epoch.

    def add(self, keys: Any) -> int:
        """Add a batch's keys, and return their number."""
        if _is_on_device(keys) and keys.ndim <= 1:
            if len(self._on_device) >= MOST_PENDING:
                self.counts()
            self._on_device.append(keys.clone())  # The loader may use its buffer again.
            return int(keys.numel())
        listed = _listed(keys)
        self.counts().update(listed)
        return len(listed)

    def counts(self) -> Counter[Hashable]:
        with self._lock:
            while self._on_device:
                self._counts.update(_listed(self._on_device.pop(0)))
        return self._counts


class Contents:
    """Adds up the batches of one epoch."""

    def __init__(self, options: ReadingOptions, facts: LoaderFacts) -> None:
        self._given_count = options.count
        self._key = options.key
        self._size = options.size
        self._keys = None if options.key is None else _Keys()
        self._has_checked_keys = False
        self._counter: BatchCounter | None = None
        self._count: Callable[[Any], int]
        if self._keys:
            self._count = self._count_keys
        elif options.count is not None:
            self._count = self._count_as_given
        else:
            self._counter = BatchCounter(facts)
            self._count = self._counter.count
        self.bytes = 0
        self.largest = 0
        """The most samples in one batch."""
        has_amount = options.amount is not None or options.tokens is not None
        self.amount = AmountCounter(options) if has_amount else None

    @property
    def keys(self) -> Counter[Hashable] | None:
        return self._keys.counts() if self._keys else None

    def tokens(self) -> float | None:
        is_in_tokens = self.amount is not None and self.amount.unit == TOKENS
        return self.amount.so_far().total if self.amount and is_in_tokens else None

    def add(self, batch: Any) -> int:
        """Add a batch, and return the number of its samples."""
        samples = self._count(batch)
        if self.amount:
            self.amount.add(batch, samples)
        if self._size:
            self.bytes += self._size(batch)
        if samples > self.largest:
            self.largest = samples
        return samples

    def _count_as_given(self, batch: Any) -> int:
        given: Any = self._given_count
        return int(given(batch) if callable(given) else given)

    def _count_keys(self, batch: Any) -> int:
        assert self._keys
        keys = self._keys.add(_key_field(batch, self._key))
        if self._given_count is not None:
            if (samples := self._count_as_given(batch)) != keys:
                raise SettingError(f"key= gave {plural(keys, 'key')} for a batch of {samples}")
        elif keys and not self._has_checked_keys:
            if not could_hold(batch, keys):
                raise SettingError(
                    f"key= gave {plural(keys, 'key')} for a batch in which no field has that "
                    "length; if the batch does hold that many samples, pass count= too"
                )
            self._has_checked_keys = True
        return keys

    def tally(self, counted: int) -> Tally:
        """Return the epoch's tally, given the sum of the counts that `add` returned."""
        return self._counter.tally(counted) if self._counter else Tally(counted)


# The bytes that an epoch delivered, as they are stored.

_COLD = 0.9
"""A cold epoch fetches at least this share of what it delivers."""
_SAMPLING = 0.25
"""The samples in a part of a dataset may be this much smaller than the average."""
_UNREAD = 0.01
"""A reader may skip this share of a file, such as the padding at the end of a tar."""


class Volume(NamedTuple):
    bytes: int | None = None
    is_exact: bool = True
    """Whether it is exact. An estimate gives MB/s, but no read amplification."""
    cache: CacheState = CacheState.UNKNOWN


def least_fetched(index: Outline, samples: float) -> float:
    """Return the fewest bytes with which a cold loader can deliver that many samples."""
    left_out = max(0, 1 - samples / len(index))
    return index.stored_bytes[0] * (1 - left_out) * (1 - _UNREAD - min(left_out, _SAMPLING))


def measured(size: int, traffic: Traffic | None) -> Volume:
    """Return a known number of bytes, which were cold if the store sent nearly as many."""
    if traffic is None:
        return Volume(size)
    is_cold = traffic.bytes_fetched >= _COLD * size
    return Volume(size, cache=CacheState.COLD if is_cold else CacheState.WARM)


def of_share(index: Outline, share: float, traffic: Traffic | None, slack: float = 0.0) -> Volume:
    """Return the bytes of a share of the samples, of which a loader may take only some parts."""
    least, most = (round(size * share) for size in index.stored_bytes)
    if traffic is None:
        return Volume(most)
    fetched = traffic.bytes_fetched
    if fetched >= _COLD * most and not slack:
        return Volume(most, cache=CacheState.COLD)
    # A loader that only skips parts of samples still asks for every object. Otherwise it is warm.
    has_asked = traffic.requests["GET"] >= _COLD * index.objects * share
    if fetched >= _COLD * most or (has_asked and fetched >= (_COLD - slack) * least):
        return Volume(min(most, max(fetched, round(least * (1 - slack)))), cache=CacheState.COLD)
    return Volume(most, cache=CacheState.WARM)


def of_samples(index: Outline, samples: float, ranks: int, traffic: Traffic | None) -> Volume:
    """Return the bytes of samples that the audit has found to be the dataset's."""
    is_part = ranks == 1 and samples < _COLD * len(index)
    return of_share(index, samples / len(index), traffic, _SAMPLING if is_part else 0.0)


def of_unknown_samples(index: Outline, traffic: Traffic | None) -> Volume:
    """Return the bytes of a whole epoch whose count could not be audited."""
    total = index.stored_bytes[1]
    fetched = traffic.bytes_fetched if traffic else 0
    if fetched >= _COLD * total:
        return measured(min(total, fetched), traffic)
    return Volume(fetched or None, is_exact=False)


def estimated(
    index: Outline | None, samples: int, complete: bool, traffic: Traffic | None
) -> Volume:
    """Estimate the bytes of a subset, a bounded run, or samples that the index does not know."""
    fetched = traffic.bytes_fetched if traffic else 0
    if index is None or not fetched:
        return Volume(fetched if complete and fetched else None, is_exact=False)
    total = index.stored_bytes[1]
    by_mean = total * samples // len(index)
    if not complete:  # The loader has read ahead, so the bytes fetched are too many.
        is_likely = fetched >= (1 - _SAMPLING) * by_mean
        return Volume(min(by_mean, fetched) if is_likely else None, is_exact=False)
    if index.objects == len(index) and fetched >= _COLD * total:
        # Every object was read, and a sample is several of them or a part of one.
        is_repeated = samples > len(index) and fetched >= _COLD * by_mean
        if samples > len(index) and not is_repeated:
            return measured(min(total, fetched), traffic)
        return Volume(min(by_mean if is_repeated else total, fetched), is_exact=False)
    return Volume(min(by_mean, fetched), is_exact=False)
