"""What the `throughput_meter` fixture gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict

from ..errors import SettingError, ThroughputError
from ..measure import pooling
from ..measure.epoch import is_one_shot
from ..measure.job import Job, Surroundings
from ..measure.round import Round
from ..result import Comparison, Result
from ..trainers.base import Trainer
from ..units import parse_count, parse_duration, unknown
from ..verdict import baseline as baselines
from ..verdict import regression, thresholds
from ..verdict.cost import request_cost
from .dataset import S3Dataset
from .gate import Gate
from .measurement import Measurement
from .settings import Case
from .workbench import Workbench

if TYPE_CHECKING:
    from typing_extensions import Unpack

Loader = Iterable[Any] | Callable[[], Iterable[Any]]
Step = Callable[[Any], Any]


class Options(TypedDict, total=False):
    """See docs/reference.md."""

    count: Callable[[Any], int] | int
    key: Callable[[Any], Any] | str | int
    size: Callable[[Any], int]
    batches: int | None
    seconds: float | str | None
    epochs: int
    rounds: int
    expect: int
    drop_last: bool
    resampled: bool
    prefetch: int


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "count": lambda count: count if callable(count) else parse_count(count),
    "batches": parse_count,
    "seconds": parse_duration,
    "epochs": parse_count,
    "rounds": parse_count,
    "expect": parse_count,
    "prefetch": lambda depth: parse_count(depth, 0),
}


class ThroughputMeter:
    """Measures any iterable of batches, with or without a step."""

    def __init__(
        self, bench: Workbench, case: Case, test: str = "", gate: Gate | None = None
    ) -> None:
        self._bench, self._case, self._test, self._gate = bench, case, test, gate or Gate()
        self._around = Surroundings(
            team=bench.team,
            servers=bench.server_pids,
            progress=bench.progress,
            timeout=case.timeout,
        )
        self._dataset: S3Dataset | None = None
        self._measurements: list[Measurement] = []
        self._calls = 0
        """In this call of the test function, which is called again when only that gives a round."""
        self._latest: Measurement | None = None
        self._late_error: Exception | None = None
        self._watching: Generator[Any, None, None] | None = None

    def run(self, loader: Loader, step: Step | None = None, **options: Unpack[Options]) -> Result:
        """Feed every batch to `step`, for as many rounds as the test needs."""
        job, measurement = self._begin(loader, step, options, has_step=step is not None)
        if not measurement.rounds or self._wants_more(measurement):
            self._drive(job, measurement)
        while not is_one_shot(loader) and self._wants_more(measurement):
            self._drive(job, measurement)
        self._conclude(job, measurement)
        return self.result

    def watch(self, loader: Loader, **options: Unpack[Options]) -> Iterator[Any]:
        """The loader's batches, for your own loop. Afterwards, read `result`."""
        job, measurement = self._begin(loader, None, options, has_step=True)
        self._watching = self._watch(job, measurement)
        return self._until_left(self._watching)

    def compare(
        self,
        baseline: Loader,
        candidate: Loader,
        step: Step | None = None,
        **options: Unpack[Options],
    ) -> Comparison:
        """Run two pipelines in turn, until it is clear whether the candidate is slower."""
        if is_one_shot(baseline) or is_one_shot(candidate):
            raise SettingError(
                "compare() reads each loader many times; pass the functions that make them"
            )
        sides = [
            self._begin(side, step, options, step is not None) for side in (baseline, candidate)
        ]
        before, after = sides[0][1], sides[1][1]
        before.side_by_side = after.side_by_side = before.is_reference = True
        tolerance = self._gate.tolerance
        tolerance = regression.DEFAULT_TOLERANCE if tolerance is None else tolerance
        budget = after.wanted_rounds or self._gate.budget
        while after.comparison is None:
            # ABBA, so that neither side always has the warmer machine.
            for job, measurement in sides[:: -1 if len(after.rounds) % 2 else 1]:
                self._drive(job, measurement)
            old, new = ([pooling.over_epochs(r.epochs) for r in m.rounds] for m in (before, after))
            rates = [[one.samples_per_second for one in side] for side in (old, new)]
            verdict = regression.judge(regression.between_pairs(*rates), tolerance, budget)
            settled = regression.is_look(len(new), budget) and regression.is_settled(verdict)
            if len(new) >= budget or (settled and not after.wanted_rounds):
                if grown := baselines.grown_counts(old, new):
                    verdict = replace(verdict, message=f"{verdict.message}; {grown}")
                after.comparison = verdict
        return after.comparison

    @property
    def result(self) -> Result:
        """The result of the latest `run`, `watch` or `compare` (its candidate)."""
        self._stop_watching()
        if self._latest is None or not self._latest.rounds:
            raise SettingError("nothing was measured yet; call run(), or loop over watch()")
        return self._judged(self._latest)

    def _attach(self, dataset: object, trainer: object) -> None:
        """The test's other fixtures, unless the user has put others in their place."""
        if isinstance(dataset, S3Dataset):
            self._dataset = self._around.dataset = dataset
        if isinstance(trainer, Trainer):
            self._around.trainer = trainer

    def _begin(
        self, loader: Loader, step: Step | None, options: Options, has_step: bool
    ) -> tuple[Job, Measurement]:
        self._stop_watching()
        parsed: dict[str, Any] = {"epochs": self._case.epochs}
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise unknown(name, Options.__annotations__, "argument")
            try:
                if value is not None:
                    parsed[name] = _PARSERS.get(name, lambda same: same)(value)
            except SettingError as error:
                raise SettingError(f"{name}=: {error}") from None
        if step is not None and not callable(step):
            raise SettingError(f"a step is a function of a batch, not {step!r}")
        rounds = parsed.pop("rounds", self._case.rounds)
        job = Job(loader, step, has_step, **parsed)
        if self._calls == len(self._measurements):
            self._measurements.append(self._new_measurement(job))
        self._latest = self._measurements[self._calls]
        self._latest.wanted_rounds = self._bench.settings.rounds or rounds
        self._calls += 1
        return job, self._latest

    def _new_measurement(self, job: Job) -> Measurement:
        dataset, team = self._dataset, self._bench.team
        workload: dict[str, Any] = {
            "epochs": job.epochs,
            "batches": job.batches,
            "seconds": job.seconds,
        }
        workload["ranks"] = team.size if team else 1
        sources: dict[str, Any] = {
            "test": self._test + (f" #{self._calls + 1}" if self._calls else "")
        }
        if dataset is not None:
            workload |= dataset._workload()
            sources |= {
                "backend": dataset._backend.label,
                "link_bandwidth": dataset._backend.link_bandwidth,
                "warnings": [*dataset._backend.warnings, *dataset._placed.warnings],
            }
        elif self._case.measured and self._bench.settings.backend == "moto":
            sources["backend"] = "moto"
        store, prices = workload.get("store", ""), self._bench.settings.prices
        return Measurement(
            sources | {"workload": workload}, lambda requests: request_cost(requests, store, prices)
        )

    def _round(self, job: Job, number: int) -> Round:
        name = self._test.rpartition("::")[2] or "measuring"
        return Round(job, self._around, f"{name}, round {number}")

    def _drive(self, job: Job, measurement: Measurement) -> None:
        one = self._round(job, len(measurement.rounds) + 1)
        _consume(one, job.step)
        measurement.rounds.append(one)

    def _watch(self, job: Job, measurement: Measurement) -> Generator[Any, None, None]:
        one = self._round(job, len(measurement.rounds) + 1)
        wanted = not measurement.rounds or self._wants_more(measurement)
        try:
            yield from one.batches()
        finally:
            if one.epochs and wanted:
                measurement.rounds.append(one)
        self._conclude(job, measurement)

    def _until_left(self, watching: Generator[Any, None, None]) -> Iterator[Any]:
        try:
            for batch in watching:
                yield batch
                del batch
        except GeneratorExit:  # `break`: Python would only print an error that is raised here
            try:
                watching.close()
            except Exception as error:
                self._late_error = error

    def _stop_watching(self) -> None:
        watching, self._watching = self._watching, None
        error, self._late_error = self._late_error, None
        if error:
            raise error
        if watching:
            watching.close()

    def _conclude(self, job: Job, measurement: Measurement) -> None:
        wanted = self._bench.settings.headroom and measurement.headroom is None
        if wanted and not is_one_shot(job.loader):
            result = measurement.result()
            if result.bottleneck == "accelerator":
                alone = self._round(replace(job, step=None, has_step=False), 0)
                _consume(alone, None)
                rate = pooling.over_epochs(alone.epochs).samples_per_second
                measurement.headroom = rate / result.samples_per_second

    def _wants_more(self, measurement: Measurement) -> bool:
        if measurement.side_by_side or not measurement.rounds:
            return False
        spent, fixed = len(measurement.rounds), measurement.wanted_rounds
        return self._gate.wants_another_round(measurement.result(), spent, fixed)

    def _judged(self, measurement: Measurement) -> Result:
        result = measurement.result()
        if measurement.is_reference:
            return result
        result = replace(result, checks=thresholds.check(result, self._case.thresholds))
        if measurement.side_by_side:
            return result
        budget = measurement.wanted_rounds or self._gate.budget
        return replace(result, comparison=self._gate.compare(result, budget))

    def _call_again(self) -> bool:
        """Whether the test function must run once more, to give a `watch` another round."""
        self._stop_watching()
        calls, self._calls = self._calls, 0
        return any(map(self._wants_more, self._measurements[:calls]))

    def _results(self) -> list[Result]:
        return [self._judged(one) for one in self._measurements if one.rounds]

    def _close(self) -> None:
        with contextlib.suppress(ThroughputError):  # the test has failed already
            self._stop_watching()


def _consume(one: Round, step: Step | None) -> None:
    batches = one.batches()
    for batch in batches:
        try:
            if step is not None:
                step(batch)
        except BaseException as error:
            batches.throw(error)  # so that the round ends its workers, and names a stall
        del batch
