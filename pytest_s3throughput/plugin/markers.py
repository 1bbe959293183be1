"""Reads a test's markers, and makes its matrix and its `CaseSpec` from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from .. import clients, trainers
from ..datasets import formats
from ..datasets.spec import MAX_MEMBER_SIZE, DatasetSpec
from ..results import units
from ..results.errors import SettingError
from ..results.metrics import RATE, THRESHOLDS, TOLERANCES, Better
from ..settings import (
    SMALLEST_SIZE,
    Parser,
    SessionSettings,
    count_up_to,
    list_of,
    one_of,
    parse_codes,
    parse_samples,
    parse_shard_size,
    parse_source,
    parse_workers,
)
from ..simulator.conditions import Faults
from ..staging.case import CaseSpec
from ..trainers import TrainerSpec

# These limits catch slips of the keyboard, which would otherwise exhaust the machine.
MAX_MATRIX = 2000
MAX_RANKS = 64
MAX_SEQUENCE_LENGTH = 2**27
_LIKELY_PERCENT = 10
"""A growth of 10 or more is likelier a percentage without its sign than a factor."""


def fixtures_of(item: pytest.Item) -> Collection[str]:
    return getattr(item, "fixturenames", ())


def has_meter(item: pytest.Item) -> bool:
    return "throughput_meter" in fixtures_of(item)


def _sample_size(value: object) -> int:
    size = units.parse_size(value)
    if not SMALLEST_SIZE <= size <= MAX_MEMBER_SIZE:
        raise SettingError(f"{value!r} is not between 1KB and 2GiB")
    return size


def _model(value: object) -> object:
    if callable(value):
        return value
    if f"{value}-a100" in trainers.PRESETS:
        return f"{value}-a100"
    return units.parse_choice(value, [*trainers.MODELS, *trainers.PRESETS], "model")


def _seed(value: object) -> int:
    return units.parse_count(value, 0)


def _growth(value: object) -> float:
    """Parse a tolerance for growth, which unlike the fall of a rate can pass 100%."""
    text = value.strip() if isinstance(value, str) else ""
    try:
        growth = units.parse_number(text.removesuffix("%") or value)
    except SettingError:
        raise SettingError("write a fraction such as 0.25, or '25%'") from None
    if text.endswith("%"):
        return growth / 100
    if growth >= _LIKELY_PERCENT:
        raise SettingError(f"write '{growth:g}%', or '{growth * 100:g}%' if that is meant")
    return growth


_ARGUMENTS: dict[str, dict[str, Parser]] = {
    "s3_dataset": {
        "samples": parse_samples,
        "sample_size": _sample_size,
        "seed": _seed,
        "source": parse_source,
        "format": one_of("format", *formats.NAMES),
        "access": one_of("access", "sequential", "random"),
        "kind": one_of("kind", "images", "tokens"),
        "sequence_length": count_up_to(MAX_SEQUENCE_LENGTH),
        "dtype": one_of("dtype", "uint8", "uint16", "uint32", "int16", "int32", "int64"),
    },
    "gpu_trainer": {
        "model": _model,
        "samples_per_second": units.parse_rate,
        "tokens_per_second": units.parse_rate,
        "pretrained": str,
        "config": dict,
        "precision": one_of("precision", "float32", "bfloat16"),
    },
    "s3_faults": {
        **dict.fromkeys(
            ("slow_down", "errors", "resets", "truncations", "stalls"), units.parse_share
        ),
        **dict.fromkeys(
            ("stall_seconds", "spike_latency", "spike_start", "spike_seconds"), units.parse_seconds
        ),
        "request_limit": units.parse_rate,
        "seed": _seed,
    },
    "throughput": {
        **{name: metric.unit.parse for name, metric in THRESHOLDS.items()},
        **{
            name: units.parse_share if metric is RATE else _growth
            for name, metric in TOLERANCES.items()
        },
        "rounds": units.parse_count,
        "epochs": units.parse_count,
        "timeout": units.parse_duration,
        "profile": units.parse_switch,
        "forbid": parse_codes,
        "requires": list_of(one_of("requirement", "s3", "cuda")),
    },
}
"""The parser of each keyword argument, by marker."""


def _parse_arguments(marker: pytest.Mark) -> dict[str, Any]:
    name = marker.name
    parsers = _ARGUMENTS[name]
    given = dict(marker.kwargs)
    if name == "gpu_trainer" and len(marker.args) == 1 and "model" not in given:
        given["model"] = marker.args[0]
    elif marker.args:
        example = next(iter(parsers))
        raise SettingError(f"{name}() takes keyword arguments only, such as {example}=")
    parsed = {}
    for key, value in given.items():
        if key not in parsers:
            raise SettingError(f"{name}(): {units.unknown(key, parsers, 'argument')}")
        try:
            parsed[key] = None if value is None else parsers[key](value)
        except (ValueError, TypeError) as error:
            raise SettingError(f"{name}({key}={value!r}): {error}") from None
    return parsed


class _Level(NamedTuple):
    """The markers of one node, the weakest first."""

    written: list[pytest.Mark]
    """Those of its decorators, and then those of its parameter."""
    added: list[pytest.Mark]
    """Those that a hook, a fixture or the test itself has added."""


def _levels(item: pytest.Item, name: str) -> Iterator[_Level]:
    """Yield the markers of this name, from the session down to the function."""
    for node in item.listchain():
        marks = [mark for mark in node.own_markers if mark.name == name]
        if not marks:
            continue
        # Marks compare by value, and an added one may equal a written one.
        decorators = {id(mark) for mark in _decorators(getattr(node, "obj", None))}
        of_parameter = {id(mark) for mark in getattr(getattr(node, "callspec", None), "marks", ())}
        written = [mark for mark in reversed(marks) if id(mark) in decorators]
        written += [mark for mark in reversed(marks) if id(mark) in of_parameter]
        added = [mark for mark in marks if id(mark) not in decorators | of_parameter]
        yield _Level(written, added)


def _decorators(target: object) -> Iterator[object]:
    for owner in target.__mro__ if isinstance(target, type) else (target,):
        found = getattr(owner, "pytestmark", [])
        for mark in found if isinstance(found, list | tuple) else [found]:
            yield getattr(mark, "mark", mark)


def _arguments(item: pytest.Item, name: str) -> dict[str, Any]:
    """Merge the arguments of all markers of this name.

    The closest marker wins, except that a limit which is added to a node can only tighten the
    limit that is written on that node.
    """
    merged: dict[str, Any] = {}
    for level in _levels(item, name):
        own: dict[str, Any] = {}
        for marker in level.written:
            own |= _parse_arguments(marker)
        for marker in level.added:
            for key, value in _parse_arguments(marker).items():
                own[key] = _tighter(key, own.get(key), value)
        merged |= own
    return {key: value for key, value in merged.items() if value is not None}


def _tighter(key: str, old: Any, new: Any) -> Any:
    if key == "forbid" and old:
        return (*old, *(new or ()))
    if old is None or key not in THRESHOLDS | TOLERANCES:
        return new
    if new is None:
        return old
    is_floor = key in THRESHOLDS and THRESHOLDS[key].better is Better.HIGHER
    return max(old, new) if is_floor else min(old, new)


def _axis(
    item: pytest.Item, name: str, parse: Parser, from_flag: tuple[Any, ...] | None = None
) -> tuple[Any, ...]:
    """Return the flag's values, or else the closest marker's. The marker is checked either way."""
    markers = [mark for level in _levels(item, name) for mark in (*level.written, *level.added)]
    values: tuple[Any, ...] = ()
    if markers:
        if markers[-1].kwargs:
            raise SettingError(f"{name}(): takes values, not keyword arguments")
        try:
            values = list_of(parse)(markers[-1].args)
        except SettingError as error:
            raise SettingError(f"{name}(): {error}") from None
    return tuple(map(parse, from_flag)) if from_flag else values


class Cell(dict[str, Any]):
    """One place in the matrix. It has a value for each axis that was named."""

    @property
    def id(self) -> str:
        labels: dict[str, Parser] = {
            "client": str,
            "workers": "w{}".format,
            "shard_size": lambda size: units.size_label(size) if size else "objects",
            "ranks": "r{}".format,
        }
        return "-".join(label(self[axis]) for axis, label in labels.items() if axis in self)


@dataclass(frozen=True)
class Markers:
    """Reads markers, which the run's settings may override."""

    settings: SessionSettings
    registered_clients: Mapping[str, object]

    def parse_client(self, value: object) -> str:
        return clients.parse_client(value, self.registered_clients)

    def _axes(self, item: pytest.Item, fixtures: Collection[str]) -> dict[str, tuple[Any, ...]]:
        """Return the values of each axis that was named, and that matters to these fixtures."""
        settings = self.settings
        axes = {
            "ranks": _axis(item, "s3_ranks", count_up_to(MAX_RANKS)),
            "shard_size": _axis(item, "s3_shard_sizes", parse_shard_size, settings.shard_sizes),
            "workers": _axis(item, "s3_workers", parse_workers, settings.workers),
            "client": _axis(item, "s3_clients", self.parse_client, settings.clients),
        }
        if "s3_dataset" not in fixtures:
            del axes["shard_size"], axes["workers"]
            if "s3_checkpoint" not in fixtures:
                del axes["client"]
        axes = {axis: values for axis, values in axes.items() if values}
        size = math.prod(map(len, axes.values()))
        if size > MAX_MATRIX:
            raise SettingError(f"the matrix has {size:,} cells; the limit is {MAX_MATRIX:,}")
        return axes

    def matrix(self, definition: pytest.Item, fixtures: Collection[str]) -> list[Cell]:
        """Return the cells in the order in which they run, or none if no axis was named."""
        axes = self._axes(definition, fixtures)
        if not axes:
            return []
        names = axes.pop("client", ())
        rows = [Cell(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
        if not names:
            return rows
        cells = []
        for turn, row in enumerate(rows):
            # The clients take turns at going first, so that drift favours none of them.
            first = turn % len(names)
            cells += [Cell(row, client=name) for name in names[first:] + names[:first]]
        return cells

    def _cell(self, item: pytest.Item, fixtures: Collection[str]) -> Cell:
        """Return the test's cell. A parameter or a hook may have marked it since it was made."""
        made = getattr(getattr(item, "callspec", None), "params", {}).get("_s3_matrix", {})
        cell = Cell()
        for axis, values in self._axes(item, fixtures).items():
            if len(values) == 1:
                cell[axis] = values[0]
            elif axis in made and made[axis] in values:
                cell[axis] = made[axis]
            else:
                raise SettingError(
                    f"several values for {axis} came after the test was parametrized; put the "
                    "marker on the function, and name its fixtures among its arguments"
                )
        return cell

    def case(self, item: pytest.Item, fixtures: Collection[str]) -> CaseSpec:
        cell = self._cell(item, fixtures)
        throughput = _arguments(item, "throughput")
        dataset = _arguments(item, "s3_dataset")
        trainer = _arguments(item, "gpu_trainer")
        faults = _arguments(item, "s3_faults")
        _check_dataset(dataset, cell)
        _check_trainer(trainer)
        measured = any(item.get_closest_marker(name) for name in ("throughput", "s3_faults"))
        if dataset.get("kind") == "tokens" and trainer.get("model", "auto") == "auto":
            trainer["model"] = "emulated"  # The ViT takes images.
        if measured and self.settings.source:
            dataset["source"] = self.settings.source
        if self.settings.samples:
            dataset["samples"] = self.settings.samples
        access = dataset.pop("access", None)
        thresholds = {name: throughput.pop(name) for name in THRESHOLDS if name in throughput}
        tolerances = {
            metric: throughput.pop(name)
            for name, metric in TOLERANCES.items()
            if name in throughput
        }
        return CaseSpec(
            measured=measured,
            relaid="shard_size" in cell,
            access=access,
            dataset=DatasetSpec(**dataset),
            trainer=TrainerSpec(**trainer),
            faults=Faults(**faults) if faults else None,
            thresholds=thresholds,
            tolerances=tolerances,
            **throughput,
            **cell,
        )


def _check_dataset(dataset: dict[str, Any], cell: Cell) -> None:
    if "source" in dataset and "sample_size" in dataset:
        raise SettingError("s3_dataset(): sample_size is for synthetic data; drop it, or source")
    if dataset.get("format") == formats.OBJECTS and cell.get("shard_size"):
        raise SettingError(
            "s3_dataset(format='objects') has no shards; drop it, or the shard sizes"
        )
    if dataset.get("kind") == "tokens":
        if misplaced := dataset.keys() & {"sample_size", "format"}:
            raise SettingError(f"s3_dataset(): {min(misplaced)} is not for kind='tokens'")
    elif misplaced := dataset.keys() & {"sequence_length", "dtype"}:
        raise SettingError(f"s3_dataset(): {min(misplaced)} is for kind='tokens'")
    if "dtype" in dataset and "source" not in dataset:
        raise SettingError("s3_dataset(): dtype is for a source; synthetic tokens are uint16")


def _check_trainer(trainer: dict[str, Any]) -> None:
    model = trainer.get("model", "auto")
    rates = sorted(trainer.keys() & {"samples_per_second", "tokens_per_second"})
    if rates and model not in ("auto", "emulated"):
        raise SettingError(f"gpu_trainer(): {rates[0]} is for model='emulated' only")
    if len(rates) > 1:
        raise SettingError(f"gpu_trainer(): give {' or '.join(rates)}, and not both")
    if trainer.keys() & {"pretrained", "config"} and model != "vit":
        raise SettingError("gpu_trainer(): pretrained and config need model='vit'")
