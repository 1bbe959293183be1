"""Takes a batch apart into columns, each with the counts that it could stand for."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .loaders import attribute, length_of
from .readings import Place, Reading

MOST_VIEWS = 12
"""Multi-crop training has up to this many views of a sample."""
_FEW = 3
"""Inputs and targets, or a triplet."""
_DEEPEST, _WIDEST = 5, 64
_CHANNELS = (1, 3, 4)
_TEXT = (str, bytes, bytearray, memoryview)


@dataclass(frozen=True)
class Column:
    place: Place
    data: Any
    readings: list[Reading]
    """The likeliest first."""
    shape: tuple[int, ...] = ()
    """Empty unless it is an array."""

    @property
    def holds_integers(self) -> bool:
        return _holds_integers(self.data)


@dataclass
class Fields:
    columns: list[Column] = field(default_factory=list)
    scalars: list[tuple[Place, Any]] = field(default_factory=list)
    stated: list[Reading] = field(default_factory=list)
    """From types that know their own count."""
    containers: list[Reading] = field(default_factory=list)
    """The lengths of what was taken for a record, and might be a list of unlike samples."""


def shape_of(value: object) -> tuple[int, ...] | None:
    """A ragged axis is 0."""
    try:
        return tuple(int(n) if isinstance(n, numbers.Integral) else 0 for n in value.shape)  # type: ignore[attr-defined]
    except Exception:
        return None


def is_image(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3:
        return False
    first, middle, last = shape
    return (first in _CHANNELS and min(middle, last) > 4) or (
        last in _CHANNELS and min(first, middle) > 4
    )


def _holds_integers(array: object) -> bool:
    kind = str(attribute(array, "dtype"))
    return "int" in kind and "int8" not in kind  # those are bytes or pixels


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, (*_TEXT, numbers.Number)) or shape_of(value) == ()


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, _TEXT)


def _kind(value: Any, depth: int = 0) -> object:
    """Samples of one batch are of one kind. None suits any."""
    if value is None or (_is_sequence(value) and not len(value)):
        return None
    if shape := shape_of(value):
        return len(shape), str(attribute(value, "dtype"))
    if _is_sequence(value):
        return "sequence", _kind(value[0], depth + 1) if depth < _DEEPEST else None
    if isinstance(value, Mapping):
        return "mapping"
    return "number" if isinstance(value, numbers.Number) else type(value)


def _are_alike(items: Sequence[object]) -> bool:
    return len({_kind(item) for item in itertools.islice(items, MOST_VIEWS)} - {None}) < 2


def fields_of(batch: object) -> Fields:
    found = Fields()
    _walk(batch, Place(), found)
    return found


def _walk(value: Any, place: Place, found: Fields) -> None:
    if _is_scalar(value):
        found.scalars.append((place, value))
    elif len(place.steps) > _DEEPEST or len(found.columns) > _WIDEST or isinstance(value, type):
        return
    elif stated := _stated(value, place):
        found.stated.append(stated)
    elif shape := shape_of(value):
        readings = [place.axis(0, shape[0])]
        has_rows = is_image(shape[1:]) and shape[1] in _CHANNELS
        has_rows |= attribute(value, "columns") is not None  # a table
        if shape[1:] and shape[1] and not has_rows:
            readings.append(place.axis(1, shape[1], plausible=False))
        found.columns.append(Column(place, value, readings, shape))
    elif _is_sequence(value) and not hasattr(value, "_fields"):
        _walk_sequence(value, place, found)
    else:
        before = len(found.columns) + len(found.stated)
        for inner, part in itertools.islice(_members(value, place), _WIDEST):
            _walk(part, inner, found)
        is_bare = before == len(found.columns) + len(found.stated)
        is_record = hasattr(value, "keys") or isinstance(value, tuple)
        if is_bare and not is_record and (length := length_of(value)):  # a set, or an Arrow array
            found.columns.append(Column(place, value, [place.length(length)]))


def _stated(value: Any, place: Place) -> Reading | None:
    if type(graphs := attribute(value, "num_graphs")) is int:
        return place.reading("{}.num_graphs", lambda it: int(it.num_graphs), graphs)
    if isinstance(value, tuple) and shape_of(sizes := attribute(value, "batch_sizes")):
        return place.reading("{}.batch_sizes[0]", lambda it: int(it.batch_sizes[0]), int(sizes[0]))
    if attribute(value, "is_nested") is True:  # such a tensor may have no shape
        return place.reading("{}.size(0)", lambda it: int(it.size(0)), value.size(0))
    return None


def _members(value: Any, place: Place) -> list[tuple[Place, object]]:
    if isinstance(value, tuple):
        return [(place.attribute(name), getattr(value, name)) for name in value._fields]  # type: ignore[attr-defined]
    with contextlib.suppress(AttributeError, TypeError, KeyError):
        return [(place.item(key), value[key]) for key in itertools.islice(value.keys(), _WIDEST)]
    if dataclasses.is_dataclass(value):
        names = [member.name for member in dataclasses.fields(value)]
    else:
        names = list(attribute(value, "__dict__") or ())
        for kind in type(value).__mro__:
            slots = vars(kind).get("__slots__", ())
            names += [slots] if isinstance(slots, str) else slots
    public = (name for name in names if not name.startswith("_"))
    return [(place.attribute(name), attribute(value, name)) for name in public]


def _walk_sequence(items: Sequence[Any], place: Place, found: Fields) -> None:
    count, is_tuple = len(items), isinstance(items, tuple)
    if not count:
        return
    head = list(itertools.islice(items, _WIDEST))
    is_whole_tuple = is_tuple and not place.steps
    if all(map(_is_scalar, head)) and (_are_alike(head) or not is_whole_tuple):
        found.columns.append(Column(place, items, [place.length(count)]))
        return
    shapes = [shape_of(item) or () for item in head]
    is_uniform = len({(type(item), str(attribute(item, "dtype"))) for item in head}) == 1
    if not _are_alike(head):
        is_record = count <= MOST_VIEWS or (count <= _WIDEST and _shared(head) is not None)
        if is_uniform and not is_tuple and any(map(is_image, shapes)):  # grey among colour
            is_record = _shared(head) is not None and count <= _FEW
    else:
        are_samples = _is_row(head[0]) or (count > _FEW and all(map(is_image, shapes)))
        is_record = is_whole_tuple and count <= MOST_VIEWS and not are_samples
    if not is_record:
        found.columns.append(Column(place, items, _readings_of_like(items, head, place)))
        return
    before = len(found.columns) + len(found.stated)
    for number, item in enumerate(head):
        _walk(item, place.item(number), found)
    if before == len(found.columns) + len(found.stated) and not is_whole_tuple:
        found.columns.append(Column(place, items, [place.length(count)]))
    else:  # like types in a list, or unlike lengths in a tuple, may yet be samples
        found.containers.append(place.length(count, is_uniform and count > 2 + is_whole_tuple))


def _is_row(item: Any) -> bool:
    """Whether it is one sample, with an array beside a label or a key."""
    if not isinstance(item, Mapping | list | tuple):
        return False
    parts = itertools.islice(item.values() if isinstance(item, Mapping) else item, _WIDEST)
    return len({_is_scalar(part) for part in parts}) == 2


def _leading(item: Any, depth: int = 0) -> int | None:
    """The count of `item`, were it a column."""
    if shape := shape_of(item):
        return shape[0]
    if isinstance(item, Mapping) and depth < _DEEPEST:
        return _shared([part for part in item.values() if not _is_scalar(part)], depth + 1)
    return len(item) if _is_sequence(item) else None


def _shared(items: Sequence[object], depth: int = 0) -> int | None:
    counts = {_leading(item, depth) for item in items}
    return counts.pop() if len(counts) == 1 else None


def _across(items: Sequence[Any]) -> int:
    first, last = items[0], items[-1]
    if hasattr(first, "shape") and (count := first.shape[0]) == last.shape[0]:
        return int(count)
    if (count := _shared((first, last))) is None:
        raise ValueError("the items differ in length, so they are no columns")
    return int(count)


def _readings_of_like(items: Sequence[Any], head: list[Any], place: Place) -> list[Reading]:
    """Like items are samples, or else views or token positions that each hold every sample."""
    count, first = len(items), head[0]
    if not (inner := _shared(head)) or (_is_sequence(first) and not _are_alike(first)):
        return [place.length(count)]
    shape, is_tuple = shape_of(first) or (), isinstance(items, tuple)
    if not shape:
        is_mapping = isinstance(first, Mapping)
        are_batches = is_mapping and all(len(shape_of(it) or ()) > 1 for it in first.values())
        may_be_views, are_views = 1 < count <= _FEW, are_batches and count == 2
        if is_mapping:
            parts = first.values()
            may_be_views = count <= _FEW and not any(map(_is_scalar, parts))
            may_be_views &= any(len(shape_of(part) or ()) > 1 for part in parts)
        elif place.name and isinstance(first[0], numbers.Number):  # a tokenizer's rows
            may_be_views = False
    elif len(shape) == 1:
        kind = str(first.dtype)
        # Torch collates a row of Python's numbers into a vector of 64 bits for each.
        may_be_views = kind.startswith("torch") and (_holds_integers(first) or "64" in kind)
        may_be_views |= count <= _FEW and (_holds_integers(first) or "float" in kind)
        are_views = is_tuple and count <= _FEW
    else:
        may_be_views = count <= MOST_VIEWS and not (is_image(shape) and inner in _CHANNELS)
        kind = str(attribute(first, "dtype"))
        may_be_views &= not ((is_image(shape) or len(shape) == 2) and "uint8" in kind)
        if count > _FEW:  # only torch's collation makes so many like columns, and not of mono sound
            may_be_views &= kind.startswith("torch") and shape[:-1] != (1,)
        are_crops = len(shape) > 3 and (count <= _FEW + 1 or shape_of(head[-1]) != shape)
        are_views = 1 < count <= _FEW or are_crops
        are_views &= not is_image(shape)
    text = "len(next(iter({}[0].values())))" if isinstance(first, Mapping) else "len({}[0])"
    readings = [place.length(count), place.reading(text, _across, inner, may_be_views)]
    return readings[::-1] if are_views and may_be_views else readings


def first_collated(batch: Any, place: Place | None = None) -> Reading | None:
    """In torch's own collation, only tensors and lists of text run along the batch."""
    place = place or Place()
    if shape := shape_of(batch):
        return place.axis(0, shape[0])
    if isinstance(batch, Mapping):
        keys = list(batch)
    elif _is_sequence(batch) and len(batch):
        if isinstance(batch[0], _TEXT):
            return place.length(len(batch))
        keys = list(range(min(len(batch), _WIDEST)))
    else:
        return None
    return next(filter(None, (first_collated(batch[key], place.item(key)) for key in keys)), None)
