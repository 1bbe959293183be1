"""Takes a batch of any structure apart into its fields, and lists the lengths that they have."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .loaders import attribute, length_of

MOST_PARTS = 12
"""A sequence with more items lists samples. Multi-crop training has this many views of each."""
FEW_PARTS = 3
"""A batch of inputs and targets, or of triplets, has at most this many parts."""
# These two bound the time that it takes to look at a batch.
_DEEPEST = 5
_WIDEST = 64
_TEXT = (str, bytes, bytearray, memoryview)


class Length(NamedTuple):
    """A number that can be read off every batch of the same structure."""

    expression: str
    """What a user would write after `count=lambda batch:`."""
    read: Callable[[Any], int]
    """Returns the length for a batch, and raises if the batch has another structure."""
    value: int
    """The length for the batch in which it was found."""


class Place(NamedTuple):
    """Where in a batch a value lies."""

    expression: str = "batch"
    steps: tuple[Callable[[Any], Any], ...] = ()
    name: str = ""
    """The value's own name in lower case, if it has one."""

    def item(self, key: object) -> Place:
        name = key.lower() if isinstance(key, str) else ""
        return Place(f"{self.expression}[{key!r}]", (*self.steps, operator.itemgetter(key)), name)

    def attribute(self, name: str) -> Place:
        step: Callable[[Any], Any] = operator.attrgetter(name)
        return Place(f"{self.expression}.{name}", (*self.steps, step), name.lower())

    def get(self, batch: Any) -> Any:
        for step in self.steps:
            batch = step(batch)
        return batch

    def length(self, template: str, measure: Callable[[Any], int], value: object) -> Length:
        """Return the length that `measure` takes of the value here. `template` has {} for it."""
        steps = self.steps

        def read(batch: Any) -> int:  # This repeats `get`, to spare each batch a call.
            for step in steps:
                batch = step(batch)
            return measure(batch)

        return Length(template.format(self.expression), read if steps else measure, measure(value))


@dataclass(frozen=True)
class Field:
    """An array, a sequence of like items, or a scalar."""

    place: Place
    value: Any
    shape: tuple[int, ...]
    """A sequence has its length, and then the shape of its first item's first field."""
    is_array: bool = False
    inner: Field | None = None
    """The first field of a sequence's first item, if it is as long in the other items."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        dtype = attribute(self.value, "dtype") if self.is_array else None
        if dtype is None:
            return type(self.value).__name__
        return str(attribute(dtype, "name") or dtype).removeprefix("torch.")

    def axis(self, number: int) -> Length | None:
        if self.is_array and number < len(self.shape):
            template = f"{{}}.shape[{number}]"
            with contextlib.suppress(TypeError):  # A ragged axis has no length.
                return self.place.length(
                    template, lambda array: int(array.shape[number]), self.value
                )
        elif number == 0 and self.shape:
            return self.place.length("len({})", len, self.value)
        elif number == 1 and self.inner:
            return self.inner.axis(0)
        return None


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Return the shape of an array, with 0 for a ragged axis, or None for anything else."""
    try:
        return tuple(int(n) if isinstance(n, numbers.Integral) else 0 for n in value.shape)
    except Exception:
        return None


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, (*_TEXT, numbers.Number)) or shape_of(value) == ()


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, _TEXT)


def holds_integers(array: object) -> bool:
    dtype = str(attribute(array, "dtype"))
    return "int" in dtype and "int8" not in dtype  # Those of 8 bits are bytes or pixels.


def is_image(shape: tuple[int, ...]) -> bool:
    """Return whether the shape has one, three or four channels at either end, and two sides."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    is_channels_first = first in (1, 3, 4) and min(middle, last) > 4
    return is_channels_first or (last in (1, 3, 4) and min(first, middle) > 4)


def stated_length(value: Any, place: Place) -> Length | None:
    """Return the number of samples, if the value's type states it."""
    if type(attribute(value, "num_graphs")) is int:
        return place.length("{}.num_graphs", lambda graphs: int(graphs.num_graphs), value)
    if isinstance(value, tuple) and shape_of(attribute(value, "batch_sizes")):  # a PackedSequence
        return place.length("{}.batch_sizes[0]", lambda packed: int(packed.batch_sizes[0]), value)
    if attribute(value, "is_nested") is True:  # Such a tensor may have no shape.
        return place.length("{}.size(0)", lambda nested: int(nested.size(0)), value)
    is_table = attribute(value, "columns") is not None and bool(shape_of(value))
    is_arrow = hasattr(type(value), "to_pylist") and length_of(value) is not None
    if is_table or is_arrow:
        return place.length("len({})", len, value)
    return None


class Parts:
    """What one batch, or one value in it, is made of."""

    def __init__(self, value: object, place: Place | None = None) -> None:
        self.fields: list[Field] = []
        self.scalars: list[Field] = []
        self.stated: list[Length] = []
        """The counts of the values whose types state one."""
        self.records: list[Length] = []
        """The lengths of the sequences that were taken for records. They may yet list samples."""
        self._add(value, place or Place())

    def lengths(self) -> list[Length]:
        """Return everything that could be the number of samples, with the leading axes first."""
        axes = (field.axis(number) for number in (0, 1) for field in self.fields)
        return [*self.stated, *filter(None, axes), *self.records]

    def _add(self, value: Any, place: Place) -> None:
        if is_scalar(value):
            self.scalars.append(Field(place, value, ()))
        elif len(place.steps) > _DEEPEST or len(self.fields) > _WIDEST or isinstance(value, type):
            return
        elif stated := stated_length(value, place):
            self.stated.append(stated)
        elif shape := shape_of(value):
            self.fields.append(Field(place, value, shape, is_array=True))
        elif is_sequence(value) and not hasattr(value, "_fields"):
            self._add_sequence(value, place)
        else:
            self._add_object(value, place)

    def _add_object(self, value: Any, place: Place) -> None:
        before = len(self.fields) + len(self.stated)
        for member_place, member in itertools.islice(_members(value, place), _WIDEST):
            self._add(member, member_place)
        has_fields = len(self.fields) + len(self.stated) > before
        is_record = hasattr(value, "keys") or isinstance(value, tuple)
        if not (has_fields or is_record) and (length := length_of(value)):  # such as a set
            self.fields.append(Field(place, value, (length,)))

    def _add_sequence(self, items: Sequence[Any], place: Place) -> None:
        if not len(items):
            return
        if _is_record(items, is_whole_batch=not place.steps):
            for number, item in enumerate(items):
                self._add(item, place.item(number))
            self.records.append(place.length("len({})", len, items))
            return
        first = _first_field(items[0], place.item(0))
        if first is None:
            self.fields.append(Field(place, items, (len(items),)))
            return
        others = (_first_field(item, place.item(0)) for item in itertools.islice(items, MOST_PARTS))
        is_even = all(other and other.shape[0] == first.shape[0] for other in others)
        shape = (len(items), *first.shape)
        self.fields.append(Field(place, items, shape, inner=first if is_even else None))


def _first_field(value: object, place: Place) -> Field | None:
    return next(iter(Parts(value, place).fields), None)


def _members(value: Any, place: Place) -> Iterator[tuple[Place, object]]:
    """Yield the items of a mapping, or the public attributes of any other object."""
    if isinstance(value, tuple):
        names = list(attribute(value, "_fields"))
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        names = [member.name for member in dataclasses.fields(value)]
    else:
        with contextlib.suppress(AttributeError, TypeError, KeyError):
            keys = itertools.islice(value.keys(), _WIDEST)
            yield from [(place.item(key), value[key]) for key in keys]
            return
        names = list(attribute(value, "__dict__") or ())
        for kind in type(value).__mro__:
            slots = vars(kind).get("__slots__", ())
            names += [slots] if isinstance(slots, str) else slots
    for name in names:
        if not name.startswith("_"):
            yield place.attribute(name), attribute(value, name)


def _is_record(items: Sequence[Any], is_whole_batch: bool) -> bool:
    """Return whether a sequence holds different things, such as inputs and labels."""
    head = list(itertools.islice(items, MOST_PARTS))
    is_whole_tuple = is_whole_batch and isinstance(items, tuple)
    are_alike = len({_kind(item) for item in head} - {None}) < 2
    if all(map(is_scalar, head)):
        return is_whole_tuple and not are_alike and len(items) <= MOST_PARTS
    shapes = [shape_of(item) for item in head]
    if are_alike:
        is_short_tuple = is_whole_tuple and len(items) <= FEW_PARTS and all(shapes)
        return is_short_tuple or _are_values_and_lengths(items)
    leading_axes = {shape[0] for shape in shapes if shape}
    is_one_dtype = all(shapes) and len({str(attribute(item, "dtype")) for item in head}) == 1
    if is_one_dtype and len(items) > FEW_PARTS and not isinstance(items, tuple):
        return len(leading_axes) == 1  # Grey images may lie among colour ones.
    return len(items) <= MOST_PARTS or (len(items) <= _WIDEST and len(leading_axes) == 1)


def _are_values_and_lengths(items: Sequence[Any]) -> bool:
    if len(items) != 2 or not all(holds_integers(item) for item in items):
        return False
    values, lengths = items
    if len(shape_of(lengths) or ()) != 1 or not hasattr(lengths, "sum"):
        return False
    return bool(shape_of(values)) and len(lengths) < len(values) == int(lengths.sum())


def _kind(value: Any, depth: int = 0) -> object:
    """Return what the samples of one batch have in common. None matches any kind."""
    if value is None or (is_sequence(value) and not len(value)):
        return None
    if shape := shape_of(value):
        return len(shape), str(attribute(value, "dtype"))
    if is_sequence(value):
        return Sequence, _kind(value[0], depth + 1) if depth < _DEEPEST else None
    if isinstance(value, Mapping):
        return Mapping
    return numbers.Number if isinstance(value, numbers.Number) else type(value)
