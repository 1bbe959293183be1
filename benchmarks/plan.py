"""Does one short run at 2 workers predict the rate at other workers, latencies and cores?"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, RandomSampler

from pytest_s3throughput import Result
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.findings.plan import SampleCost
from pytest_s3throughput.staging.case import CaseSpec

from . import planted
from .rig import dataset_on, meter_on, session_resources, show

TARGET = 0.15


class Setting(NamedTuple):
    workers: int
    milliseconds: int = 30
    cores: int = 2


KNOWN = Setting(workers=2)
OTHERS = [
    Setting(workers=1),
    Setting(workers=4),
    Setting(workers=8),
    Setting(workers=2, milliseconds=10),
    Setting(workers=8, milliseconds=80),
    Setting(workers=4, cores=1),
]
LOADERS = {"fetch and decode": None, "the same, with a blur": planted.blur}


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def measure(work: Any, setting: Setting) -> Result:
    case = CaseSpec(dataset=DatasetSpec(samples=256))
    with (
        session_resources(f"{setting.milliseconds}ms") as resources,
        dataset_on(resources, case) as dataset,
        on_cores(setting.cores),
    ):
        photos = planted.Photos(dataset.bucket, dataset.keys, work)
        endless = RandomSampler(photos, replacement=True, num_samples=10**5)
        loader = DataLoader(photos, 4, sampler=endless, num_workers=setting.workers)
        return meter_on(resources, dataset).run(loader, seconds=5, resampled=True)


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rows = [["loader", "workers", "latency, ms", "cores", "predicted", "measured", "error", ""]]
    for name, work in LOADERS.items():
        for setting in OTHERS:
            # A shared machine's own speed drifts, so each prediction gets a fresh run.
            known = SampleCost.of(measure(work, KNOWN))
            assert known
            longer = (setting.milliseconds - KNOWN.milliseconds) / 1000
            cost = replace(known, in_store=known.in_store + longer)
            predicted = cost.rate(setting.workers, setting.cores)
            measured = measure(work, setting).samples_per_second
            error = predicted / measured - 1
            figures = [f"{predicted:.0f}", f"{measured:.0f}", f"{error:+.0%}"]
            rows.append(
                [name, *map(str, setting), *figures, "" if abs(error) <= TARGET else "MISSED"]
            )
    show(rows)


if __name__ == "__main__":
    main()
