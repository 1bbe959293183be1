"""Which of a prefix's objects are the dataset, and in what format."""

from __future__ import annotations

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from braceexpand import braceexpand

from ..backends.stores import Store, Stored
from ..results.errors import DataError, SettingError, ThroughputError
from ..results.units import plural
from . import names
from . import names as grouping
from .formats import COMPRESSED, OBJECTS, SHARD_FORMATS, TOKENS, chunks
from .formats.files import compression_of, inflated
from .names import Group

_PATTERNS = (f"(?P<{name}>{it.pattern})" for name, it in SHARD_FORMATS.items() if it.pattern)
SHARD_NAME = re.compile(f"(?:{'|'.join(_PATTERNS)})$", re.I)
_MAY_BE = {
    "tfrecord": re.compile(rf"(-\d+-of-\d+|\.records?){COMPRESSED}$"),
    "jsonl": re.compile(rf"\.json{COMPRESSED}$"),
}
_ABOUT_OTHERS = re.compile(r"(^|/)(metadata\.(jsonl|parquet)|cache-\w+\.arrow)$")
_KINDS = ("tar", "images", *(f for f in SHARD_FORMATS if f not in ("tar", "jsonl")), "other")
_WEAK_KINDS = ("jsonl", "notes", "code")
"""They more often describe a dataset than are one."""
_MINOR_SHARE = 0.1
_HEAD = 1 << 18
_LONGEST_INDEX = 1 << 30
Kinds = dict[str, list[Stored]]
Peek = Callable[[Stored, int], bytes]
"""Gives at most that many of an object's first bytes."""


@dataclass
class Selection:
    format: str
    objects: list[Stored]
    groups: dict[str, Group] = field(default_factory=dict)
    """For loose files, by payload."""
    beside: dict[str, Stored] = field(default_factory=dict)
    """The groups' other members."""
    notes: list[Stored] = field(default_factory=list)
    """No samples, though a user's loader may read them."""
    left_out: list[str] = field(default_factory=list)
    clutter: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """Of each shard, if the format has an index of its own."""
    doubt: str = ""


def select(listed: list[Stored], format: str | None, uri: str, peek: Peek) -> Selection:
    visible = [item for item in listed if not names.is_clutter(item.name)]
    indexes = {} if format == OBJECTS else dict(_indexes(visible, uri, peek))
    described = {name: one for one in indexes.values() for name in one.samples}
    kinds: Kinds = defaultdict(list)
    for item in visible:
        kinds[described[item.name].format if item.name in described else _kind(item.name)] += [item]
    if not format and not kinds.keys() & {*_KINDS} - {"other"}:
        _look_inside(kinds, peek)
    if not (kind := _named(kinds, format) if format else _likeliest(kinds, uri)):
        found = plural(len(listed), "object") if listed else "nothing at all"
        wanted = "samples" if format in (None, OBJECTS) else f"{format} shards"
        hint = ", only labels" if kinds.keys() == {"labels"} else ""
        raise DataError(f"{uri} holds no {wanted}: found {found}{hint}")
    chosen = Selection(format or (kind if kind in SHARD_FORMATS else OBJECTS), kinds[kind])
    if chosen.format == OBJECTS:
        _group(chosen, visible, is_each_own=format == OBJECTS)
    if chosen.format == OBJECTS and kind != "images" and not format:
        chosen.doubt = f"a file such as {chosen.objects[0].name} may hold any number of samples"
    for item in chosen.objects if described.keys() >= {it.name for it in chosen.objects} else ():
        chosen.counts[item.name] = described[item.name].samples[item.name]
        chosen.doubt = chosen.doubt or described[item.name].doubt
    used = {item.name for item in chosen.objects} | chosen.beside.keys()
    chosen.notes = [
        item for item in visible if item.name not in used and _kind(item.name) in ("notes", "jsonl")
    ]
    for name in (
        item.name for item in listed if item.name not in used and item.name not in indexes
    ):
        if not names.is_clutter(name) or (_kind(name) == kind != "other" and _is_hidden_data(name)):
            chosen.left_out.append(name)
        elif name.rpartition("/")[2]:
            chosen.clutter.append(name)
    return chosen


def _is_hidden_data(name: str) -> bool:
    return not names.is_resource_fork(name) and _kind(name) not in _WEAK_KINDS[1:]


def _kind(name: str) -> str:
    extension = names.extension(name)
    if extension in names.IMAGE_EXTENSIONS:
        return "images"
    if _ABOUT_OTHERS.search(name):
        return "notes"
    if shard := SHARD_NAME.search(name):
        return next(format for format, text in shard.groupdict().items() if text)
    if extension in names.LABEL_EXTENSIONS:
        return "labels"
    if extension in names.CODE_EXTENSIONS:
        return "code"
    return "notes" if extension in names.NOTE_EXTENSIONS else "other"


def _indexes(items: list[Stored], uri: str, peek: Peek) -> Iterator[tuple[str, chunks.Described]]:
    """Those of MDS and LitData."""
    present = {item.name for item in items}
    if not any(re.search(r"\.(mds|bin)\b|shard\.\d+\.", name) for name in present):
        return
    for item in (item for item in items if item.name.rpartition("/")[2] == chunks.INDEX):
        if found := chunks.described(item.name, peek(item, _LONGEST_INDEX), present):
            if missing := sorted(found.samples.keys() - present):
                raise DataError(f"{uri}{item.name} lists {missing[0]}, which does not exist")
            yield item.name, found
        elif any(".mds" in name for name in present):
            raise DataError(f"cannot read {uri}{item.name}: it is damaged, or no index of MDS")


def _look_inside(kinds: Kinds, peek: Peek) -> None:
    """At the largest of the files whose names only hint at a format."""
    for format, pattern in _MAY_BE.items():
        hinted = [
            it for k in ("other", "notes") for it in kinds.get(k, ()) if pattern.search(it.name)
        ]
        largest = max(hinted, key=lambda item: item.size, default=None)
        if largest and _begins_like(format, _plain_head(peek(largest, _HEAD))):
            kinds[format] = sorted([*kinds[format], *hinted])
            for kind in kinds.keys() & {"other", "notes"}:
                kinds[kind] = [item for item in kinds[kind] if not pattern.search(item.name)]
                if not kinds[kind]:
                    del kinds[kind]


def _plain_head(head: bytes) -> bytes:
    with contextlib.suppress(ThroughputError):
        return next(inflated([head], compression_of(head), len(head)), b"")
    return b""


def _begins_like(format: str, head: bytes) -> bool:
    if format == "tfrecord":  # a length of 64 bits, its checksum, and a message
        return any(head[:4]) and head[4:8] == bytes(4) and head[12:13] in (b"\x0a", b"\x12")
    first, _, rest = head.partition(b"\n")
    try:
        return isinstance(json.loads(first), dict) and rest.lstrip().startswith(b"{")
    except (ValueError, RecursionError):
        return False


def _size(items: list[Stored]) -> int:
    return sum(item.size for item in items)


def _named(kinds: Kinds, format: str) -> str | None:
    """What was named need not have the usual extension."""
    if format == TOKENS:
        arrays = [it for it in kinds["other"] if names.extension(it.name) in ("bin", "npy")]
        kinds["other"] = arrays or kinds["other"]
    preferred = ["images" if format == OBJECTS else format, "other"]
    if format == OBJECTS:
        preferred += sorted(kinds.keys() - {"labels"}, key=lambda kind: -_size(kinds[kind]))
    return next(
        (kind for kind in preferred + ["notes"] * (format == "jsonl") if kinds.get(kind)), None
    )


def _likeliest(kinds: Kinds, uri: str) -> str | None:
    candidates: list[str] = []
    stems: set[str] = set()
    for kind in (kind for kind in (*_KINDS, *_WEAK_KINDS) if kind in kinds):
        own = [grouping.stem(item.name) for item in kinds[kind]]
        goes_with_others = 2 * sum(stem in stems for stem in own) > len(own)
        stems.update(own)
        is_outweighed = kind in _WEAK_KINDS and any(
            kind == "code" or not _outweighs(kinds[kind], kinds[other], 1 if kind == "jsonl" else 5)
            for other in candidates
        )
        if not (goes_with_others or is_outweighed):
            candidates.append(kind)
    kind, *rest = sorted(candidates, key=lambda kind: -_size(kinds[kind])) or [""]
    for rival in rest:
        if _size(kinds[rival]) > _MINOR_SHARE * _size(kinds[kind]) and kinds[rival][1:]:
            raise DataError(
                f"{uri} holds both {kinds[kind][0].name} and {kinds[rival][0].name}"
                ", and more like each; choose with s3_dataset(format=...) or a longer prefix"
            )
    return kind


def _outweighs(these: list[Stored], those: list[Stored], times: int) -> bool:
    return len(these) >= times * len(those) and _size(these) > _size(those)


def _group(chosen: Selection, visible: list[Stored], is_each_own: bool) -> None:
    data = {item.name: item for item in chosen.objects}
    everything = {item.name: item for item in visible}
    others = [name for name in everything if name not in data and _kind(name) != "code"]
    groups = {one.members[0]: one for one in grouping.in_folder(data, others, is_each_own)}
    chosen.groups = {name: group for name, group in groups.items() if group.members[1:]}
    chosen.objects = [item for item in chosen.objects if item.name in groups]
    chosen.beside = {n: everything[n] for one in chosen.groups.values() for n in one.members[1:]}


# Brace patterns, such as `shard-{000..127}.tar`, counted before they are expanded.

MAX_NAMES = 1_000_000
_MAX_DEPTH = 20
_MAX_DIGITS = 32
_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?")
_LETTERS = re.compile(r"[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\n?")


@dataclass
class _Group:
    start: int
    earlier: int = 0
    """The names that its alternatives before the last comma give."""
    current: int = 1


def matching(store: Store, pattern: str) -> list[Stored]:
    wanted = expand(pattern)
    found = {item.name: item for item in store.list(pattern.partition("{")[0])}
    if below := [item for name, item in found.items() if name.startswith(f"{pattern}/")]:
        return below  # Spark names its folders 'table.parquet'
    chosen: dict[str, Stored] = {}
    for name in wanted:
        if name not in found:
            others = sum(other not in found for other in wanted)
            more = f", nor do {others:,} more of {pattern}" if others else ""
            raise DataError(f"{store.uri}{name} does not exist{more}")
        chosen[name] = found[name]
    return list(chosen.values())


def expand(pattern: str) -> Iterator[str]:
    """braceexpand is lazy only in its results: it holds each range whole before the first."""
    try:
        if _count(pattern) <= MAX_NAMES:
            return iter(braceexpand(pattern))
    except ValueError as error:
        raise SettingError(f"{pattern!r} is not a brace pattern: {error}") from None
    raise SettingError(f"{pattern!r} names more than {MAX_NAMES:,} objects")


def _count(pattern: str) -> int:
    groups = [_Group(0)]
    for token in re.finditer(r"\\.|[{},]", pattern, re.S):
        group = groups[-1]
        if token[0] == "{":
            groups.append(_Group(token.end()))
            if len(groups) > _MAX_DEPTH:
                raise ValueError("its braces are nested too deeply")
        elif token[0] == "," and groups[1:]:
            group.earlier, group.current = group.earlier + group.current, 1
        elif token[0] == "}":
            groups.pop()
            if not groups:
                break
            inside = pattern[group.start : token.start()]
            groups[-1].current *= _range_length(inside) or group.earlier + group.current
    if len(groups) != 1:
        raise ValueError("its braces are unbalanced")
    return groups[0].current


def _range_length(text: str) -> int | None:
    if _LETTERS.fullmatch(text):
        return len(list(braceexpand(f"{{{text}}}")))
    if not (numbers := _NUMBERS.fullmatch(text)):
        return None
    first, last, step = numbers.groups("1")
    if max(len(first), len(last)) > _MAX_DIGITS:  # each name would be padded to that length
        raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
    return abs(int(last) - int(first)) // (int(step) or 1) + 1
