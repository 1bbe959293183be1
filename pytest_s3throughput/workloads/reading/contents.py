"""What the batches of one epoch held: their samples, keys, tokens and bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from ...meter.counting.counter import BatchCounter, Tally, could_hold
from ...meter.counting.loaders import LoaderFacts
from ...meter.counting.tokens import TokenCounter
from ...model.errors import SettingError
from ...model.units import plural
from .options import ReadingOptions


def keys_of(batch: Any, key: Any) -> list[Hashable]:
    if batch is None:  # a collate function has filtered every sample out
        return []
    if isinstance(key, str) and not hasattr(batch, "keys") and hasattr(batch, key):
        keys = getattr(batch, key)
    else:
        keys = key(batch) if callable(key) else batch[key]
    for convert in ("to_pylist", "tolist"):
        keys = getattr(keys, convert)() if hasattr(keys, convert) else keys
    return [keys] if isinstance(keys, str | bytes | int) else list(keys)


class Contents:
    def __init__(self, options: ReadingOptions, facts: LoaderFacts) -> None:
        self._count, self._key, self._size = options.count, options.key, options.size
        self._counter = BatchCounter(facts)
        self._is_by_keys = False
        self.keys: Counter[Hashable] | None = None if options.key is None else Counter()
        self.bytes = self.largest = 0
        self.tokens = None if options.tokens is None else TokenCounter(options.tokens)
        self.positions: int | None = None
        """Of the latest batch: its tokens, with their padding."""

    def add(self, batch: Any) -> int:
        """Returns the batch's samples."""
        if self.keys is not None:
            keys = keys_of(batch, self._key)
            samples = self._count_by(len(keys), batch)
            self.keys.update(keys)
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
        if self._count is not None or self.keys is not None:
            return Tally(counted)
        return self._counter.tally(counted, workers)
