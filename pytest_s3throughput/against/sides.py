"""The ends of a comparison of revisions.

For the `Leader`, in the working tree's pytest, the base is one more side of the measuring loop.
The `Follower`, in the base's pytest, takes the turns that the leader asks for.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..gate import headroom, start, wording
from ..gate.compare import Judgement, compare
from ..gate.evidence import main_figures
from ..gate.facts import Against, SlowerSetup
from ..gate.policy import Budget, Standing
from ..gate.sides import Sides
from ..gate.statistics import DEFAULT_TOLERANCE
from ..meter.gating import Gate
from ..meter.measure import EachOnce, Policy, Recordings, Side, measure
from ..meter.measurement import Measurement, waiting_turns
from ..meter.monitor import Monitor
from ..meter.options import ReadingOptions
from ..meter.recording import (
    BASE,
    CANDIDATE,
    Purpose,
    Recording,
    Sources,
    Turn,
    of_side,
    problems_in,
    rounds_of,
)
from ..meter.summary import summarize, summarize_pair
from ..results.errors import MissingPartError, PipelineError
from ..results.labels import BackendKind, Verdict
from ..results.metrics import RATE
from ..results.result import Comparison, Difference, Result
from ..settings import SessionSettings
from . import diff
from .checkout import Revision
from .messages import Bounds, Goal, Reply, is_traced
from .policies import FAILURES, Revisions, glimpsed_pairs, pairs_without_step, sliced_rounds

_CHANGED = "the test has changed since the base: each side ran its own, on the same data"
_TRACED = (
    "a coverage tool, profiler or debugger slowed only one side; run pytest without it, or load "
    "it as a plugin, such as pytest-cov"
)
_REPLACED = (
    "today's test ran on both sides, which would hide a slowdown in its own code, and it may have "
    "replaced the base's {}; a rename is recognised if the test changes little else"
)
_GLIMPSE_SECONDS = 2.0
"""A first round ends this long after its first batch, so that both sides soon have figures."""
_SHORTEST_GLIMPSE = 0.5
"""A shorter round would hold little but its first batches."""
_GLIMPSES_IN_BUDGET = 8
"""The two sides' first rounds then take a quarter of a test's budget, and leave slices the rest."""
_DECIDING = (Purpose.ROUND, Purpose.SLICE, Purpose.GLIMPSE, Purpose.START)
_PAIRED = "compare() compares its two loaders only with each other, and not with {}; run() does"


@dataclass(frozen=True)
class Base:
    """The base revision, and the pytest process that runs it. A script needs no such process."""

    revision: Revision
    settings: SessionSettings
    ask: Callable[[Goal], Reply] | None = None
    warnings: Sequence[str] = ()
    changed_packages: Sequence[Difference] = ()
    """The versions that differ between the sides."""

    @property
    def label(self) -> str:
        return self.revision.label


class RemoteSide:
    """One measurement of the test, as the base's process runs it."""

    def __init__(self, ask: Callable[[Turn], Reply]) -> None:
        self.last_reply = Reply()
        self._ask = ask

    def take_turn(self, turn: Turn) -> Recording:
        # In its own process, the base is the only side.
        reply = self._ask(replace(turn, side=CANDIDATE))
        self.last_reply = reply
        if reply.recording is None:
            return Recording(turn, Sources(), problem=reply.problem or "the base gave no figures")
        problem = reply.problem or reply.recording.problem
        return replace(reply.recording, turn=turn, problem=problem, ended_at=time.monotonic())


class Leader(Gate):
    """The candidate's first round comes first, as it would without a base."""

    has_other_process = True
    candidate: Revision | None = None
    """The commit that is measured, unless that is the working tree."""

    def __init__(self, monitor: Monitor, budget: Budget | None, base: Base) -> None:
        super().__init__(monitor, budget)
        self.base = base
        self._began = time.monotonic()
        self._sides: dict[str, RemoteSide] = {}
        self._warnings = dict.fromkeys(base.warnings)
        self._second_calls: dict[str, list[Turn]] = {}
        """For each measurement whose set-up grew, the rounds that check it, if time allows."""

    def other_sides(self, measurement: Measurement) -> Mapping[str, Side]:
        # The base would take the machine from any loop that is being recorded.
        if measurement.partner or measurement.has_own_base or self.monitor.is_recording:
            return {}
        return {BASE: self._side_of(measurement)}

    def policy(self, measurement: Measurement) -> Policy:
        if measurement.partner:
            return super().policy(measurement)
        if measurement.name in self._second_calls:
            return EachOnce(self._second_calls[measurement.name])
        return self._revisions(measurement)

    def _revisions(self, measurement: Measurement) -> Revisions:
        # A watched loop without its step may fail that call, and leave the other ranks waiting.
        is_safe_without_step = measurement.repeats or not self.monitor.ranks
        return Revisions(
            (CANDIDATE, BASE),
            measurement.limits,
            measurement.time,
            judge=functools.partial(self.judge, measurement),
            wants_profile=functools.partial(self._announces_profile, measurement),
            is_over=functools.partial(self._is_over, measurement),
            tolerance=self._tolerance,
            glimpse=self._seconds_of_glimpse(measurement),
            # While one watched loop is paused, the time of the test's other loops would run on.
            may_pause=measurement.repeats or len(self.measurements) == 1,
            may_cut=measurement.repeats,
            may_launch=measurement.has_own_base,
            may_drop_step=is_safe_without_step and not (measurement.has_own_base or self.candidate),
        )

    def first_turn(self, measurement: Measurement) -> Turn:
        # A later loop may run inside an earlier one, whose figures a cut would flatter.
        is_first = len(self.measurements) == 1
        return Turn(glimpse=self._seconds_of_glimpse(measurement) if is_first else None)

    def _seconds_of_glimpse(self, measurement: Measurement) -> float | None:
        """Leave most of a budget for the slices, which decide. None asks for a whole round."""
        if measurement.limits.fixed or self.monitor.ranks:
            return None
        if rounds := rounds_of(measurement.so_far(), CANDIDATE):
            return rounds[0].turn.glimpse  # The base reads for as long.
        share = self.budget.left_for_test / _GLIMPSES_IN_BUDGET if self.budget else _GLIMPSE_SECONDS
        return min(max(share, _SHORTEST_GLIMPSE), _GLIMPSE_SECONDS)

    def _is_over(self, measurement: Measurement, recordings: Recordings) -> bool:
        """Return whether the glimpses and slices have failed the test, and that is all to know."""
        judged = self.judge(measurement, recordings)
        verdict = judged.comparison.verdict if judged.comparison else None
        if verdict not in FAILURES or verdict in self.base.settings.allow:
            return False
        if not measurement.time.allows(0):
            return True
        has_limits = bool(self.config.thresholds or self.config.forbid)
        return judged.standing is Standing.FINAL and (bool(self.budget) or not has_limits)

    def after_slice(self, measurement: Measurement) -> None:
        sides = {BASE: self._side_of(measurement)}
        policy = _OnlySlices(replace(self._revisions(measurement), may_pause=True))
        measurement.waiting_turn = measure(sides, policy, measurement.recordings)

    def next_call(self, measured: Sequence[Measurement]) -> dict[Measurement, Turn]:
        """Once the loops are decided, call the test again if its set-up seems to have grown."""
        if turns := super().next_call(measured):
            return turns
        for measurement in measured:
            recordings = measurement.recordings
            if measurement.has_own_base:  # A script's launches have been compared.
                continue
            if measurement.name in self._second_calls or not self._setup_growth(recordings, 0):
                continue
            comparison = self.judge(measurement, recordings).comparison
            if measurement.partner or (comparison and comparison.verdict == Verdict.REGRESSED):
                continue
            rounds = {side: rounds_of(recordings, side) for side in (CANDIDATE, BASE)}
            firsts = [recorded[0].epochs[0].figures for recorded in rounds.values()]
            seconds = sum(first.seconds + (first.setup_seconds or 0) for first in firsts)
            second = [Turn(side, number=len(recorded)) for side, recorded in rounds.items()]
            self._second_calls[measurement.name] = (
                second if measurement.time.allows(seconds) else []
            )
        return super().next_call(measured)

    def before_result(self, measurement: Measurement) -> None:
        """Have the base run its first round, so that the test can assert on a comparison."""
        if self.monitor.ranks:  # One rank may read its result alone.
            return
        if rounds := rounds_of(measurement.so_far(), CANDIDATE):
            first = EachOnce([replace(rounds[0].turn, side=BASE)])
            measure(self.other_sides(measurement), first, measurement.recordings)

    def _side_of(self, measurement: Measurement) -> RemoteSide:
        name = measurement.name
        if name not in self._sides:
            self._sides[name] = RemoteSide(lambda turn: self._ask(name, turn))
        return self._sides[name]

    def _ask(self, name: str, turn: Turn) -> Reply:
        bounds = {}
        for measurement in self.measurements.values():
            workload = measurement.sources.workload
            bounds[measurement.name] = Bounds(workload.epochs, workload.batches, workload.seconds)
        assert self.base.ask
        is_beyond_budget = self.measurements[name].time.has_run_out
        is_owed = turn.purpose is Purpose.ROUND and (turn.number == 0 or is_beyond_budget)
        is_owed = is_owed or turn.purpose is Purpose.NO_STEP
        reply = self.base.ask(Goal(name, turn, bounds, name in self._second_calls, is_owed))
        self.measurements[name].context.after_epoch()  # The base's time is no part of a set-up.
        if self.monitor.ranks:  # All ranks must decide alike.
            replies = self.monitor.ranks.gather(reply, patient=True)
            failures = (answer for answer in replies if answer.problem or answer.strays)
            reply = next(failures, replies[0])
        if reply.strays:
            raise PipelineError(
                f"cannot compare with {self.base.label}, since its side ran the working tree's "
                f"code: {'; '.join(reply.strays[:3])}"
            )
        if reply.has_changed:
            self._warnings[_CHANGED] = None
        if reply.recording and reply.remark:
            self._warnings[reply.remark] = None
        if reply.recording and reply.is_traced != is_traced():
            self._warnings[_TRACED] = None
        return reply

    def judge(self, measurement: Measurement, recordings: Recordings) -> Judgement:
        label = self.base.label
        if measurement.partner:
            judged = super().judge(measurement, recordings)
            return judged._replace(warnings=(*judged.warnings, _PAIRED.format(label)))
        second_call = self._second_calls.get(measurement.name, [])
        of_loops = [recording for recording in recordings if recording.turn not in second_call]
        results = summarize_pair(of_loops)
        if not results:
            return self._without_base(measurement, recordings)
        judged = compare(
            *results,
            self.config.tolerances,
            measurement.limits.budget,
            Against.REVISION,
            sliced_rounds(recordings),
            glimpsed_pairs(recordings),
        )
        assert judged.comparison
        comparison = self._with_base_and_packages(judged.comparison)
        comparison = replace(comparison, seconds=self._time_taken(recordings))
        comparison = self._with_doubts(comparison, measurement, recordings)
        if comparison.verdict not in FAILURES and not self.candidate:
            comparison = _with_headroom(comparison, Sides.aligned(*results), recordings)
        warnings = [*judged.warnings, *self._warnings]
        old, new = (result.loader and result.loader.partition(" with ")[0] for result in results)
        if old != new:
            warnings.append(f"the base's loader is {old}; check that it is the same one")
        first = measurement.name in self._second_calls and self._setup_growth(recordings, 0)
        if first:
            taken = {recording.turn for recording in recordings if recording.is_round}
            if not (second_call and taken.issuperset(second_call)):
                comparison = start.with_setup_growth(comparison, first, is_confirmed=False)
            elif second := self._setup_growth(recordings, -1):
                comparison = start.with_setup_growth(comparison, second, is_confirmed=True)
            else:
                warnings.append(wording.one_off_setup(first))
        return judged._replace(comparison=comparison, warnings=tuple(warnings))

    def _with_base_and_packages(self, comparison: Comparison) -> Comparison:
        comparison = replace(comparison, baseline=self.base.label)
        return comparison.with_packages(self.base.changed_packages)

    def _without_base(self, measurement: Measurement, recordings: Recordings) -> Judgement:
        """Return the verdict on a base that has no figures, once it has said why."""
        problems = problems_in(of_side(recordings, BASE))
        result = summarize(of_side(recordings, CANDIDATE))
        if not (result and problems):
            return Judgement(None)
        verdict = self._side_of(measurement).last_reply.verdict
        comparison = Comparison(verdict, problems[0], figures=main_figures(None, result))
        return Judgement(self._with_base_and_packages(comparison), warnings=tuple(self._warnings))

    def _with_doubts(
        self, comparison: Comparison, measurement: Measurement, recordings: Recordings
    ) -> Comparison:
        """Withhold a pass if the base's figures may not be those of its own loader at work."""
        if comparison.verdict == Verdict.REGRESSED:
            return comparison
        problems = problems_in(of_side(recordings, BASE))
        if problems and comparison.verdict == Verdict.INCONCLUSIVE:
            comparison = comparison.with_note(problems[0])
        if _was_done_early(measurement, recordings):
            return replace(comparison, verdict=Verdict.INCOMPARABLE, message=wording.DONE_EARLY)
        if replaced := self._replaced_by(measurement):
            message = _REPLACED.format(replaced)
            return replace(comparison, verdict=Verdict.INCOMPARABLE, message=message)
        return comparison

    def checked(self, measurement: Measurement) -> Result | None:
        """Add the lines of the change that the evidence for a regression points to."""
        result = super().checked(measurement)
        comparison = result and result.comparison
        if not (result and comparison) or measurement.partner:
            return result
        if comparison.verdict != Verdict.REGRESSED:
            return result
        return replace(result, comparison=diff.with_edits(result, comparison, self._edited_lines))

    @functools.cached_property
    def _edited_lines(self) -> list[diff.EditedLine]:
        return diff.edited_lines(self.base.revision, self.candidate)

    @property
    def _tolerance(self) -> float:
        """The tolerance of the rate, which a comparison of revisions always gates."""
        return self.config.tolerances.get(RATE, DEFAULT_TOLERANCE)

    def _setup_growth(self, recordings: Recordings, round: int) -> SlowerSetup | None:
        """Compare the work before the loop in each side's first round, or with -1 in its last."""
        sides = [rounds_of(recordings, side) for side in (BASE, CANDIDATE)]
        if not all(rounds and rounds[round].epochs for rounds in sides):
            return None
        before, after = (rounds[round].epochs[0].figures for rounds in sides)
        is_timed = sides[0][0].sources.backend != BackendKind.MOTO
        return start.setup_growth(before, after, self._tolerance, is_timed)

    def _replaced_by(self, measurement: Measurement) -> str | None:
        """Return what the base has and nothing is compared with, if it lacks this measurement."""
        reply = self._side_of(measurement).last_reply
        lost = [name for name in reply.other_measurements if name not in self.measurements]
        return f"measurement {lost[0]!r}" if lost else reply.replaced

    def _time_taken(self, recordings: Recordings) -> float:
        """Return the time from the start of the test until its verdict."""
        timed = [recording for recording in recordings if recording.turn.purpose in _DECIDING]
        return round(max(recording.ended_at for recording in timed) - self._began, 1)


def _with_headroom(comparison: Comparison, sides: Sides, recordings: Recordings) -> Comparison:
    if not headroom.may_be_hidden(sides.before):
        return comparison
    pairs = pairs_without_step(recordings)
    if not pairs:
        return comparison.with_note(wording.UNKNOWN_HEADROOM)
    lost = headroom.loss(sides, pairs)
    return comparison.with_note(wording.lost_headroom(lost)) if lost else comparison


def _was_done_early(measurement: Measurement, recordings: Recordings) -> bool:
    """Only an iterator works beside the set-up. A list or a DataLoader's dataset is part of it."""
    first = rounds_of(recordings, BASE)[0]
    if measurement.repeats or not first.epochs or first.sources.backend == BackendKind.MOTO:
        return False
    return not first.epochs[0].has_fetches and start.was_done_early(first.epochs[0].figures)


@dataclass(frozen=True)
class _OnlySlices:
    """The policy while a watched loop is paused, since no other turn can run inside that."""

    policy: Revisions

    def next_turn(self, recordings: Recordings) -> Turn | None:
        return self.policy.next_slice(recordings)


class Released(MissingPartError):
    """Ends the base's test as a skip, where it would begin a measurement that nobody wants."""


@dataclass(frozen=True)
class _AsAsked:
    """The policy of one measurement: the turn that the candidate asks for is next."""

    follower: Follower
    name: str
    may_answer: bool

    def next_turn(self, recordings: Recordings) -> Turn | None:
        goal = self.follower.answer() if self.may_answer else self.follower.open_goal()
        if not rounds_of(recordings, CANDIDATE):  # The test needs a result to go on.
            return _first_turn(goal, self.name)
        is_for_this_call = goal and goal.name == self.name and self.follower.may_take(goal)
        return goal.turn if goal and is_for_this_call else None


def _first_turn(goal: Goal | None, name: str) -> Turn:
    return Turn(glimpse=goal.turn.glimpse if goal and goal.name == name else None)


class Follower(Gate):
    """`exchange` sends a reply, and waits for the next goal.

    When there is none, the test runs on to its end, since it may have something to undo.
    """

    has_other_process = True

    def __init__(
        self, monitor: Monitor, goal: Goal, exchange: Callable[[Reply], Goal | None]
    ) -> None:
        super().__init__(monitor)
        self._goal: Goal | None = goal
        self._exchange = exchange
        self._called_for: Goal | None = None
        """The goal for which the test function was last called again."""

    def bounded(self, name: str, options: ReadingOptions) -> ReadingOptions:
        if self._goal is None:
            raise Released("the comparison is over")
        bounds = self._goal.bounds.get(name)
        return replace(options, **bounds._asdict()) if bounds else options

    def first_turn(self, measurement: Measurement) -> Turn:
        return _first_turn(self._goal, measurement.name)

    def policy(self, measurement: Measurement) -> Policy:
        if measurement.partner:  # Nobody asks for these, so one round of each loader will do.
            return EachOnce([Turn(BASE), Turn(CANDIDATE)])
        # An answer gives the machine away, which no loop that is being recorded must see.
        return _AsAsked(self, measurement.name, may_answer=not self.monitor.is_recording)

    def after_slice(self, measurement: Measurement) -> None:
        policy = _AsAsked(self, measurement.name, may_answer=True)
        measurement.waiting_turn = policy.next_turn(measurement.recordings)

    def next_call(self, measured: Sequence[Measurement]) -> dict[Measurement, Turn]:
        while goal := self.answer():
            wanted = self.measurements.get(goal.name)
            if wanted and wanted.error:
                raise wanted.error
            is_known = wanted and rounds_of(wanted.recordings, CANDIDATE)
            if (is_known or self._has_only_cut_calls()) and goal != self._called_for:
                self._called_for = goal
                for measurement in self.measurements.values():
                    measurement.waiting_turn = self._turn_in_next_call(measurement, goal)
                return waiting_turns(self.measurements.values())
            if goal.name.isdigit():
                problem = "the base's test lacks this measurement"
            else:
                problem = f"the base's test lacks a measurement named {goal.name!r}"
            reply = Reply(problem=problem, lacks_it=True, other_measurements=(*self.measurements,))
            self._goal = self._exchange(reply)
        raise Released("the comparison is over")

    def _has_only_cut_calls(self) -> bool:
        """Return whether the test may have ended early, before one of its measurements."""
        loops = [
            measurement for measurement in self.measurements.values() if not measurement.repeats
        ]
        rounds = [rounds_of(loop.recordings, CANDIDATE) for loop in loops]
        return any(recorded and recorded[-1].is_glimpse for recorded in rounds)

    def _turn_in_next_call(self, measurement: Measurement, goal: Goal) -> Turn | None:
        if measurement.name == goal.name:
            return goal.turn
        if goal.turn.explains:
            return None if _recording_for(measurement, goal.turn) else goal.turn
        # The test's other loops run in that call anyway, and the candidate will ask for them next.
        return Turn(number=len(rounds_of(measurement.recordings, CANDIDATE)))

    def answer(self) -> Goal | None:
        """Reply to each goal that has been reached, and return the first that has not."""
        while self._goal and not self.open_goal():
            measurement = self.measurements[self._goal.name]
            self._goal = self._exchange(self.last_reply())
            measurement.context.after_epoch()  # The candidate's time is no part of a set-up.
        return self._goal

    def may_take(self, goal: Goal) -> bool:
        """Return whether the current call of the test function can serve the goal."""
        return not goal.needs_new_call or goal == self._called_for

    def open_goal(self) -> Goal | None:
        return None if self.last_reply().recording else self._goal

    def last_reply(self) -> Reply:
        """Return the reply to the current goal, which has no recording unless that is reached."""
        wanted = self._goal and self.measurements.get(self._goal.name)
        if not (self._goal and wanted) or wanted.error:
            return Reply()
        recording = _recording_for(wanted, self._goal.turn)
        if recording is None:
            return Reply()
        # The function that prices requests cannot be sent, and no verdict needs it.
        return Reply(replace(recording, sources=replace(recording.sources, cost=None)))

    def judge(self, measurement: Measurement, recordings: Recordings) -> Judgement:
        result = summarize(recordings)
        if measurement.partner or not result:
            return super().judge(measurement, recordings)
        # The test may assert on its comparison, and must get past that here too.
        figures = main_figures(result, result)
        same = Comparison(Verdict.UNCHANGED, "this is the base", 1.0, (1.0, 1.0), figures=figures)
        return Judgement(same)


def _recording_for(measurement: Measurement, turn: Turn) -> Recording | None:
    return next((recording for recording in measurement.recordings if recording.turn == turn), None)


# A comparison of two commits, in which the working tree takes no turn.


# An estimate that only steers a search needs no verdict, which near the tolerance takes minutes.
_PAIRS_FOR_ESTIMATE = 11
_ROUNDS_FOR_ESTIMATE = 5
_OTHER_COMMIT = "other commit"
"""Marks a goal for the candidate's process, since each process knows itself as the candidate."""


class Between(Leader):
    """Leads two other processes. Unless it `is_final`, it stops early and takes no profile."""

    def __init__(
        self, monitor: Monitor, budget: Budget | None, base: Base, candidate: Base, is_final: bool
    ) -> None:
        def ask(goal: Goal) -> Reply:
            asked = candidate if goal.turn.side == _OTHER_COMMIT else base
            assert asked.ask
            return asked.ask(replace(goal, turn=replace(goal.turn, side=CANDIDATE)))

        warnings = [*base.warnings, *candidate.warnings]
        super().__init__(monitor, budget, replace(base, ask=ask, warnings=warnings))
        self.candidate = candidate.revision
        self._is_final = is_final
        self._begun: set[Measurement] = set()

    def take_turns(self, measurement: Measurement, sides: Mapping[str, Side]) -> None:
        if measurement.partner:  # Its two loaders are compared with each other.
            return super().take_turns(measurement, sides)
        if measurement not in self._begun:
            self._begun.add(measurement)
            measurement.recordings.clear()  # A watched loop has run once, in the working tree.
            if not self._is_final:
                most = min(measurement.limits.most, _ROUNDS_FOR_ESTIMATE)
                measurement.limits = replace(measurement.limits, most=most)
        if not measurement.has_own_base:
            sides = {CANDIDATE: RemoteSide(lambda turn: self._ask_candidate(measurement, turn))}
        return super().take_turns(measurement, sides)

    def _ask_candidate(self, measurement: Measurement, turn: Turn) -> Reply:
        reply = self._ask(measurement.name, replace(turn, side=_OTHER_COMMIT))
        if not reply.recording and turn.purpose is not Purpose.PROFILE:
            raise PipelineError(reply.problem or "it gave no figures")
        return reply

    def policy(self, measurement: Measurement) -> Policy:
        policy = super().policy(measurement)
        return policy if self._is_final else _Estimate(policy)

    def _wants_profile(self, measurement: Measurement) -> bool:
        return self._is_final and super()._wants_profile(measurement)

    def before_result(self, measurement: Measurement) -> None:
        """Do nothing, since the result that a watched loop reads is the working tree's."""


@dataclass(frozen=True)
class _Estimate:
    """Follows a policy until there are enough slices for an estimate."""

    policy: Policy

    def next_turn(self, recordings: Recordings) -> Turn | None:
        turn = self.policy.next_turn(recordings)
        slices = sum(recording.turn.purpose is Purpose.SLICE for recording in recordings)
        is_enough = turn and turn.purpose is Purpose.SLICE and slices >= 2 * _PAIRS_FOR_ESTIMATE
        return None if is_enough else turn
