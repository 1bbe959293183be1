"""Estimates of two revisions' rates, from slices of a round that they run in turn.

docs/ci.md explains the method.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ..results.labels import BackendKind, Verdict
from ..results.metrics import Figures, rate_in
from ..results.result import LoaderSettings, Result, workload_differences
from . import counts
from .facts import MainFigures, Ruling, Speed
from .sides import Sides, Terms
from .statistics import FALSE_ALARMS, Estimate, decide, drift_at, from_spread, plain_loss

_SHORTEST_SECONDS = 0.25
"""Handing over takes some milliseconds, which must be a small part of a slice."""
_FEWEST_WAVES = 2
"""A wave is one batch from each worker. A slice of one wave would only time the queue."""
_MOST_PAUSES = 40
"""Longer epochs get longer slices, so that the limit on pairs still covers three epochs."""
_STAGGERS = 5
"""A slice lasts this many times as long as it takes to set all workers going again."""
_LOOKS = (3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 90, 120)
"""A verdict is sought after this many pairs of steady slices. Each look is a chance of error."""
_FEWEST_TO_PASS = 6
"""Fewer pairs can agree by luck, and a wrong pass is never looked at again."""
_NOISE_OF_EDGES = 0.1
"""An epoch's start and end have few pairs, which are taken to be at least this noisy."""
_FREE_WORK = 1.7
"""Slices this much faster than a whole round have gained from their pauses, or from a cache."""
_BUSY_IN_PAUSE = 0.1
"""A side that uses more than this share of a core in its pauses has worked for free."""
_CPU_SLACK_SECONDS = 0.05
"""The kernel may book a process's CPU time up to 10 ms late, which is then in the pause."""
_BUSY_NEIGHBOUR = 0.25
"""Others must take a third of the cores to make a side take 1.5 times as long."""
_LEAST_FETCHED = 0.5
"""Slices that fetch less than this share of a whole round's bytes were served by a cache."""
_SECONDS_OF_STREAM = 8.0
"""A script's stream is read this long to find a shard's end. That keeps a check under a minute."""


@dataclass(frozen=True)
class Cadence:
    """The rhythm of a loop that can be paused without its loader working on."""

    batches: int
    batch_size: float
    workers: int
    depth: int
    step_seconds: float
    is_open_ended: bool = False
    """Whether the round read only until its rate was clear, and `batches` is the whole epoch's."""
    is_foreseeable: bool = False
    """Whether `batches` is known, and the loader buffers nothing that would speed up its end."""


@dataclass(frozen=True)
class SlicePlan:
    """How a round is cut into slices, between which another process has the machine."""

    cadence: Cadence
    batches: int
    """The batches in each slice but the last, which has the rest."""
    pauses: int
    round: int = 0


class Part(Enum):
    """Where in its epoch a slice lies."""

    OPENING = auto()
    STEADY = auto()
    CLOSING = auto()


@dataclass(frozen=True)
class Slice:
    part: Part
    samples: float
    seconds: float
    cpu_seconds: float
    bytes_fetched: int | None = None
    paused_seconds: float = 0.0
    """The length of the pause before the slice."""
    paused_cpu_seconds: float = 0.0


class Pair(NamedTuple):
    base: Slice
    candidate: Slice


@dataclass
class SlicedRounds:
    """The base's and the candidate's slices of each round."""

    rounds: list[tuple[Sequence[Slice], Sequence[Slice]]] = field(default_factory=list)
    stated_samples: float | None = None
    """The base's epoch as its loader states it, if the start of each side's foretells the rest."""

    @property
    def epoch_samples(self) -> float | None:
        """The length of the base's epoch, if it is stated or a sliced round has found it."""
        for base, candidate in self.rounds:
            if base and candidate and _is_of(Part.CLOSING, Pair(base[-1], candidate[-1])):
                return sum(piece.samples for piece in base)
        return self.stated_samples

    def pairs(self, part: Part) -> list[Pair]:
        if part is Part.CLOSING:
            pairs = [Pair(old[-1], new[-1]) for old, new in self.rounds if old and new]
        else:
            pairs = [pair for old, new in self.rounds for pair in map(Pair, old, new)]
        return [pair for pair in pairs if _is_of(part, pair)]

    def seconds_to_loss(self) -> float:
        """Return how far into its epoch the candidate first lost half as much as it ever did."""
        losses = []
        for base, candidate in self.rounds:
            elapsed = 0.0
            for old, new in zip(base, candidate, strict=False):
                elapsed += new.seconds
                losses.append((elapsed, new.seconds - old.seconds))
        most = max((lost for _, lost in losses), default=0.0)
        return min((elapsed for elapsed, lost in losses if lost > most / 2), default=0.0)

    @property
    def is_look(self) -> bool:
        """Whether a verdict is due. Before the first look, a plain loss can already give one."""
        pairs = len(self.pairs(Part.STEADY))
        return 0 < pairs < _LOOKS[0] or pairs in _LOOKS


def plans(cadences: Sequence[Cadence], rates: Sequence[float]) -> list[SlicePlan] | None:
    """Plan slices of about the same samples for each side. Return None if an epoch is too short."""
    samples = max(map(_fewest_samples, cadences, rates))
    samples = max(_in_whole_waves(cadence, samples) * cadence.batch_size for cadence in cadences)
    sizes = [(cadence, _in_whole_waves(cadence, samples)) for cadence in cadences]
    # The workers must have a full queue of tasks at every pause.
    pauses = min((cadence.batches - max(cadence.depth, 1)) // size for cadence, size in sizes)
    return [SlicePlan(cadence, size, pauses) for cadence, size in sizes] if pauses > 1 else None


def _fewest_samples(cadence: Cadence, rate: float) -> float:
    seconds = max(_SHORTEST_SECONDS, _STAGGERS * (cadence.workers - 1) * cadence.step_seconds)
    batches: float = max(_FEWEST_WAVES * cadence.workers, 1)
    if not cadence.is_open_ended:
        batches = max(batches, cadence.batches / _MOST_PAUSES)
    return max(seconds * rate, batches * cadence.batch_size)


def _in_whole_waves(cadence: Cadence, samples: float) -> int:
    """Return the batches that hold at least that many samples, and equally many of each worker."""
    wave = max(cadence.workers, 1)
    return wave * math.ceil(samples / cadence.batch_size / wave - 1e-6)


class Wanted(Enum):
    """What could still change the verdict on the rate."""

    NOTHING = auto()
    OPENINGS = auto()
    """Starting a new round would teach more than going on with this one."""
    SLICES = auto()


def wanted(before: Result, after: Result, sliced: SlicedRounds, tolerance: float) -> Wanted:
    """Return whether more slices could still change the verdict, and which."""
    if after.backend == BackendKind.MOTO or workload_differences(before, after):
        return Wanted.NOTHING
    sides = Sides.aligned(before, after)
    # Without a common count, the two sides' slices cannot be cut to the same length.
    if sides.terms not in (Terms.SAMPLES, Terms.AMOUNT):
        return Wanted.NOTHING
    trial = SlicedTrial(sides, sliced)
    if counts.growths(sides.before, sides.after) or not trial.is_sound():
        return Wanted.NOTHING
    decisions = [ruling.decision for ruling in trial.rulings(tolerance)]
    if not decisions:
        return Wanted.SLICES
    has_failed = any(decision.has_regressed and decision.is_settled for decision in decisions)
    is_settled = all(decision.is_settled for decision in decisions)
    if has_failed or len(trial.steady) >= _LOOKS[-1]:
        return Wanted.NOTHING
    if is_settled:
        return Wanted.SLICES if trial.may_have_missed_shard_ends() else Wanted.NOTHING
    if len(decisions) > 1 and decisions[0].is_settled and trial.is_start_most_in_doubt():
        return Wanted.OPENINGS
    return Wanted.SLICES


def is_quiet(*rounds: Figures) -> bool:
    """Return whether other processes were too idle to make a plain loss by chance."""
    return all((figures.cpu_taken_by_others or 0) < _BUSY_NEIGHBOUR for figures in rounds)


def shows_cache(before: Result, after: Result, sliced: SlicedRounds) -> bool:
    """Return whether either side's slices were served by a cache that its first round filled."""
    base = [piece for pieces, _ in sliced.rounds for piece in pieces]
    candidate = [piece for _, pieces in sliced.rounds for piece in pieces]
    return _are_cached(base, before) or _are_cached(candidate, after)


def whole_ratios(sides: Sides) -> list[float]:
    """Return the ratio of the rates over the whole epoch, for each pair of whole rounds."""
    pairs = zip(sides.before.rounds, sides.after.rounds, strict=False)
    return [new.samples / new.seconds * old.seconds / old.samples for old, new in pairs]


class SlicedTrial:
    """The slices of both sides, beside the whole rounds that came before them."""

    def __init__(self, sides: Sides, sliced: SlicedRounds) -> None:
        self._sides = sides
        self._sliced = SlicedRounds()
        for base, candidate in sliced.rounds:
            restated = [replace(piece, samples=piece.samples * sides.scale) for piece in base]
            self._sliced.rounds.append((restated, candidate))
        self.steady = self._sliced.pairs(Part.STEADY)
        self._is_cut_short = sides.before.is_cut_short or sides.after.is_cut_short
        self._epoch_samples: float | None = sides.before.samples
        if self._is_cut_short:
            self._epoch_samples = sliced.epoch_samples and sliced.epoch_samples * sides.scale

    def is_sound(self) -> bool:
        """Return whether both sides did the work of a whole round, and none of it in a pause."""
        if self._sides.added_buffer:
            return False
        base = [piece for pieces, _ in self._sliced.rounds for piece in pieces]
        candidate = [piece for _, pieces in self._sliced.rounds for piece in pieces]
        return _are_sound(base, self._sides.before) and _are_sound(candidate, self._sides.after)

    def rulings(self, tolerance: float) -> list[Ruling]:
        """Rule on the steady rate and on the whole epoch, once there are enough slices."""
        pairs = len(self.steady)
        first_round = whole_ratios(self._sides)[0]
        if pairs < _LOOKS[0]:
            ratios = [_cost([base]) / _cost([candidate]) for base, candidate in self.steady]
            may_decide = is_quiet(*self._sides.before.rounds, *self._sides.after.rounds)
            loss = may_decide and plain_loss([first_round, *ratios], tolerance)
            return [Ruling(Speed.STEADY, loss, rounds=1, pairs_of_slices=pairs)] if loss else []

        estimates = {Speed.STEADY: self._steady_rate()}
        if self._epoch_samples:
            estimates[Speed.WHOLE_EPOCH] = self._whole_epoch()
        chance = FALSE_ALARMS / len(_LOOKS) / len(estimates)
        if self._has_more_cpu(tolerance, chance):
            chance = 0.5  # The quieter signal has shown that the change is no accident.
        # Until a sliced round has ended, only the first round has seen all of the epoch.
        has_ended = bool(self._sliced.pairs(Part.CLOSING))
        if self._is_cut_short:
            samples = sum(pair.candidate.samples for pair in self.steady)
            has_ended = has_ended or samples >= self._sides.after.samples
        looked_slower = first_round < 1 - tolerance
        may_fail = has_ended or looked_slower
        may_pass = pairs >= _FEWEST_TO_PASS and (has_ended or not looked_slower)
        rulings = []
        for subject, estimate in estimates.items():
            error = math.hypot(estimate.error, drift_at(tolerance))
            decision = decide(replace(estimate, error=error), tolerance, chance)
            if decision.has_regressed and not may_fail:
                decision = replace(decision, is_settled=False)
            elif not decision.has_regressed and not may_pass:
                decision = replace(decision, verdict=Verdict.INCONCLUSIVE, is_settled=False)
            value = self._foreseen_rate() if subject is Speed.WHOLE_EPOCH else None
            rulings.append(Ruling(subject, decision, pairs_of_slices=pairs, value=value))
        is_suspect = any(ruling.decision.is_suspect for ruling in rulings)
        # What the first round lost may lie in the part that the slices have yet to reach.
        return [] if looked_slower and not (has_ended or is_suspect) else rulings

    def _foreseen_rate(self) -> float | None:
        """Return the candidate's rate over a whole epoch, if no round has measured that."""
        if not (self._is_cut_short and self._epoch_samples):
            return None
        return self._epoch_samples / sum(self._like_epochs()[1].values())

    def may_have_missed_shard_ends(self) -> bool:
        """Return whether to read on in a script's stream, of which no whole round will follow."""
        after = self._sides.after
        if not after.starts or self._epoch_samples or _has_passed_shard_ends(after):
            return False
        _, pieces = self._sliced.rounds[-1]
        return sum(piece.seconds for piece in pieces[1:]) < _SECONDS_OF_STREAM

    def figures(self) -> MainFigures:
        """Return the main figures that the slices measure better than the whole rounds."""
        sides = list(zip(*self.steady, strict=True))
        after = self._sides.after
        if self._sides.terms is Terms.AMOUNT:
            amount_per_sample = (after.amount or 0) / after.samples
            rates: list[float | None] = [amount_per_sample / _cost(side) for side in sides]
            return {rate_in(str(after.unit)).name: rates}
        samples = (self._sides.before.samples, after.samples)
        epochs = [self._seconds_by_part(*numbered) for numbered in enumerate(samples)]
        if self._foreseen_rate():
            epochs = self._like_epochs()
        return {
            "samples_per_second": [1 / _cost(side) for side in sides],
            "seconds": [sum(parts.values()) for parts in epochs],
            "cpu_seconds_per_sample": [_cost(side, _cpu) for side in sides],
        }

    def is_start_most_in_doubt(self) -> bool:
        variances = self._variances_by_part()
        return variances[Part.OPENING] > sum(variances.values()) / 2

    def _steady_rate(self) -> Estimate:
        """A wait that comes at the same place in each epoch is no noise, once it has come twice."""
        estimate = _gain(self.steady)
        places = [
            place
            for base, candidate in self._sliced.rounds
            for place, pair in enumerate(map(Pair, base, candidate))
            if _is_of(Part.STEADY, pair)
        ]
        by_place = defaultdict(list)
        for place, residual in zip(places, _residuals(self.steady), strict=True):
            by_place[place].append(residual)
        freedom = len(self.steady) - len(by_place)
        is_balanced = len({len(residuals) for residuals in by_place.values()}) == 1
        if not is_balanced or freedom < _LOOKS[0] or not self._sliced.pairs(Part.CLOSING):
            return estimate
        within_places = statistics.fmean(map(statistics.variance, by_place.values()))
        error = math.sqrt(within_places / len(self.steady))
        # Taking the smaller of two like errors would understate the noise.
        return Estimate(estimate.change, error, freedom) if 2 * error < estimate.error else estimate

    def _whole_epoch(self) -> Estimate:
        old, new = (sum(parts.values()) for parts in self._like_epochs())
        error = math.sqrt(sum(self._variances_by_part().values()))
        return Estimate(math.log(old / new), error, self._steady_rate().freedom)

    def _like_epochs(self) -> list[dict[Part, float]]:
        """Return each side's seconds by part, for an epoch of as many samples as the base's."""
        before = self._sides.before
        after = self._sides.after
        assert self._epoch_samples
        base = self._seconds_by_part(0, self._epoch_samples)
        # seconds= gives the slower side fewer, and a dataset that has shrunk has the same start-up.
        if not (before.complete and after.complete) or after.samples < before.samples:
            return [base, self._seconds_by_part(1, self._epoch_samples)]
        candidate = self._seconds_by_part(1, after.samples)
        scale = before.samples / after.samples
        return [base, {part: seconds * scale for part, seconds in candidate.items()}]

    def _seconds_by_part(self, side: int, samples: float) -> dict[Part, float]:
        """Return the seconds that one side of each pair would spend in each part of an epoch."""
        seconds = {}
        samples_at_edges = 0.0
        for part in (Part.OPENING, Part.CLOSING):
            pieces = [pair[side] for pair in self._sliced.pairs(part)]
            if pieces:
                seconds[part] = statistics.fmean(piece.seconds for piece in pieces)
                samples_at_edges += statistics.fmean(piece.samples for piece in pieces)
        if Part.CLOSING not in seconds:  # The opening has filled the queue, which the end empties.
            samples_at_edges += self._queued_samples(side)
        cost = _cost([pair[side] for pair in self.steady])
        seconds[Part.STEADY] = max(samples - samples_at_edges, 0) * cost
        return seconds

    def _queued_samples(self, side: int) -> float:
        result = (self._sides.before, self._sides.after)[side]
        scale = (self._sides.scale, 1.0)[side]
        return (result.batches_ahead or 0) * (LoaderSettings.of(result).batch_size or 0) * scale

    def _variances_by_part(self) -> dict[Part, float]:
        """Return what each part adds to the variance of the whole epoch's estimate."""
        epochs = self._like_epochs()
        of_steady_pair = self._steady_rate().error ** 2 * len(self.steady)
        variances = {}
        for part in epochs[0]:
            residuals = _residuals(self._sliced.pairs(part))
            of_pair = of_steady_pair
            if part is not Part.STEADY:
                squares = sum(residual**2 for residual in residuals)
                of_pair = (max(of_steady_pair, _NOISE_OF_EDGES**2) + squares) / len(residuals)
            share = max(parts[part] / sum(parts.values()) for parts in epochs)
            variances[part] = share**2 * of_pair / len(residuals)
        return variances

    def _has_more_cpu(self, tolerance: float, chance: float) -> bool:
        """Return whether CPU time, which a neighbour hardly moves, shows the loss too."""
        added = [_cost([candidate], _cpu) - _cost([base], _cpu) for base, candidate in self.steady]
        allowed = tolerance * _cost([pair.base for pair in self.steady])
        return statistics.fmean(added) > allowed and _gain(self.steady, _cpu).bounds(chance)[1] < 0


def _is_of(part: Part, pair: Pair) -> bool:
    return pair.base.part is part and pair.candidate.part is part


def _has_passed_shard_ends(result: Result) -> bool:
    """Return whether each worker's bytes came from several objects."""
    bytes_by_key: Counter[str] = Counter()
    for request in result.request_log:
        bytes_by_key[request.key] += request.size
    workers = max(LoaderSettings.of(result).workers, 1)
    return 2 * workers * max(bytes_by_key.values(), default=0) < bytes_by_key.total()


def _are_sound(pieces: Sequence[Slice], result: Result) -> bool:
    paused_seconds = sum(piece.paused_seconds for piece in pieces)
    paused_cpu_seconds = sum(piece.paused_cpu_seconds for piece in pieces)
    if paused_cpu_seconds > paused_seconds * _BUSY_IN_PAUSE + _CPU_SLACK_SECONDS:
        return False
    steady = [piece for piece in pieces if piece.part is Part.STEADY]
    if len(steady) < _LOOKS[0]:
        return True
    whole = result.rounds[0]
    if _are_cached(pieces, result):
        return bool(result.starts)  # Only for a script can further launches judge the cold read.
    # A neighbour may have held the whole round up, and then have left the slices alone.
    free_share = 1 - (whole.cpu_taken_by_others or 0.0)
    return not (whole.steady and free_share / _cost(steady) > whole.samples_per_second * _FREE_WORK)


def _are_cached(pieces: Sequence[Slice], result: Result) -> bool:
    whole = result.rounds[0]
    if not (whole.bytes_fetched and pieces) or pieces[0].bytes_fetched is None:
        return False
    share = sum(piece.samples for piece in pieces) / whole.samples
    if result.is_cut_short:  # It may have read far ahead, so more samples need no more bytes.
        share = min(share, 1)
    fetched = sum(piece.bytes_fetched or 0 for piece in pieces)
    return fetched < _LEAST_FETCHED * whole.bytes_fetched * share


Measure = Callable[[Slice], float]


def _seconds(piece: Slice) -> float:
    return piece.seconds


def _cpu(piece: Slice) -> float:
    return max(piece.cpu_seconds, 1e-9)


def _cost(pieces: Sequence[Slice], measure: Measure = _seconds) -> float:
    """Return the cost of a sample. A mean of ratios would make light of a rare, long wait."""
    # An epoch that ends just after a pause has a last slice with no samples.
    return sum(map(measure, pieces)) / sum(piece.samples or 1 for piece in pieces)


def _costs(pairs: Sequence[Pair], measure: Measure) -> tuple[float, float]:
    base, candidate = zip(*pairs, strict=True)
    return _cost(base, measure), _cost(candidate, measure)


def _residuals(pairs: Sequence[Pair], measure: Measure = _seconds) -> list[float]:
    """Return how far each pair's ratio lies from that of all pairs together."""
    usual_base, usual_candidate = _costs(pairs, measure)
    return [
        _cost([base], measure) / usual_base - _cost([candidate], measure) / usual_candidate
        for base, candidate in pairs
    ]


def _gain(pairs: Sequence[Pair], measure: Measure = _seconds) -> Estimate:
    base, candidate = _costs(pairs, measure)
    return from_spread(math.log(base / candidate), _residuals(pairs, measure))
