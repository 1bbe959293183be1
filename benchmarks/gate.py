"""False alarms and catches of the regression gate, beside --benchmark-compare-fail."""

from __future__ import annotations

import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pytest_benchmark.utils import parse_compare_fail

from pytest_s3throughput import Result
from pytest_s3throughput.harness.resources import SessionResources
from pytest_s3throughput.harness.settings import CaseSpec
from pytest_s3throughput.history.baselines import Baseline, History
from pytest_s3throughput.model.metrics import RATE
from pytest_s3throughput.verdict import regression
from pytest_s3throughput.verdict.regression import Series
from pytest_s3throughput.verdict.rounds import BASELINE_ROUNDS, MAX_ROUNDS, looks
from pytest_s3throughput.workloads.datasets.spec import DatasetSpec
from pytest_s3throughput.workloads.datasets.synthetic import Synthesizer
from pytest_s3throughput.workloads.loading.decode import decode_pillow

from .rig import dataset_on, meter_on, session_resources, show

TOLERANCE, SLOWED = 0.10, 0.75
LIVE, REPLAYED, RECORDED = 20, 200, 440


class Trial(NamedTuple):
    verdict: str
    baseline: Sequence[float]
    candidate: Sequence[float]

    def fails_plain_rule(self) -> bool:
        old, new = (
            {"median": statistics.median(1 / rate for rate in side)}
            for side in (self.baseline, self.candidate)
        )
        return bool(parse_compare_fail("median:10%").fails(new, old))


def rates(result: Result) -> list[float]:
    return [one.samples_per_second for one in result.rounds]


def slowed(loader: Iterable[Any]) -> Iterator[Any]:
    """Each batch takes a third longer, which lowers the rate by a quarter."""
    began = time.perf_counter()
    for batch in loader:
        time.sleep((time.perf_counter() - began) * (1 / SLOWED - 1))
        yield batch
        began = time.perf_counter()


def latency_bound(resources: SessionResources) -> tuple[dict[str, list[Trial]], list[float]]:
    trials: dict[str, list[Trial]] = {"unchanged": [], "25% slower": []}
    with dataset_on(resources, CaseSpec(dataset=DatasetSpec(samples=24))) as dataset:
        loader = dataset.loader(2, decode=False)
        for _ in range(LIVE):
            saved = meter_on(resources, dataset, history=History(saving=True)).run(loader)
            history = History(True, tests={"": [Baseline(saved, resources.machine, "baseline")]})
            for kind, candidate in zip(trials, (loader, lambda: slowed(loader)), strict=True):
                result = meter_on(
                    resources, dataset, history=history, tolerances={RATE: TOLERANCE}
                ).run(candidate)
                assert result.comparison
                trials[kind].append(Trial(result.comparison.verdict, rates(saved), rates(result)))
        return trials, rates(meter_on(resources, dataset).run(loader, rounds=RECORDED))


def cpu_bound(resources: SessionResources) -> tuple[dict[str, list[Trial]], list[float]]:
    image = Synthesizer(115_000, 0).sample(0).data

    def decoding(images: int) -> Iterator[range]:
        for _ in range(10):
            for _ in range(images):
                decode_pillow(image)
            yield range(1)

    trials: dict[str, list[Trial]] = {"unchanged": [], "25% slower": []}
    usual = functools.partial(decoding, 3)
    for _ in range(LIVE):
        for kind, images in zip(trials, (3, 4), strict=True):
            meter = meter_on(resources, tolerances={RATE: TOLERANCE})
            verdict = meter.compare(usual, functools.partial(decoding, images)).verdict
            trials[kind].append(Trial(verdict, *map(rates, meter.results.values())))
    return trials, rates(meter_on(resources).run(usual, rounds=RECORDED))


def sequentially(
    sides: Callable[[int], tuple[Sequence[float], Sequence[float]]], paired: bool
) -> Trial:
    """The steady rate alone, at its share of the false alarms."""
    for rounds in looks(MAX_ROUNDS):
        series = Series("the steady rate", *sides(rounds), paired=paired)
        comparison, is_settled = regression.judge(series, TOLERANCE, tests=2)
        if is_settled:
            break
    return Trial(comparison.verdict, *sides(rounds))


def replay_against_baseline(recorded: list[float], factor: float) -> Trial:
    old, new = recorded[:BASELINE_ROUNDS], recorded[BASELINE_ROUNDS:]
    return sequentially(lambda n: (old, [r * factor for r in new[:n]]), paired=False)


def replay_side_by_side(recorded: list[float], factor: float) -> Trial:
    old = [rate for at, rate in enumerate(recorded) if at % 4 in (0, 3)]
    new = [rate * factor for at, rate in enumerate(recorded) if at % 4 in (1, 2)]
    return sequentially(lambda n: (old[:n], new[:n]), paired=True)


def row(name: str, trials: list[Trial]) -> list[str]:
    verdicts = Counter(trial.verdict for trial in trials)
    return [
        name,
        str(len(trials)),
        str(verdicts["regressed"]),
        str(verdicts["inconclusive"]),
        f"{statistics.fmean(len(trial.candidate) for trial in trials):.1f}",
        str(sum(trial.fails_plain_rule() for trial in trials)),
    ]


if __name__ == "__main__":
    with session_resources("express") as resources:
        for title, measure, replay in (
            ("latency-bound, against a baseline", latency_bound, replay_against_baseline),
            ("CPU-bound, side by side", cpu_bound, replay_side_by_side),
        ):
            live, recorded = measure(resources)
            noise = statistics.stdev(recorded) / statistics.fmean(recorded)
            print(f"{title}: recorded rounds vary by {noise:.1%}")
            rows = [["", "comparisons", "failed", "inconclusive", "rounds", "median:10% failed"]]
            for (kind, trials), factor in zip(live.items(), (1, SLOWED), strict=True):
                replayed = [replay(recorded[2 * start :], factor) for start in range(REPLAYED)]
                rows += [row(f"{kind}, live", trials), row(f"{kind}, replayed", replayed)]
            show(rows)
