"""What one meter's results are held to, which turns that takes, and their verdicts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..findings.rounds import CACHE_OR_LEAK, FIX_CACHE_OR_LEAK, blind_spots, may_be_cache
from ..gate import outcome
from ..gate.baselines import History
from ..gate.compare import Judgement, Tolerances, compare
from ..gate.facts import Against
from ..gate.policy import MAX_ROUNDS, Budget
from ..profiler.hotspots import changes
from ..results.labels import ALL, BackendKind, Code, Verdict
from ..results.result import Finding, Machine, Result
from ..results.units import format_seconds
from .measure import Policy, Recordings, Rounds, Side, measure
from .measurement import Measurement, waiting_turns
from .monitor import Monitor
from .options import ReadingOptions
from .recording import BASE, CANDIDATE, Turn, of_side, rounds_of
from .summary import summarize, summarize_pair


@dataclass(frozen=True)
class MeterConfig:
    """What a test's markers and the run's options ask for. The defaults serve outside pytest."""

    test: str | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=dict)
    history: History = field(default_factory=History)
    machine: Machine = field(default_factory=Machine)
    epochs: int = 1
    rounds: int | None = None
    forced_rounds: int | None = None
    max_rounds: int = MAX_ROUNDS
    headroom: bool = False
    profile: bool | None = None
    """With None, a profile is taken only to explain a failure, or to be saved with a baseline."""
    forbid: tuple[str, ...] = ()
    backend: BackendKind = BackendKind.NONE
    inherited_memory: int | None = None


class Gate:
    """Holds a test's results to their saved baselines, or one loader to another.

    Its two subclasses are the two processes of --throughput-against. A verdict is worked out anew
    each time, since a marker may bring a tolerance after the rounds have run.
    """

    has_other_process = False

    def __init__(self, monitor: Monitor, budget: Budget | None = None) -> None:
        self.monitor = monitor
        self.budget = budget
        self.config = MeterConfig()
        self.measurements: dict[str, Measurement] = {}
        self.before_profile: Callable[[], object] = lambda: None
        """Called when a profile is next. It takes whole rounds, and changes no verdict."""

    def bounded(self, name: str, options: ReadingOptions) -> ReadingOptions:
        """Return the options with which the measurement of this name is to run."""
        return options

    def first_turn(self, measurement: Measurement) -> Turn:
        """Return the turn for a new measurement's loop, which the user may begin at any time."""
        return Turn()

    def take_turns(self, measurement: Measurement, sides: Mapping[str, Side]) -> None:
        """Measure with these sides of this process, until it is enough or another one is next."""
        everyone = {**self.other_sides(measurement), **sides}
        policy = self.policy(measurement)
        measurement.waiting_turn = measure(everyone, policy, measurement.recordings)

    def other_sides(self, measurement: Measurement) -> Mapping[str, Side]:
        """Return the sides in other processes that may take a turn now."""
        return {}

    def policy(self, measurement: Measurement) -> Policy:
        sides = (BASE, CANDIDATE) if measurement.partner else (CANDIDATE,)
        judge = functools.partial(self.judge, measurement)
        wants_profile = functools.partial(self._announces_profile, measurement)
        return Rounds(sides, measurement.limits, measurement.time, judge, wants_profile)

    def after_slice(self, measurement: Measurement) -> None:
        """Let the other process run while a watched loop is paused, and set the waiting turn."""
        raise NotImplementedError("only a comparison of revisions takes slices")

    def next_call(self, measured: Sequence[Measurement]) -> dict[Measurement, Turn]:
        """Return the turns that need another call of the test function, if any."""
        for measurement in measured:
            self.take_turns(measurement, {})
        return waiting_turns(measured)

    def before_result(self, measurement: Measurement) -> None:
        """Called when the user reads a result. It may take time to complete that result."""

    def _announces_profile(self, measurement: Measurement) -> bool:
        """Return whether a profile is wanted, and if so call `before_profile`."""
        is_wanted = self._wants_profile(measurement)
        if is_wanted:
            self.before_profile()
        return is_wanted

    def _wants_profile(self, measurement: Measurement) -> bool:
        if self.config.profile is not None or measurement.partner:
            return bool(self.config.profile)
        result = self.checked(measurement)
        if not result or result.backend == BackendKind.MOTO:
            return False
        if self.config.history.saving:
            return True
        seconds = rounds_of(measurement.recordings, CANDIDATE)[-1].seconds
        return outcome.is_slow(result) and measurement.time.allows(seconds)

    def checked(self, measurement: Measurement) -> Result | None:
        """Return the result with its verdict, and checked for thresholds and forbidden findings."""
        recordings = measurement.so_far()
        result = summarize(of_side(recordings, measurement.side))
        if not result or measurement.side == BASE:
            return result
        judged = self.judge(measurement, recordings)
        result = self._with_verdict(measurement, result, judged)

        forbid = self.config.forbid
        if result.is_checkpoint:  # The other findings are about loaders.
            forbid = tuple(code for code in forbid if code in (ALL, Code.OVERSIZED_CHECKPOINT))
        rounds = rounds_of(recordings, CANDIDATE)
        ended = [recording.epochs for recording in rounds if recording.epochs]
        blind = blind_spots(ended) if ended and forbid and not result.is_checkpoint else {}
        checks = outcome.check_thresholds(result, self.config.thresholds)
        if ended and {ALL, Code.MEMORY_LEAK} & {*forbid} and may_be_cache(ended):
            doubt = Finding.of(Code.MEMORY_LEAK, CACHE_OR_LEAK, FIX_CACHE_OR_LEAK)
            result = replace(result, findings=[*result.findings, doubt])  # It is not ruled out.
        checks += outcome.check_findings(result, forbid, blind)
        warnings = (
            *(finding.message for finding in result.findings if finding.is_new),
            *result.warnings,
            *measurement.remarks,
            *judged.warnings,
            *outcome.unchecked(forbid, blind),
        )
        return replace(result, checks=checks, warnings=list(dict.fromkeys(warnings)))

    def _with_verdict(self, measurement: Measurement, result: Result, judged: Judgement) -> Result:
        comparison = judged.comparison
        if judged.before:
            result = replace(result, findings=outcome.new_first(judged.before, result))
            grown = changes(judged.before.hotspots, result.hotspots)
            if comparison and grown:
                comparison = replace(comparison, changes=grown, stacks=judged.before.stacks)
        was_cut_short = comparison and comparison.verdict == Verdict.INCONCLUSIVE
        if comparison and was_cut_short and self.budget and measurement.time.has_run_out:
            comparison = comparison.with_note(out_of(self.budget))
        return replace(result, comparison=comparison)

    def judge(self, measurement: Measurement, recordings: Recordings) -> Judgement:
        most_rounds = measurement.limits.budget
        if measurement.partner:
            results = summarize_pair(recordings)
            if not results:
                return Judgement(None)
            return compare(*results, self.config.tolerances, most_rounds, Against.LOADER)
        result = summarize(recordings)
        if not result:
            return Judgement(None)
        return self.config.history.judge(
            result, self.config.machine, self.config.tolerances, most_rounds
        )


def out_of(budget: Budget) -> str:
    seconds = format_seconds(budget.seconds).replace(" ", "")
    return f"--throughput-budget={seconds} left no more time"
