"""Prices what a test's epochs read from a real store, and charges it to the run's cap.

Only some clients count their bytes, so much of this is estimated from the dataset's stored size and
from what was delivered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..clients.base import BLOCK_SIZE
from ..meter.options import ReadingOptions
from ..results.labels import CacheState
from ..results.metrics import Figures
from ..results.units import format_size, plural
from .datasets import Extent, StagedDataset
from .transfers import FEWER_SAMPLES, TransferBudget

_REMEDY = f"{FEWER_SAMPLES} or rounds, bound each epoch with batches= or seconds="
_SHARE_FOR_SIZING = 0.1
"""At most this share of the cap may go on learning the size of a source's samples."""


class BuiltInLoader(NamedTuple):
    """What the estimates need to know of a built-in loader that the test has made."""

    batch_size: int
    cache_size: float
    """The bytes that its disk cache may hold, or 0 if it has none."""


class _Bounds(NamedTuple):
    """What limits an epoch. Epochs with the same bounds read about as much."""

    batches: int | None
    seconds: float | None
    expect: int | None


@dataclass
class _OpenEpoch:
    bounds: _Bounds
    charged: int = 0
    due_if_cold: int = 0
    """The bytes that were not charged, because a disk cache was expected to serve the epoch."""


class EpochBudget:
    """Charges each epoch of one test in advance, and corrects the charge when the epoch ends."""

    def __init__(
        self,
        budget: TransferBudget,
        staged: StagedDataset,
        by_sample: bool,
        ranks: int,
        workers: int,
    ) -> None:
        """`by_sample` says that the built-in loader sends a request for each sample."""
        self.loaders: list[BuiltInLoader] = []
        self._budget = budget
        self._staged = staged
        self._by_sample = by_sample
        self._ranks = ranks
        self._readers = ranks * max(workers, 1)
        self._uri = staged.location.uri
        self._planned = 0
        """The fewest bytes that planned measurements will read. A comparison plans several."""
        self._open_epochs: list[_OpenEpoch] = []
        self._most_read: dict[_Bounds, int] = {}

    def announce_epoch(self) -> None:
        """Print an epoch's price for a test that runs on ranks, since their output is hidden."""
        extent = self._staged.extent()
        price = self._price(extent, extent.size)
        self._budget.progress.say(f"reading {self._uri} on ranks: a whole epoch would be {price}")

    def plan(self, options: ReadingOptions, fewest_rounds: int, most_rounds: int) -> None:
        """Print a measurement's price, or refuse it if its fewest rounds would pass the cap."""
        is_bounded = bool(options.batches or options.seconds)
        if not is_bounded and self._staged.spec.samples:
            self._staged.outline()  # Only the shards that hold those samples count, so find them.
        extent = self._staged.extent()
        epoch = self._least_of_epoch(options, extent)
        least = epoch * fewest_rounds * (1 if self._is_cached(epoch) else options.epochs)
        is_audited = not (is_bounded or options.expect or options.resampled)
        indexing = extent.size * self._ranks if is_audited and extent.samples is None else 0

        epochs = f" of {options.epochs} epochs" if options.epochs > 1 else ""
        what = f"{plural(fewest_rounds, 'round')}{epochs} of {self._uri}"
        everything = what
        if indexing:
            everything += " with the index for its audit"
        if self._planned:
            everything += " with the test's other loaders"
        self._budget.allow_reading(everything, self._planned + least + indexing, _REMEDY)
        self._planned += least

        if is_bounded or not epoch:
            if least:
                what += f", of {format_size(least)} or more"
            price = f"a whole epoch would be {self._price(extent, extent.size)}"
        else:
            price = self._price(extent, least)
        if most_rounds > fewest_rounds:
            price += f"; the gate may take up to {most_rounds} rounds"
        self._budget.progress.say(f"reading {what}: {price}")

    def begin_epoch(self, options: ReadingOptions) -> None:
        """Charge an epoch in advance, since an epoch that fails has also read its bytes."""
        self._budget.settle()
        self._planned = 0
        epoch = _OpenEpoch(_Bounds(options.batches, options.seconds, options.expect))
        least = self._least_of_epoch(options, self._staged.extent())
        due = max(least, self._most_read.get(epoch.bounds, 0))
        if self._is_cached(due):
            epoch.due_if_cold = due
        else:
            self._charge(epoch, due)
        self._open_epochs.append(epoch)

    def turn_cold(self) -> None:
        """Charge the epoch that has just begun: it starts a round, so no cache serves it."""
        if self._open_epochs and self._open_epochs[-1].due_if_cold:
            epoch = self._open_epochs[-1]
            self._charge(epoch, epoch.due_if_cold)
            epoch.due_if_cold = 0

    def end_epoch(self, figures: Figures) -> None:
        """Correct the charge for the epoch by what it turned out to read."""
        epoch = self._open_epochs.pop()
        bounds = epoch.bounds
        is_whole = figures.complete and not (bounds.expect and (bounds.batches or bounds.seconds))

        def settle() -> None:
            read = self._bytes_read(figures, is_whole)
            self._most_read[bounds] = max(read, self._most_read.get(bounds, 0))
            self._budget.read.add(read - epoch.charged)

        # Ranks cannot put the charge off, since they may end with this test.
        if self._staged.extent().samples or is_whole or self._ranks > 1:
            settle()
        else:
            self._budget.charge_later(settle)

    def _charge(self, epoch: _OpenEpoch, size: int) -> None:
        self._budget.allow_reading(f"the next epoch of {self._uri}", size, _REMEDY)
        self._budget.read.add(size)
        epoch.charged = size

    def _is_cached(self, size: int) -> bool:
        """Return whether every loader is a built-in one whose disk cache holds that much."""
        return bool(self.loaders) and all(0 < size <= loader.cache_size for loader in self.loaders)

    def _least_of_epoch(self, options: ReadingOptions, extent: Extent) -> int:
        """Return the fewest bytes that an epoch reads, or 0 if only running it can tell."""
        if options.seconds:
            return 0
        if not extent.samples:  # Without a count, expect= may well name every sample.
            return 0 if options.batches else extent.size
        samples = min(options.expect or extent.samples, extent.samples)
        if options.batches:
            batch_size = min((loader.batch_size for loader in self.loaders), default=1)
            samples = min(samples, options.batches * batch_size * self._ranks)
        return extent.size * samples // extent.samples

    def _bytes_read(self, figures: Figures, is_whole: bool) -> int:
        """Return the bytes that an epoch fetched, or an estimate if they were not all counted."""
        fetched = figures.bytes_fetched
        # Where the cache's state is unknown, a user's loader may also have an uncounted client.
        if fetched is not None and (self.loaders or figures.cache != CacheState.UNKNOWN):
            return fetched
        extent = self._staged.extent()
        samples = extent.samples or (figures.samples if is_whole else None)
        if not samples and not figures.bytes_delivered and self._staged.source:
            most = int(self._budget.settings.max_transfer * _SHARE_FOR_SIZING)
            samples = self._staged.source.estimate_samples(most)
        size = extent.size * figures.samples // samples if samples else 0
        if figures.cache == CacheState.WARM and self._is_cached(size):
            return 0
        if not (self._by_sample and self.loaders):
            # Each reader has at least begun an object, and clients fetch far ahead in a shard.
            size = max(size, extent.size * min(self._readers, extent.objects) // extent.objects)
        return max(size, figures.bytes_delivered or 0, fetched or 0)

    def _price(self, extent: Extent, size: int) -> str:
        if self._by_sample and extent.samples:
            per_epoch = extent.samples
        else:
            per_epoch = extent.objects * math.ceil(extent.size / extent.objects / BLOCK_SIZE)
        requests = math.ceil(per_epoch * size / max(extent.size, 1))
        return self._budget.price_of_reading(self._staged.backend, size, requests)
