"""What the batches of one epoch held: their samples, keys, tokens and bytes."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any, SupportsInt

from ...meter.counting.counter import BatchCounter, Tally, could_hold
from ...meter.counting.loaders import LoaderFacts
from ...meter.counting.tokens import MOST_PENDING, TokenCounter
from ...model.errors import SettingError
from ...model.units import plural
from .options import ReadingOptions


def keys_of(batch: Any, key: Any) -> list[Hashable]:
    return _listed(_key_field(batch, key))


def _key_field(batch: Any, key: Any) -> Any:
    if batch is None:  # a collate function has filtered every sample out
        return []
    if isinstance(key, str) and not hasattr(batch, "keys") and hasattr(batch, key):
        return getattr(batch, key)
    return key(batch) if callable(key) else batch[key]


def _listed(keys: Any) -> list[Hashable]:
    for convert in ("to_pylist", "tolist"):
        keys = getattr(keys, convert)() if hasattr(keys, convert) else keys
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
    def __init__(self, options: ReadingOptions, facts: LoaderFacts) -> None:
        self._count, self._key, self._size = options.count, options.key, options.size
        self._counter = BatchCounter(facts)
        self._is_by_keys = False
        self._keys = None if options.key is None else _Keys()
        self.bytes = self.largest = 0
        self.tokens = None if options.tokens is None else TokenCounter(options.tokens)
        self.positions: SupportsInt | None = None
        """Of the latest batch: its tokens, with their padding."""

    @property
    def keys(self) -> Counter[Hashable] | None:
        return self._keys.counts() if self._keys else None

    def add(self, batch: Any) -> int:
        """Returns the batch's samples."""
        if self._keys:
            samples = self._count_by(self._keys.add(_key_field(batch, self._key)), batch)
        elif (given := self._count) is None:
            samples = self._counter(batch)
        else:
            samples = int(given(batch) if callable(given) else given)
        if self.tokens:
            self.positions = self.tokens.add(batch, samples)
        if self._size:
            self.bytes += self._size(batch)
        if samples > self.largest:
            self.largest = samples
        return samples

    def _count_by(self, keys: int, batch: Any) -> int:
        """There is a key for each sample, so they settle the count, if the batch allows it."""
        if (given := self._count) is not None:
            samples = int(given(batch) if callable(given) else given)
        elif self._is_by_keys:
            return keys
        else:
            try:
                samples = self._counter(batch)
            except SettingError:
                samples = -1
            if samples != keys and (samples < 0 or could_hold(batch, keys)):
                self._is_by_keys, samples = True, keys
        if samples != keys:
            hint = "; if the batch was miscounted, pass count=" * (given is None)
            raise SettingError(f"key= gave {plural(keys, 'key')} for a batch of {samples}{hint}")
        return keys

    def tally(self, counted: int, workers: int) -> Tally:
        if self._count is not None or self._keys:
            return Tally(counted)
        return self._counter.tally(counted, workers)
