"""The table of metrics, and how their values are pooled over epochs, ranks and rounds.

Each field of `Figures` is a row, which drives pooling, thresholds, columns, JUnit and the gate.
"""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from . import units
from .labels import CacheState, Task

TOKENS = "tokens"
"""The unit of an amount that `tokens=` counts."""


class Unit(NamedTuple):
    parse: Callable[[object], float]
    show: Callable[[float], str]
    brief: Callable[[float], str] | None = None
    """How a table's cell shows it, if the heading makes that shorter."""

    def in_cell(self, value: float) -> str:
        return self.brief(value) if self.brief else self.show(value)


NUMBER = Unit(units.parse_number, units.format_number)
RATIO = Unit(units.parse_number, units.format_number, "{:.3g}".format)
SHARE = Unit(units.parse_share, units.format_share, "{:.0%}".format)
SECONDS = Unit(units.parse_seconds, units.format_seconds)
BYTES = Unit(units.parse_size, units.format_size)
BYTE_RATE = Unit(
    units.parse_byte_rate,
    lambda rate: f"{units.format_size(rate)}/s",
    lambda rate: units.format_number(rate / 1e6),
)


class Better(Enum):
    HIGHER = 1
    LOWER = -1


class Pool(Enum):
    """How several values become one."""

    MEAN = auto()
    MEDIAN = auto()
    TOTAL = auto()
    MAX = auto()
    FIRST = auto()
    ALL = auto()
    SAME = auto()
    """The value that all share, or else 'mixed'."""
    PER_HOST = auto()
    """A share of a host's cores: summed over each host's ranks, and averaged over the hosts."""


@dataclass(frozen=True, eq=False)
class Metric:
    unit: Unit = NUMBER
    better: Better = Better.LOWER
    epochs: Pool = Pool.MEAN
    ranks: Pool = Pool.MEAN
    rounds: Pool = Pool.MEDIAN
    partial: bool = False
    """Whether pooling skips the parts that lack the figure. If not, one such part makes it None."""
    column: str | None = None
    """Its heading in reports. A metric with a column is also a JUnit property."""
    checkpoint_column: str | None = None
    """The same, in the tables of checkpoints."""
    tasks: tuple[Task, ...] = (Task.READING, Task.RESUME)
    """The tasks to whose results its threshold applies."""
    is_optional: bool = False
    """Whether its column is shown only if a result has the figure."""
    threshold: str | None = None
    """The marker's argument that bounds it."""
    tolerance: str | None = None
    """The marker's argument that bounds its change against a baseline."""
    noise: float = 0.12
    """The spread of its logarithm that the gate assumes where there is only one round."""
    floor: float = 1e-9
    """Smaller values are only noise, so the gate rounds them up to this one."""
    counted: str | None = None
    """If the figure is a count, this is its name in words.

    A count has no noise, so the gate judges it in one round.
    """
    is_speed: bool = True
    """Whether it depends on speed, and therefore means nothing on moto."""
    unmeasured: str = ""
    """What to tell a user whose threshold fails because the figure is None."""
    name: str = ""
    only_unit: str | None = None
    """If set, a result whose amount is in another unit lacks the figure."""

    def of(self, figures: Figures) -> Any:
        if self.only_unit and self.only_unit != figures.unit:
            return None
        return getattr(figures, self.name)

    def cell(self, figures: Figures) -> str:
        """Return the figure for a table. A rate that never became steady is a lower bound."""
        value = self.of(figures)
        if value is None:
            return "-"
        text = self.unit.in_cell(value)
        is_rate = self.name in ("samples_per_second", "amount_per_second", "tokens_per_second")
        return f">={text}" if is_rate and not figures.steady else text


def _row(unit: Unit = NUMBER, *, default: object = None, **about: Any) -> Any:
    """Declare a field of `Figures`, with the arguments of its `Metric`."""
    return field(default=default, metadata={Metric: Metric(unit, **about)})


_always = functools.partial(_row, default=MISSING)
_TOTAL: dict[str, Any] = {"epochs": Pool.TOTAL, "ranks": Pool.TOTAL}
_RATE: dict[str, Any] = {"better": Better.HIGHER, "ranks": Pool.TOTAL}
_PEAK: dict[str, Any] = {"epochs": Pool.MAX, "rounds": Pool.MAX, "partial": True}
_ALL: dict[str, Any] = {"epochs": Pool.ALL, "ranks": Pool.ALL, "rounds": Pool.ALL}
_OF_ANY: dict[str, Any] = {"tasks": tuple(Task)}
_OF_CHECKPOINT: dict[str, Any] = {"tasks": (Task.CHECKPOINT,)}
_SLOWEST: dict[str, Any] = {**_OF_CHECKPOINT, "ranks": Pool.MAX, "floor": 0.02}
_SAVES: dict[str, Any] = {"epochs": Pool.TOTAL, "ranks": Pool.MAX, "partial": True}
_SETUP: dict[str, Any] = {"epochs": Pool.FIRST, "ranks": Pool.MAX, "partial": True}
_FIRST_KNOWN: dict[str, Any] = {**dict.fromkeys(_ALL, Pool.FIRST), "partial": True}
_COUNT: dict[str, Any] = {
    "is_speed": False,
    "unmeasured": "that needs whole epochs of s3_dataset, on a local backend or with a client that "
    "counts its requests (boto3, fsspec)",
}


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures of one epoch, one round or a whole result. docs/reference.md defines them."""

    samples: int = _always(**_TOTAL)
    seconds: float = _always(SECONDS, epochs=Pool.TOTAL, ranks=Pool.MAX)
    samples_per_second: float = _always(
        **_RATE, column="samples/s", threshold="min_samples_per_second", tolerance="max_regression"
    )
    amount_per_second: float | None = _row(
        **_RATE,
        column="amount/s",
        is_optional=True,
        threshold="min_amount_per_second",
        unmeasured="pass unit= and amount=, a field or a function that gives a batch's amount",
    )
    tokens_per_second: float | None = _row(
        **_RATE,
        threshold="min_tokens_per_second",
        unmeasured="pass tokens=, the field that holds them or a function of the batch",
    )
    padding: float | None = _row(
        SHARE,
        column="padding",
        is_optional=True,
        threshold="max_padding",
        is_speed=False,
        unmeasured="pass amount= and padded=, which give a batch's size without its padding and "
        "with it; for tokens, an attention_mask in the batch is enough",
    )
    bytes_per_second: float | None = _row(
        BYTE_RATE,
        **_RATE,
        column="MB/s",
        threshold="min_bytes_per_second",
        unmeasured="read whole epochs of s3_dataset from the store, or pass size=, a function "
        "that gives a batch's bytes",
    )
    gpu_utilization: float | None = _row(
        SHARE,
        better=Better.HIGHER,
        column="GPU",
        threshold="min_gpu_utilization",
        unmeasured="no step ran on a GPU or on the emulated accelerator; pass gpu_trainer as the "
        "step, or use max_data_wait",
    )
    data_wait: float = _always(SHARE, column="wait", threshold="max_data_wait")
    cpu_utilization: float | None = _row(
        SHARE,
        **_OF_ANY,
        ranks=Pool.PER_HOST,
        column="CPU",
        threshold="max_cpu_utilization",
        unmeasured="under 0.2 s were measured; use more samples",
    )
    peak_memory: int | None = _row(
        BYTES,
        **_PEAK,
        **_OF_ANY,
        ranks=Pool.TOTAL,
        column="memory",
        threshold="max_memory",
        tolerance="max_memory_regression",
        noise=0.04,
        floor=10e6,
        is_speed=False,
        unmeasured="this system does not report it",
    )
    time_to_first_batch: float = _always(
        SECONDS,
        epochs=Pool.FIRST,
        ranks=Pool.MAX,
        column="start",
        threshold="max_time_to_first_batch",
        tolerance="max_startup_regression",
        noise=0.2,
        floor=0.01,
    )
    requests_per_sample: float | None = _row(
        RATIO,
        **_COUNT,
        column="req/sample",
        threshold="max_requests_per_sample",
        counted="requests per sample",
    )
    bytes_to_first_batch: int | None = _row(
        BYTES,
        tasks=(Task.RESUME,),
        ranks=Pool.TOTAL,
        column="start bytes",
        is_optional=True,
        threshold="max_bytes_to_first_batch",
        is_speed=False,
        unmeasured="that needs s3_dataset on a local backend, or a loader that reads by botocore",
    )
    blocked_seconds: float | None = _row(
        SECONDS, **_SLOWEST, checkpoint_column="blocked", threshold="max_blocked_seconds"
    )
    save_seconds: float | None = _row(
        SECONDS, **_SLOWEST, checkpoint_column="save", threshold="max_save_seconds"
    )
    load_seconds: float | None = _row(
        SECONDS, **_SLOWEST, checkpoint_column="load", threshold="max_load_seconds"
    )
    save_bytes_per_second: float | None = _row(BYTE_RATE, checkpoint_column="save MB/s")
    load_bytes_per_second: float | None = _row(BYTE_RATE, checkpoint_column="load MB/s")
    extra_memory: int | None = _row(
        BYTES,
        **_PEAK,
        **_OF_CHECKPOINT,
        ranks=Pool.TOTAL,
        checkpoint_column="extra memory",
        threshold="max_extra_memory",
        is_speed=False,
        unmeasured="this system does not report it",
    )
    request_count: int | None = _row(
        Unit(units.parse_count, "{:,}".format),
        **_TOTAL,
        checkpoint_column="requests",
        counted="requests",
    )
    read_amplification: float | None = _row(
        RATIO,
        **_COUNT,
        **_OF_ANY,
        checkpoint_column="fetched/used",
        threshold="max_read_amplification",
        counted="bytes fetched per byte delivered",
    )
    bytes_stored: int | None = _row(BYTES, ranks=Pool.MAX, counted="bytes stored")
    save_cpu_seconds: float | None = _row(SECONDS, **_TOTAL)
    load_cpu_seconds: float | None = _row(SECONDS, **_TOTAL)
    save_store_seconds: float | None = _row(SECONDS, **_TOTAL)
    load_store_seconds: float | None = _row(SECONDS, **_TOTAL)
    """The time for which its requests were in flight, summed. Only the simulator knows it."""
    checkpoint_seconds: float | None = _row(SECONDS, **_SAVES)
    """The time that uploads cost a training loop, by blocking it and by slowing it down."""
    checkpoint_blocked_seconds: float | None = _row(SECONDS, **_SAVES)
    checkpoint_slowdown: float | None = _row(SHARE, **_SAVES | {"epochs": Pool.MAX})
    """The share of its rate that the loop lost while an upload ran in the background."""
    unit: str | None = _row(**_FIRST_KNOWN)
    """The name of what `amount` counts, such as 'audio-seconds'."""
    amount: float | None = _row(**_TOTAL)
    tokens: float | None = _row(**_TOTAL)
    """This and `tokens_per_second` repeat the amount and its rate, if the unit is tokens."""
    padding_error: float | None = _row(SHARE)
    """The standard error of `padding`, from how much it varies among the batches."""
    steady: bool = _row(default=True, **_ALL)
    complete: bool = _row(default=True, **_ALL)
    cache: str = _row(NUMBER, default=CacheState.UNKNOWN, **dict.fromkeys(_ALL, Pool.SAME))
    samples_needed: int | None = _row(**_PEAK, ranks=Pool.TOTAL)
    fewest_samples: int | None = _row(**_TOTAL)
    most_samples: int | None = _row(**_TOTAL)
    """This and `fewest_samples` equal `samples` if the count is confirmed."""
    unconfirmed_count: str | None = _row(**_FIRST_KNOWN)
    """What was counted, such as 'axis 0 of float32[200, 4, 16]', if no fact confirms the count."""
    suggested_count: str | None = _row(**_FIRST_KNOWN)
    """The `count=` argument that would confirm it."""
    slept_by_count: bool | None = _row(**_FIRST_KNOWN)
    """Whether the emulated accelerator slept by an unconfirmed count."""
    wait_at_end: float | None = _row(SECONDS, epochs=Pool.TOTAL, ranks=Pool.MAX)
    """The part of `seconds` for which the loader held the loop after its last batch."""
    setup_seconds: float | None = _row(SECONDS, **_SETUP)
    """The time from the start of the test function until the loop began."""
    setup_requests: int | None = _row(**_SETUP)
    """The S3 requests in that time."""
    account: dict[str, float] | None = _row(
        SECONDS,
        epochs=Pool.TOTAL,
    )
    """The seconds of the wall clock by the `Entry` that they went on."""
    work_per_sample: dict[str, float] | None = _row(SECONDS)
    """The seconds that one worker needs for a sample, by `Entry`, even if the loop never waits."""
    samples_loaded: int | None = _row(**_TOTAL)
    """This includes the samples that workers had loaded ahead when the epoch was cut short."""
    loader_memory: int | None = _row(BYTES, **_PEAK, ranks=Pool.TOTAL)
    """The part of `peak_memory` that came with the epoch."""
    loop_seconds_per_sample: float | None = _row(SECONDS)
    """What receiving a sample from the workers costs the loop's process."""
    window_seconds: float = _row(SECONDS, default=0.0, epochs=Pool.TOTAL)
    gpu_memory: int | None = _row(BYTES, **_PEAK, ranks=Pool.MAX)
    gpu_power: float | None = _row(ranks=Pool.TOTAL)
    memory_growth: int | None = _row(BYTES, **_TOTAL)
    wait_p50: float | None = _row(SECONDS)
    wait_p99: float | None = _row(SECONDS, epochs=Pool.MAX, ranks=Pool.MAX, partial=True)
    wait_max: float | None = _row(SECONDS, **_PEAK, ranks=Pool.MAX)
    bytes_delivered: int | None = _row(BYTES, **_TOTAL)
    bytes_fetched: int | None = _row(BYTES, **_TOTAL)
    requests: dict[str, int] | None = _row(**_TOTAL)
    faults: dict[str, int] | None = _row(**_TOTAL)
    read_seconds_per_sample: float | None = _row(SECONDS)
    decode_seconds_per_sample: float | None = _row(SECONDS)
    worker_cpu_seconds_per_sample: float | None = _row(SECONDS)
    store_seconds_per_sample: float | None = _row(SECONDS)
    bytes_per_read: float | None = _row(BYTES)
    cpu_taken_by_test: float | None = _row(SHARE, ranks=Pool.PER_HOST)
    """Unlike `cpu_utilization`, over the whole epoch, and with the local S3 servers."""
    cpu_taken_by_others: float | None = _row(SHARE)
    cpu_wait: float | None = _row(SHARE, ranks=Pool.MAX)
    """The share of the epoch for which the most delayed process was ready, and had no core."""

    def __post_init__(self) -> None:
        if self.unit is None and self.tokens is not None:  # It was stored before there were units.
            restated = {"amount": self.tokens, "amount_per_second": self.tokens_per_second}
            vars(self).update(restated, unit=TOKENS)
        elif self.unit == TOKENS:
            vars(self).update(tokens=self.amount, tokens_per_second=self.amount_per_second)

    @property
    def is_checkpoint(self) -> bool:
        """Whether this measures a checkpoint, whose one sample is a save and a load."""
        return self.save_seconds is not None

    @property
    def each(self) -> str:
        """The unit of work for which a profile gives its times."""
        return "a checkpoint" if self.is_checkpoint else "a sample"


METRICS: dict[str, Metric] = {
    row.name: replace(row.metadata[Metric], name=row.name) for row in fields(Figures)
}
RATE = METRICS["samples_per_second"]
AMOUNT_RATE = METRICS["amount_per_second"]
PADDING = METRICS["padding"]
MEMORY = METRICS["peak_memory"]
START_UP = METRICS["time_to_first_batch"]
BLOCKED = METRICS["blocked_seconds"]
SAVE = METRICS["save_seconds"]
LOAD = METRICS["load_seconds"]
COLUMNS = {metric.column: metric for metric in METRICS.values() if metric.column}
CHECKPOINT_COLUMNS = {m.checkpoint_column: m for m in METRICS.values() if m.checkpoint_column}
THRESHOLDS = {metric.threshold: metric for metric in METRICS.values() if metric.threshold}
TOLERANCES = {metric.tolerance: metric for metric in METRICS.values() if metric.tolerance}
AMOUNT_THRESHOLDS = frozenset({"min_amount_per_second", "min_tokens_per_second", "max_padding"})


@functools.cache
def rate_in(unit: str) -> Metric:
    """Return the metric of an amount's rate in this unit. Its column is headed by the unit."""
    metric = METRICS["tokens_per_second"] if unit == TOKENS else AMOUNT_RATE
    return replace(metric, column=f"{unit}/s", only_unit=unit)


def columns_for(results: Sequence[Figures]) -> dict[str, Metric]:
    """Return a table's metrics by heading. Checkpoints and loaders never share a table."""
    if any(result.is_checkpoint for result in results):
        return CHECKPOINT_COLUMNS
    columns: dict[str, Metric] = {}
    for name, metric in COLUMNS.items():
        if metric is AMOUNT_RATE:  # Each unit has a column of its own.
            rates = [rate_in(result.unit) for result in results if result.unit]
            columns |= {str(rate.column): rate for rate in rates}
        elif not metric.is_optional or any(metric.of(result) is not None for result in results):
            columns[name] = metric
    return columns


def with_ratios(figures: Figures) -> Figures:
    """Work out the requests per sample and the read amplification.

    Only a whole epoch has them, since a cut one has fetched samples that it never delivered.
    """
    if not figures.complete or figures.requests is None:
        return replace(figures, requests_per_sample=None, read_amplification=None)
    fetched = figures.bytes_fetched
    delivered = figures.bytes_delivered
    requests = sum(figures.requests.values())
    return replace(
        figures,
        requests_per_sample=None if figures.is_checkpoint else requests / max(figures.samples, 1),
        request_count=requests if figures.is_checkpoint else None,
        read_amplification=fetched / delivered if fetched is not None and delivered else None,
    )


def _pooled(pool: Pool, values: list[Any], weights: Sequence[float]) -> Any:
    first = values[0]
    match pool:
        case Pool.MEAN if isinstance(first, dict):
            names = dict.fromkeys(name for parts in values for name in parts)
            by_name = {name: [parts.get(name, 0.0) for parts in values] for name in names}
            return {name: _pooled(pool, by_name[name], weights) for name in names}
        case Pool.MEAN | Pool.PER_HOST:
            total = sum(value * weight for value, weight in zip(values, weights, strict=True))
            return total / sum(weights) if pool is Pool.MEAN else min(1.0, total)
        case Pool.MEDIAN if isinstance(first, dict):
            return sorted(values, key=lambda counts: sum(counts.values()))[len(values) // 2]
        case Pool.MEDIAN if isinstance(first, int):
            return statistics.median_low(values)
        case Pool.MEDIAN:
            return statistics.median(values)
        case Pool.TOTAL if isinstance(first, dict):
            return dict(sum(map(Counter, values), Counter()))
        case Pool.TOTAL:
            return sum(values)
        case Pool.MAX:
            return max(values)
        case Pool.ALL:
            return all(values)
        case Pool.SAME:
            return first if len(set(values)) == 1 else CacheState.MIXED
        case Pool.FIRST:
            return first


def _combine(
    parts: Sequence[Figures], rule: Callable[[Metric], Pool], weights: Sequence[float] = ()
) -> Figures:
    combined: dict[str, Any] = dict.fromkeys(METRICS)
    for name, metric in METRICS.items():
        known = [value for value in map(metric.of, parts) if value is not None]
        if len(known) == len(parts) or (known and metric.partial):
            combined[name] = _pooled(rule(metric), known, weights)
    if rule(METRICS["amount"]) is Pool.TOTAL and combined["padding"] is not None:
        combined["padding"] = _padding_of_all(parts) or combined["padding"]
    return Figures(**combined)


def _padding_of_all(parts: Sequence[Figures]) -> float | None:
    """Return the share of padding in all parts together, each weighted by its padded size."""
    if not all(part.amount and part.padding != 1 for part in parts):
        return None
    amount = sum(part.amount or 0 for part in parts)
    return 1 - amount / sum((part.amount or 0) / (1 - (part.padding or 0)) for part in parts)


def over_epochs(epochs: Sequence[Figures]) -> Figures:
    """Pool the epochs of a round, each weighted by the time for which it was measured."""
    first = epochs[0]
    last = epochs[-1]
    if len(epochs) == 1:
        return first
    weights = [max(epoch.window_seconds, 1e-9) for epoch in epochs]
    pooled = _combine(epochs, lambda metric: metric.epochs, weights)
    if first.peak_memory and last.peak_memory:  # Include the growth between the epochs' windows.
        growth = (first.memory_growth or 0) + last.peak_memory - first.peak_memory
        pooled = replace(pooled, memory_growth=growth)
    return with_ratios(pooled)


def over_ranks(ranks: Sequence[Figures], hosts: int) -> Figures:
    """Pool what the ranks measured in one epoch."""
    weights = [1 / hosts for _ in ranks]
    total = _combine(ranks, lambda metric: metric.ranks, weights)
    if total.cpu_taken_by_test is not None and total.cpu_taken_by_others is not None:
        # Each rank has counted the other ranks on its host as other processes.
        siblings = total.cpu_taken_by_test * (1 - hosts / len(ranks))
        total = replace(total, cpu_taken_by_others=max(0.0, total.cpu_taken_by_others - siblings))
    return with_ratios(total)


def over_rounds(rounds: Sequence[Figures]) -> Figures:
    """Pool the rounds of a result."""
    return _combine(rounds, lambda metric: metric.rounds)
