"""A step that sets the pace hides a slower loader, until a faster accelerator comes.

So after such a pass, both loaders run a short round without their step.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from ..results.labels import BackendKind
from ..results.metrics import RATE, Figures
from ..results.result import Result
from .facts import BeforeAndAfter, LostHeadroom
from .glimpses import Glimpse
from .policy import FEWEST_ROUNDS
from .sides import Sides, rate_after_start

_HIDDEN = 0.25
"""A loop that waits for less than this share of its time is paced mostly by its step."""
_NOTABLE_GROWTH = 1.25
"""Two short rounds of the same code usually differ by less."""
_LEAST_LOAD = 0.02
"""A loader's added time must exceed this share of its step's time, or the loss does not matter."""


def may_be_hidden(base: Result) -> bool:
    """Return whether the base's step leaves its loader room to get slower unseen."""
    has_step = base.accelerator != Result.accelerator and not base.is_checkpoint
    return has_step and base.backend != BackendKind.MOTO and base.data_wait <= _HIDDEN


def needs_another(sides: Sides, pairs: Sequence[Glimpse]) -> bool:
    """Return whether to run another pair without the step. A loss must show in every pair."""
    return len(pairs) < FEWEST_ROUNDS and all(_is_loss(sides, pair) for pair in pairs)


def loss(sides: Sides, pairs: Sequence[Glimpse]) -> LostHeadroom | None:
    """Return how much headroom the loader has lost behind its step, if that is notable."""
    if not (pairs and all(_is_loss(sides, pair) for pair in pairs)):
        return None
    before, after = zip(*(_headrooms(sides, pair) for pair in pairs), strict=True)
    old, new = (figures.worker_cpu_seconds_per_sample for figures in pairs[-1])
    cpu = BeforeAndAfter(old and old / sides.scale, new)
    return LostHeadroom(statistics.median(before), statistics.median(after), cpu)


def _is_loss(sides: Sides, pair: Glimpse) -> bool:
    before, after = _headrooms(sides, pair)
    return before > _NOTABLE_GROWTH * after and 1 / after - 1 / before > _LEAST_LOAD


def _headrooms(sides: Sides, pair: Glimpse) -> tuple[float, float]:
    """Return each loader's own rate, as a multiple of the step's."""
    is_steady = pair.base.steady and pair.candidate.steady
    rate: Callable[[Figures], float] = RATE.of if is_steady else rate_after_start
    of_step = sides.before.samples_per_second / (1 - sides.before.data_wait)
    return sides.scale * rate(pair.base) / of_step, rate(pair.candidate) / of_step
