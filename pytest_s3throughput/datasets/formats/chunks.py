"""The shards of MosaicML's MDS and of LitData: a count, a table of offsets, and the records.

A record stays as it is stored, since only its own library can decode it.
"""

from __future__ import annotations

import itertools
import json
import posixpath
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from ...results.errors import DataError
from ..names import Remarks
from ..spec import MAX_MEMBER_SIZE
from .base import Entry, Format, Traits, digest_of
from .files import HEAD, Forward, compression_of, inflated, local_shard

INDEX = "index.json"


class Described(NamedTuple):
    format: str
    samples: dict[str, int]
    """By shard."""
    doubt: str = ""


def described(name: str, content: bytes, present: Container[str]) -> Described | None:
    """None for an index.json of something else."""
    try:
        about = json.loads(content)
        if is_mds := "shards" in about:
            shards = [
                ([one[kind]["basename"] for kind in ("raw_data", "zip_data") if one.get(kind)], one)
                for one in about["shards"]
            ]
        else:
            shards = [([one["filename"]], one) for one in about["chunks"]]
        samples, doubt = {}, ""
        for files, one in shards:
            paths = [posixpath.join(posixpath.dirname(name), file) for file in files]
            count = one["samples" if is_mds else "chunk_size"]
            if type(count) is not int or not 0 <= count < 2**32 or paths[0].endswith(".parquet"):
                return None
            samples[next((path for path in paths if path in present), paths[-1])] = count
        if not is_mds and (about.get("config") or {}).get("item_loader") == "TokensLoader":
            doubt = "LitData cuts these tokens into blocks only as it reads them"
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
        return None
    return Described("mds" if is_mds else "litdata", samples, doubt) if samples else None


class Chunks(Format):
    is_counted = counts_cheaply = True

    def scan(self, path: Path, remarks: Remarks) -> Iterator[Entry]:
        shard = local_shard(path)
        traits = Traits("bin", compression=compression_of(shard.read(0, HEAD)))
        file = Forward(inflated(shard.stream(), traits.compression), MAX_MEMBER_SIZE)
        size = 4 * int.from_bytes(file.read(4), "little") + 4
        if len(table := file.read(size)) < size:
            raise DataError("it is truncated, damaged, or compressed in a way that is unknown here")
        offsets = (offset for (offset,) in struct.iter_unpack("<I", table))
        for number, (start, stop) in enumerate(itertools.pairwise(offsets)):
            if not file.tell() <= start <= stop:
                raise DataError(f"it is damaged: the offset of record {number:,} is out of order")
            file.seek(start)
            length, digest = digest_of(file.pieces(stop - start))
            if length < stop - start:
                raise DataError(f"it is truncated inside record {number:,}")
            yield Entry("", start, length, -1, digest, 0, traits)


FORMAT = Chunks()
