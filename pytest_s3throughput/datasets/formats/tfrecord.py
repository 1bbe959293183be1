"""TFRecord files, without TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from ...results.errors import DataError
from .. import names as labels
from ..names import Remarks
from ..spec import MAX_MEMBER_SIZE
from .base import Entry, Fields, Format, Part, Sample, Traits, check_size, digest
from .fields import Roles, as_row, choose_payload, files_of, key_of
from .files import HEAD, Forward, compression_of, inflated, local_shard

# tf.train.Example and SequenceExample, on the wire.
#
# protobuf's own parser does not tell where a value lies, and a ranged read needs that.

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


_WHOLE_RECORD = "record"


class TFRecord(Format):
    extension = "tfrecord"

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                is_record = sample.extension == _WHOLE_RECORD
                record = bytes(sample.data) if is_record else encoded(as_row(sample))
                length = struct.pack("<Q", len(record))
                file.writelines([length, _checksum(length), record, _checksum(record)])

    def scan(self, path: Path, remarks: Remarks) -> Iterator[Entry]:
        shard, compression = local_shard(path), ""
        if not _is_header(head := shard.read(0, HEAD)):
            is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2], "big") % 31 == 0
            compression = "zlib" if is_zlib else compression_of(head)
        file = Forward(inflated(shard.stream(), compression), MAX_MEMBER_SIZE)
        for number in itertools.count():
            if not (header := file.read(12)):
                return
            if len(header) < 12:
                raise DataError(f"it is truncated in the header of record {number}")
            if not _is_header(header):
                raise DataError(f"record {number} has a bad header")
            (length,) = struct.unpack("<Q", header[:8])
            check_size(f"record {number}", length)
            offset, record, checksum = file.tell(), file.read(length), file.read(4)
            if len(checksum) < 4:
                raise DataError(f"it is truncated inside record {number}")
            if checksum != _checksum(record):
                raise DataError(f"record {number} fails its checksum")
            # TensorFlow's reader hands on any record, and so do we.
            entry = Entry("", offset, length, -1, digest(record), 0, Traits(_WHOLE_RECORD))
            with contextlib.suppress(ValueError):
                entry = _of_example(record, entry, remarks, f"record {number}")
            yield entry._replace(traits=entry.traits._replace(compression=compression))

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        if not parts:
            return {}
        record, column = parts["before"] + data + parts["after"], entry.traits.column
        try:
            features = features_of(record)
            row = {name: value_of(record, one) for name, one in features.items()}
            _, *more = blobs_of(record, features[column])
        except ValueError as error:
            raise DataError(f"sample {entry.key} is no tf.train.Example: {error}") from None
        rest = {column: [record[start:stop] for start, stop in more]} if more else {}
        return Roles.among(row, column).others(row) | rest


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_header(header: bytes) -> bool:
    return header[8:] == _checksum(header[:8])


def _of_example(record: bytes, whole: Entry, remarks: Remarks, place: str) -> Entry:
    """One without a bytes feature, such as of tokens, stays whole."""
    features = features_of(record)
    blobs = {
        name: spans
        for name, feature in features.items()
        if (spans := list(itertools.islice(blobs_of(record, feature), 2)))
    }
    column = choose_payload({name: record[slice(*spans[0])] for name, spans in blobs.items()}, {})
    roles = Roles.among(features, column)
    label, key = (name and value_of(record, features[name]) for name in roles[1:])
    whole = whole._replace(key=key_of(key), label=labels.label_of(label, remarks, place))
    if column is None:
        return whole
    (start, stop), *more = blobs[column]
    data, parts = record[start:stop], []
    if more or features.keys() - {*roles} or not labels.is_plain(label):
        for name, at, part in (("before", 0, record[:start]), ("after", stop, record[stop:])):
            parts.append(Part(name, whole.offset + at, len(part), digest(part)))
    return whole._replace(
        offset=whole.offset + start,
        length=len(data),
        digest=digest(data),
        extra=sum(part.length for part in parts),
        traits=Traits(column=column),
        parts=tuple(parts),
    )


FORMAT = TFRecord()
