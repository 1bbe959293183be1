"""What an object, a tar member or a field is, going by its name."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

IMAGE_EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif mpo png webp bmp gif tif tiff ppm pgm pbm avif heic heif jp2 jxl".split()
)
MEDIA_EXTENSIONS = frozenset("wav flac mp3 ogg opus m4a mp4 mkv webm avi mov".split())
LABEL_EXTENSIONS = frozenset({"cls", "label"})
NOTE_EXTENSIONS = frozenset(
    "txt caption md json jsonl csv tsv xml yaml yml idx index crc md5 sha256".split()
)
CODE_EXTENSIONS = frozenset("py pyc sh ipynb toml cfg ini log lock".split())
SPLITS = frozenset("train training val valid validation dev eval test testing".split())
_CLUTTER_STEMS = {"readme", "license", "licence", "_success", "_metadata", "_common_metadata"}
_CLUTTER_FOLDERS = ("__macosx", "_temporary", "_versions", "_transactions")  # the last are Lance's
_CLUTTER_NAMES = {"thumbs.db", "desktop.ini"}
_ANNOTATION = re.compile(
    r"(?<![a-z])(masks?|seg[a-z]*|depth|disparity|normals?|alpha|matte|flow|labels?|target|gt|"
    r"ann[a-z]*|thumb[a-z]*|preview|conditioning|control|edges?)(?![a-z])"
)
_IMAGE_HEADS = {
    b"\xff\xd8": "jpg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"II*\0": "tif",
    b"MM\0*": "tif",
}
_OTHER_HEADS = {b"\x93NUMPY": "npy", b"fLaC": "flac", b"OggS": "ogg"}


def extension(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if extension(name) else name


def is_clutter(name: str) -> bool:
    """Folder markers, hidden files, and what tools leave beside data."""
    parts = name.lower().split("/")
    last = parts[-1]
    return (
        not last
        or any(part.startswith(".") or part in _CLUTTER_FOLDERS for part in parts)
        or last in _CLUTTER_NAMES
        or last.endswith("_$folder$")
        or last.startswith(("_committed_", "_started_"))
        or (last.partition(".")[0] in _CLUTTER_STEMS and extension(last) not in IMAGE_EXTENSIONS)
    )


def is_resource_fork(name: str) -> bool:
    """macOS names these like the files that they describe."""
    return name.rpartition("/")[2].startswith("._")


def is_annotation(field: str) -> bool:
    return bool(_ANNOTATION.search(field.lower()))


def sniff_extension(data: bytes) -> str:
    """For formats whose samples have no name."""
    head = bytes(data[:12])
    for start, found in (_IMAGE_HEADS | _OTHER_HEADS).items():
        if head.startswith(start):
            return found
    return {b"WEBP": "webp", b"WAVE": "wav"}.get(head[8:], "bin")


# Which files make one sample: `0.jpg` with `0.txt` and `0.seg.png`, but not `cat.0.jpg` with
# `cat.1.jpg`.

_SERIAL = re.compile(r"((?:.*\.)?(?:\d[\d_-]*|[0-9a-f]{16,}))\.(.+)", re.S)
"""What follows a name's first dot, if a number or a hash in it tells one file from the next."""
_FEW = 8


class Group(NamedTuple):
    key: str
    members: list[str]

    def field(self, member: str) -> str:
        if member.startswith(self.key):
            return member[len(self.key) + 1 :]
        return member[len(stem(member)) + 1 :]


def stem(name: str) -> str:
    """Up to the first dot of its last part, which is WebDataset's key."""
    dot = name.find(".", name.rfind("/") + 1)
    return name[:dot] if dot >= 0 else name


def _serial(name: str) -> str:
    found = _SERIAL.fullmatch(name, len(stem(name)) + 1)
    return found[1] if found else ""


def standing(member: str) -> tuple[bool, ...]:
    """The member with the highest is its sample's payload."""
    ending, field = extension(member), member[len(stem(member)) + 1 :]
    return (
        ending not in LABEL_EXTENSIONS,
        ending in IMAGE_EXTENSIONS,
        ending not in NOTE_EXTENSIONS,
        not is_annotation(field),
        "." not in field,
        ending in MEDIA_EXTENSIONS or ending in ("jpg", "jpeg"),
    )


def in_archive(members: Iterable[str]) -> Iterator[Group]:
    """As WebDataset does, except where that would make one sample of many numbered files."""
    return _by_stem(members, lambda member: True, is_archive=True)


def _by_stem(
    members: Iterable[str], may_share: Callable[[str], bool], is_archive: bool
) -> Iterator[Group]:
    by_stem = defaultdict(list)
    for member in members:
        by_stem[stem(member)].append(member)
    for key, together in by_stem.items():
        serials = {member: _serial(member) for member in together}
        numbers = set(serials.values()) - {""}
        is_id = any(letter.isdigit() for letter in key.rpartition("/")[2])
        # A caption or a label that they share makes them the views or frames of one sample.
        is_shared = any(not serials[member] and may_share(member) for member in together)
        are_views = is_archive and is_id and all(len(number) < 3 for number in numbers)
        if not numbers or are_views or (is_shared and (is_id or len(numbers) <= _FEW)):
            yield Group(key, together)
            continue
        apart = defaultdict(list)
        for member, serial in serials.items():
            apart[f"{key}.{serial}" if serial else key].append(member)
        yield from (Group(*pair) for pair in apart.items())


def in_folder(data: Collection[str], others: Iterable[str], is_each_own: bool) -> Iterator[Group]:
    """Each group's first member is its payload. Files of `data` stay apart without evidence."""
    groups = list(_by_stem([*data, *others], lambda name: name not in data, is_archive=False))

    def fields(group: Group) -> frozenset[str]:
        return frozenset(group.field(name).lower() for name in group.members if name in data)

    usual = Counter(filter(None, map(fields, groups)))
    half = usual.total() / 2
    for group in groups:
        own = sorted((name for name in group.members if name in data), key=standing, reverse=True)
        rest, found = [name for name in group.members if name not in data], fields(group)
        if own[1:] and not is_each_own:
            is_plain = any("." not in field for field in found)
            recurs = usual[found] >= half and (usual[found] > 1 or is_plain)
            are_views = bool(rest) and all(_SERIAL.fullmatch(field) for field in found)
            if recurs or are_views or sum(not is_annotation(f) for f in found) == 1:
                yield Group(group.key, [*own, *rest])
                continue
        yield from _one_each(own, rest)


def _one_each(data: list[str], others: list[str]) -> Iterator[Group]:
    groups = [Group(without_extension(name), [name]) for name in data]
    by_key = {group.key: group for group in groups[::-1]}
    for name in others:
        key = name
        while key not in by_key and extension(key):
            key = without_extension(key)
        if owner := by_key.get(key) or (groups[0] if len(groups) == 1 else None):
            owner.members.append(name)
    return iter(groups)


# What reading a source came across, that its user should hear of or the audit allow for.


@dataclass
class Remarks:
    """Plain data, since it is stored with the index."""

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By what happened: how often, and the first place."""
    rivals: dict[str, int] = field(default_factory=dict)
    """By another ordinary way of reading the same files: its samples, less ours."""
    doubt: str = ""
    """Why the number of samples is not known."""
    tokens: int = 0
    sequence_length: int = 0

    def note(self, text: str, place: str, times: int = 1) -> None:
        if times:
            before, first = self.notes.get(text, (0, place))
            self.notes[text] = before + times, first

    def rival(self, reading: str, more: int) -> None:
        if more:
            self.rivals[reading] = self.rivals.get(reading, 0) + more

    def add_tokens(self, tokens: int, length: int) -> None:
        """Of one file."""
        self.tokens, self.sequence_length = self.tokens + tokens, length
        for reading, sequences in _sequences(tokens, length).items():
            self.rival(reading, sequences - tokens // length)

    def add(self, other: Remarks, name: str = "") -> None:
        """`name` is that of the shard that `other` is about."""
        for text, (times, place) in other.notes.items():
            self.note(text, f"{place} of {name}" if name else place, times)
        for reading, more in other.rivals.items():
            self.rival(reading, more)
        self.doubt, self.tokens = self.doubt or other.doubt, self.tokens + other.tokens
        self.sequence_length = self.sequence_length or other.sequence_length

    def other_counts(self, samples: int) -> list[int]:
        joined = _sequences(self.tokens, self.sequence_length) if self.tokens else {}
        counts = {*(samples + more for more in self.rivals.values()), *joined.values()}
        return sorted(counts - {samples, 0})

    def warnings(self) -> list[str]:
        return [f"{text}: {n:,}, such as {place}" for text, (n, place) in self.notes.items()]


def _sequences(tokens: int, length: int) -> dict[str, int]:
    """The usual ways to cut tokens up. Targets are the inputs shifted by one, and need one more."""
    return {
        "whole": tokens // length,
        "padded": -(-tokens // length),
        "overlapping by one": max(tokens - 1, 0) // length,
        "one longer": tokens // (length + 1),
    }


# Class numbers: from whatever a format stores, or else from folders.

Label = int | str
"""A class's number, or its name until the whole dataset has been seen. -1 if there is none."""
MAX_FILE_SIZE = 4096
"""A larger file holds no single label, and is not read."""
_LONGEST_NAME = 200
NO_CLASS = "labels that are no class, so that `label` is -1 and loader(fields=True) has them"


def label_of(value: object, remarks: Remarks, place: str) -> Label:
    if value is None:
        return -1
    if (label := _parsed(value)) is None:
        remarks.note(NO_CLASS, place)
    return -1 if label is None else label


def is_plain(value: object) -> bool:
    """Whether the class number says all that the value does, so that no field need keep it."""
    label = _parsed(value)
    return value is None or (isinstance(label, int) and label >= -1)


def _parsed(value: object) -> Label | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            value = value.decode("utf-8-sig")
    if isinstance(value, str):
        value = _number_or_name(value.strip())
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value) if abs(value) < 2**63 else None
    return value if isinstance(value, str) else None


def _number_or_name(text: str) -> float | str | None:
    if not 0 < len(text) <= _LONGEST_NAME or not text.isprintable():
        return None
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)  # type: ignore[no-any-return]
    return text if any(letter.isalpha() for letter in text) else None


def classes_of(folders: Collection[str]) -> list[int]:
    """The top folders in order, as torchvision's ImageFolder has it. No folder, no label.

    A folder that holds everything is no class, and nor is a split that holds classes.
    """
    paths = [folder.split("/") if folder else [] for folder in folders]
    while any(path[1:] for path in paths):
        tops = {path[0] if path else "" for path in paths}
        if len(tops) > 1 and not {top.lower() for top in tops} <= {*SPLITS, ""}:
            break
        paths = [path[1:] for path in paths]
    numbers = {name: n for n, name in enumerate(sorted({path[0] for path in paths if path}))}
    return [numbers[path[0]] if path else -1 for path in paths]
