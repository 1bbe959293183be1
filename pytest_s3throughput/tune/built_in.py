"""Searches for the built-in loader's cheapest settings that reach a target."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..datasets.spec import DatasetSpec
from ..results.result import Result
from ..results.units import size_label
from ..settings import CaseSpec
from ..staging.resources import SessionResources
from ..staging.s3_dataset import DatasetAccess, S3Dataset
from ..trainers import TrainerSpec
from ..trainers.choice import make_trainer, wants_pinned_memory
from .search import feed

_WORTHWHILE = 1.03


@dataclass(frozen=True)
class TrialConfig:
    client: str
    workers: int
    concurrency: int
    prefetch: int
    shard_size: int | None
    """None reads the data as it is stored."""

    @property
    def cost(self) -> tuple[int, bool, int, int]:
        """Workers cost cores and memory, repacking costs a copy, and the rest costs little."""
        return self.workers, self.shard_size is not None, self.concurrency, self.prefetch

    def __str__(self) -> str:
        layout = f"{size_label(self.shard_size)} shards" if self.shard_size else "as stored"
        return (
            f"{self.client}, workers={self.workers}, concurrency={self.concurrency}, "
            f"prefetch_factor={self.prefetch}, {layout}"
        )


Space = Mapping[str, tuple[Any, ...]]
"""For each field of TrialConfig, its values from the cheapest to the dearest."""


@dataclass
class Search:
    """`score` runs one trial. `goal` is the score to reach."""

    space: Space
    score: Callable[[TrialConfig], float]
    goal: float
    budget: float
    cores: float
    clock: Callable[[], float] = time.monotonic
    scores: dict[TrialConfig, float] = field(default_factory=dict)
    out_of_time: bool = False

    def run(self) -> tuple[TrialConfig, float]:
        """The cheapest config that reached the goal twice, or the best; and its fresh score."""
        self._deadline, self._longest = self.clock() + self.budget, 0.0
        with contextlib.suppress(_OutOfTime):
            best = self._climb()
            if self.scores[best] >= self.goal:
                self._economise(best)
        reaching = sorted(
            (c for c in self.scores if self.scores[c] >= self.goal), key=lambda c: c.cost
        )
        for config in reaching or [max(self.scores, key=self.scores.__getitem__)]:
            fresh = self.score(config)
            if fresh >= self.goal or self.clock() >= self._deadline:
                break
        return config, fresh

    def _try(self, config: TrialConfig) -> float:
        if config not in self.scores:
            began = self.clock()
            if self.scores and began + 2 * self._longest > self._deadline:  # one is to confirm
                self.out_of_time = True
                raise _OutOfTime
            self.scores[config] = self.score(config)
            self._longest = max(self._longest, self.clock() - began)
        return self.scores[config]

    def _neighbours(self, config: TrialConfig, axis: str, upwards: bool) -> Iterator[TrialConfig]:
        values = self.space[axis]
        at = values.index(getattr(config, axis))
        for value in values[at + 1 :] if upwards else reversed(values[:at]):
            yield replace(config, **{axis: value})

    def _climb(self) -> TrialConfig:
        """One axis at a time. Concurrency starts high: it is cheap, and slow trials are not."""
        first = {axis: values[0] for axis, values in self.space.items()}
        best = TrialConfig(**first | {"concurrency": self.space["concurrency"][-1]})
        self._try(best)
        for axis in ("workers", "shard_size", "client", "prefetch"):
            for candidate in self._neighbours(best, axis, upwards=True):
                if self.scores[best] >= self.goal:
                    return best
                if self._try(candidate) >= min(self.goal, self.scores[best] * _WORTHWHILE):
                    best = candidate
                elif axis == "prefetch" or (axis == "workers" and candidate.workers >= self.cores):
                    break
        if self.scores[best] < self.goal:  # where the CPU is the limit, fewer threads can be faster
            for candidate in self._neighbours(best, "concurrency", upwards=False):
                if self._try(candidate) < self.scores[best] * _WORTHWHILE:
                    break
                best = candidate
        return best

    def _economise(self, best: TrialConfig) -> None:
        for axis in ("workers", "concurrency", "prefetch"):
            for candidate in self._neighbours(best, axis, upwards=False):
                if self._try(candidate) < self.goal:
                    break
                best = candidate


class _OutOfTime(Exception):
    pass


@dataclass
class Trials:
    """Runs configs on one source."""

    resources: SessionResources
    dataset: DatasetSpec
    trainer: TrainerSpec
    batch_size: int
    decode: bool = True
    results: dict[TrialConfig, Result] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._step = make_trainer(self.trainer)

    def score(self, config: TrialConfig) -> float:
        """Samples per second with no trainer, and else the share of time in its step."""
        case = CaseSpec(
            client=config.client,
            workers=config.workers,
            shard_size=config.shard_size,
            relaid=config.shard_size is not None,
            dataset=self.dataset,
        )
        meter = self.resources.meter(case, str(config))
        with DatasetAccess(
            self.resources, case, wants_pinned_memory(self.trainer)
        ).in_use() as data:
            meter.use_dataset(data, data.sources())
            meter.context.trainer = self._step
            loader = S3Dataset(data).loader(
                self.batch_size, config.concurrency, self.decode, prefetch_factor=config.prefetch
            )
            feed(meter.watch(loader, {}), self._step, config.workers, config.prefetch)
            result = self.results[config] = meter.result()
        return result.samples_per_second if self._step.label == "none" else 1 - result.data_wait
