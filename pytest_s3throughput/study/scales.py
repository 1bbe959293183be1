"""The sizes of the study. A scale's markers take the place of the experiments' own."""

from __future__ import annotations

from dataclasses import dataclass, field

import pytest

mark = pytest.mark
STOCK = ("s3torchconnector-stock", "fsspec-stock")
PUBLISHED = (*STOCK, "mountpoint")
TUNED = ("s3torchconnector", "fsspec")


@dataclass(frozen=True)
class Scale:
    batch_size: int = 128
    format_batch_size: int = 128
    batches_per_worker: int | None = None
    seconds: float | None = None
    markers: dict[int, list[pytest.MarkDecorator]] = field(default_factory=dict)
    """The markers to add, by the number of the experiment."""

    def batches(self, workers: int) -> int | None:
        """Return the bound on an epoch. Even one worker needs enough batches for a steady rate."""
        if self.batches_per_worker is None:
            return None
        return self.batches_per_worker * max(workers, 3)


_TWO_CLIENTS = mark.s3_clients(*STOCK)
_QUICK_SHARDS = [
    _TWO_CLIENTS,
    mark.s3_workers(2),
    mark.s3_shard_sizes("4MB", "32MB"),
    mark.s3_dataset(samples=1112),
]
# Eight workers need eight of the largest shard.
_LAPTOP_SHARDS = [
    mark.s3_clients(*PUBLISHED, *TUNED),
    mark.s3_workers(8),
    mark.s3_shard_sizes("4MB", "16MB", "64MB", "256MB"),
    mark.s3_dataset(samples=17_808),
]
SCALES = {
    "quick": Scale(
        batch_size=16,
        format_batch_size=4,
        batches_per_worker=5,
        seconds=3,
        markers={
            1: [_TWO_CLIENTS, mark.s3_workers(1, 8), mark.s3_dataset(samples=768)],
            2: [
                mark.s3_clients("s3torchconnector-stock", "s3torchconnector+cache"),
                mark.s3_workers(2),
                mark.s3_dataset(samples=192),
                mark.throughput(epochs=2),
            ],
            3: _QUICK_SHARDS,
            4: _QUICK_SHARDS,
            # The claim is decided only if the ranged reads are steady, which takes them this many.
            5: [mark.s3_workers(4), mark.s3_shard_sizes("2MB"), mark.s3_dataset(samples=408)],
        },
    ),
    "laptop": Scale(
        batch_size=16,
        format_batch_size=16,
        batches_per_worker=8,
        seconds=10,
        markers={
            1: [mark.s3_workers(1, 2, 4, 8, 16, 32), mark.s3_dataset(samples=5120)],
            2: [
                mark.s3_clients(*PUBLISHED, "mountpoint-cache", *TUNED, "s3torchconnector+cache"),
                mark.s3_dataset(samples=1280),
            ],
            3: _LAPTOP_SHARDS,
            4: _LAPTOP_SHARDS,
            5: [mark.s3_shard_sizes("16MB"), mark.s3_dataset(samples=1112)],
        },
    ),
    "full": Scale(),
}
