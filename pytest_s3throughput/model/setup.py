"""What was measured, and how: the typed forms of a result's `workload` and `settings`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .labels import Task
from .result import Result, build


@dataclass(frozen=True)
class Workload:
    epochs: int = 1
    batches: int | None = None
    seconds: float | None = None
    ranks: int = 1
    samples: int | None = None
    sample_size: int | None = None
    seed: int | None = None
    source: str | None = None
    kind: str | None = None
    sequence_length: int | None = None
    format: str | None = None
    """None without a dataset."""
    shard_size: int | None = None
    access: str | None = None
    store: str | None = None
    faults: dict[str, float] | None = None
    client: str | None = None
    """Only for a stand-in, whose figures must not pass for the real client's."""
    task: str | None = None
    """None for reading."""
    method: str | None = None
    """Of the built-in save and load."""

    @classmethod
    def of(cls, result: Result) -> Workload:
        return build(cls, result.workload)

    def to_dict(self) -> dict[str, object]:
        kept = ["epochs", "batches", "seconds", "ranks"]
        kept += ["samples", "shard_size", "faults"] if self.format else []
        return {k: value for k, value in vars(self).items() if value is not None or k in kept}


def task_of(result: Result) -> Task:
    return Task(Workload.of(result).task or Task.READING)


@dataclass(frozen=True)
class LoaderSettings:
    """Of a user's loader, only the first two are known, and `busy_workers` if some are idle."""

    workers: int = 0
    batch_size: int | None = None
    client: str | None = None
    client_options: dict[str, object] = field(default_factory=dict)
    prefetch_factor: int | None = None
    concurrency: int = 1
    streaming: bool = False
    decode: str | None = None
    format: str | None = None
    access: str | None = None
    objects: int | None = None
    pin_memory: bool = False
    busy_workers: int | None = None

    @classmethod
    def of(cls, result: Result) -> LoaderSettings:
        return build(cls, result.settings)

    def to_dict(self) -> dict[str, object]:
        known = ["workers", "batch_size", *["busy_workers"] * (self.busy_workers is not None)]
        return {name: value for name, value in vars(self).items() if self.client or name in known}


@dataclass(frozen=True)
class Machine:
    environment: str | None = None
    """The name on which baselines match: the hardware, unless the user gave another."""
    hardware: str = ""
    memory: int | None = None
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    reference_seconds: float | None = None
    """The CPU time of a fixed workload, in a run that saves or compares. Never matched on."""


def series_differences(
    before: Result, before_on: Machine, after: Result, after_on: Machine
) -> list[str]:
    """Why two results of one test are not points of the same series. Empty if they are."""
    hardware = hardware_differences(before, before_on, after, after_on)
    return [*workload_differences(before, after), *hardware]


def workload_differences(before: Result, after: Result) -> list[str]:
    """Why nothing of two results of one test can be compared. Empty if something can."""
    old, new = ({"backend": one.backend, **one.workload} for one in (before, after))
    if before.method == 1 and old.get("format") == "objects" and "source" in old:
        # It took the files of formats that it did not know for objects.
        old |= {name: new.get(name) for name in ("format", "access") if not _was_known(new)}
    return list(changes(old, new))


def _was_known(workload: Mapping[str, object]) -> bool:
    return workload.get("format") in ("objects", "parquet", "hdf5") or bool(
        workload.get("shard_size")
    )


def hardware_differences(
    before: Result, before_on: Machine, after: Result, after_on: Machine
) -> list[str]:
    """Why only their counts can be compared."""
    labels = [before.accelerator, after.accelerator]
    if before.method == 1 and "own step" in labels:  # it named a GPU that any earlier test had used
        labels = [label.partition(" on ")[0] for label in labels]
    old, new = (
        {"accelerator": label, "environment": machine.environment}
        for label, machine in zip(labels, (before_on, after_on), strict=True)
    )
    return list(changes(old, new))


def changes(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            yield f"{name} {before.get(name)} -> {after.get(name)}"
