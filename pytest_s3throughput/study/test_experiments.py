"""The experiments at their published size. scales.py shrinks them for smaller machines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from pytest_s3throughput import S3Dataset, ThroughputMeter

from .scales import PUBLISHED, TUNED, Scale

Trainer = Callable[[Any], Any]
pytestmark = [
    pytest.mark.throughput,
    pytest.mark.s3_dataset(samples=100_000),
    pytest.mark.s3_clients(*PUBLISHED, "mountpoint-cache", *TUNED),
]


def require_a_shard_for_each_worker(dataset: S3Dataset) -> None:
    """Skip a case with idle workers, which would measure their number and not the shard size."""
    if len(dataset.keys) < dataset.workers:
        pytest.skip(f"too few shards ({len(dataset.keys)}) to keep {dataset.workers} workers busy")


@pytest.mark.s3_dataset(access="random")
@pytest.mark.s3_workers(1, 2, 4, 8, 16, 32, 64)
def test_1_random_access(
    s3_dataset: S3Dataset, gpu_trainer: Trainer, throughput_meter: ThroughputMeter, scale: Scale
) -> None:
    loader = s3_dataset.loader(scale.batch_size)
    throughput_meter.run(loader, gpu_trainer, batches=scale.batches(s3_dataset.workers))


@pytest.mark.s3_dataset(access="random")
@pytest.mark.s3_workers(16)
@pytest.mark.throughput(epochs=3)
def test_2_caching(
    s3_dataset: S3Dataset, gpu_trainer: Trainer, throughput_meter: ThroughputMeter, scale: Scale
) -> None:
    throughput_meter.run(s3_dataset.loader(scale.batch_size), gpu_trainer)


@pytest.mark.s3_workers(8)
@pytest.mark.s3_shard_sizes("4MB", "8MB", "16MB", "32MB", "64MB", "128MB", "256MB")
def test_3_sequential_shards(
    s3_dataset: S3Dataset, gpu_trainer: Trainer, throughput_meter: ThroughputMeter, scale: Scale
) -> None:
    require_a_shard_for_each_worker(s3_dataset)
    throughput_meter.run(s3_dataset.loader(scale.batch_size), gpu_trainer, seconds=scale.seconds)


@pytest.mark.s3_workers(8, 32, 64)
@pytest.mark.s3_shard_sizes("4MB", "16MB", "64MB", "128MB", "256MB", "1GB")
def test_4_loader_alone(
    s3_dataset: S3Dataset, throughput_meter: ThroughputMeter, scale: Scale
) -> None:
    require_a_shard_for_each_worker(s3_dataset)
    throughput_meter.run(s3_dataset.loader(scale.batch_size))


@pytest.mark.s3_clients("s3torchconnector")
@pytest.mark.s3_workers(8)
@pytest.mark.s3_shard_sizes("128MB")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            (format, access),
            marks=pytest.mark.s3_dataset(format=format, access=access),
            id=f"{format}-{access}",
        )
        for format in ("tar", "tfrecord", "parquet", "hdf5")
        for access in ("sequential", "random")
    ],
)
def test_5_ordered_or_ranged(
    s3_dataset: S3Dataset, throughput_meter: ThroughputMeter, scale: Scale, layout: tuple[str, str]
) -> None:
    require_a_shard_for_each_worker(s3_dataset)
    throughput_meter.run(s3_dataset.loader(scale.format_batch_size))
