"""Predicts a loader's rate, and what N GPUs need, from the time that one sample takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..backends.location import is_express, request_cost
from ..results.labels import BackendKind, CacheState, Entry
from ..results.plan import Limit, Plan
from ..results.result import LoaderSettings, Result, Workload
from ..results.units import format_seconds

_SPARE = 1.1
"""Workers and cores are planned with a tenth to spare, so that the queue refills after a dip."""
_REQUESTS_PER_PREFIX = 5500
"""AWS gives this as the GETs and HEADs a second that one prefix of S3 Standard serves."""
_LEAST_SECONDS = 1e-9
"""A part that takes no time must not be divided by."""
_MILLION = 1e6

Price = Callable[[Mapping[str, int], int], float]


@dataclass(frozen=True)
class SampleCost:
    """The seconds that one sample takes, on cores that nothing else uses."""

    computing: float
    in_store: float
    waiting: float
    """These three add up to the time that it takes a worker."""
    cpu: float
    """This is the CPU time of all threads and processes, so it may exceed `computing`."""
    in_loop: float
    on_link: float

    @classmethod
    def of(cls, result: Result) -> SampleCost | None:
        work = result.work_per_sample
        if not work:
            return None
        computing = work.get(Entry.COMPUTING, 0.0) + work.get(Entry.GARBAGE_COLLECTION, 0.0)
        size = (result.bytes_fetched or 0) / (result.samples_loaded or result.samples)
        return cls(
            computing=computing,
            in_store=work.get(Entry.STORE, 0.0),
            waiting=work.get(Entry.WAITING, 0.0) + work.get(Entry.UNEXPLAINED, 0.0),
            cpu=max(computing, result.worker_cpu_seconds_per_sample or 0.0),
            in_loop=result.loop_seconds_per_sample or 0.0,
            on_link=size / (result.link_bandwidth or math.inf),
        )

    @property
    def in_worker(self) -> float:
        return self.computing + self.in_store + self.waiting

    def workers_for(self, rate: float) -> int:
        return max(1, math.ceil(_SPARE * rate * self.in_worker))

    def rate(self, workers: int, cores: float) -> float:
        """Predict the samples a second of one loader.

        Each worker waits and computes in turn, and those that compute share the cores. That is
        the machine repair model of queueing theory, whose answer depends on the mean times alone.
        """
        computing = max(self.computing, _LEAST_SECONDS)
        waiting = max(self.in_store + self.waiting, _LEAST_SECONDS)
        cores = max(cores * computing / max(self.cpu, computing), _LEAST_SECONDS)
        # Each of these is the logarithm of how much likelier it is that one more worker computes.
        steps = (
            math.log((workers - busy) / waiting * computing / min(busy + 1, cores))
            for busy in range(workers)
        )
        levels = [0.0, *itertools.accumulate(steps)]
        highest = max(levels)
        weights = [math.exp(level - highest) for level in levels]
        cores_in_use = sum(weight * min(busy, cores) for busy, weight in enumerate(weights))
        rate = cores_in_use / sum(weights) / computing
        return min(rate, 1 / max(self.in_loop, self.on_link, _LEAST_SECONDS))


def step_rate(result: Result) -> float | None:
    """Return the samples a second that one rank's step would take if it never waited."""
    if not result.has_step or result.data_wait >= 1:
        return None
    return result.samples_per_second / max(len(result.ranks), 1) / (1 - result.data_wait)


def plan_for(result: Result, rate: float, gpus: int, price: Price | None = None) -> Plan | None:
    """Return the plan for GPUs that each take `rate` samples a second, from a loader of their own.

    `price` gives the cost of requests and their bytes, if the user has prices other than AWS's.
    """
    cost = SampleCost.of(result)
    if cost is None:
        return None
    total = rate * gpus
    workers = gpus * cost.workers_for(rate)
    store = Workload.of(result).store or ""
    samples = result.samples_loaded or result.samples
    limits: dict[str, float] = {}
    if cost.in_loop:
        limits[Limit.MAIN_PROCESS.value] = gpus / cost.in_loop
    if cost.on_link:
        limits[Limit.LINK.value] = 1 / cost.on_link
    requests_per_second = None
    bytes_per_second = None
    dollars = None
    if result.requests:
        size = result.bytes_fetched or 0
        requests = sum(result.requests.values()) / samples
        requests_per_second = requests * total
        bytes_per_second = size / samples * total
        if price:
            dollars = price(result.requests, size) / samples * _MILLION
        else:
            dollars = request_cost(result.requests, store, {}, size) / samples * _MILLION
        if not is_express(store):
            limits[Limit.PREFIX.value] = _REQUESTS_PER_PREFIX / requests
    return Plan(
        rate=rate,
        gpus=gpus,
        workers=workers,
        cores=max(1, math.ceil(_SPARE * total * cost.cpu)),
        memory=_memory(result, gpus, workers),
        requests_per_second=requests_per_second,
        bytes_per_second=bytes_per_second,
        cost_per_million=dollars,
        limits=limits,
        assumptions=_assumptions(result, cost),
    )


def _memory(result: Result, gpus: int, workers: int) -> int | None:
    ranks = max(len(result.ranks), 1)
    measured_workers = LoaderSettings.of(result).workers * ranks
    if not (measured_workers and result.peak_memory and result.loader_memory):
        return None
    of_rank = (result.peak_memory - result.loader_memory) / ranks
    return round(gpus * of_rank + workers * result.loader_memory / measured_workers)


def _assumptions(result: Result, cost: SampleCost) -> list[str]:
    sample = (
        f"a sample takes a worker {format_seconds(cost.in_worker)}, of which it waits "
        f"{format_seconds(cost.in_store + cost.waiting)}, and {format_seconds(cost.cpu)} of CPU"
    )
    assumptions = [
        sample,
        "cores are as fast as these; a tenth is kept spare, and the steps need their own",
    ]
    if result.backend == BackendKind.SIMULATED:
        assumptions.append("S3 behaves as it was simulated, and all GPUs share one link")
    if result.requests:
        assumptions.append("the bucket is in the same region")
    if result.requests and not result.complete:
        assumptions.append("nothing was read ahead beyond the batches of this short run")
    if not LoaderSettings.of(result).workers:
        assumptions.append("the loader's work can be moved into workers")
    if result.cache in (CacheState.WARM, CacheState.MIXED):
        assumptions.append("caches are as warm as they were here")
    if result.unconfirmed_count:
        assumptions.append(f"a batch's samples are {result.unconfirmed_count}")
    return assumptions
