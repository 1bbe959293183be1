"""Decides which of a prefix's objects are the dataset, and what format they have.

Each object has a kind, which is a shard format or else images, labels, notes, code or other. One
kind is chosen as the data, and the rest either go with it or are left out.

A manifest is a JSONL, CSV or TSV file in which each row names the file of one sample. No column is
asked for by name. A cell names a file if it has the same ending as that file's path, since a
manifest often keeps the folders of the machine on which it was written.
"""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import json
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from braceexpand import braceexpand

from ..backends.stores import Store, Stored
from ..results.errors import DataError, MissingPartError, SettingError, StoreError
from ..results.units import plural
from . import names
from .formats import COMPRESSED, OBJECTS, SHARD_FORMATS, TOKENS
from .formats.base import compression_of, inflated, naming
from .formats.records import ChunkIndex, read_chunk_index

_PATTERNS = (f"(?P<{name}>{info.pattern})" for name, info in SHARD_FORMATS.items() if info.pattern)
_SHARD_NAME = re.compile(f"(?:{'|'.join(_PATTERNS)})$", re.I)
_HINTS = {
    "tfrecord": re.compile(rf"(-\d+-of-\d+|\.records?){COMPRESSED}$"),
    "jsonl": re.compile(rf"\.json{COMPRESSED}$"),
}
"""Names that only hint at a format, so that a file's first bytes must confirm it."""
_METADATA = re.compile(r"(^|/)(metadata\.(jsonl|parquet)|cache-\w+\.arrow)$")
"""Hugging Face's files that describe other files."""
_DATA_KINDS = ("tar", "images", *(name for name in SHARD_FORMATS if name not in ("tar", "jsonl")))
_WEAK_KINDS = ("jsonl", "notes", "code")
"""Files of these kinds usually describe a dataset, and are seldom the dataset itself."""
_NOTES_PER_DATA_FILE = 5
"""Notes count as the data only if they outnumber every other candidate by this much."""
_MINOR_SHARE = 0.1
"""A second kind with less than this share of the chosen kind's bytes is taken for strays."""
_PEEK_SIZE = 1 << 18
"""This is enough to hold a long first line of JSON and the start of the second."""
_LONGEST_INDEX = 1 << 30
"""An index or a manifest is read whole, so a huge file must not exhaust the memory."""
MANIFEST_NAME = re.compile(r"\.(jsonl?|csv|tsv)(\.gz)?$", re.I)
_DELIMITERS = ",\t;|"
_MOST_FILES_IN_ROW = 8
"""A row that names more files describes a whole dataset, as COCO's annotations do."""
_MOST_MANIFESTS = 64
"""More JSON or CSV files than this describe single samples, and are too many to read."""
_SHAR_FIELD = re.compile(r"(.*/)?(\w+)\.(\d+)\.tar")
"""Lhotse's Shar has one such tar for each field of a shard, beside `cuts.000000.jsonl.gz`."""

# These limits keep a mistyped brace pattern from exhausting the memory.
MAX_NAMES = 1_000_000
_MAX_DEPTH = 20
_MAX_DIGITS = 32
_NUMBER_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?")
_LETTER_RANGE = re.compile(r"[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\n?")
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")

Kinds = dict[str, list[Stored]]
Peek = Callable[[Stored, int], bytes]
"""Returns the first bytes of an object, up to the given number."""


class Manifest(NamedTuple):
    rows: int
    """The rows that name a file, whether or not it exists. Several may name one recording."""
    files: set[str]
    missing: list[str]


@dataclass
class Selection:
    """A source's objects, sorted into data, companions, notes and what is left out."""

    format: str
    objects: list[Stored]
    groups: dict[str, names.Group] = field(default_factory=dict)
    """The loose files that have companions, by the name of the payload."""
    companions: dict[str, Stored] = field(default_factory=dict)
    """The other members of those groups."""
    notes: list[Stored] = field(default_factory=list)
    """Files that hold no samples, though a user's loader may read them."""
    left_out: list[str] = field(default_factory=list)
    clutter: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """The samples in each shard, if the format has an index of its own."""
    doubt: str = ""
    """The reason why the number of samples is not known."""
    mixture: str = ""
    """The error to raise when samples are needed, if another kind of file could be the data too."""
    manifests: dict[str, Manifest] = field(default_factory=dict)
    unlisted: list[Stored] = field(default_factory=list)
    """The files that would be samples if a manifest listed them."""


def select(
    listed: list[Stored], format: str | None, uri: str, peek: Peek, to_pack: bool = False
) -> Selection:
    """Choose the objects of `format`, or of the likeliest format if it is None.

    `to_pack` keeps the files that no manifest lists, since a copy must lose none.
    """
    visible = [item for item in listed if not names.is_clutter(item.name)]
    indexes = {} if format == OBJECTS else dict(_chunk_indexes(visible, uri, peek))
    index_of = {name: index for index in indexes.values() for name in index.samples}
    kind_of = {item.name: _kind(item.name) for item in visible}
    kind_of |= {name: index.format for name, index in index_of.items()}
    hinted: dict[str, str] = {}
    if not format and set(kind_of.values()).isdisjoint(_DATA_KINDS):
        unknown = [item for item in visible if kind_of[item.name] in ("other", "notes")]
        hinted = _hinted_formats(unknown, peek)
        kind_of |= hinted
    kinds: Kinds = defaultdict(list)
    for item in visible:
        kinds[kind_of[item.name]].append(item)
    for kind in set(hinted.values()):  # Stored indexes and pack records have them in this order.
        kinds[kind].sort()
    data_kind, *rivals = [_kind_for(format, kinds)] if format else _likely_kinds(kinds)
    if not data_kind:
        found = plural(len(listed), "object") if listed else "nothing at all"
        wanted = "samples" if format in (None, OBJECTS) else f"{format} shards"
        hint = ", only labels" if kinds.keys() == {"labels"} else ""
        raise DataError(f"{uri} holds no {wanted}: found {found}{hint}")

    found_format = data_kind if data_kind in SHARD_FORMATS else OBJECTS
    chosen = Selection(format or found_format, kinds[data_kind])
    if rivals and rivals[0]:
        chosen.mixture = (
            f"{uri} holds both {chosen.objects[0].name} and {kinds[rivals[0]][0].name}"
            ", and more like each; choose with s3_dataset(format=...) or a longer prefix"
        )
    if chosen.format == OBJECTS:
        _group_loose_files(chosen, visible, apart=format == OBJECTS)
        if not format and data_kind != "images":
            chosen.doubt = f"a file such as {chosen.objects[0].name} may hold any number of samples"
        if not (format or to_pack):
            _follow_manifests(chosen, visible, uri, peek)
    other_fields = _other_fields_of_shar(chosen, visible) if chosen.format == "tar" else []
    if other_fields and not to_pack:
        left_out = set(other_fields)
        chosen.objects = [item for item in chosen.objects if item not in left_out]
        chosen.notes += other_fields
    if all(item.name in index_of for item in chosen.objects):
        for item in chosen.objects:
            chosen.counts[item.name] = index_of[item.name].samples[item.name]
            chosen.doubt = chosen.doubt or index_of[item.name].doubt

    used = {item.name for item in (*chosen.objects, *chosen.notes)} | chosen.companions.keys()
    for item in listed:
        if item.name in used:
            continue
        is_visible = not names.is_clutter(item.name)
        if is_visible and _kind(item.name) in ("notes", "jsonl"):
            chosen.notes.append(item)
        if item.name in indexes:
            continue
        if is_visible or _is_hidden_data(item.name, data_kind):
            chosen.left_out.append(item.name)
        elif item.name.rpartition("/")[2]:  # Folder markers are not worth a mention.
            chosen.clutter.append(item.name)
    return chosen


def _other_fields_of_shar(chosen: Selection, visible: list[Stored]) -> list[Stored]:
    """Return the tars that hold more fields of the samples in another, and so no new samples."""
    present = {item.name.removesuffix(".gz") for item in visible}
    shards = defaultdict(list)
    for item in chosen.objects:
        parts = _SHAR_FIELD.fullmatch(item.name)
        if parts and (cuts := f"{parts[1] or ''}cuts.{parts[3]}.jsonl") in present:
            shards[cuts].append((parts[2] != "recording", item))
    return [item for fields in shards.values() for _, item in sorted(fields)[1:]]


def _is_hidden_data(name: str, data_kind: str) -> bool:
    """Return whether a hidden file looks like the data, so that the user should hear of it."""
    if names.is_resource_fork(name) or data_kind in ("other", "notes", "code"):
        return False
    return _kind(name) == data_kind


def _kind(name: str) -> str:
    extension = names.extension(name)
    if extension in names.IMAGE_EXTENSIONS:
        return "images"
    if _METADATA.search(name):
        return "notes"
    if shard := _SHARD_NAME.search(name):
        return next(format for format, text in shard.groupdict().items() if text)
    if extension in names.LABEL_EXTENSIONS:
        return "labels"
    if extension in names.CODE_EXTENSIONS:
        return "code"
    return "notes" if extension in names.NOTE_EXTENSIONS else "other"


def _chunk_indexes(items: list[Stored], uri: str, peek: Peek) -> Iterator[tuple[str, ChunkIndex]]:
    """Yield the name and the content of each `index.json` of MDS or LitData."""
    present = {item.name for item in items}
    if not any(re.search(r"\.(mds|bin)\b|shard\.\d+\.", name) for name in present):
        return
    for item in items:
        if item.name.rpartition("/")[2] != "index.json":
            continue
        if index := read_chunk_index(item.name, peek(item, _LONGEST_INDEX), present):
            if missing := sorted(index.samples.keys() - present):
                raise DataError(f"{uri}{item.name} lists {missing[0]}, which does not exist")
            yield item.name, index
        elif any(".mds" in name for name in present):
            raise DataError(f"cannot read {uri}{item.name}: it is damaged, or no index of MDS")


def _hinted_formats(items: list[Stored], peek: Peek) -> dict[str, str]:
    """Map the names that hint at a format to that format, if the largest such file confirms it."""
    formats: dict[str, str] = {}
    for format, pattern in _HINTS.items():
        hinted = [item for item in items if pattern.search(item.name)]
        if hinted and _begins_like(format, _head(max(hinted, key=lambda item: item.size), peek)):
            formats |= {item.name: format for item in hinted}
    return formats


def _head(item: Stored, peek: Peek) -> bytes:
    """Return the start of a file's inflated content, or nothing if it cannot be inflated."""
    stored = peek(item, _PEEK_SIZE)
    try:
        return next(inflated([stored], compression_of(stored), len(stored)), b"")
    except (DataError, MissingPartError):
        return b""


def _begins_like(format: str, head: bytes) -> bool:
    if format == "tfrecord":  # It begins with a 64-bit length, its checksum, and a message.
        return any(head[:4]) and head[4:8] == bytes(4) and head[12:13] in (b"\x0a", b"\x12")
    first, _, rest = head.partition(b"\n")
    try:
        return isinstance(json.loads(first), dict) and rest.lstrip().startswith(b"{")
    except (ValueError, RecursionError):
        return False


def _size(items: list[Stored]) -> int:
    return sum(item.size for item in items)


def _kind_for(format: str, kinds: Kinds) -> str | None:
    """Return the kind to read as a format that the user named. Any extension may have it."""
    preferred = [format, "other"]
    if format == OBJECTS:
        by_size = sorted(kinds.keys() - {"labels"}, key=lambda kind: -_size(kinds[kind]))
        preferred = ["images", "other", *by_size]
    elif format == "jsonl":
        preferred.append("notes")
    elif format == TOKENS:
        arrays = [item for item in kinds["other"] if names.extension(item.name) in ("bin", "npy")]
        kinds["other"] = arrays or kinds["other"]
    return next((kind for kind in preferred if kinds.get(kind)), None)


def _likely_kinds(kinds: Kinds) -> list[str | None]:
    """Return the likeliest kind or None, and then those that are too large to be strays."""
    candidates: list[str] = []
    earlier_stems: set[str] = set()
    for kind in (*_DATA_KINDS, "other", *_WEAK_KINDS):
        if kind not in kinds:
            continue
        stems = [names.stem(item.name) for item in kinds[kind]]
        goes_with_others = 2 * sum(stem in earlier_stems for stem in stems) > len(stems)
        earlier_stems.update(stems)
        if not goes_with_others and all(_rivals(kind, other, kinds) for other in candidates):
            candidates.append(kind)
    if not candidates:
        return [None]
    largest, *smaller = sorted(candidates, key=lambda kind: -_size(kinds[kind]))
    least = _MINOR_SHARE * _size(kinds[largest])
    return [largest, *(kind for kind in smaller if kinds[kind][1:] and _size(kinds[kind]) > least)]


def _rivals(kind: str, other: str, kinds: Kinds) -> bool:
    """Return whether `kind` could be the data, although files of the `other` kind are there."""
    if kind not in _WEAK_KINDS:
        return True
    factor = 1 if kind == "jsonl" else _NOTES_PER_DATA_FILE
    outnumbers = len(kinds[kind]) >= factor * len(kinds[other])
    return kind != "code" and outnumbers and _size(kinds[kind]) > _size(kinds[other])


def _group_loose_files(chosen: Selection, visible: list[Stored], apart: bool) -> None:
    data = {item.name: item for item in chosen.objects}
    by_name = {item.name: item for item in visible}
    others = [name for name in by_name if name not in data and _kind(name) != "code"]
    groups = {group.members[0]: group for group in names.groups_in_folder(data, others, apart)}
    chosen.objects = [item for item in chosen.objects if item.name in groups]
    chosen.groups = {name: group for name, group in groups.items() if len(group.members) > 1}
    for group in chosen.groups.values():
        chosen.companions.update((name, by_name[name]) for name in group.members[1:])


# Manifests.


def _follow_manifests(chosen: Selection, visible: list[Stored], uri: str, peek: Peek) -> None:
    """Keep only the loose files that a manifest lists, if there is any manifest."""
    taken = {item.name for item in chosen.objects} | chosen.companions.keys()
    files = [item for item in visible if MANIFEST_NAME.search(item.name) and item.name not in taken]
    if not 0 < len(files) <= _MOST_MANIFESTS:
        return
    finder = FileFinder(item.name for item in chosen.objects)
    for item in files:
        with contextlib.suppress(StoreError):  # An unreadable manifest is reported as left out.
            if manifest := _read_manifest(item, finder, uri, peek):
                chosen.manifests[item.name] = manifest
                chosen.notes.append(item)
    if not chosen.manifests:
        return
    listed = set().union(*(manifest.files for manifest in chosen.manifests.values()))
    chosen.unlisted = [item for item in chosen.objects if item.name not in listed]
    chosen.objects = [item for item in chosen.objects if item.name in listed]
    chosen.notes += chosen.unlisted
    chosen.doubt = ""


def _read_manifest(item: Stored, finder: FileFinder, uri: str, peek: Peek) -> Manifest | None:
    """Read a large file whole only if it begins like a manifest."""
    with naming(uri + item.name):
        if item.size > _PEEK_SIZE:
            whole_lines, _, _ = _head(item, peek).rpartition(b"\n")
            if not parse_manifest(item.name, whole_lines, finder):
                return None
        stored = peek(item, _LONGEST_INDEX)
        content = b"".join(inflated([stored], compression_of(stored)))
        return parse_manifest(item.name, content, finder)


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


# Brace patterns.


def split_pattern(path: str) -> tuple[str, str | None]:
    """Split a source into its folder and, if it has one, a brace pattern or a shard's name."""
    brace = re.search(r"\{[^{}]*(\.\.|,)[^{}]*\}", path)
    if not (brace or _SHARD_NAME.search(path) or path.endswith((".bin", ".npy"))):
        return path, None
    cut = path.rfind("/", 0, brace.start() if brace else None) + 1
    return path[:cut], path[cut:]


def matching(store: Store, pattern: str) -> list[Stored]:
    """Return the objects that a pattern such as `shard-{000..127}.tar` names. All must exist."""
    wanted = expand(pattern)
    found = {item.name: item for item in store.list(pattern.partition("{")[0])}
    if below := [item for name, item in found.items() if name.startswith(f"{pattern}/")]:
        return below  # Spark gives its folders names such as 'table.parquet'.
    chosen: dict[str, Stored] = {}
    for name in wanted:
        if name not in found:
            others = sum(other not in found for other in wanted)
            more = f", nor do {others:,} more of {pattern}" if others else ""
            raise DataError(f"{store.uri}{name} does not exist{more}")
        chosen[name] = found[name]
    return list(chosen.values())


def expand(pattern: str) -> Iterator[str]:
    """Expand a brace pattern. It is counted first, since braceexpand holds each range whole."""
    try:
        if _count_names(pattern) <= MAX_NAMES:
            return iter(braceexpand(pattern))
    except ValueError as error:
        raise SettingError(f"{pattern!r} is not a brace pattern: {error}") from None
    raise SettingError(f"{pattern!r} names more than {MAX_NAMES:,} objects")


def _count_names(pattern: str) -> int:
    """Count a pattern's names, by replacing each innermost pair of braces with `<its count>`."""
    text = re.sub(r"\\.|[<>]", "_", pattern, flags=re.S)  # Escaped braces and commas are text.
    for _ in range(_MAX_DEPTH):
        text = _INNERMOST_BRACES.sub(lambda braces: f"<{_count_choices(braces[1])}>", text)
    if "{" in text or "}" in text:
        raise ValueError("its braces are unbalanced, or nested too deeply")
    return _product_of_counts(text)


def _product_of_counts(text: str) -> int:
    return math.prod(map(int, re.findall(r"<(\d+)>", text)))


def _count_choices(inside: str) -> int:
    """Return the number of names that the text inside one pair of braces gives."""
    if _LETTER_RANGE.fullmatch(inside):
        return len(list(braceexpand(f"{{{inside}}}")))
    numbers = _NUMBER_RANGE.fullmatch(inside)
    if not numbers:
        return sum(map(_product_of_counts, inside.split(",")))
    first, last, step = numbers.groups("1")
    if max(len(first), len(last)) > _MAX_DIGITS:  # Each name would be padded to that length.
        raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
    return abs(int(last) - int(first)) // (int(step) or 1) + 1
