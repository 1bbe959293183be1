"""TFRecord files of tf.train.Example messages, without TensorFlow."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c

from ....model.errors import DataError
from .base import (
    DATA_FIELDS,
    KEY_FIELDS,
    LABEL_FIELDS,
    Entry,
    Format,
    Sample,
    check_size,
    choose_field,
    digest,
)

_BYTES_LIST, _INT64_LIST = 1, 3
_Span = tuple[int, int]


class TFRecord(Format):
    extension = "tfrecord"

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                features = (
                    _feature("image", _BYTES_LIST, bytes(sample.data))
                    + _feature("key", _BYTES_LIST, sample.key.encode())
                    + _feature("label", _INT64_LIST, _varint(sample.label % 2**64))
                )
                record = _field(1, features)
                length = struct.pack("<Q", len(record))
                file.writelines([length, _checksum(length), record, _checksum(record)])

    def scan(self, path: Path) -> Iterator[Entry]:
        with open(path, "rb") as file:
            number = 0
            while header := file.read(12):
                if len(header) < 12:
                    raise DataError(f"it is truncated in the header of record {number}")
                if header[8:] != _checksum(header[:8]):
                    raise DataError(f"record {number} has a bad header, or the file is compressed")
                (length,) = struct.unpack("<Q", header[:8])
                check_size(f"record {number}", length)
                offset, record, checksum = file.tell(), file.read(length), file.read(4)
                if len(checksum) < 4:
                    raise DataError(f"it is truncated inside record {number}")
                if checksum != _checksum(record):
                    raise DataError(f"record {number} fails its checksum")
                try:
                    yield _entry(record, offset)
                except (IndexError, ValueError):
                    raise DataError(
                        f"record {number} is not a tf.train.Example with a bytes feature"
                    ) from None
                number += 1


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _feature(name: str, kind: int, value: bytes) -> bytes:
    return _field(1, _field(1, name.encode()) + _field(2, _field(kind, _field(1, value))))


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, position
    raise ValueError("overlong varint")


def _fields(data: bytes, span: _Span) -> Iterator[tuple[int, _Span]]:
    """Each field's number and place. protobuf's own parser does not tell where a value lies."""
    position, stop = span
    while position < stop:
        tag, start = _read_varint(data, position)
        if tag & 7 == 2:
            length, start = _read_varint(data, start)
            position = start + length
        elif tag & 7 == 0:
            position = _read_varint(data, start)[1]
        else:
            position = start + (4 if tag & 7 == 5 else 8)
        if position > stop:
            raise ValueError("field beyond its message")
        yield tag >> 3, (start, position)


def _entry(record: bytes, offset: int) -> Entry:
    first_values: dict[int, dict[str, _Span]] = {_BYTES_LIST: {}, _INT64_LIST: {}}
    count = 0
    for _, features in _fields(record, (0, len(record))):
        for _, pair in _fields(record, features):
            count += 1
            parts = dict(_fields(record, pair))
            for kind, values in _fields(record, parts.get(2, (0, 0))):
                if kind in first_values and (first := next(_fields(record, values), None)):
                    first_values[kind][record[slice(*parts.get(1, (0, 0)))].decode()] = first[1]
    blobs, numbers = first_values[_BYTES_LIST], first_values[_INT64_LIST]
    largest = max(blobs, key=lambda name: blobs[name][1] - blobs[name][0])
    start, stop = blobs[choose_field(list(blobs), DATA_FIELDS) or largest]
    key, label = "", -1
    if name := choose_field(list(blobs), KEY_FIELDS):
        key = record[slice(*blobs[name])].decode(errors="replace")
    if name := choose_field(list(numbers), LABEL_FIELDS):
        label = (_read_varint(record, numbers[name][0])[0] + 2**63) % 2**64 - 2**63
    has_more = count > 1 + bool(choose_field(list(blobs), KEY_FIELDS)) + bool(name)
    extra = len(record) - (stop - start) if has_more else 0
    return Entry(key, offset + start, stop - start, label, digest(record[start:stop]), extra)


FORMAT = TFRecord()
