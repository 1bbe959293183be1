"""Which readings of a batch to follow. The first is believed; other plausible ones are doubts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .fields import Column, Fields, fields_of, first_collated, is_image
from .loaders import LoaderFacts, attribute
from .packing import packed_count
from .readings import BY_LOADER, Place, Reading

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
