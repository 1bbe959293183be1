"""What a test's epochs read from a real store: priced beforehand, and charged to the run's cap.

Only some clients count their bytes, so much of this is estimated from the dataset's stored size and
what was delivered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..clients.base import BLOCK_SIZE
from ..meter.options import ReadingOptions
from ..results.labels import CacheState
from ..results.metrics import Figures
from ..results.units import format_size, plural
from .datasets import Extent, StagedDataset
from .transfers import FEWER_SAMPLES, TransferBudget

_REMEDY = f"{FEWER_SAMPLES} or rounds, bound each epoch with batches= or seconds="
_SHARE_FOR_SIZING = 0.1
"""The most of the cap that may go on learning the size of a source's samples."""
_Bounds = tuple[int | None, float | None, int | None]


@dataclass(frozen=True)
class BuiltInLoader:
    batch_size: int
    cache_size: float
    """0 without a disk cache."""


class EpochBudget:
    def __init__(
        self,
        budget: TransferBudget,
        staged: StagedDataset,
        by_sample: bool,
        ranks: int,
        workers: int,
    ) -> None:
        self._budget, self._staged, self._by_sample = budget, staged, by_sample
        self._ranks, self._readers = ranks, ranks * max(workers, 1)
        self._uri = staged.location.uri
        self.loaders: list[BuiltInLoader] = []
        self._planned = 0
        """The least of the measurements that have not begun, such as both sides of a comparison."""
        self._if_cold = 0
        self._open: list[tuple[_Bounds, int]] = []
        self._seen: dict[_Bounds, int] = {}

    def announce_epoch(self) -> None:
        """For a test that runs on ranks, whose own lines nobody sees."""
        extent = self._staged.extent()
        price = self._price(extent, extent.size)
        self._budget.progress.say(f"reading {self._uri} on ranks: a whole epoch would be {price}")

    def plan(self, options: ReadingOptions, fewest_rounds: int, most_rounds: int) -> None:
        is_bounded = bool(options.batches or options.seconds)
        if not is_bounded and self._staged.spec.samples:
            self._staged.outline()  # only the shards that hold those samples, which it tells us
        extent = self._staged.extent()
        epoch = self._least(options, extent)
        each_round = epoch * (1 if self._is_cached(epoch) else options.epochs)
        is_audited = not (is_bounded or options.expect or options.resampled)
        indexing = extent.size if is_audited and extent.samples is None else 0
        epochs = f" of {options.epochs} epochs" * (options.epochs > 1)
        what = f"{plural(fewest_rounds, 'round')}{epochs} of {self._uri}"
        also = " with the index for its audit" * bool(indexing)
        also += " with the test's other loaders" * bool(self._planned)
        least = each_round * fewest_rounds
        total = self._planned + least + indexing * self._ranks
        self._budget.allow_reading(what + also, total, _REMEDY)
        self._planned += least
        if is_bounded or not epoch:
            what += f", of {format_size(least)} or more" * bool(least)
            price = f"a whole epoch would be {self._price(extent, extent.size)}"
        else:
            price = self._price(extent, least)
        if most_rounds > fewest_rounds:
            price += f"; the gate may take up to {most_rounds} rounds"
        self._budget.progress.say(f"reading {what}: {price}")

    def begin_epoch(self, options: ReadingOptions) -> None:
        """Charges at once, since an epoch that fails has been read all the same."""
        self._budget.settle()
        bounds = (options.batches, options.seconds, options.expect)
        due = max(self._least(options, self._staged.extent()), self._seen.get(bounds, 0))
        self._planned, self._if_cold = 0, due if self._is_cached(due) else 0
        self._open.append((bounds, 0 if self._if_cold else self._charge(due)))

    def turn_cold(self) -> None:
        """The epoch that has just begun is the first of its round, so no cache serves it."""
        if self._if_cold:
            bounds, _ = self._open.pop()
            self._open.append((bounds, self._charge(self._if_cold)))

    def _charge(self, size: int) -> int:
        self._budget.allow_reading(f"the next epoch of {self._uri}", size, _REMEDY)
        self._budget.read.add(size)
        return size

    def end_epoch(self, figures: Figures) -> None:
        bounds, charged = self._open.pop()
        extent, (batches, seconds, expect) = self._staged.extent(), bounds
        is_whole = figures.complete and not (expect and (batches or seconds))

        def settle() -> None:
            read = self._read_by(figures, is_whole)
            self._seen[bounds] = max(read, self._seen.get(bounds, 0))
            self._budget.read.add(read - charged)

        if extent.samples or is_whole or self._ranks > 1:  # ranks may end with this test
            settle()
        else:
            self._budget.charge_later(settle)

    def _is_cached(self, size: int) -> bool:
        return bool(self.loaders) and all(0 < size <= one.cache_size for one in self.loaders)

    def _least(self, options: ReadingOptions, extent: Extent) -> int:
        """Of one epoch. 0 where only the first can tell."""
        if options.seconds:
            return 0
        samples = options.expect
        if options.batches:
            batch_size = min((one.batch_size for one in self.loaders), default=1)
            samples = min(options.batches * batch_size * self._ranks, samples or 2**63)
        if samples is None or not (extent.samples or options.batches):
            return extent.size  # without an index, expect= may well name every sample
        return extent.size * min(samples, extent.samples) // extent.samples if extent.samples else 0

    def _read_by(self, figures: Figures, is_whole: bool) -> int:
        fetched = figures.bytes_fetched
        if fetched is not None and (self.loaders or figures.cache != CacheState.UNKNOWN):
            return fetched  # else a user's loader may also have a client that counts nothing
        extent = self._staged.extent()
        samples = extent.samples or (figures.samples if is_whole else None)
        if not samples and not figures.bytes_delivered:
            most = int(self._budget.settings.max_transfer * _SHARE_FOR_SIZING)
            samples = self._staged.estimate_samples(most)
        size = extent.size * figures.samples // samples if samples else 0
        if figures.cache == CacheState.WARM and self._is_cached(size):
            return 0
        # Each reader has at least begun an object, and clients fetch far ahead in a shard.
        is_ranged = self._by_sample and bool(self.loaders)
        begun = 0 if is_ranged else extent.size * min(self._readers, extent.objects)
        return max(size, begun // extent.objects, figures.bytes_delivered or 0, fetched or 0)

    def _price(self, extent: Extent, size: int) -> str:
        requests = extent.objects * math.ceil(extent.size / extent.objects / BLOCK_SIZE)
        if self._by_sample and extent.samples:
            requests = extent.samples
        requests = math.ceil(requests * size / max(extent.size, 1))
        return self._budget.price_of_reading(self._staged.backend, size, requests)
