"""What the benchmarks share: datasets on the simulator, and interleaved runs."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pytest_s3throughput import S3Dataset, ThroughputMeter
from pytest_s3throughput.backends.simulator.conditions import parse_profile
from pytest_s3throughput.harness.settings import Case, Settings
from pytest_s3throughput.harness.workbench import Workbench
from pytest_s3throughput.report.terminal import table
from pytest_s3throughput.verdict.regression import between_pairs


@contextlib.contextmanager
def workbench(latency: str = "standard", **settings: Any) -> Iterator[Workbench]:
    with contextlib.closing(
        Workbench(Settings(latency=parse_profile(latency), **settings))
    ) as bench:
        print(f"{bench.machine['hardware']}; simulator latency: {latency}", flush=True)
        yield bench


@contextlib.contextmanager
def dataset_on(bench: Workbench, case: Case) -> Iterator[S3Dataset]:
    dataset = S3Dataset(bench, case)
    try:
        with dataset._backend.environment():
            yield dataset
    finally:
        dataset._close()


def meter_on(bench: Workbench, dataset: S3Dataset | None = None, **more: Any) -> ThroughputMeter:
    meter = ThroughputMeter(bench, Case(), **more)
    meter._attach(dataset, None)
    return meter


def interleave(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each round runs every contender, in the reverse order of the round before."""
    found: dict[str, list[Any]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            found[name].append(runs[name]())
    return found


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """With the 90% interval over paired rounds."""
    estimate = between_pairs(theirs, ours)
    low, high = map(math.exp, estimate.bounds(0.05))
    return f"{math.exp(estimate.change):.2f} ({low:.2f} to {high:.2f})"


def show(rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(table(rows)), end="\n\n", flush=True)


def show_against(rates: Mapping[str, Sequence[float]], ours: str, unit: str = "samples/s") -> None:
    rows = [["", unit, f"{ours} / this"]]
    for name, values in rates.items():
        against = "" if name == ours else ratio(rates[ours], values)
        rows.append([name, f"{statistics.median(values):,.0f}", against])
    show(rows)
