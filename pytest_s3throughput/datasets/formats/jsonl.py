"""JSON Lines. A sample's payload is its line."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...results.errors import DataError, SettingError
from .. import names as labels
from ..names import Remarks
from .base import Count, Entry, Fields, Format, Sample, Traits, check_size, digest
from .fields import WHOLE_ROW, Roles, key_of
from .files import HEAD, Remote, compression_of, inflated, local_shard


class JsonLines(Format):
    extension = "jsonl"
    is_counted = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        with open(path, "wb") as file:
            for sample in samples:
                if sample.traits.column != WHOLE_ROW:
                    raise SettingError(
                        f"only JSONL can be repacked as JSONL; sample {sample.key} is no line of it"
                    )
                file.writelines([sample.data, b"\n"])

    def scan(self, path: Path, remarks: Remarks) -> Iterator[Entry]:
        shard = local_shard(path)
        traits = Traits("json", WHOLE_ROW, compression_of(shard.read(0, HEAD)))
        for number, offset, line in _lines(shard):
            row = _parsed(line, f"line {number:,}")
            row = row if isinstance(row, dict) else {}
            roles = Roles.among(row, None)
            label = labels.label_of(row.get(roles.label), remarks, f"line {number:,}")
            yield Entry(
                key_of(row.get(roles.key)), offset, len(line), label, digest(line), 0, traits
            )

    def count(self, shard: Remote, remarks: Remarks) -> Count:
        """Only the ends are parsed: they show another kind of file, or a truncated one."""
        rows = 0
        for rows, (number, _, line) in enumerate(_lines(shard), start=1):
            if rows == 1:
                _parsed(line, f"line {number:,}")
        if rows:
            _parsed(line, f"line {number:,}")
        return Count(rows, shard.size)

    def fields_of(self, entry: Entry, data: bytes, parts: dict[str, bytes]) -> Fields:
        row = _parsed(data, entry.key)
        return row if isinstance(row, dict) else {}


def _parsed(line: bytes, place: str) -> Any:
    try:
        return json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place} is truncated, damaged or not JSON: {error}") from None


def _lines(shard: Remote) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each that is not blank."""
    offset = 0
    for number, line in enumerate(_split(shard), start=1):
        skipped = len(codecs.BOM_UTF8) * line.startswith(codecs.BOM_UTF8)
        if (text := line[skipped:].removesuffix(b"\r")) and not text.isspace():
            yield number, offset + skipped, text
        offset += len(line) + 1


def _split(shard: Remote) -> Iterator[bytes]:
    begun = bytearray()
    for piece in inflated(shard.stream(), compression_of(shard.read(0, HEAD))):
        first, *later = piece.split(b"\n")
        begun += first
        check_size("a line", len(begun))
        if b"\0" in first:  # or a file of zeros would be one endless line
            raise DataError("it is damaged or not JSON: it holds a zero byte")
        if later:
            yield bytes(begun)
            yield from later[:-1]
            begun = bytearray(later[-1])
    yield bytes(begun)


FORMAT = JsonLines()
