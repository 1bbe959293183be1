"""TFRecord files, without TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c

from ....model.errors import DataError
from .. import labels
from ..remarks import Remarks
from ..spec import MAX_MEMBER_SIZE
from . import example
from .base import Entry, Fields, Format, Part, Sample, Traits, check_size, digest
from .compression import HEAD, compression_of, inflated
from .fields import Roles, as_row, choose_payload, key_of
from .files import Forward, local_shard

_WHOLE_RECORD = "record"


class TFRecord(Format):
    extension = "tfrecord"

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                is_record = sample.extension == _WHOLE_RECORD
                record = bytes(sample.data) if is_record else example.encoded(as_row(sample))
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
            features = example.features_of(record)
            row = {name: example.value_of(record, one) for name, one in features.items()}
            _, *more = example.blobs_of(record, features[column])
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
    features = example.features_of(record)
    blobs = {
        name: spans
        for name, feature in features.items()
        if (spans := list(itertools.islice(example.blobs_of(record, feature), 2)))
    }
    column = choose_payload({name: record[slice(*spans[0])] for name, spans in blobs.items()}, {})
    roles = Roles.among(features, column)
    label, key = (name and example.value_of(record, features[name]) for name in roles[1:])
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
