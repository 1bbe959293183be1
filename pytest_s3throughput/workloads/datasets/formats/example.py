"""tf.train.Example and SequenceExample, on the wire.

protobuf's own parser does not tell where a value lies, and a ranged read needs that.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .fields import files_of

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_WIDTHS = {1: 8, 5: 4}
Span = tuple[int, int]


class Feature(NamedTuple):
    lists: list[tuple[int, Span]]
    """The kind and the place of each. Only a sequence has several."""
    is_sequence: bool


def features_of(record: bytes) -> dict[str, Feature]:
    """Raises ValueError for a record that is something else."""
    found = {}
    for section, features in _fields(record, (0, len(record))):
        for number, pair in _fields(record, features):
            parts = dict(_fields(record, pair))
            if section not in (1, 2) or number != 1 or not parts.keys() <= {1, 2}:
                raise ValueError("unknown field")
            value = parts.get(2, (0, 0))
            steps = [value] if section == 1 else [span for _, span in _fields(record, value)]
            lists = [one for step in steps for one in _fields(record, step)]
            found[record[slice(*parts.get(1, (0, 0)))].decode()] = Feature(lists, section == 2)
    return found


def blobs_of(record: bytes, feature: Feature) -> Iterator[Span]:
    for kind, values in feature.lists:
        if kind == _BYTES:
            yield from (span for _, span in _fields(record, values))


def value_of(record: bytes, feature: Feature) -> Any:
    """A list of one is its item."""
    steps = [_values(record, *one) for one in feature.lists]
    steps = [values[0] if len(values) == 1 else values for values in steps]
    return steps if feature.is_sequence else next(iter(steps), None)


def _values(record: bytes, kind: int, values: Span) -> Any:
    parts = [record[start:stop] for _, (start, stop) in _fields(record, values)]
    if kind == _BYTES:
        return parts
    packed, numbers, position = b"".join(parts), [], 0
    if kind == _FLOATS:
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
    while position < len(packed):
        number, position = _read_varint(packed, position)
        numbers.append((number + 2**63) % 2**64 - 2**63)
    return numbers


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, position + count + 1
    raise ValueError("overlong varint")


def _fields(data: bytes, span: Span) -> Iterator[tuple[int, Span]]:
    """Each field's number and place."""
    position, stop = span
    while position < stop:
        tag, start = _read_varint(data, position)
        if tag & 7 == 2:
            length, start = _read_varint(data, start)
            position = start + length
        elif tag & 7 == 0:
            position = _read_varint(data, start)[1]
        elif tag & 7 in _WIDTHS:
            position = start + _WIDTHS[tag & 7]
        else:
            raise ValueError("unknown wire type")
        if position > stop:
            raise ValueError("field beyond its message")
        yield tag >> 3, (start, position)


def encoded(row: Mapping[str, Any]) -> bytes:
    """What no feature can hold exactly goes in as a file's bytes."""
    features = []
    for name, value in row.items():
        if (feature := _feature(value if isinstance(value, list) else [value])) is not None:
            features.append((name, feature))
        else:
            features += [(file, _feature([data]) or b"") for file, data in files_of(name, value)]
    pairs = (_field(1, name.encode()) + _field(2, feature) for name, feature in features)
    return _field(1, b"".join(_field(1, pair) for pair in pairs))


def _feature(values: list[Any]) -> bytes | None:
    kinds = set(map(type, values))
    if kinds <= {bytes, str}:
        blobs = (one.encode(errors="replace") if type(one) is str else one for one in values)
        return _field(_BYTES, b"".join(_field(1, blob) for blob in blobs))
    if kinds == {int} and all(-(2**63) <= one < 2**63 for one in values):
        return _field(_INTEGERS, _field(1, b"".join(_varint(one % 2**64) for one in values)))
    if kinds == {float} and all(abs(one) < 1e38 for one in values):
        packed = struct.pack(layout := f"<{len(values)}f", *values)
        if list(struct.unpack(layout, packed)) == values:
            return _field(_FLOATS, _field(1, packed))
    return None


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number])


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content
