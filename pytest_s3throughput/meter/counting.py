"""Counts the samples in each batch from facts, and says what it counted where there is none.

The facts are the indices that a DataLoader fetched, a type or a field that states the count, and
a label for each sample. `count=`, `key=` and the audit of a whole epoch are facts too, which
contents.py and audit.py apply. Anything else is a guess, and is reported as unconfirmed.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..results.errors import SettingError
from .fields import (
    FEW_PARTS,
    MOST_PARTS,
    Field,
    Length,
    Parts,
    Place,
    holds_integers,
    is_image,
    is_scalar,
    is_sequence,
    shape_of,
)
from .loaders import LoaderFacts, length_of

# Facts in the batch itself.

_LABEL = re.compile(
    r"(.*_)?(labels?|targets?|y|cls|class|keys?|index|idx|indices|lens?|lengths?|paths?|captions?)"
    r"|__key__|ids?|texts?|(sample|image|doc|class)_ids?|"
)
"""The names of fields that hold one value for each sample. A field in a tuple has no name."""
_COUNTS = ("batch_size", "num_graphs", "nsentences")
_BOUNDS = re.compile(r"cu_seq_?lens.*|ptr|row_splits")
_LENGTHS = re.compile(r"(.*_)?(seq)?(lens?|lengths?|sizes|counts|splits|offsets)|")
_MOST_SEQUENCES = 4096
"""A longer field is data, and is not read to see whether it holds lengths."""


class Standing(Enum):
    """How far a count can be trusted."""

    CONFIRMED = auto()
    SHORT = auto()
    """The count is below what the loader fetched. A full batch of this layout would confirm it."""
    GUESSED = auto()


class Choice(NamedTuple):
    """A way to count batches."""

    length: Length
    standing: Standing = Standing.CONFIRMED
    witness: Length | None = None
    """A length that must give the same number in later batches, or the two agreed by chance."""


def _stated(parts: Parts) -> Choice | None:
    """Return the count that a type or a field such as `batch_size` states."""
    if parts.stated:
        length = parts.stated[0]
        # Sequences or graphs may be parts of a sample, if the labels say so.
        labels = {label.shape[0] for label in _labels(parts) if len(label.shape) == 1}
        return Choice(length) if labels <= {length.value} else None
    for scalar in parts.scalars:
        if scalar.place.name in _COUNTS and type(scalar.value) is int:
            for length in parts.lengths():
                if length.value == scalar.value:
                    return Choice(length, witness=scalar.place.length("{}", int, scalar.value))
    return None


def _packed(parts: Parts) -> Choice | None:
    """Return the number of sequences that are joined end to end, from the field that parts them.

    Where there are several rows of such sequences, return the rows.
    """
    if not (arrays := [part for part in parts.fields if part.is_array]):
        return None
    first = arrays[0]
    named = {array.place.name: array for array in arrays}
    for part in parts.fields:
        if len(part.shape) == 1 and _BOUNDS.fullmatch(part.place.name):
            has_rows = len(first.shape) == 2 and holds_integers(first.value)
            if has_rows and 1 < first.shape[0] < int(part.value[-1]):
                return Choice(_leading(first))
            return Choice(_between_bounds(part))
        if length := _from_lengths(part, first):
            return Choice(length)
    graph_of_node = named.get("batch")
    if "edge_index" in named and graph_of_node and len(graph_of_node.shape) == 1:
        template = "int({}.max()) + 1"
        return Choice(graph_of_node.place.length(template, _count_graphs, graph_of_node.value))
    positions = named.get("position_ids")
    if positions and positions.shape[:-1] in ((), (1,)):
        is_alone = all(array.shape[:1] == positions.shape[:1] for array in arrays)
        if is_alone and (first.shape == positions.shape or not holds_integers(first.value)):
            length = positions.place.length("int(({} == 0).sum())", _count_starts, positions.value)
            return Choice(length) if length.value else None
    return None


def _count_graphs(graph_of_node: Any) -> int:
    return int(graph_of_node.max()) + 1


def _count_starts(positions: Any) -> int:
    if positions.ndim > 1 and positions.shape[0] > 1:
        raise ValueError("these are rows, not one packed sequence")
    return int((positions == 0).sum())


def _between_bounds(bounds: Field) -> Length:
    return bounds.place.length("len({}) - 1", lambda values: len(values) - 1, bounds.value)


def _from_lengths(part: Field, joined: Field) -> Length | None:
    """Return the number of sequences, if `part` holds their lengths or offsets in `joined`."""
    count = part.shape[0]
    if len(part.shape) > 1 or count > _MOST_SEQUENCES or not _LENGTHS.fullmatch(part.place.name):
        return None
    is_one_row = joined.shape[0] == 1 and len(joined.shape) > 1
    total = joined.shape[1] if is_one_row else joined.shape[0]
    # Values are read only if the shapes leave a doubt, since reading them waits for a GPU.
    if total <= count or count in joined.shape[:2] or (count == 1 and len(joined.shape) > 1):
        return None
    values = part.value
    if holds_integers(values) and hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple) or {type(value) for value in values} != {int}:
        return None
    if values[0] == 0 and values[-1] == total:
        return _between_bounds(part)
    are_starts = values[0] == 0 < values[-1] < total and "offsets" in part.place.name
    return _leading(part) if are_starts or sum(values) == total else None


def _labels(parts: Parts) -> list[Field]:
    return [part for part in parts.fields if _LABEL.fullmatch(part.place.name)]


def _has_one_item_each(part: Field) -> bool:
    """Return whether a field is a vector, or a list of scalars, objects or dicts of targets."""
    if len(part.shape) == 1:
        return True
    is_targets = not part.is_array and isinstance(part.value[0], Mapping)
    return is_targets and not _is_batch(part.value[0])


def _labelled(parts: Parts) -> Choice | None:
    """Return the number of labels, if the inputs have as many samples along one axis."""
    if len(parts.fields) < 2:
        return None
    inputs = max(parts.fields, key=lambda part: (len(part.shape) > 1, part.size))
    if len(inputs.shape) == 1:  # Two vectors may be the tokens and the labels of one sample.
        inputs = next(filter(_holds_objects, parts.fields), inputs)
        if not _holds_objects(inputs):
            return None
    labels = [label for label in _labels(parts) if label is not inputs]
    flat = [label for label in labels if _has_one_item_each(label)]
    if len({label.shape[0] for label in flat}) > 1:
        return None
    # Three or four captions of one image would match its channels by chance.
    if is_image(inputs.shape) and inputs.shape[0] > 1 and all(map(_holds_objects, flat)):
        return None
    for label in flat:
        # Beside a matrix, a nameless vector of floats is more often a weight for each column.
        may_be_weights = label.is_array and not (label.place.name or holds_integers(label.value))
        for number in (0,) if may_be_weights else (0, 1):
            axis = inputs.axis(number)
            if axis and axis.value == label.shape[0]:
                return Choice(_leading(label), witness=axis)
    if flat or not inputs.is_array or is_image(inputs.shape):
        return None
    for label in labels:
        # If both of the first two axes agree, either may be time, or devices.
        if label.shape[0] == inputs.shape[0] and label.shape[1:2] != inputs.shape[1:2]:
            return Choice(_leading(label), witness=_leading(inputs))
    return None


def _holds_objects(part: Field) -> bool:
    """Return whether a field lists files, texts or objects such as images."""
    if part.is_array:
        return len(part.shape) == 1 and part.type_name.startswith(("object", "str", "bytes"))
    if not is_sequence(part.value):  # It only has a length. Iterating over it might use it up.
        return not part.place.steps
    first = part.value[0]
    is_number = isinstance(first, numbers.Number) or shape_of(first) == ()
    return len(part.shape) == 1 and (isinstance(first, str | bytes) or not is_number)


def _is_batch(value: object) -> bool:
    return _labelled(Parts(value)) is not None


def _is_row(item: object) -> bool:
    """Return whether an item is one sample, with a label, a key or a text among its values."""
    scalars = [] if is_scalar(item) else Parts(item).scalars
    has_label = any(
        _LABEL.fullmatch(scalar.place.name) or isinstance(scalar.value, str | bytes)
        for scalar in scalars
        if scalar.value is not None
    )
    return has_label and not _is_batch(item)


def _could_be_micro_batch(row: object) -> bool:
    """Return whether a row has only a text for a label, and a field that may list samples."""
    parts = Parts(row)
    for scalar in parts.scalars:
        is_number = not isinstance(scalar.value, str | bytes | None)
        if is_number and _LABEL.fullmatch(scalar.place.name):
            return False
    return any(
        _holds_objects(part) or (len(part.shape) > 1 and not is_image(part.shape))
        for part in parts.fields
    )


def _count_ids(items: Sequence[Any]) -> int:
    """Return the number of items, or 0 if they could be the tokens or values of one sample.

    Tokens repeat some values and not others. IDs are all different, and dummies all the same.
    """
    if not (is_sequence(items) and isinstance(items[0], int)):
        return 0
    return len(items) if len(set(items)) in (1, len(items)) else 0


def _listed(parts: Parts) -> Choice | None:
    """Return the length of the lists of samples that the batch consists of."""
    if not parts.fields or len({part.shape[0] for part in parts.fields}) > 1:
        return None
    part = parts.fields[0]
    if part.is_array:
        return None
    if _holds_objects(part):
        return Choice(_leading(part))
    if is_sequence(part.value) and _is_row(part.value[0]):
        is_sure = not _could_be_micro_batch(part.value[0])
        return Choice(_leading(part), Standing.CONFIRMED if is_sure else Standing.GUESSED)
    if len(part.shape) == 1 and _count_ids(part.value):
        return Choice(_leading(part), witness=part.place.length("len({})", _count_ids, part.value))
    return None


def _could_be_one_sequence(parts: Parts) -> bool:
    """Return whether the batch may be one sample's words, with a label for each."""
    inputs = [part for part in parts.fields if len(part.shape) > 1 or _holds_objects(part)]
    is_sequence_like = bool(inputs) and all(map(_holds_words, inputs))
    return is_sequence_like and not (_stated(parts) or _packed(parts))


def _holds_words(part: Field) -> bool:
    if len(part.shape) > 1 or not (part.is_array or is_sequence(part.value)):
        return False
    # Texts, paths and keys have spaces, dots or digits in them.
    return any(isinstance(item, str) and item.isalpha() for item in part.value)


def _fact_in(parts: Parts) -> Choice | None:
    return _stated(parts) or _packed(parts) or _labelled(parts) or _listed(parts)


def _leading(part: Field) -> Length:
    """Return the length of a field's first axis."""
    return part.axis(0) or part.place.length("len({})", len, part.value)


def _collated(batch: Any, place: Place) -> Length | None:
    """Return the count of a batch from `default_collate`, in which each tensor runs along it."""
    if shape := shape_of(batch):
        return _leading(Field(place, batch, shape, is_array=True))
    if isinstance(batch, Mapping):
        keys: Sequence[Any] = list(batch)
    elif is_sequence(batch) and len(batch):
        if isinstance(batch[0], str | bytes):
            return place.length("len({})", len, batch)
        keys = range(len(batch))
    else:
        return None
    return next(filter(None, (_collated(batch[key], place.item(key)) for key in keys)), None)


# What is counted in a batch, and whether a fact confirms it.

INDICES = "the loader's batch size"
"""The expression of a count that is taken from the loader alone."""
_ONE = Length("1", lambda batch: 1, 1)


def _without_indices(fact: Choice, parts: Parts) -> Choice:
    """Count by a fact in the batch, where no loader says that the batch has several items."""
    return Choice(fact.length, Standing.GUESSED) if _could_be_one_sequence(parts) else fact


def _guess(parts: Parts) -> Length | None:
    """Return the likeliest count of a batch that holds no fact."""
    if parts.stated or not parts.fields:
        return next(iter(parts.stated), None)
    inputs = next((part for part in parts.fields if len(part.shape) > 1), parts.fields[0])
    labels = [label for label in _labels(parts) if label is not inputs and len(label.shape) == 1]
    if not inputs.is_array:
        return inputs.axis(1) if _are_views(inputs) else inputs.axis(0)
    if _is_one_sample(inputs, parts):
        return _ONE
    for label in labels:  # Each label may have several crops or tokens.
        is_divisor = inputs.shape[0] % max(label.shape[0], 1) == 0
        if label.shape[0] < inputs.shape[0] and (is_divisor or len(inputs.shape) < 3):
            return _leading(label)
    matrices = [part for part in parts.fields if len(part.shape) > 1]
    widths = {part.shape[1] for part in matrices}
    # A square matrix is an attention mask.
    heights = {part.shape[0] for part in matrices if part.shape != inputs.shape[1:2] * 2}
    if len(widths) == 1 and len(heights) > 1 and holds_integers(inputs.value):
        return inputs.axis(1)  # These are time-major, with a length for each side.
    return inputs.axis(0)


def _are_views(items: Field) -> bool:
    """Return whether each item of a sequence seems to hold every sample."""
    if not (inner := items.inner) or is_image(inner.shape) or items.shape[0] < 2:
        return False
    if is_sequence(items.value[0]) and inner.is_array:  # These are micro-batches.
        return False
    if inner.is_array and len(inner.shape) > 3 and inner.shape[1] in (1, 3):
        return items.shape[0] <= MOST_PARTS
    return items.shape[0] <= FEW_PARTS and (len(inner.shape) > 1 or isinstance(items.value, tuple))


def _is_one_sample(inputs: Field, parts: Parts) -> bool:
    """Return whether the batch seems to be an image beside a caption or a label."""
    is_pixels = is_image(inputs.shape) and 3 in (inputs.shape[0], inputs.shape[2])
    return is_pixels and any(scalar.value is not None for scalar in parts.scalars)


def _choose_alone(parts: Parts, wrapped_size: int | None) -> Choice | None:
    """Count a batch from a loader that does not say what it fetched.

    `wrapped_size` is the batch size of a loader inside it, whose batches it may have regrouped.
    """
    if wrapped_size == 1:
        return _choose_for_one_index(parts, None)
    if fact := _fact_in(parts):
        if fact.length.value == wrapped_size:
            return fact._replace(standing=Standing.CONFIRMED)
        return _without_indices(fact, parts)
    if not (guess := _guess(parts)):
        return None
    matches = [length for length in parts.lengths() if length.value == wrapped_size]
    if not matches:
        return Choice(guess, Standing.GUESSED)
    if all(part.shape[0] == wrapped_size for part in parts.fields):
        return Choice(matches[0])
    return Choice(guess if guess.value == wrapped_size else matches[0], Standing.GUESSED)


def _choose_for_one_index(parts: Parts, collated: Length | None) -> Choice | None:
    """Count a batch that holds one item of the dataset, which may itself be a batch."""
    packed = _packed(parts)
    if packed and packed.length.value == 1:  # If there are more, the dataset has packed them.
        return packed
    fact = _stated(parts) or _labelled(parts) or _listed(parts)
    if fact and not collated and fact.length.value > 1:  # The collate function unwraps it.
        return _without_indices(fact, parts)
    ones = (length for length in parts.lengths() if length.value == 1)
    if not (length := collated or next(ones, None)):
        return Choice(_guess(parts) or _ONE, Standing.GUESSED)
    inner_lengths = [part.shape[1] for part in parts.fields if len(part.shape) > 1]
    may_be_wrapped = len(set(inner_lengths)) < len(inner_lengths)
    is_labelled = fact is not None and fact.length.value == 1 and not may_be_wrapped
    is_text = any(part.place.name == "input_ids" and len(part.shape) == 2 for part in parts.fields)
    is_sure = is_labelled or is_text or not inner_lengths
    return Choice(length, Standing.CONFIRMED if is_sure else Standing.GUESSED)


def _choose_for_indices(parts: Parts, size: int, before: Length | None) -> Choice:
    """Count a batch for which the loader fetched `size` items, or at most as many.

    `before` is the count by the last choice, if a batch at least as large has confirmed that.
    """
    fact = _fact_in(parts)
    guess = fact.length if fact else _guess(parts)
    if guess and guess.value == size:
        return Choice(guess)
    is_short = guess is not None and guess is not _ONE and guess.value < size
    if fact and fact.standing is Standing.CONFIRMED and is_short:
        return Choice(fact.length)  # The collate function filters, or the data has run out.
    wide = [part for part in parts.fields if not is_image(part.shape[1:])]  # Channels never count.
    for width in filter(None, (part.axis(1) for part in wide if part.is_array)):
        if width.value == size:
            if not is_short or _is_same(width, before):
                return Choice(width)
            # Too few rows of this width are time-major, or else some were filtered out.
            return Choice(before or width, Standing.GUESSED)
    if before and _is_same(before, guess):
        return Choice(before)
    inner = [part.axis(1) for part in wide if not part.is_array]
    for length in filter(None, [*map(_leading, parts.fields), *inner, *parts.records]):
        if length.value == size:
            return Choice(length)
    if before:
        return Choice(before)
    is_joined_text = any(part.shape[0] == 1 and holds_integers(part.value) for part in parts.fields)
    if guess and is_short and not is_joined_text:
        return Choice(guess, Standing.SHORT)
    # Each item became several rows: its tokens or crops, or the samples of a chunk.
    by_indices = Length(INDICES, lambda batch: size, size)
    return Choice(fact.length if fact else by_indices, Standing.GUESSED)


def _is_same(length: Length, other: Length | None) -> bool:
    return other is not None and other.expression == length.expression


def could_hold(batch: object, samples: int) -> bool:
    """Return whether anything in the batch allows for that many samples."""
    parts = Parts(batch)
    packed = _packed(parts)
    lengths = [*parts.lengths(), *(packed[:1] if packed else ())]
    if not (parts.fields or parts.stated) or (samples == 1 and parts.scalars):
        return True
    return any(length.value == samples for length in lengths)


# The count of an epoch.

_STUDIED = 16
"""A fact is checked in this many batches, and a layout is described from as many."""


class Doubt(NamedTuple):
    """What was counted, where no fact confirms it."""

    counted: str
    """A text such as 'axis 0 of float32[200, 4, 16]', which depends only on the layout."""
    suggestion: str
    """The `count=` that would count the same."""

    def __str__(self) -> str:
        return (
            f"what was counted is {self.counted}. If that is the samples in a batch, pass "
            f"{self.suggestion}; otherwise pass the count that gives them"
        )


@dataclass(frozen=True)
class Tally:
    """The samples of an epoch."""

    samples: int
    expression: str = ""
    """The expression that gave `samples`. It is empty if the user gave the count."""
    doubt: Doubt | None = None
    rivals: Mapping[str, int] = field(default_factory=dict)
    """The totals by other ways to count, which the audit may confirm in place of a guess."""

    def confirmed_as(self, expression: str) -> Tally:
        return Tally(self.rivals.get(expression, self.samples), expression)


class _Layout:
    """The usual shape of the field along which a guess counts."""

    def __init__(self, part: Field, axis: int) -> None:
        self.place = part.place
        self._axis = axis
        self._type_name = part.type_name
        self._shapes: list[tuple[int, ...]] = []

    def add(self, batch: object) -> None:
        if len(self._shapes) < _STUDIED:
            with contextlib.suppress(LookupError, AttributeError, TypeError):  # It has changed.
                self._shapes.append(Parts(self.place.get(batch), self.place).fields[0].shape)

    def usual_shape(self) -> list[str]:
        """Return the length that most batches have along each axis, or '*' if there is none."""
        usual = []
        for lengths in zip(*self._shapes, strict=False):
            length, times = Counter(lengths).most_common(1)[0]
            usual.append(str(length) if 2 * times > len(lengths) else "*")
        return usual

    def __str__(self) -> str:
        text = f"axis {self._axis} of {self._type_name}[{', '.join(self.usual_shape())}]"
        return f"{text} in {self.place.expression}" if self.place.steps else text


class _Guess:
    """Follows a count that nothing has confirmed, and the other ways to count its batches."""

    def __init__(self, length: Length, parts: Parts) -> None:
        self.expression = length.expression
        self._suggestion = _suggestion_for(length, parts)
        self._layout: _Layout | None = None
        for part, axis in itertools.product(parts.fields, (0, 1)):
            if _is_same(length, part.axis(axis)):
                self._layout = _Layout(part, axis)
        rivals = [*parts.records[-1:], *map(_leading, parts.fields[:MOST_PARTS])]
        rivals += filter(None, (part.axis(1) for part in parts.fields[:1]))
        if parts.scalars:
            rivals.append(_ONE)
        # Where several rivals give the same count for this batch, keep only the first.
        by_value = {rival.value: rival for rival in reversed(rivals)}
        self._rivals = [rival for rival in by_value.values() if not _is_same(length, rival)]
        self._surplus: Counter[str] = Counter()
        """By expression, a rival's total less the counts that were handed out."""

    def add(self, batch: object, count: int, size: int | None) -> None:
        if self._layout:
            self._layout.add(batch)
        if size:
            self._surplus[INDICES] += size - count
        for rival in self._rivals:
            try:
                self._surplus[rival.expression] += rival.read(batch) - count
            except Exception:  # This batch rules it out.
                self._rivals = [other for other in self._rivals if other is not rival]
                del self._surplus[rival.expression]

    def tally(self, counted: int) -> Tally:
        rivals = {name: counted + more for name, more in list(self._surplus.items()) if more}
        if self._layout and self._layout.usual_shape()[:1] != ["*"]:
            # A width may add up to the dataset's length by chance, and so hide a loss. It is a
            # rival only if the height varies, as time does.
            rivals.pop(f"{self._layout.place.expression}.shape[1]", None)
        if self.expression == _ONE.expression:
            what = "each batch, as one sample"
        else:
            what = str(self._layout or self.expression)
        return Tally(counted, self.expression, Doubt(what, self._suggestion), rivals)


def _suggestion_for(length: Length, parts: Parts) -> str:
    """Return the `count=` that counts what `length` does."""
    if length.expression not in (INDICES, _ONE.expression):
        return f"count=lambda batch: {length.expression}"
    rows = next(iter(parts.lengths()), length)
    if length.value > 1 and rows.value > length.value and rows.value % length.value == 0:
        return f"count=lambda batch: {rows.expression} // {rows.value // length.value}"
    return f"count={length.value}"


class BatchCounter:
    """Counts the batches of one epoch. It works out their structure once, and again on a change."""

    def __init__(self, facts: LoaderFacts | None = None) -> None:
        self._facts = facts or LoaderFacts()
        self._sizes = self._facts.sizes()
        self._batches = 0
        self._type: type | None = None
        self._choice = Choice(_ONE, Standing.GUESSED)
        self._read = _ONE.read
        """This is the choice's `length.read`, which spares each batch two look-ups."""
        self._is_plain = False
        """Whether `_read` alone counts a batch, as long as the loader's size agrees with it."""
        self._examined: set[tuple[int, int | None]] = set()
        """The pairs of a count and a loader's size for which `_choice` is known to hold."""
        self._full_sizes: Counter[str] = Counter()
        """By expression, the largest count that the loader has confirmed."""
        self._short_sizes: Counter[str] = Counter()
        """By expression, the largest size of a batch that fell short."""
        self._guess: _Guess | None = None
        self._has_guessed = False

    def count(self, batch: object) -> int:
        size = next(self._sizes)
        try:
            count = self._read(batch) if type(batch) is self._type else None
        except Exception:  # The structure has changed.
            count = None
        if count is not None and self._is_plain and (size is None or size == count):
            return count
        return self._count_with_care(batch, count, size)

    def _count_with_care(self, batch: object, count: int | None, size: int | None) -> int:
        if count is not None and size and self._choice.length.expression == INDICES:
            count = size
        if count is None or not self._holds(batch, count, size):
            if length_of(batch) == 0 or ((size or self._type) and _is_void(batch)):
                return 0  # A collate function has filtered every sample out.
            count = self._start_over(batch, count, size)
        self._batches += 1
        if self._guess:
            self._guess.add(batch, count, size)
        is_studied = self._choice.witness is None or self._batches >= _STUDIED
        self._is_plain = is_studied and not self._guess
        return count

    def _holds(self, batch: object, count: int, size: int | None) -> bool:
        """Return whether the way in which the last batch was counted is good for this one."""
        if witness := self._choice.witness:
            try:
                return witness.read(batch) == count
            except Exception:
                return False
        is_guess = self._choice.standing is Standing.GUESSED
        return size is None or is_guess or (count, size) in self._examined

    def _start_over(self, batch: object, count: int | None, size: int | None) -> int:
        """Take the batch apart, choose how to count it, and return its count."""
        parts = Parts(batch)
        if not (choice := self._choose(batch, parts, count, size)):
            raise SettingError(
                f"cannot count the samples in a batch of type {type(batch).__name__}; "
                "pass count=, a function of the batch or a number"
            )
        length = choice.length
        if length.expression != self._choice.length.expression:
            self._examined.clear()
        self._examined.add((length.value, size))
        self._choice = choice
        self._read = length.read
        self._type = type(batch)
        self._note_standing(choice, parts, size)
        return length.value

    def _choose(
        self, batch: object, parts: Parts, count: int | None, size: int | None
    ) -> Choice | None:
        facts = self._facts
        collated = _collated(batch, Place()) if facts.is_collated else None
        if facts.size == 1:
            return _choose_for_one_index(parts, collated)
        if collated and size in (None, collated.value):
            return Choice(collated)
        if collated and size and collated.value < size and not facts.items:
            return Choice(collated)  # A dataset of unknown length has run out.
        if size is None:
            return _choose_alone(parts, facts.likely_size)
        before = self._choice.length
        if count is None or count > self._full_sizes[before.expression]:
            return _choose_for_indices(parts, size, None)
        return _choose_for_indices(parts, size, before._replace(value=count))

    def _note_standing(self, choice: Choice, parts: Parts, size: int | None) -> None:
        """Follow the count as a guess, unless every choice so far has been confirmed."""
        length = choice.length
        if choice.standing is Standing.CONFIRMED:
            self._full_sizes |= Counter({length.expression: length.value})
        elif choice.standing is Standing.SHORT:
            self._short_sizes |= Counter({length.expression: size})
        else:
            self._has_guessed = True
        if not self._has_guessed and self._short_sizes <= self._full_sizes:
            self._guess = None
        elif not self._guess:
            self._guess = _Guess(length, parts)

    def tally(self, counted: int) -> Tally:
        """Return the epoch's tally, given the sum of the counts that were handed out."""
        if guess := self._guess:
            return guess.tally(counted)
        return Tally(counted, self._choice.length.expression if self._type else "")


def _is_void(batch: object) -> bool:
    """Return whether a batch is None, or holds only empty fields."""
    if isinstance(batch, list | tuple):
        return all(part is None or length_of(part) == 0 for part in batch)
    return batch is None
