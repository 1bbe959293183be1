"""How much of a change since a saved baseline can be the machine's doing."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..model.metrics import Better, Figures
from ..model.result import Result
from ..model.setup import Machine
from ..model.units import format_seconds
from .regression import Series
from .series import Sides

NOTICEABLE = 1.05
"""A smaller factor is within the error of these figures, and excuses nothing."""
_FULL = 0.85


class Stretch(NamedTuple):
    """At most how many times as long the machine made a round, and its start-up."""

    whole: float = 1.0
    start: float = 1.0


def stretch(one: Figures, of: Result, slowness: float = 1.0) -> Stretch:
    """Against a machine without neighbours, whose cores are `slowness` times as fast."""
    own, others = one.cpu_taken_by_test or one.cpu_utilization or 0.0, one.cpu_taken_by_others or 0
    if not own:
        return Stretch()
    waited = one.cpu_wait
    if waited is None:  # only a full machine must have held us up
        waited = min(own, others) * of.cores * (own + others >= _FULL)

    def factor(part: float, least: float = 0.0) -> float:
        """For a part of the round, in which all of the waiting and computing may have fallen."""
        # Our processes also wait for each other, so no more is excused than the others took.
        alone = max(part - min(waited, others * of.cores), part * own / (own + others))
        faster = alone - min(alone, own * of.cores) * (1 - 1 / slowness)
        return part / max(faster, least)

    # Time on the accelerator is not the cores' doing. CUDA events count a step's gaps as well.
    on_device = 0.0 if of.gpu_utilization_source == "cuda-events" else one.gpu_utilization or 0.0
    start = max(one.time_to_first_batch, 1e-9) / max(one.seconds, 1e-9)
    return Stretch(factor(1.0, on_device), factor(start))


def _noticed(factor: float) -> float:
    return 1.0 if 1 / NOTICEABLE < factor < NOTICEABLE else factor


def usual_stretch(result: Result, slowness: float = 1.0) -> Stretch:
    each = [stretch(one, result, slowness) for one in result.rounds]
    return Stretch(*map(statistics.geometric_mean, zip(*each, strict=True)))


def _usual_others(rounds: Sequence[Figures]) -> float | None:
    known = [one.cpu_taken_by_others for one in rounds if one.cpu_taken_by_others is not None]
    return statistics.median(known) if known else None


def others_share(rounds: Sequence[Figures]) -> str:
    return "an assumed 0%" if (share := _usual_others(rounds)) is None else f"{share:.0%}"


def cpu_per_sample(before: Result, after: Result, slowness: float = 1.0) -> Series | None:
    """What a neighbour hardly changes. The candidate's is divided by `slowness`."""
    sides = Sides.aligned(before, after)
    old, new = (
        [
            one.cpu_utilization * side.cores / one.samples_per_second / divisor
            for one in side.rounds
            if one.cpu_utilization and one.samples_per_second
        ]
        for side, divisor in ((sides.before, 1.0), (sides.after, slowness))
    )
    name = f"CPU time per {'checkpoint' if after.is_checkpoint else 'sample'}"
    return Series(name, old, new, Better.LOWER) if old and new else None


@dataclass(frozen=True)
class MachineChange:
    """The machine under a candidate, against the same one under its baseline."""

    before: Result
    before_on: Machine
    after: Result
    after_on: Machine

    @property
    def slowness(self) -> float:
        """The cores' time for the same work, now over then, as far as the pipeline felt it too."""
        was, now = self.before_on.reference_seconds, self.after_on.reference_seconds
        pythons = {on.versions.get("python") for on in (self.before_on, self.after_on)}
        if not (was and now and len(pythons) == 1):
            return 1.0
        if not (cpu := cpu_per_sample(self.before, self.after)):
            return 1.0
        felt = statistics.median(cpu.after) / statistics.median(cpu.before)
        return _noticed(statistics.median([now / was, felt, 1.0]))

    def _excuse(self, slowness: float) -> Callable[[Figures], Stretch]:
        usual, others = usual_stretch(self.before), _usual_others(self.before.rounds) or 0

        def of(one: Figures) -> Stretch:
            pairs = zip(stretch(one, self.after, slowness), usual, strict=True)
            factors = [now / was for now, was in pairs]
            if (one.cpu_taken_by_others or 0) <= others:
                # Newly colliding with a neighbour that was always there is the code's doing.
                alone = stretch(replace(one, cpu_taken_by_others=0.0), self.after, slowness)
                factors = [*map(min, factors, alone)]
            return Stretch(*map(_noticed, factors))

        return of

    def rounds(self, busier: bool, with_start: bool) -> list[Figures]:
        """The candidate's rounds that others held up more than the baseline's, or the rest."""
        excuse = self._excuse(1.0)
        return [r for r in self.after.rounds if (max(excuse(r)[: 1 + with_start]) > 1) == busier]

    def excused(self) -> Result:
        """The best that the candidate could have done on the machine as it was."""
        excuse, after = self._excuse(max(1.0, self.slowness)), self.after
        each = [excuse(one) for one in after.rounds]
        rounds = [
            replace(
                one,
                samples_per_second=one.samples_per_second * by.whole,
                seconds=one.seconds / by.whole,
                time_to_first_batch=one.time_to_first_batch / by.start,
                blocked_seconds=one.blocked_seconds and one.blocked_seconds / by.whole,
                save_seconds=one.save_seconds and one.save_seconds / by.whole,
                load_seconds=one.load_seconds and one.load_seconds / by.whole,
            )
            for one, by in zip(after.rounds, each, strict=True)
        ]
        warm = [rate * each[0].whole for rate in after.warm_rates]  # they keep no other figures
        return replace(after, rounds=rounds, warm_rates=warm)

    def describe(self, busy: Sequence[Figures]) -> str:
        """Empty unless the machine is worse than it was."""
        found = []
        if busy:
            when = f" in {len(busy)} of {len(self.after.rounds)} rounds"
            found.append(
                f"busier (other processes took {others_share(busy)} of the cores"
                f"{when * (len(busy) < len(self.after.rounds))}, against "
                f"{others_share(self.before.rounds)})"
            )
        if self.slowness > 1:
            found.append(f"slower ({self._references()})")
        return " and ".join(found)

    def flattery(self) -> str:
        """How the baseline's machine was the worse one. Empty if it was not."""
        now, found = usual_stretch(self.after).whole, []
        was = usual_stretch(self.before).whole
        old, new = (_usual_others(side.rounds) or 0 for side in (self.before, self.after))
        if was / now >= NOTICEABLE and old > new:
            found.append(
                f"busier (other processes took {others_share(self.before.rounds)} of the cores, "
                f"against {others_share(self.after.rounds)} now)"
            )
        if usual_stretch(self.before, max(1.0, 1 / self.slowness)).whole / was >= NOTICEABLE:
            found.append(f"slower ({self._references()} then)")
        return " and ".join(found)

    def _references(self) -> str:
        now, was = (on.reference_seconds or 0 for on in (self.after_on, self.before_on))
        return f"a fixed workload takes {format_seconds(now)}, against {format_seconds(was)}"
