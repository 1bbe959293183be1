"""Whole epochs of several loaders, each at its best settings."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..rig import interleave, show_against


@dataclass(frozen=True)
class Contender:
    make: Callable[..., Iterable[Any]]
    settings: Sequence[Mapping[str, Any]] = ({},)

    def epoch(self, options: Mapping[str, Any], samples: int) -> float:
        """Return the samples a second, from making the loader to its end. No meter runs."""
        began = time.perf_counter()
        seen = 0
        for batch in self.make(**options):
            seen += len(batch["key"] if isinstance(batch, dict) else batch[0])
        rate = seen / (time.perf_counter() - began)
        if seen != samples:
            raise SystemExit(f"{self.make} gave {seen} of {samples} samples")
        return rate


def grid(**values: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def race(
    contenders: Mapping[str, Contender], samples: int, rounds: int, ours: Sequence[str] = ("ours",)
) -> dict[str, Any]:
    """Try each setting once and the two best again, and then interleave the winners."""
    best = {}
    for name, contender in contenders.items():
        tried = [([contender.epoch(options, samples)], options) for options in contender.settings]
        finalists = sorted(tried, key=lambda pair: pair[0])[-2:]
        for rates, options in finalists if tried[1:] else ():
            rates.append(contender.epoch(options, samples))
        best[name] = max(finalists, key=lambda pair: sum(pair[0]))[1]
        print(f"{name}: {best[name]}", flush=True)
    runs = {
        name: functools.partial(contender.epoch, best[name], samples)
        for name, contender in contenders.items()
    }
    found = interleave(runs, rounds)
    for name in ours:
        show_against(found, name)
    return best
