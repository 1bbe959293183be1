"""Reads manifests: JSONL, CSV or TSV files in which each row names the file of one sample.

No column is asked for by name. A cell names a file if it has the same ending as that file's path,
since a manifest often keeps the folders of the machine on which it was written.
"""

from __future__ import annotations

import codecs
import csv
import io
import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..results.errors import DataError
from . import names

MANIFEST_NAME = re.compile(r"\.(jsonl?|csv|tsv)(\.gz)?$", re.I)
_DELIMITERS = ",\t;|"
_MOST_FILES_IN_ROW = 8
"""A row that names more files describes a whole dataset, as COCO's annotations do."""


class Manifest(NamedTuple):
    rows: int
    """The rows that name a file, whether or not it exists. Several may name one recording."""
    files: set[str]
    missing: list[str]


class FileFinder:
    """Finds the source's file that a cell names."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = set(files)
        self._extensions = {names.extension(name) for name in self._files} - {""}
        endings = {(ending, name) for name in self._files for ending in _endings(name)}
        times = Counter(ending for ending, _ in endings)
        self._by_ending = {ending: name for ending, name in endings if times[ending] == 1}

    def looks_like_file(self, cell: str) -> bool:
        return names.extension(cell) in self._extensions

    def find(self, cell: str, folder: str) -> str | None:
        path = posixpath.normpath(cell.replace("\\", "/"))
        beside = posixpath.normpath(posixpath.join(folder, path))
        if beside in self._files:
            return beside
        return next(filter(None, map(self._by_ending.get, _endings(path))), None)


def _endings(path: str) -> list[str]:
    """Return a path's endings, the longest first: `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def parse_manifest(name: str, data: bytes, finder: FileFinder) -> Manifest | None:
    """Return what a file lists, or None unless most of its rows name a file of the source."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode".
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if ".json" in name.rpartition("/")[2].lower():
        readings = [_rows_of_json(text)]
    else:
        readings = [_rows_of_table(text, delimiter) for delimiter in _DELIMITERS]
    found = filter(
        None, (_manifest_of_rows(rows, posixpath.dirname(name), finder) for rows in readings)
    )
    return max(found, key=lambda manifest: len(manifest.files), default=None)


def _manifest_of_rows(
    rows: Iterable[list[str]], folder: str, finder: FileFinder
) -> Manifest | None:
    files: set[str] = set()
    missing = []
    found_rows = 0
    try:
        for row in rows:
            cells = [*filter(finder.looks_like_file, (text.strip().strip('"') for text in row))]
            found = {name for cell in cells if (name := finder.find(cell, folder))}
            if len(found) > _MOST_FILES_IN_ROW:
                return None
            if found:
                found_rows += 1
                files |= found
            elif cells:
                missing.append(cells[0])
    except DataError:
        if found_rows:  # Otherwise it is some other kind of file.
            raise
    is_of_source = found_rows > len(missing)
    return Manifest(found_rows + len(missing), files, missing) if is_of_source else None


def _rows_of_table(text: str, delimiter: str) -> Iterator[list[str]]:
    # Transcripts in a TSV file have quotation marks that pair with none.
    quote = None if delimiter in "\t|" else '"'
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quotechar=quote)
    try:
        yield from rows
    except csv.Error as error:
        raise DataError(f"line {rows.line_num:,} is damaged: {error}") from None


def _rows_of_json(text: str) -> Iterator[list[str]]:
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            raise DataError(f"line {number:,} is truncated, damaged or not JSON: {error}") from None
        yield [*_texts_in(row)]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
