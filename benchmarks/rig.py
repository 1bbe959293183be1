"""What the benchmarks share: datasets on the simulator, and interleaved runs."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pytest_s3throughput import S3Dataset, ThroughputMeter
from pytest_s3throughput.gate.baselines import History
from pytest_s3throughput.gate.statistics import between_pairs
from pytest_s3throughput.meter.context import Trainer
from pytest_s3throughput.results.units import table
from pytest_s3throughput.settings import SessionSettings
from pytest_s3throughput.simulator.conditions import parse_profile
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from pytest_s3throughput.staging.s3_dataset import DatasetAccess


class Dataset(S3Dataset):
    def __init__(self, access: DatasetAccess) -> None:
        super().__init__(access)
        self.access = access


@contextlib.contextmanager
def session_resources(latency: str = "standard", **settings: Any) -> Iterator[SessionResources]:
    with contextlib.closing(
        SessionResources(SessionSettings(latency=parse_profile(latency), **settings))
    ) as resources:
        print(f"{resources.machine.hardware}; simulator latency: {latency}", flush=True)
        yield resources


@contextlib.contextmanager
def dataset_on(resources: SessionResources, case: CaseSpec) -> Iterator[Dataset]:
    with DatasetAccess(resources, case).in_use() as access:
        yield Dataset(access)


def meter_on(
    resources: SessionResources,
    dataset: Dataset | None = None,
    trainer: Trainer | None = None,
    history: History | None = None,
    **case: Any,
) -> ThroughputMeter:
    session = resources.meter(CaseSpec(**case), history=history)
    session.context.trainer = trainer
    if dataset is not None:
        session.use_dataset(dataset.access, dataset.access.sources())
    return ThroughputMeter(session)


def interleave(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each round runs every contender, in the reverse order of the round before."""
    found: dict[str, list[Any]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            found[name].append(runs[name]())
    return found


def ratio(ours: Sequence[float], theirs: Sequence[float], digits: int = 2) -> str:
    """With the 90% interval over paired rounds."""
    estimate = between_pairs(theirs, ours)
    low, high = map(math.exp, estimate.bounds(0.05))
    return f"{math.exp(estimate.change):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(table(rows)), end="\n\n", flush=True)


def show_against(rates: Mapping[str, Sequence[float]], ours: str, unit: str = "samples/s") -> None:
    rows = [["", unit, f"{ours} / this"]]
    for name, values in rates.items():
        against = "" if name == ours else ratio(rates[ours], values)
        rows.append([name, f"{statistics.median(values):,.0f}", against])
    show(rows)
