"""The rounds of one call to the meter, and the result that they add up to."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..measure import limits, pooling
from ..measure.round import Round
from ..result import Comparison, Figures, Result
from ..units import format_size
from ..verdict.diagnosis import diagnose

_NOISY = 0.15
_STRAGGLER = 0.2
_SUSPECT_SPEEDUP = 1.5


class Measurement:
    def __init__(self, sources: dict[str, Any], cost: Callable[[dict[str, int]], float]) -> None:
        """`sources` are the fields of the result that no round measures."""
        self._sources, self._cost = sources, cost
        self.rounds: list[Round] = []
        self.headroom: float | None = None
        self.comparison: Comparison | None = None
        self.wanted_rounds: int | None = None
        self.side_by_side = False
        self.is_reference = False
        """The baseline side of a comparison, to which no threshold applies."""

    def result(self) -> Result:
        kept = self._without_warm_rounds()
        rounds = [pooling.over_epochs(one.epochs) for one in kept]
        figures, last = pooling.over_rounds(rounds), kept[-1]
        epochs = [
            pooling.over_rounds(same) for same in zip(*(r.epochs for r in kept), strict=False)
        ]
        sources = dict(self._sources)
        if stand_in := last.settings.get("client_options", {}).get("stand_in"):
            sources["workload"] = sources["workload"] | {"client": f"stand-in ({stand_in})"}
            last.settings["client"] = f"stand-in ({stand_in})"
        result = Result(
            **vars(figures),
            **sources,
            accelerator=last.accelerator,
            gpu_utilization_source=last.gpu_utilization_source,
            settings=last.settings,
            cores=last.cores,
            memory_limit=limits.memory(),
            cost_per_epoch=(
                self._cost(figures.requests) / len(epochs)
                if figures.requests is not None and figures.complete
                else None
            ),
            rounds=rounds,
            epochs=epochs,
            series=kept[0].series,
            ranks=last.ranks,
            slowest_rank=(
                max(last.ranks, key=lambda rank: rank.own_wait + rank.own_step).rank
                if last.ranks
                else None
            ),
            headroom=self.headroom,
            comparison=self.comparison,
        )
        warnings = [*sources.get("warnings", ()), *last.warnings, *self._warnings(result, stand_in)]
        return replace(result, **diagnose(result)._asdict(), warnings=warnings)

    def _without_warm_rounds(self) -> list[Round]:
        """Leaves out later rounds that were served by a cache which the first one filled."""
        first = self.rounds[0].epochs[0]
        return [self.rounds[0], *(r for r in self.rounds[1:] if not _warmer(r.epochs[0], first))]

    def _warnings(self, result: Result, stand_in: str | None) -> Iterator[str]:
        if stand_in:
            yield f"the mount-s3 on PATH is not Mountpoint: its file system is {stand_in}"
        if not result.steady:
            yield (
                "too short to reach a steady state, so the rate is a lower bound; "
                f"it needs about {result.samples_needed:,} samples an epoch"
            )
        rates = [one.samples_per_second for one in result.rounds]
        if dropped := len(self.rounds) - len(rates):
            yield (
                f"{dropped} of {len(self.rounds)} rounds were served from a warm cache and are "
                "left out; pass a function that makes a fresh loader, or use epochs="
            )
        if result.cache == "unknown" and rates[1:] and min(rates[1:]) > _SUSPECT_SPEEDUP * rates[0]:
            yield (
                f"later rounds ran {min(rates[1:]) / rates[0]:.1f} times as fast as the first, "
                "perhaps from a warm cache; the first is the cold one"
            )
        elif (
            len(rates) > 2 and (noise := statistics.stdev(rates) / statistics.fmean(rates)) > _NOISY
        ):
            yield f"rounds vary by {noise:.0%}; use a quieter machine, or more samples a round"
        peak, limit = result.peak_memory, result.memory_limit
        if peak and limit and peak > 0.9 * limit:
            yield (
                f"memory peaked at {format_size(peak)} of {format_size(limit)}; "
                "use fewer workers, or streaming=True"
            )
        if result.slowest_rank is not None:
            busy = [rank.own_wait + rank.own_step for rank in result.ranks]
            if max(busy) - min(busy) > _STRAGGLER:
                slow = result.ranks[result.slowest_rank]
                yield (
                    f"rank {slow.rank} on {slow.host} holds the others up: it spends "
                    f"{slow.own_wait:.0%} of the time on its loader and {slow.own_step:.0%} on its "
                    f"step, while another rank waits {1 - min(busy):.0%} of the time for the rest"
                )


def _warmer(later: Figures, first: Figures) -> bool:
    if later.cache == "warm" and first.cache == "cold":
        return True
    if later.bytes_fetched is None or not first.bytes_fetched:
        return False
    return later.bytes_fetched / later.samples < 0.5 * first.bytes_fetched / first.samples
