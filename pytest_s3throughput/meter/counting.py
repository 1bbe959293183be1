"""Counts the batches of one epoch. Their structure is worked out once, and again if it changes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..results.errors import SettingError
from .loaders import LoaderFacts, attribute, length_of

# One way to read a count off every batch of the same structure.

Measure = Callable[[Any], int]


class Place(NamedTuple):
    """Where in a batch a field lies."""

    text: str = "batch"
    steps: tuple[Callable[[Any], Any], ...] = ()
    name: str = ""
    """The field's own name in lower case, if it has one."""

    def item(self, key: object, name: str = "") -> Place:
        name = key if isinstance(key, str) else name
        return Place(f"{self.text}[{key!r}]", (*self.steps, operator.itemgetter(key)), name.lower())

    def attribute(self, name: str) -> Place:
        return Place(f"{self.text}.{name}", (*self.steps, operator.attrgetter(name)), name.lower())

    def reading(self, text: str, measure: Measure, value: int, plausible: bool = True) -> Reading:
        """`text` has {} for the field."""
        steps = self.steps

        def read(batch: Any) -> int:
            for step in steps:
                batch = step(batch)
            return measure(batch)

        return Reading(text.format(self.text), read if steps else measure, value, plausible)

    def length(self, value: int, plausible: bool = True) -> Reading:
        return self.reading("len({})", len, value, plausible)

    def axis(self, axis: int, value: int, plausible: bool = True) -> Reading:
        text = f"{{}}.shape[{axis}]"
        return self.reading(text, lambda array: int(array.shape[axis]), value, plausible)


@dataclass(frozen=True)
class Reading:
    text: str
    """As a user would write it after `count=lambda batch:`."""
    read: Measure | None
    """Raises on a batch that it does not fit. None stands for the loader's own batch size."""
    value: int
    """In the batch that it was found in."""
    plausible: bool = True
    """Otherwise it is merely possible, and raises no doubt without further evidence."""


BY_LOADER = "the loader's batch size"


# Takes a batch apart into columns, each with the counts that it could stand for.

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


# Batches whose samples are joined end to end, with a field that says where each begins.

_BOUNDS = re.compile(r"cu_seq_?lens.*|ptr|row_splits")
_LENGTHS = re.compile(r"(.*_)?(seq)?(lens?|lengths?|sizes|counts|splits|offsets)|")
"""Or no name at all."""
_LONGEST = 4096


def packed_count(fields: Fields) -> Reading | None:
    """Looks at values, but only in small integer fields of batches whose columns disagree."""
    columns = fields.columns
    if len(columns) == 1 and not columns[0].shape and len(columns[0].data) == 2:
        columns = list(_pair(columns[0]))
    names = {column.place.name: column for column in columns}
    for column in columns:
        if len(column.shape) == 1 and _BOUNDS.fullmatch(column.place.name):
            return None if _are_rows(columns[0], column) else _bounds(column)
        if found := _by_sum(column, columns):
            return found
    if "edge_index" in names and (graphs := names.get("batch")) and len(graphs.shape) == 1:
        return graphs.place.reading("int({}.max()) + 1", _graphs, _graphs(graphs.data))
    if (positions := names.get("position_ids")) and positions.shape[:-1] in ((), (1,)):
        is_alone = all(column.shape[:1] == positions.shape[:1] for column in columns)
        is_alone &= not columns[0].holds_integers or columns[0].shape == positions.shape
        if positions.shape and is_alone and (starts := _starts(positions.data)):
            return positions.place.reading("int(({} == 0).sum())", _starts, starts)
    return None


def _are_rows(first: Column, bounds: Column) -> bool:
    """Whether the bounds lie inside rows of tokens, which are then the samples."""
    is_matrix = len(first.shape) == 2 and first.holds_integers and bounds.shape[0] > 0
    return is_matrix and 1 < first.shape[0] < int(bounds.data[-1])


def _pair(column: Column) -> Iterator[Column]:
    """[tokens, lengths] looks like two samples."""
    for number, part in enumerate(column.data):
        if isinstance(column.data, list | tuple) and (shape := shape_of(part)):
            place: Place = column.place.item(number)
            yield Column(place, part, [place.axis(0, shape[0])], shape)


def _graphs(graph_of_node: Any) -> int:
    return int(graph_of_node.max()) + 1


def _starts(positions: Any) -> int:
    if positions.ndim > 1 and positions.shape[0] > 1:
        raise ValueError("these are rows, not one packed sequence")
    return int((positions == 0).sum())


def _bounds(column: Column) -> Reading:
    return column.place.reading("len({}) - 1", lambda it: len(it) - 1, len(column.data) - 1)


def _by_sum(column: Column, columns: list[Column]) -> Reading | None:
    count, first = column.readings[0].value, columns[0]
    if not (count <= _LONGEST and first.shape and _LENGTHS.fullmatch(column.place.name)):
        return None
    total = first.shape[1] if first.shape[0] == 1 and first.shape[1:] else first.shape[0]
    if total <= count or count in first.shape[:2] or (count == 1 and first.shape[1:]):
        return None
    is_array = len(column.shape) == 1 and column.holds_integers and hasattr(column.data, "tolist")
    values = column.data.tolist() if is_array else column.data
    if not isinstance(values, list | tuple) or {type(value) for value in values} != {int}:
        return None
    if values[0] == 0 and values[-1] == total:
        return _bounds(column)
    is_starts = values[0] == 0 < values[-1] < total and "offsets" in column.place.name
    return column.readings[0] if sum(values) == total or is_starts else None


# Which readings of a batch to follow. The first is believed; other plausible ones are doubts.

_PER_SAMPLE = re.compile(
    r"(.*_)?(labels?|targets?|y|cls|class|keys?|__key__|index|idx|indices|lens?|lengths?|paths?)"
    r"|ids?|(sample|image|doc|input)_ids?"
)
_LABEL = re.compile(r"label|target|y|cls|class|__key__")
_TABLE = re.compile(
    r"(.*_)?(pos|positions?|mean|std|weights?|freqs?|classes|times?|vocab|columns|names)(_.*)?"
)
_SIZES = ("batch_size", "num_graphs", "nsentences")


class Choice(NamedTuple):
    readings: list[Reading]
    is_confirmed: bool = False
    """Whether the loader's batch size bears the first reading out."""


def choose(batch: object, facts: LoaderFacts, size: int | None) -> Choice:
    """`size` is what the loader put into this batch, if that is known."""
    if facts.is_collated and (first := first_collated(batch)) and first.value <= (size or 1 << 62):
        if size == 1:  # the dataset may make the batches, and the loader only wrap each
            return Choice([first, *_unlikely(_second_axis(fields_of(batch)))])
        return Choice([first], True)
    fields = fields_of(batch)
    readings = _by_fields(fields)
    if size:
        return _with_size(readings, fields, size)
    stated = (n for place, n in fields.scalars if place.name in _SIZES and type(n) is int)
    likely = next(stated, facts.likely_size)
    if likely == 1 and packed_count(fields):  # the dataset, and not the loader, has packed them
        return Choice(_with_size(readings, fields, 1).readings[:1])
    matches = [reading for reading in readings if reading.value == likely != 1]
    if matches and matches[0].plausible:
        return Choice([*matches, *_unlikely(r for r in readings if r not in matches)])
    if matches:
        return Choice([*_likely(matches[:1]), *(r for r in readings if r is not matches[0])])
    return Choice(readings)


def _likely(readings: Iterable[Reading]) -> list[Reading]:
    return [replace(reading, plausible=True) for reading in readings]


def _unlikely(readings: Iterable[Reading]) -> list[Reading]:
    return [replace(reading, plausible=False) for reading in readings]


def _second_axis(fields: Fields) -> list[Reading]:
    return [reading for column in fields.columns[:1] for reading in column.readings[1:]]


def _with_size(readings: list[Reading], fields: Fields, size: int) -> Choice:
    """Several readings may fit by chance. Later batches tell them apart."""
    matches = [reading for reading in readings if reading.value == size]
    if not matches and not _agreed(fields.columns):
        others = [reading for column in fields.columns for reading in column.readings]
        matches = [reading for reading in (*others, *fields.containers) if reading.value == size]
    leading = (column.readings[0] for column in fields.columns[:1])
    matches = matches or [
        r for r in (*leading, *fields.containers) if r.plausible and r.value == size
    ]
    if matches:
        return Choice([*_likely(matches[:1]), *_unlikely(matches[1:3])], True)
    by_loader = Reading(BY_LOADER, None, size)
    if not readings:
        return Choice([by_loader])
    count, columns = readings[0].value, fields.columns
    are_tokens = bool(columns) and all(column.holds_integers for column in columns)
    if count < size:  # filtered, unless the samples were packed into fewer rows
        if not (are_tokens and all(len(column.shape) == 2 for column in columns)):
            fitting = [reading for reading in readings if reading.value <= size]
            return Choice(fitting if _agreed(columns) or fields.stated else [*fitting, by_loader])
        return Choice([by_loader, *readings] if count == 1 else [*readings, by_loader])
    # Each item became several rows: its tokens or crops, or the samples of a chunk.
    is_one_sequence = are_tokens and all(len(column.shape) == 1 for column in columns)
    is_joined = is_one_sequence or not _agreed(columns)
    if size == 1 and len(columns) > 1 and not is_joined:  # it unwraps a batch of the dataset's
        return Choice([*readings, *_unlikely([by_loader])])
    return Choice([by_loader, *readings] if is_joined else [*readings, by_loader])


def _by_fields(fields: Fields) -> list[Reading]:
    if stated := next(iter(fields.stated), None) or packed_count(fields):
        # Sequences or graphs may be parts of a sample, if the other fields say so.
        rest = _agreed(fields.columns)[:1] if fields.stated else []
        return [stated, *(reading for reading in rest if reading.value != stated.value)]
    columns = [column for column in fields.columns if column.readings[0].value]
    if not columns:
        return [column.readings[0] for column in fields.columns[:1]]
    if any(len(column.shape) > 1 for column in columns):
        columns.sort(key=_may_be_metadata)
        columns[1:] = [column for column in columns[1:] if not _is_shared(column, columns[0])]
    readings = _agreed(columns) or _by_weight(columns, fields)
    one = Place().reading("1", lambda _: 1, 1)
    if readings[0].value > 1 and _may_be_one_sample(columns, fields):
        is_likely = bool(fields.scalars) and is_image(columns[0].shape)
        return [one, *readings] if is_likely else [*readings, one]
    return readings


def _may_be_metadata(column: Column) -> bool:
    """Such as a mean or the names of the classes, which should not lead the other columns."""
    name, is_flat = column.place.name, len(column.shape) < 2 and len(column.readings) == 1
    return is_flat and bool(name) and not _PER_SAMPLE.fullmatch(name) and _are_plain(column)


def _is_shared(column: Column, first: Column) -> bool:
    """Whether it serves all the samples, as a causal mask or the names of the features do."""
    if len(column.shape) == 2:
        return column.shape == first.shape[1:2] * 2
    is_table = _may_be_metadata(column) and bool(_TABLE.fullmatch(column.place.name))
    return is_table and len(first.shape) > 1


def _is_label(column: Column) -> bool:
    name = column.place.name
    return bool(_PER_SAMPLE.fullmatch(name) or not name) and len(column.shape) < 3


def _is_broadcast(column: Column) -> bool:
    """Whether its length is 1 in a batch of any size."""
    if column.readings[0].value > 1:
        return False
    if len(column.shape) > 1:
        return column.shape[1] == 1 or not is_image(column.shape[1:])
    return not (_is_label(column) and column.holds_integers)


def _may_be_one_sample(columns: list[Column], fields: Fields) -> bool:
    """As from a loader that does not batch: an image or a sequence, beside one label."""
    first = columns[0]
    if not first.shape or (len(first.shape) > 1 and any(len(c.shape) < 2 for c in columns)):
        return False
    holds_pixels = "uint8" in str(attribute(first.data, "dtype")) and first.shape[-1] == 3
    if is_image(first.shape) and (first.shape[0] == 3 or holds_pixels):
        return True
    names = [place.name for place, value in fields.scalars if value is not None]
    has_label = any(map(_LABEL.fullmatch, names))
    return has_label or ("" in names and len(columns) == 1 and len(first.shape) < 4)


def _agreed(columns: list[Column]) -> list[Reading]:
    """The counts that every column has along some axis, if any of them is plausible."""
    shared = [
        reading
        for reading in (columns[0].readings if columns else ())
        if all(any(r.value == reading.value for r in column.readings) for column in columns)
    ]

    def backers(reading: Reading) -> list[tuple[Column, Reading]]:
        pairs = ((column, r) for column in columns for r in column.readings)
        return [(column, r) for column, r in pairs if r.value == reading.value and r.plausible]

    most = max((len({id(c) for c, _ in backers(reading)}) for reading in shared), default=0)
    if not most:
        return []
    best = [reading for reading in shared if len({id(c) for c, _ in backers(reading)}) == most]
    if len({reading.value for reading in best}) == 1:
        first = columns[0].readings[0]
        # A column with one reading stays right when sizes that are equal here come apart.
        column, chosen = min(backers(best[0]), key=lambda pair: len(pair[0].readings))
        if len(column.readings) == 1:
            if len(best) == 1 and best[0].plausible and _may_be_metadata(column):
                return best
            # Only labels show that the batch is time-major. Anything else may run along its width.
            is_odd = not _is_label(column) and first.value != chosen.value
            return [chosen, first] if is_odd else [chosen]
        if first.value != chosen.value and len(column.shape) == 2:
            return [first, chosen]  # or its rows are as many as the first is wide by chance
        if len(best) > 1 or not best[0].plausible:
            others = [reading for reading in column.readings if reading is not chosen]
            return [chosen, *(others if len(best) > 1 else ())]
    return [*_likely(best), *_unlikely(reading for reading in shared if reading not in best)]


def _by_weight(columns: list[Column], fields: Fields) -> list[Reading]:
    """The columns disagree: some are metadata, or run over boxes, tokens or nodes."""
    # If the inputs are one sample, the longer columns run over its boxes or patches.
    if columns[0].readings[0].value > 1 or _TABLE.fullmatch(columns[0].place.name):
        columns = [column for column in columns if not _is_broadcast(column)] or columns
    if agreed := _agreed(columns):
        return agreed
    first = columns[0]
    if all(len(c.shape) == 2 and c.shape[1] == first.shape[1] for c in columns):
        across = _likely(first.readings[1:])  # time-major, with a length for each side
        return (
            [*across, first.readings[0]] if first.holds_integers else [first.readings[0], *across]
        )
    has_boxes = any("box" in column.place.name for column in columns)
    lead = first.readings[0]
    support = sum(any(r.value == lead.value for r in column.readings) for column in columns)
    are_images = len(first.shape) > 3 or (not first.shape and not _are_plain(first))
    rivals: dict[int, Reading] = {}
    best = lead
    for column in columns[1:]:
        reading, name = column.readings[0], column.place.name
        if any(r.value == lead.value and r.plausible for r in column.readings):
            continue
        is_label, is_fewer = _is_label(column), reading.value < lead.value
        if are_images:  # only crops, a whole number to each label, would not be the samples
            is_rival = is_label and not has_boxes and lead.value % reading.value == 0
        else:
            is_rival = (is_label and is_fewer) or (support == 1 and (is_fewer or is_label))
            is_rival &= not _TABLE.fullmatch(name) or is_label
        is_better = is_label and is_fewer and (name or support == 1) and not has_boxes
        if is_rival and is_better and best is lead:
            best = reading
        if reading.value not in rivals or is_rival:
            rivals[reading.value] = replace(reading, plausible=is_rival)
    others = [*first.readings, *rivals.values(), *(r for r in fields.containers if r.plausible)]
    return [best, *(reading for reading in others if reading.text != best.text)]


def _are_plain(column: Column) -> bool:
    return bool(column.shape) or isinstance(next(iter(column.data), None), int | float | str)


_EARLIER = "another reading of the earlier batches"


@dataclass(frozen=True)
class Tally:
    """An epoch's samples by each reading."""

    samples: int
    text: str = ""
    """The reading that gives `samples`."""
    rivals: Mapping[str, int] = field(default_factory=dict)
    """Plausible counts other than `samples`."""
    is_sure: bool = True
    """Whether no other reading is even possible."""

    @property
    def fewest(self) -> int:
        return min([self.samples, *self.rivals.values()])

    @property
    def most(self) -> int:
        return max([self.samples, *self.rivals.values()])

    def by(self, text: str) -> int:
        return self.rivals.get(text, self.samples)

    def settled(self, text: str) -> Tally:
        return Tally(self.by(text), text)

    def describe(self) -> str:
        counts = {self.text: self.samples, **self.rivals}
        return " or ".join(f"{count:,} ({text})" for text, count in counts.items())


class _Track:
    """A reading, followed through the epoch."""

    __slots__ = ("changes", "last", "most", "plausible", "read", "rises", "surplus", "text")

    def __init__(self, reading: Reading, surplus: int) -> None:
        self.text, self.read, self.plausible = reading.text, reading.read, reading.plausible
        self.surplus = surplus
        """Its total, less the counts that were handed out."""
        self.last = self.most = reading.value
        self.changes = self.rises = 0


class BatchCounter:
    def __init__(self, facts: LoaderFacts | None = None) -> None:
        self._facts = facts or LoaderFacts()
        self._tracks: list[_Track] = []
        self._type: type | None = None
        self._batches = 0
        self._is_confirmed = False
        self._earlier: tuple[int, int] = 0, 0
        """How much lower and higher the count of batches of other structures may be."""

    def __call__(self, batch: object) -> int:
        size = self._facts.size_of(self._batches)
        self._batches += 1
        if type(batch) is self._type:
            tracks = self._tracks
            try:
                if len(tracks) > 1 or not (read := tracks[0].read):
                    return self._follow(batch, size)
                count = read(batch)
                if not size or count <= size:
                    return count
            except Exception:  # the structure has changed
                pass
        return self._start_over(batch, size)

    def _start_over(self, batch: object, size: int | None) -> int:
        is_known = bool(size or self._tracks)
        if length_of(batch) == 0 or (is_known and _is_void(batch)):
            return 0  # a collate function has filtered every sample out
        readings, self._is_confirmed = choose(batch, self._facts, size)
        if not readings:
            raise SettingError(
                f"cannot count the samples in a batch of type {type(batch).__name__}; "
                "pass count=, a function of the batch or a number"
            )
        surplus = self._tracks[0].surplus if self._tracks else 0
        spread = [0, *(track.surplus - surplus for track in self._plausible())]
        self._earlier = self._earlier[0] + min(spread), self._earlier[1] + max(spread)
        self._tracks = [_Track(reading, surplus) for reading in readings]
        self._type = type(batch)
        for track in self._tracks:
            track.surplus += track.last - readings[0].value
        return readings[0].value

    def _follow(self, batch: object, size: int | None) -> int:
        """Applies each reading, and gives up those that this batch rules out."""
        tracks, is_pruned = self._tracks, False
        for track in tracks:
            try:
                value = track.read(batch) if track.read else size or 0
            except Exception:
                value = -1
            if value < 0 or (self._is_confirmed and size and value > size):
                track.last, is_pruned = -1, True
            elif value != track.last:
                track.changes += 1
                track.rises += value > track.last
                track.last, track.most = value, max(value, track.most)
        is_full = size and size == self._facts.size and not self._is_confirmed
        if is_full and any(it.read and it.plausible and it.most == size for it in tracks):
            # A field has the loader's size after all, so the other batches were filtered.
            for track in tracks:
                if not track.read:
                    track.last, is_pruned = -1, True
        if is_pruned:
            tracks = [track for track in tracks if track.last >= 0]
            if not any(track.read and (track.plausible or self._is_confirmed) for track in tracks):
                raise LookupError("no reading fits")
            tracks.sort(key=lambda track: not track.plausible)
            self._tracks = tracks
        count = tracks[0].last
        for track in tracks:
            track.surplus += track.last - count
        return count

    def _plausible(self) -> list[_Track]:
        """The likeliest first, by how each has behaved over the batches."""
        tracks = list(self._tracks)
        if len(tracks) < 2:
            return tracks
        first = tracks[0]
        if not self._is_confirmed and first.rises > max(1, self._batches // 8):
            # What goes up and down beside a constant may be the time axis.
            return [track for track in tracks if track.plausible or not track.rises]
        plausible = [first, *(track for track in tracks[1:] if track.plausible)]
        is_tie = self._is_confirmed and not self._facts.items
        moved = [track for track in (tracks if is_tie else plausible) if track.changes]
        # Only the batch's own axis holds steady and then falls short.
        is_telling = len(moved) == 1 and moved[0].changes == 1 and not moved[0].rises
        if is_telling and self._batches > 2 and all(track.read for track in tracks):
            return moved
        return plausible

    def tally(self, counted: int, workers: int = 0) -> Tally:
        """`counted` is the sum of the counts that were handed out."""
        if not (tracks := self._plausible()):
            return Tally(counted)
        best, facts = tracks[0], self._facts
        samples = max(counted + best.surplus, 1)
        rivals = {track.text: counted + track.surplus for track in tracks[1:]}
        by_loader = next((track for track in tracks if track.read is None), None)
        if by_loader and not (facts.items or facts.listed or facts.drop_last):
            fewest = counted + by_loader.surplus - max(workers, 1) * ((facts.size or 1) - 1)
            rivals[f"{BY_LOADER}, with short last batches"] = max(fewest, self._batches)
        for text, change in zip((_EARLIER, f"{_EARLIER} "), self._earlier, strict=True):
            rivals[text] = samples + change
        rivals = {text: max(count, 1) for text, count in rivals.items() if count != samples}
        is_alone = all(track.surplus == best.surplus for track in self._tracks)
        is_sure = not rivals and (self._is_confirmed or (is_alone and best.read is not None))
        return Tally(samples, best.text, rivals, is_sure)


def _is_void(batch: object) -> bool:
    if isinstance(batch, list | tuple):
        return all(part is None or length_of(part) == 0 for part in batch)
    return batch is None


def could_hold(batch: object, samples: int) -> bool:
    """Whether any field of the batch has this many along some axis."""
    fields = fields_of(batch)
    readings = [reading for column in fields.columns for reading in column.readings]
    return any(reading.value == samples for reading in (*readings, *fields.stated)) or (
        samples == 1 and bool(fields.scalars)
    )
