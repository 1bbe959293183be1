"""Damages small files of each format that we parse ourselves."""

import bz2
import gzip
import json
import lzma
import random
import struct
import tarfile
import zlib

import numpy as np

from pytest_s3throughput.datasets.formats import load_format
from pytest_s3throughput.datasets.formats.base import local_shard, scan_shard
from pytest_s3throughput.datasets.formats.records import read_chunk_index
from pytest_s3throughput.datasets.samples import Remarks
from pytest_s3throughput.results.errors import DataError

from .files import chunk, example, npy, records
from .rig import tar_bytes

_MEMBERS = {"a.jpg": b"\xff\xd8a", "a.cls": b"1", "é" * 80 + ".jpg": b"\xff\xd8b", "a.txt": b""}
_TARS = [tar_bytes(_MEMBERS, kind)[:6144] for kind in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
_MESSAGES = [
    example(image=(b"\xff\xd8", "byte"), label=(3, "int"), id=(b"k", "byte"), w=([0.5], "float")),
    example({"frames": ([b"a", b"b"], "byte"), "times": ([[1], [2]], "int")}, label=(1.0, "float")),
]
_LINES = b'{"id": 1, "label": "a", "text": "\\u00e9"}\n\n[1, 2]\r\n{"label": [[1e9]]}\n'
_TOKENS = np.arange(5000, dtype=np.uint16)
_INDEXES = [
    {"shards": [{"samples": 2, "raw_data": {"basename": "a.mds"}, "zip_data": None}]},
    {"chunks": [{"chunk_size": 2, "filename": "a.bin"}], "config": {"item_loader": "TokensLoader"}},
]
SEEDS = {
    "tar": _TARS,
    "tfrecord": [records(*_MESSAGES), zlib.compress(records(*_MESSAGES))],
    "example": _MESSAGES,
    "jsonl": [_LINES],
    "mds": [chunk(b"abc", b"", b"defg")],
    "tokens": [
        npy(_TOKENS[:64].reshape(4, 16)),
        struct.pack("<256I", 20240520, 1, 5000, *[0] * 253) + _TOKENS.tobytes(),
    ],
    "index": [json.dumps(index).encode() for index in _INDEXES],
}
_EXTREMES = [b"\xff" * 8, bytes(8), b"\x7f\xff\xff\xff", b"\x80", b"77777777777", b"-1", b"9" * 20]
_EXTREMES += [b"[" * 2000, b"(", b"null", b"L", b"x", b"S", b"\n", b"\xff" * 10 + b"\xfe\x00"]


def damaged(data, chance, reach=None):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(min(len(data), reach or len(data)) + 1)
        kind = chance.randrange(6)
        piece = chance.choice(_EXTREMES) if kind % 2 else chance.randbytes(chance.choice([1, 1, 4]))
        if kind < 3:
            data[at : at + len(piece)] = piece
        elif kind == 3:
            data[at:at] = piece
        else:
            del data[at : at + chance.choice([1, 512, len(data)])]
    return bytes(data)


def _with_a_damaged_header(data, chance):
    """With its checksum mended, or the parser would go no further."""
    at = chance.choice([at for at in range(0, len(data), 512) if data[at + 257 :][:5] == b"ustar"])
    header = bytearray(data[at : at + 512])
    start = chance.choice([0, 124, 124, 156, 156, 345, 482])
    piece = chance.choice(_EXTREMES)[:12]
    header[start : start + len(piece)] = piece
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:at] + header + data[at + 512 :]


def case(name, number):
    chance = random.Random(f"{name} {number}")
    data = chance.choice(SEEDS[name])
    if name == "tar" and number % 2:
        return _with_a_damaged_header(data, chance)
    if name == "example":
        return records(damaged(data, chance))
    if name in ("tar", "tfrecord", "jsonl", "mds") and number % 6 == 0:
        data = chance.choice([gzip.compress, bz2.compress, lambda d: lzma.compress(d, preset=0)])(
            data
        )
    return damaged(data, chance, 140 if name == "tokens" else None)


def is_accepted(name, data, path):
    """Any error but one that names the file is raised."""
    if name == "index":
        return read_chunk_index("index.json", data, ()) is not None
    path.write_bytes(data)
    format = load_format("tfrecord" if name == "example" else name)
    try:
        entries = scan_shard(format, path, path.name)
    except DataError as error:
        assert path.name in str(error)
        return False
    try:
        contents = list(format.in_order(local_shard(path), entries, with_fields=True))
        counted = format.count(local_shard(path), Remarks())
    except DataError:  # the reader adds the name
        return False
    assert [len(data) for data, _ in contents] == [entry.length for entry in entries]
    assert counted is None or counted.samples == len(entries)
    return True
