"""What the batches of one epoch held: their samples, keys, amount and bytes."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..results.errors import SettingError
from ..results.labels import CacheState
from ..results.metrics import TOKENS
from ..results.traffic import Traffic
from ..results.units import plural
from .amounts import MOST_PENDING, AmountCounter
from .counting import BatchCounter, Tally, could_hold
from .loaders import LoaderFacts
from .options import ReadingOptions

if TYPE_CHECKING:
    from ..datasets.index import Outline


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
