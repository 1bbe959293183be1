"""What the batches of one epoch held: their samples, keys, tokens and bytes."""

from __future__ import annotations

import copy
import math
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsInt

from ..results.errors import SettingError
from ..results.labels import CacheState
from ..results.traffic import Traffic
from ..results.units import plural
from .counting import BatchCounter, Tally, could_hold
from .fields import is_sequence, shape_of
from .loaders import LoaderFacts, attribute
from .options import ReadingOptions
from .probes import Track

if TYPE_CHECKING:
    from ..datasets.index import Outline


# Counts a batch's tokens, and the padding among them.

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
        """Return the number of the keys."""
        if getattr(keys, "is_cuda", False) is True and keys.ndim <= 1:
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
        self.tokens = None if options.tokens is None else TokenCounter(options.tokens)
        self.positions: SupportsInt | None = None
        """The latest batch's tokens, with their padding."""

    @property
    def keys(self) -> Counter[Hashable] | None:
        return self._keys.counts() if self._keys else None

    def add(self, batch: Any) -> int:
        """Return the batch's samples."""
        samples = self._count(batch)
        if self.tokens:
            self.positions = self.tokens.add(batch, samples)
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
"""How far a part of a dataset may lie below its mean size of a sample."""
_UNREAD = 0.01
"""A reader may skip this share of a file, such as the padding at the end of a tar."""


class Volume(NamedTuple):
    bytes: int | None = None
    is_exact: bool = True
    """Otherwise it gives a rate, but proves no amplification."""
    cache: CacheState = CacheState.UNKNOWN


def least_fetched(index: Outline, samples: float) -> float:
    """Return the fewest bytes with which a cold loader can deliver that many samples."""
    left_out = max(0, 1 - samples / len(index))
    return index.stored_bytes[0] * (1 - left_out) * (1 - _UNREAD - min(left_out, _SAMPLING))


def measured(size: int, traffic: Traffic | None) -> Volume:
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
    # To leave parts out, it must have asked for every object. Otherwise it had some already.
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
    if not complete:  # It has fetched ahead, so that only the mean can tell.
        is_likely = fetched >= (1 - _SAMPLING) * by_mean
        return Volume(min(by_mean, fetched) if is_likely else None, is_exact=False)
    if index.objects == len(index) and fetched >= _COLD * total:
        # Every object was read, and a sample is several of them or a part of one.
        is_repeated = samples > len(index) and fetched >= _COLD * by_mean
        if samples > len(index) and not is_repeated:
            return measured(min(total, fetched), traffic)
        return Volume(min(by_mean if is_repeated else total, fetched), is_exact=False)
    return Volume(min(by_mean, fetched), is_exact=False)
