"""Batches whose samples are joined end to end, with a field that says where each begins."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from .fields import Column, Fields, shape_of
from .readings import Place, Reading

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
