"""The torch datasets: map-style for random access, iterable for shards read in order."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from ...model.errors import ThroughputError
from .batches import Assembler, Pending
from .order import deal, shuffled, through_buffer
from .reader import Fetched, Reader


@dataclass
class Schedule:
    seed: int | None
    """None keeps the stored order."""
    rank: int = 0
    ranks: int = 1
    epoch: int = 0


class RandomSamples(Dataset[Any]):
    def __init__(self, reader: Reader, assemble: Assembler) -> None:
        self._reader, self._assemble = reader, assemble

    def __len__(self) -> int:
        return len(self._reader.index)

    def __getitems__(self, samples: list[int]) -> Pending:
        return Pending(len(samples), lambda: self._reader.connection.pick(samples))

    def __getitem__(self, sample: int) -> dict[str, Any]:
        sent = self._assemble(self.__getitems__([range(len(self))[sample]]), is_sent=False)
        if sent.error:
            raise sent.error
        return {name: values[0] for name, values in sent.batch.items()}


class RankSampler(Sampler[int]):
    """Unlike DistributedSampler, repeats no sample to even out the ranks."""

    def __init__(self, samples: int, schedule: Schedule) -> None:
        self._samples, self._schedule = samples, schedule

    def __len__(self) -> int:
        return len(range(self._schedule.rank, self._samples, self._schedule.ranks))

    def __iter__(self) -> Iterator[int]:
        schedule = self._schedule
        order = shuffled(self._samples, schedule.seed, schedule.epoch)
        return map(int, order[schedule.rank :: schedule.ranks])


class ShardSamples(IterableDataset[Any]):
    def __init__(self, reader: Reader, schedule: Schedule, workers: int, buffer: int) -> None:
        self._reader, self._schedule = reader, schedule
        self._workers, self._buffer = max(workers, 1), buffer

    def _counts(self) -> list[int]:
        counts: list[int] = np.diff(self._reader.index.sample_ends, prepend=0).tolist()
        return counts

    def hands(self) -> list[list[int]]:
        """The shards of each of this rank's workers, in the coming epoch."""
        schedule = self._schedule
        hands = deal(self._counts(), self._workers * schedule.ranks, schedule.seed, schedule.epoch)
        return hands[schedule.rank :: schedule.ranks]

    def samples_per_worker(self) -> list[int]:
        counts = self._counts()
        return [sum(counts[shard] for shard in hand) for hand in self.hands()]

    def __iter__(self) -> Iterator[Fetched | ThroughputError]:
        info, schedule = get_worker_info(), self._schedule
        worker = info.id if info else 0
        shards = self.hands()[worker]
        generator = random.Random(f"{schedule.seed} {schedule.epoch} {schedule.rank} {worker}")
        if info:
            schedule.epoch += 1  # a persistent worker is not sent the next epoch's number
        return self._read(shards, generator)

    def _read(self, shards: list[int], generator: random.Random) -> Iterator[Any]:
        if not shards:
            return
        try:
            samples = self._reader.connection.in_order(shards)
            if self._buffer:  # a copy, or each buffered sample would keep its whole block alive
                copies = (sample._replace(data=bytes(sample.data)) for sample in samples)
                samples = through_buffer(copies, self._buffer, generator)
            yield from samples
        except ThroughputError as error:
            # As a batch's worth at least, since drop_last would discard a short one unseen.
            yield from itertools.repeat(error)
