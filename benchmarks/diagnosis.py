"""A scenario for each bottleneck: is it named, and does its advice help?"""

from __future__ import annotations

import time
from typing import Any

from pytest_s3throughput import Result
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.trainers.base import EmulatedTrainer

from .rig import dataset_on, meter_on, session_resources, show


def burn(data: bytes) -> int:
    deadline = time.thread_time() + 0.01
    while time.thread_time() < deadline:
        pass
    return 0


def measure(case: dict[str, Any], loader: dict[str, Any], trainer: float = 138) -> Result:
    case = {"workers": 1, "dataset": DatasetSpec(samples=278)} | case
    with (
        session_resources(headroom=True) as resources,
        dataset_on(resources, CaseSpec(**case)) as dataset,
    ):
        batches = dataset.loader(**{"batch_size": 8} | loader)
        return meter_on(resources, dataset).run(batches, EmulatedTrainer(trainer))


LARGE = {"client": "boto3", "dataset": DatasetSpec(samples=64, sample_size=10**7)}
UNDECODED = {"batch_size": 4, "decode": len}
MANY = {"workers": 2, "dataset": DatasetSpec(samples=1112)}
SCENARIOS = [
    ("latency", "the workers it names", ({}, {}), ({"workers": 6}, {})),
    (
        "bandwidth",
        "concurrency=4",
        (LARGE, UNDECODED, 30),
        (LARGE, UNDECODED | {"concurrency": 4}, 30),
    ),
    (
        "cpu",
        "2 workers",
        ({"shard_size": 16 * 10**6}, {"decode": burn}),
        ({"shard_size": 16 * 10**6, "workers": 2}, {"decode": burn}),
    ),
    (
        "cpu",
        "decode='turbo'",
        (MANY | {"shard_size": 32 * 10**6}, {"decode": "pillow", "batch_size": 32}, 2000),
        (MANY | {"shard_size": 32 * 10**6}, {"batch_size": 32}, 2000),
    ),
    (
        "idle-workers",
        "smaller shards",
        (MANY | {"shard_size": 128 * 10**6}, {"batch_size": 32}, 2000),
        (MANY | {"shard_size": 32 * 10**6}, {"batch_size": 32}, 2000),
    ),
    (
        "accelerator",
        "a faster accelerator",
        (MANY, {"concurrency": 16, "batch_size": 32}),
        (MANY, {"concurrency": 16, "batch_size": 32}, 276),
    ),
]

if __name__ == "__main__":
    rows = [["scenario", "named", "samples/s", "after", "samples/s"]]
    for cause, change, before, after in SCENARIOS:
        old, new = measure(*before), measure(*after)  # type: ignore[arg-type]
        print(f"{cause}: {old.advice}")
        rows.append(
            [
                cause,
                old.bottleneck,
                f"{old.samples_per_second:.0f}",
                change,
                f"{new.samples_per_second:.0f}",
            ]
        )
    show(rows)
    raise SystemExit(any(row[0] != row[1] for row in rows[1:]))
