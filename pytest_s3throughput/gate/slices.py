"""Two revisions' rates, from slices run in turn. docs/pull-requests.md gives the method."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..results.labels import Verdict
from ..results.result import Cadence, Part, Result, Slice, SlicePlan
from ..results.units import plural
from .statistics import FALSE_ALARMS, Estimate, Ruling, drift_at, plain_loss, rule

_SHORTEST = 0.25
_FEWEST_WAVES = 2
_MOST_PAUSES = 40
_STAGGERS = 5
"""A slice lasts this many times as long as it takes to set all workers going again."""
_LOOKS = (3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 90, 120)
"""Counted in pairs of steady slices."""
_FEWEST_TO_PASS = 6
_NOISE_OF_EDGES = 0.1
_FREE_WORK = 1.7
"""Slices this much faster than a whole round have gained from their pauses, or from a cache."""
_BUSY_IN_PAUSE = 0.1
_CPU_SLACK = 0.05

Pair = tuple[Slice, Slice]


def plans(cadences: Sequence[Cadence], rates: Sequence[float]) -> list[SlicePlan] | None:
    """For each side, with about the same samples in a slice. None if an epoch has too few."""

    def least(one: Cadence, rate: float) -> float:
        seconds = max(_SHORTEST, _STAGGERS * (one.workers - 1) * one.step_seconds)
        batches = max(_FEWEST_WAVES * one.workers, one.batches / _MOST_PAUSES, 1)
        return max(seconds * rate, batches * one.batch_size)

    def whole_waves(one: Cadence, samples: float) -> int:
        wave = max(one.workers, 1)
        return wave * math.ceil(samples / one.batch_size / wave - 1e-6)

    samples = max(map(least, cadences, rates))
    samples = max(whole_waves(one, samples) * one.batch_size for one in cadences)
    sizes = [(one, whole_waves(one, samples)) for one in cadences]
    # The workers must have a full queue of tasks at every pause.
    pauses = min((one.batches - max(one.depth, 1)) // size for one, size in sizes)
    return [SlicePlan(one, size, pauses) for one, size in sizes] if pauses > 1 else None


def whole_ratios(before: Result, after: Result) -> list[float]:
    """Of the rates over the whole epoch, in each pair of rounds."""
    pairs = zip(before.rounds, after.rounds, strict=False)
    return [new.samples / new.seconds * old.seconds / old.samples for old, new in pairs]


@dataclass
class SlicedRounds:
    """The base's and the candidate's slices of each round."""

    rounds: list[tuple[Sequence[Slice], Sequence[Slice]]] = field(default_factory=list)

    def with_base_scaled(self, factor: float) -> SlicedRounds:
        """With that many times the samples in each of the base's slices."""
        return SlicedRounds(
            [
                ([replace(o, samples=o.samples * factor) for o in old], new)
                for old, new in self.rounds
            ]
        )

    def pairs(self, part: Part) -> list[Pair]:
        if part is Part.CLOSING:
            found = [(old[-1], new[-1]) for old, new in self.rounds if old and new]
        else:
            found = [pair for old, new in self.rounds for pair in zip(old, new, strict=False)]
        return [pair for pair in found if pair[0].part is part is pair[1].part]

    @property
    def is_look(self) -> bool:
        return len(self.pairs(Part.STEADY)) in (*range(1, _LOOKS[0]), *_LOOKS)

    @property
    def is_exhausted(self) -> bool:
        return len(self.pairs(Part.STEADY)) >= _LOOKS[-1]

    def are_sound(self, before: Result, after: Result) -> bool:
        """Whether they did the work of the whole rounds, and none of it in a pause."""
        for side, whole in enumerate((before.rounds[0], after.rounds[0])):
            every = [one for both in self.rounds for one in both[side]]
            steady = [one for one in every if one.part is Part.STEADY]
            idle = sum(one.paused_seconds for one in every) * _BUSY_IN_PAUSE + _CPU_SLACK
            if sum(one.paused_cpu_seconds for one in every) > idle:
                return False
            is_faster = steady[2:] and _cost(steady) * whole.samples_per_second * _FREE_WORK < 1
            if is_faster and whole.steady:
                return False
            if steady[2:] and whole.bytes_fetched and every[0].bytes_fetched is not None:
                fetched = _cost(every, lambda one: one.bytes_fetched or 0)
                if fetched < 0.5 * whole.bytes_fetched / whole.samples:
                    return False
        return True

    def figures(self, before: Result, after: Result) -> dict[str, list[float | None]]:
        sides = list(zip(*self.pairs(Part.STEADY), strict=True))
        return {
            "samples_per_second": [1 / _cost(side) for side in sides],
            "seconds": [sum(self._parts(n, of).values()) for n, of in enumerate((before, after))],
            "cpu_seconds_per_sample": [_cost(side, _cpu) for side in sides],
        }

    def judge(self, before: Result, after: Result, tolerance: float) -> list[Ruling]:
        """On the steady rate and on the whole epoch. Empty until there are enough slices."""
        steady, drift = self.pairs(Part.STEADY), drift_at(tolerance)
        chance = FALSE_ALARMS / len(_LOOKS) / 2
        basis = f"{plural(len(steady), 'pair')} of slices"
        first = whole_ratios(before, after)[0]
        if len(steady) < _LOOKS[0]:
            ratios = [first, *(_cost([old]) / _cost([new]) for old, new in steady)]
            return [*filter(None, [plain_loss(ratios, f"a round and {basis}", tolerance)])]
        estimates = {
            "the steady rate": self._steady(),
            "the whole epoch": self._whole(before, after),
        }
        if _has_more_cpu(steady, tolerance, chance):
            chance = 0.5  # the quieter signal has shown that the change is no accident
        # Until a sliced round has ended, only the first round has seen all of the epoch.
        has_all = bool(self.pairs(Part.CLOSING))
        looked_slower = first < 1 - tolerance
        rulings = []
        for name, found in estimates.items():
            found = replace(found, error=math.hypot(found.error, drift))
            seen, is_settled = rule(found, f"{basis} for {name}", tolerance, chance)
            if seen.verdict == Verdict.REGRESSED:
                is_settled &= has_all or looked_slower
            elif len(steady) < _FEWEST_TO_PASS or (looked_slower and not has_all):
                seen, is_settled = replace(seen, verdict=Verdict.INCONCLUSIVE), False
            rulings.append(Ruling(seen, is_settled))
        return rulings

    def _steady(self) -> Estimate:
        """A wait that comes at the same place in each epoch is no noise, once it has come twice."""
        steady = self.pairs(Part.STEADY)
        found, places = _gain(steady), defaultdict(list)
        residuals = iter(_residuals(steady))
        for old, new in self.rounds:
            for place, pair in enumerate(zip(old, new, strict=False)):
                if pair[0].part is Part.STEADY is pair[1].part:
                    places[place].append(next(residuals))
        freedom, visits = len(steady) - len(places), {*map(len, places.values())}
        if len(visits) > 1 or freedom < _LOOKS[0] or not self.pairs(Part.CLOSING):
            return found
        within = statistics.fmean(map(statistics.variance, places.values()))
        error = math.sqrt(within / len(steady))
        return Estimate(found.change, error, freedom) if 2 * error < found.error else found

    def _parts(self, side: int, whole: Result) -> dict[Part, float]:
        """The seconds that an epoch spends in each."""
        edges = {
            part: [pair[side] for pair in pairs]
            for part in (Part.OPENING, Part.CLOSING)
            if (pairs := self.pairs(part))
        }
        seconds = {part: statistics.fmean(o.seconds for o in own) for part, own in edges.items()}
        at_edges = sum(statistics.fmean(one.samples for one in own) for own in edges.values())
        cost = _cost([pair[side] for pair in self.pairs(Part.STEADY)])
        return seconds | {Part.STEADY: max(whole.samples - at_edges, 0) * cost}

    def lacks_only_openings(self, before: Result, after: Result, tolerance: float) -> bool:
        """Whether starting a new round would teach more than going on with this one."""
        rulings = self.judge(before, after, tolerance)
        if len(rulings) < 2 or not rulings[0].is_settled:
            return False
        variances = self._variances(before, after)
        return variances[Part.OPENING] > sum(variances.values()) / 2

    def _epochs(self, before: Result, after: Result) -> list[dict[Part, float]]:
        """The seconds in each part, for as many samples as the base had."""
        # seconds= gives the slower side fewer, and a dataset that has shrunk has the same start-up.
        if not (before.complete and after.complete) or after.samples < before.samples:
            return [self._parts(side, before) for side in (0, 1)]
        new, scale = self._parts(1, after), before.samples / after.samples
        return [self._parts(0, before), {part: time * scale for part, time in new.items()}]

    def _variances(self, before: Result, after: Result) -> dict[Part, float]:
        epochs, variances = self._epochs(before, after), {}
        usual = self._steady().error ** 2 * len(self.pairs(Part.STEADY))
        for part in epochs[0]:
            own, spread = _residuals(self.pairs(part)), usual
            if part is not Part.STEADY:  # a few pairs can agree by luck
                spread = (max(usual, _NOISE_OF_EDGES**2) + sum(r * r for r in own)) / len(own)
            share = max(one[part] / sum(one.values()) for one in epochs)
            variances[part] = share**2 * spread / len(own)
        return variances

    def _whole(self, before: Result, after: Result) -> Estimate:
        old, new = (sum(one.values()) for one in self._epochs(before, after))
        error = math.sqrt(sum(self._variances(before, after).values()))
        return Estimate(math.log(old / new), error, self._steady().freedom)


def _seconds(one: Slice) -> float:
    return one.seconds


def _cpu(one: Slice) -> float:
    return max(one.cpu_seconds, 1e-9)


def _cost(slices: Sequence[Slice], of: Callable[[Slice], float] = _seconds) -> float:
    """For a sample. Of the totals, since a mean of ratios would make light of a rare, long wait."""
    return sum(map(of, slices)) / sum(one.samples for one in slices)


def _residuals(pairs: Sequence[Pair], of: Callable[[Slice], float] = _seconds) -> list[float]:
    usual = [_cost(side, of) for side in zip(*pairs, strict=True)]
    return [_cost([old], of) / usual[0] - _cost([new], of) / usual[1] for old, new in pairs]


def _gain(pairs: Sequence[Pair], of: Callable[[Slice], float] = _seconds) -> Estimate:
    old, new = (_cost(side, of) for side in zip(*pairs, strict=True))
    error = statistics.stdev(_residuals(pairs, of)) / math.sqrt(len(pairs))
    return Estimate(math.log(old / new), error, len(pairs) - 1)


def _has_more_cpu(pairs: Sequence[Pair], tolerance: float, chance: float) -> bool:
    """Whether CPU time, which a neighbour hardly moves, grew by enough to cost the tolerance."""
    added = [_cost([new], _cpu) - _cost([old], _cpu) for old, new in pairs]
    matters = statistics.fmean(added) > tolerance * _cost([old for old, _ in pairs])
    return matters and _gain(pairs, _cpu).bounds(chance)[1] < 0
