"""Ten times the samples: time must grow no worse than linearly, and workers not at all."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from pytest_s3throughput.backends.stores import FolderStore, Stored
from pytest_s3throughput.datasets.source import Source
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.runtime.progress import Progress
from pytest_s3throughput.staging.case import CaseSpec

from .rig import dataset_on, session_resources, show


class Listing(FolderStore):
    """Keys made up in memory, which times our handling of a listing and not its transfer."""

    def __init__(self, keys: int) -> None:
        super().__init__(Path("listing"))
        self._keys = keys

    def list(self, prefix: str = "") -> Iterator[Stored]:
        return (Stored(f"n{n // 1000:08d}/{n:08d}.jpg", 115_000, "1") for n in range(self._keys))


def stages(samples: int) -> list[str]:
    case = CaseSpec(workers=2, dataset=DatasetSpec(samples=samples, sample_size=1000))
    with tempfile.TemporaryDirectory() as folder:
        marks = [time.perf_counter()]
        with (
            session_resources("none", data_dir=Path(folder)) as resources,
            dataset_on(resources, case),
        ):
            marks.append(time.perf_counter())
        with (
            session_resources("none", data_dir=Path(folder)) as resources,
            dataset_on(resources, case) as dataset,
        ):
            marks.append(time.perf_counter())
            loader = dataset.loader(decode=len, concurrency=4, client="obstore")
            began = time.perf_counter()
            for number, _ in enumerate(loader):
                if number == 50:
                    worker = psutil.Process(multiprocessing.active_children()[0].pid)
                    private = worker.memory_full_info().uss
            seconds = marks[1] - marks[0], marks[2] - marks[1], time.perf_counter() - began
    return [f"{samples:,}", *(f"{value:.2f} s" for value in seconds), f"{private / 1e6:.0f} MB"]


if __name__ == "__main__":
    heading = ["1 KB objects", "make", "reuse", "one epoch", "private memory of a worker"]
    show([heading, stages(10_000), stages(100_000)])
    for keys in (100_000, 1_000_000):
        began = time.perf_counter()
        Source(Listing(keys)).index(Progress())
        print(f"indexing a listing of {keys:,} keys: {time.perf_counter() - began:.1f} s")
