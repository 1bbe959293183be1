"""TFRecord files of `tf.train.Example` and `SequenceExample` messages, without TensorFlow.

The messages are parsed here because protobuf's own parser does not tell where a value lies, and a
ranged read needs that.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from ...results.errors import DataError
from ..names import is_plain_label
from ..samples import (
    Entry,
    Fields,
    Part,
    Remarks,
    Roles,
    Sample,
    Traits,
    as_row,
    check_size,
    choose_payload,
    digest,
    files_of,
    key_of,
    other_fields,
)
from .base import HEAD, Format, ForwardFile, Shard, compression_of, inflated

_WHOLE_RECORD = "record"
"""The extension of a payload that is a whole record, because it has no bytes feature."""

# The field numbers in an Example, in an entry of its map of features, and in a Feature.
_FEATURES = 1
_FEATURE_LISTS = 2
_NAME = 1
_VALUE = 2
_BYTES = 1
_FLOATS = 2
_INTEGERS = 3

# Protobuf's wire types.
_VARINT = 0
_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}

Span = tuple[int, int]


class _Feature(NamedTuple):
    lists: list[tuple[int, Span]]
    """The kind and the place of each list of values. Only a sequence has several lists."""
    is_sequence: bool


class TFRecord(Format):
    extension = "tfrecord"

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                is_record = sample.extension == _WHOLE_RECORD
                record = bytes(sample.data) if is_record else _encode_example(as_row(sample))
                length = struct.pack("<Q", len(record))
                file.writelines([length, _checksum(length), record, _checksum(record)])

    def scan(self, shard: Shard, remarks: Remarks) -> Iterator[Entry]:
        compression = _compression(shard.read(0, HEAD))
        file = ForwardFile(inflated(shard.stream(), compression))
        traits = Traits(_WHOLE_RECORD, compression=compression)
        for number in itertools.count():
            place = f"record {number}"
            header = file.read(HEAD)
            if not header:
                return
            if len(header) < HEAD:
                raise DataError(f"it is truncated in the header of {place}")
            if not _is_header(header):
                raise DataError(f"{place} has a bad header")
            (length,) = struct.unpack("<Q", header[:8])
            check_size(place, length)
            offset = file.tell()
            record = file.read(length)
            checksum = file.read(4)
            if len(checksum) < 4:
                raise DataError(f"it is truncated inside {place}")
            if checksum != _checksum(record):
                raise DataError(f"{place} fails its checksum")
            entry = Entry("", offset, length, -1, digest(record), 0, traits)
            # TensorFlow's reader hands on a record that is no Example, and so do we.
            with contextlib.suppress(ValueError):
                entry = _example_entry(record, entry, remarks, place)
            yield entry

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        if not parts:
            return {}
        record = parts["before"] + data + parts["after"]
        column = entry.traits.column
        try:
            features = _features_of(record)
            row = {name: _value_of(record, feature) for name, feature in features.items()}
            _, *more_blobs = _blobs_of(record, features[column])
        except ValueError as error:
            raise DataError(f"sample {entry.key} is no tf.train.Example: {error}") from None
        fields = other_fields(row, column)
        if more_blobs:
            fields[column] = [record[start:stop] for start, stop in more_blobs]
        return fields


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that TFRecord uses."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_header(header: bytes) -> bool:
    return header[8:] == _checksum(header[:8])


def _compression(head: bytes) -> str:
    if _is_header(head):  # A record's length may happen to look like a magic number.
        return ""
    is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2], "big") % 31 == 0
    return "zlib" if is_zlib else compression_of(head)


def _example_entry(record: bytes, whole: Entry, remarks: Remarks, place: str) -> Entry:
    """Narrow a whole record's entry to its payload. Without a bytes feature, it stays whole."""
    features = _features_of(record)
    blobs = {
        name: list(itertools.islice(_blobs_of(record, features[name]), 2)) for name in features
    }
    examples = {name: record[slice(*spans[0])] for name, spans in blobs.items() if spans}
    column = choose_payload(examples, {})
    roles = Roles.among(features, column)
    stored_label = _value_of(record, features[roles.label]) if roles.label else None
    key = key_of(_value_of(record, features[roles.key])) if roles.key else ""
    label = remarks.label_of(stored_label, place)
    if column is None:
        return whole._replace(key=key, label=label)

    def part(name: str, start: int, stop: int) -> Part:
        return Part(name, whole.offset + start, stop - start, digest(record[start:stop]))

    (start, stop), *more_blobs = blobs[column]
    parts = []
    if more_blobs or features.keys() - set(roles) or not is_plain_label(stored_label):
        parts = [part("before", 0, start), part("after", stop, len(record))]
    traits = Traits(column=column, compression=whole.traits.compression)
    return Entry.of(key, part(column, start, stop), label, traits, parts)


def _features_of(record: bytes) -> dict[str, _Feature]:
    """Return an Example's features by name. Raise ValueError if the record is something else."""
    found = {}
    for section, features in _fields(record, (0, len(record))):
        for number, pair in _fields(record, features):
            parts = dict(_fields(record, pair))
            is_map_entry = number == 1 and parts.keys() <= {_NAME, _VALUE}
            if section not in (_FEATURES, _FEATURE_LISTS) or not is_map_entry:
                raise ValueError("unknown field")
            value = parts.get(_VALUE, (0, 0))
            is_sequence = section == _FEATURE_LISTS
            steps = [span for _, span in _fields(record, value)] if is_sequence else [value]
            lists = [field for step in steps for field in _fields(record, step)]
            name = record[slice(*parts.get(_NAME, (0, 0)))].decode()
            found[name] = _Feature(lists, is_sequence)
    return found


def _blobs_of(record: bytes, feature: _Feature) -> Iterator[Span]:
    for kind, values in feature.lists:
        if kind == _BYTES:
            yield from (span for _, span in _fields(record, values))


def _value_of(record: bytes, feature: _Feature) -> Any:
    """Return a feature's value. A list of one item becomes that item."""
    steps = [_values(record, kind, span) for kind, span in feature.lists]
    steps = [values[0] if len(values) == 1 else values for values in steps]
    return steps if feature.is_sequence else next(iter(steps), None)


def _values(record: bytes, kind: int, span: Span) -> Any:
    parts = [record[start:stop] for _, (start, stop) in _fields(record, span)]
    if kind == _BYTES:
        return parts
    packed = b"".join(parts)
    if kind == _FLOATS:
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
    numbers = []
    position = 0
    while position < len(packed):
        number, position = _read_varint(packed, position)
        numbers.append((number + 2**63) % 2**64 - 2**63)
    return numbers


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, position + count + 1
    raise ValueError("overlong varint")


def _fields(data: bytes, message: Span) -> Iterator[tuple[int, Span]]:
    """Yield the number and the place of each field of a message."""
    position, stop = message
    while position < stop:
        tag, start = _read_varint(data, position)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, start = _read_varint(data, start)
            position = start + length
        elif wire_type == _VARINT:
            position = _read_varint(data, start)[1]
        elif wire_type in _FIXED_WIDTHS:
            position = start + _FIXED_WIDTHS[wire_type]
        else:
            raise ValueError("unknown wire type")
        if position > stop:
            raise ValueError("field beyond its message")
        yield tag >> 3, (start, position)


def _encode_example(row: Mapping[str, Any]) -> bytes:
    """Encode a row. A value that no feature can hold exactly goes in as the bytes of a file."""
    features = []
    for name, value in row.items():
        feature = _encode_feature(value if isinstance(value, list) else [value])
        if feature is not None:
            features.append((name, feature))
        else:
            features += [(file, _encode_blobs([data])) for file, data in files_of(name, value)]
    pairs = (_field(_NAME, name.encode()) + _field(_VALUE, feature) for name, feature in features)
    return _field(_FEATURES, b"".join(_field(1, pair) for pair in pairs))


def _encode_feature(values: list[Any]) -> bytes | None:
    types = set(map(type, values))
    if types <= {bytes, str}:
        return _encode_blobs(values)
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values):
        packed = b"".join(_varint(value % 2**64) for value in values)
        return _field(_INTEGERS, _field(1, packed))
    if types == {float} and all(abs(value) < 1e38 for value in values):  # They fit in a float32.
        layout = f"<{len(values)}f"
        packed = struct.pack(layout, *values)
        if list(struct.unpack(layout, packed)) == values:
            return _field(_FLOATS, _field(1, packed))
    return None


def _encode_blobs(values: list[Any]) -> bytes:
    blobs = (value.encode(errors="replace") if type(value) is str else value for value in values)
    return _field(_BYTES, b"".join(_field(1, blob) for blob in blobs))


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number])


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(content)) + content
