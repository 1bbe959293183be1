"""From a test's markers to its matrix and its `CaseSpec`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from .. import clients, parsing, trainers
from ..datasets import formats
from ..datasets.spec import MAX_MEMBER_SIZE, DatasetSpec
from ..gate.outcome import ALL
from ..results import units
from ..results.errors import SettingError
from ..results.labels import Code
from ..results.metrics import RATE, THRESHOLDS, TOLERANCES, Better
from ..settings import CaseSpec, SessionSettings
from ..simulator.conditions import Faults
from ..trainers import TrainerSpec

# Which of a test's markers wins, where several give one argument.


class Level(NamedTuple):
    """The markers of one node, the weakest first."""

    written: list[pytest.Mark]
    added: list[pytest.Mark]
    """By a hook, a fixture or the test itself."""


def levels(item: pytest.Item, name: str) -> Iterator[Level]:
    """From the session down to the function, whose parameter wins over its decorators."""
    for node in item.listchain():
        if marks := [mark for mark in node.own_markers if mark.name == name]:
            decorators = {*map(id, _decorators(getattr(node, "obj", None)))}
            of_parameter = {*map(id, getattr(getattr(node, "callspec", None), "marks", ()))}
            yield Level(
                [m for ids in (decorators, of_parameter) for m in marks[::-1] if id(m) in ids],
                [mark for mark in marks if id(mark) not in decorators | of_parameter],
            )


def strongest(item: pytest.Item, name: str) -> pytest.Mark | None:
    marks = [mark for level in levels(item, name) for mark in (*level.written, *level.added)]
    return marks[-1] if marks else None


def _decorators(target: object) -> Iterator[object]:
    for owner in target.__mro__ if isinstance(target, type) else (target,):
        found = getattr(owner, "pytestmark", [])
        for mark in found if isinstance(found, list | tuple) else [found]:
            yield getattr(mark, "mark", mark)


MAX_MATRIX = 2000
_LIKELY_PERCENT = 10
Parser = Callable[[Any], Any]


class Cell(dict[str, Any]):
    """One place in the matrix: a value for each axis that was named."""

    @property
    def id(self) -> str:
        labels: dict[str, Parser] = {
            "client": str,
            "workers": "w{}".format,
            "shard_size": lambda size: units.size_label(size) if size else "objects",
            "ranks": "r{}".format,
        }
        return "-".join(label(self[axis]) for axis, label in labels.items() if axis in self)


def _sample_size(value: object) -> int:
    if not 1000 <= (size := units.parse_size(value)) <= MAX_MEMBER_SIZE:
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
    """Unlike a rate's fall, a growth can pass 100%."""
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


def _codes(value: object) -> tuple[str, ...]:
    """An empty list lifts a module's."""
    known = [ALL, *(code.value for code in Code)]
    items = units.split_list(sorted(value) if isinstance(value, set | frozenset) else value)
    return tuple(units.parse_choice(item, known, "finding") for item in items)


_ARGUMENTS: dict[str, dict[str, Parser]] = {
    "s3_dataset": {
        "samples": parsing.parse_samples,
        "sample_size": _sample_size,
        "seed": _seed,
        "source": parsing.parse_source,
        "format": parsing.one_of("format", *formats.NAMES),
        "access": parsing.one_of("access", "sequential", "random"),
        "kind": parsing.one_of("kind", "images", "tokens"),
        "sequence_length": lambda value: units.parse_count(value, 1, 2**27),
        "dtype": parsing.one_of("dtype", "uint8", "uint16", "uint32", "int16", "int32", "int64"),
    },
    "gpu_trainer": {
        "model": _model,
        "samples_per_second": units.parse_rate,
        "tokens_per_second": units.parse_rate,
        "pretrained": str,
        "config": dict,
        "precision": parsing.one_of("precision", "float32", "bfloat16"),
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
        **{name: units.parse_share if m is RATE else _growth for name, m in TOLERANCES.items()},
        "rounds": units.parse_count,
        "epochs": units.parse_count,
        "timeout": units.parse_duration,
        "profile": units.parse_switch,
        "forbid": _codes,
        "requires": parsing.list_of(parsing.one_of("requirement", "s3", "cuda")),
    },
}


def _parsed(marker: pytest.Mark) -> dict[str, Any]:
    name, given = marker.name, dict(marker.kwargs)
    parsers, parsed = _ARGUMENTS[name], {}
    if name == "gpu_trainer" and len(marker.args) == 1 and "model" not in given:
        given["model"] = marker.args[0]
    elif marker.args:
        example = next(iter(parsers))
        raise SettingError(f"{name}() takes keyword arguments only, such as {example}=")
    for key, value in given.items():
        if key not in parsers:
            raise SettingError(f"{name}(): {units.unknown(key, parsers, 'argument')}")
        try:
            parsed[key] = None if value is None else parsers[key](value)
        except (ValueError, TypeError) as error:
            raise SettingError(f"{name}({key}={value!r}): {error}") from None
    return parsed


def _arguments(node: pytest.Item, name: str) -> dict[str, Any]:
    """The closest marker wins. A limit that is added to a node holds beside the node's own."""
    found: dict[str, Any] = {}
    for level in levels(node, name):
        own = {key: value for marker in level.written for key, value in _parsed(marker).items()}
        for marker in level.added:
            own |= {key: _tighter(key, own.get(key), new) for key, new in _parsed(marker).items()}
        found |= own
    return {key: value for key, value in found.items() if value is not None}


def _tighter(key: str, old: Any, new: Any) -> Any:
    if key == "forbid" and old:
        return (*old, *(new or ()))
    if old is None or key not in THRESHOLDS | TOLERANCES:
        return new
    is_floor = key in THRESHOLDS and THRESHOLDS[key].better is Better.HIGHER
    return old if new is None else max(old, new) if is_floor else min(old, new)


@dataclass(frozen=True)
class Markers:
    settings: SessionSettings
    registered: Mapping[str, object]

    def _axis(self, node: pytest.Item, name: str, parse: Parser, flag: Any) -> tuple[Any, ...]:
        values: tuple[Any, ...] = ()
        if marker := strongest(node, name):
            try:
                if marker.kwargs:
                    raise SettingError("takes values, not keyword arguments")
                values = parsing.list_of(parse)(marker.args)
            except SettingError as error:
                raise SettingError(f"{name}(): {error}") from None
        return tuple(map(parse, flag)) if flag else values

    def client(self, value: object) -> str:
        return clients.parse_client(value, self.registered)

    def _axes(self, node: pytest.Item, fixtures: Collection[str]) -> dict[str, tuple[Any, ...]]:
        settings = self.settings
        axes = {
            "ranks": self._axis(
                node, "s3_ranks", lambda n: units.parse_count(n, 1, parsing.MAX_RANKS), None
            ),
            "shard_size": self._axis(
                node, "s3_shard_sizes", parsing.parse_shard_size, settings.shard_sizes
            ),
            "workers": self._axis(node, "s3_workers", parsing.parse_workers, settings.workers),
            "client": self._axis(node, "s3_clients", self.client, settings.clients),
        }
        swept = ["ranks", *["client"] * ("s3_checkpoint" in fixtures)]
        axes = {k: axes[k] for k in axes if axes[k] and ("s3_dataset" in fixtures or k in swept)}
        if (size := math.prod(map(len, axes.values()))) > MAX_MATRIX:
            raise SettingError(f"the matrix has {size:,} cells; the limit is {MAX_MATRIX:,}")
        return axes

    def matrix(self, node: pytest.Item, fixtures: Collection[str]) -> list[Cell]:
        axes = self._axes(node, fixtures)
        names = axes.pop("client", ())
        cells = []
        for turn, values in enumerate(itertools.product(*axes.values())):
            rest = Cell(zip(axes, values, strict=True))
            # The clients take turns at going first, so that drift favours none of them.
            first = turn % len(names) if names else 0
            cells += [Cell(rest, client=name) for name in names[first:] + names[:first]] or [rest]
        return [cell for cell in cells if cell]

    def _cell(self, item: pytest.Item, fixtures: Collection[str]) -> Cell:
        """Markers may have come since the matrix was made, with a parameter or from a hook."""
        made = getattr(getattr(item, "callspec", None), "params", {}).get("_s3_matrix", {})
        cell = Cell()
        for axis, values in self._axes(item, fixtures).items():
            if values[1:] and (axis not in made or made[axis] not in values):
                raise SettingError(
                    f"several values for {axis} came after the test was parametrized; put the "
                    "marker on the function, and name its fixtures among its arguments"
                )
            cell[axis] = made[axis] if values[1:] else values[0]
        return cell

    def case(self, item: pytest.Item, has_dataset: bool = False) -> CaseSpec:
        cell = self._cell(item, [*getattr(item, "fixturenames", ()), *["s3_dataset"] * has_dataset])
        throughput, dataset, trainer, faults = (
            _arguments(item, name)
            for name in ("throughput", "s3_dataset", "gpu_trainer", "s3_faults")
        )
        measured = bool(
            item.get_closest_marker("throughput") or item.get_closest_marker("s3_faults")
        )
        _check_combinations(dataset, trainer, cell)
        if dataset.get("kind") == "tokens" and trainer.get("model", "auto") == "auto":
            trainer["model"] = "emulated"  # the ViT takes images
        if measured and self.settings.source:
            dataset["source"] = self.settings.source
        if self.settings.samples:
            dataset["samples"] = self.settings.samples
        return CaseSpec(
            measured=measured,
            relaid="shard_size" in cell,
            access=dataset.pop("access", None),
            dataset=DatasetSpec(**dataset),
            trainer=TrainerSpec(**trainer),
            faults=Faults(**faults) if faults else None,
            thresholds={name: throughput.pop(name) for name in THRESHOLDS if name in throughput},
            tolerances={
                m: throughput.pop(name) for name, m in TOLERANCES.items() if name in throughput
            },
            **throughput,
            **cell,
        )


def _check_combinations(
    dataset: dict[str, Any], trainer: dict[str, Any], cell: dict[str, Any]
) -> None:
    if "source" in dataset and "sample_size" in dataset:
        raise SettingError("s3_dataset(): sample_size is for synthetic data; drop it, or source")
    if dataset.get("format") == formats.OBJECTS and cell.get("shard_size"):
        raise SettingError(
            "s3_dataset(format='objects') has no shards; drop it, or the shard sizes"
        )
    has_tokens = dataset.get("kind") == "tokens"
    misplaced = {"sample_size", "format"} if has_tokens else {"sequence_length", "dtype"}
    for name in sorted(misplaced & dataset.keys()):
        raise SettingError(f"s3_dataset(): {name} is {'not ' * has_tokens}for kind='tokens'")
    if "dtype" in dataset and "source" not in dataset:
        raise SettingError("s3_dataset(): dtype is for a source; synthetic tokens are uint16")
    rates = sorted(trainer.keys() & {"samples_per_second", "tokens_per_second"})
    if rates and trainer.get("model", "auto") not in ("auto", "emulated"):
        raise SettingError(f"gpu_trainer(): {rates[0]} is for model='emulated' only")
    if rates[1:]:
        raise SettingError(f"gpu_trainer(): give {' or '.join(rates)}, and not both")
    if trainer.keys() & {"pretrained", "config"} and trainer.get("model") != "vit":
        raise SettingError("gpu_trainer(): pretrained and config need model='vit'")
