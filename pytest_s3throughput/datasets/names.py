"""Works out from file names what each file is, which files form a sample, and its class."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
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
_SPLITS = frozenset("train training val valid validation dev eval test testing".split())
_CLUTTER_STEMS = {"readme", "license", "licence", "_success", "_metadata", "_common_metadata"}
_CLUTTER_FOLDERS = ("__macosx", "_temporary", "_versions", "_transactions")  # The last two: Lance.
_CLUTTER_NAMES = {"thumbs.db", "desktop.ini"}
_ANNOTATION = re.compile(
    r"(?<![a-z])(masks?|seg[a-z]*|depth|disparity|normals?|alpha|matte|flow|labels?|target|gt|"
    r"ann[a-z]*|thumb[a-z]*|preview|conditioning|control|edges?)(?![a-z])"
)
_MAGIC_NUMBERS = {
    b"\xff\xd8": "jpg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"II*\0": "tif",
    b"MM\0*": "tif",
    b"\x93NUMPY": "npy",
    b"fLaC": "flac",
    b"OggS": "ogg",
}
_RIFF_TYPES = {b"WEBP": "webp", b"WAVE": "wav"}
_SERIAL = re.compile(r"((?:.*\.)?(?:\d[\d_-]*|[0-9a-f]{16,}))\.(.+)", re.S)
"""Matches what follows a name's first dot, if a number or a hash in it tells files apart."""
_MOST_VIEWS = 8
"""If more numbered files share a key that has no digit, each of them is a sample."""

Label = int | str
"""A class's number, or its name until the whole dataset has been seen. -1 means no label."""
MAX_LABEL_FILE_SIZE = 4096
"""A larger file cannot be a single label, so it is not read."""
_LONGEST_CLASS_NAME = 200
"""Longer text is a caption."""
NO_CLASS = "labels that are no class, so that `label` is -1 and loader(fields=True) has them"


def extension(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if extension(name) else name


def stem(name: str) -> str:
    """Return the name up to the first dot of its last part, which is WebDataset's key."""
    dot = name.find(".", name.rfind("/") + 1)
    return name[:dot] if dot >= 0 else name


def is_clutter(name: str) -> bool:
    """Return whether this is a folder marker, a hidden file, or what a tool left beside data."""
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
    """Return whether this is macOS's metadata, which is named like the file that it describes."""
    return name.rpartition("/")[2].startswith("._")


def is_annotation(field: str) -> bool:
    return bool(_ANNOTATION.search(field.lower()))


def sniff_extension(data: bytes) -> str:
    """Return the extension that suits this content, for formats whose samples have no name."""
    head = bytes(data[:12])
    for start, found in _MAGIC_NUMBERS.items():
        if head.startswith(start):
            return found
    return _RIFF_TYPES.get(head[8:], "bin")


class Group(NamedTuple):
    """The files of one sample, such as `0.jpg`, `0.txt` and `0.seg.png`."""

    key: str
    members: list[str]

    def field(self, member: str) -> str:
        """Return what follows the key in a member's name."""
        key = self.key if member.startswith(self.key) else stem(member)
        return member[len(key) + 1 :]


class Standing(NamedTuple):
    """Ranks the members of a group. The highest is the sample's payload."""

    is_no_label: bool
    is_image: bool
    is_no_note: bool
    is_no_annotation: bool
    has_plain_extension: bool
    is_photo_or_media: bool

    @property
    def kind(self) -> tuple[bool, ...]:
        """Return the part of the rank that all the payloads of a shard must share."""
        return self[:3]


def standing(member: str) -> Standing:
    ending = extension(member)
    field = member[len(stem(member)) + 1 :]
    return Standing(
        ending not in LABEL_EXTENSIONS,
        ending in IMAGE_EXTENSIONS,
        ending not in NOTE_EXTENSIONS,
        not is_annotation(field),
        "." not in field,
        ending in MEDIA_EXTENSIONS or ending in ("jpg", "jpeg"),
    )


def groups_in_archive(members: Iterable[str]) -> Iterator[Group]:
    """Group as WebDataset does, except that `cat.0.jpg` and `cat.1.jpg` stay two samples."""
    return _groups_by_stem(members, data=(), is_archive=True)


def groups_in_folder(data: Collection[str], others: Iterable[str], apart: bool) -> Iterator[Group]:
    """Group loose files, with each group's payload as its first member.

    Two files of `data` join only if the folder shows that they belong together, and never if
    `apart` is set.
    """
    groups = list(_groups_by_stem([*data, *others], data, is_archive=False))

    def data_fields(group: Group) -> frozenset[str]:
        return frozenset(group.field(name).lower() for name in group.members if name in data)

    frequency = Counter(filter(None, map(data_fields, groups)))
    half = frequency.total() / 2
    for group in groups:
        payloads = [name for name in group.members if name in data]
        rest = [name for name in group.members if name not in data]
        if len(payloads) > 1:
            payloads.sort(key=standing, reverse=True)
            fields = data_fields(group)
            has_plain_field = any("." not in field for field in fields)
            recurs = frequency[fields] >= half and (frequency[fields] > 1 or has_plain_field)
            are_views = bool(rest) and all(_SERIAL.fullmatch(field) for field in fields)
            are_annotations = sum(not is_annotation(field) for field in fields) == 1
            if not apart and (recurs or are_views or are_annotations):
                yield Group(group.key, [*payloads, *rest])
                continue
        yield from _group_for_each(payloads, rest)


def _groups_by_stem(
    members: Iterable[str], data: Collection[str], is_archive: bool
) -> Iterator[Group]:
    """Group files by stem, and split a group whose members are numbered samples of their own."""
    by_stem = defaultdict(list)
    for member in members:
        by_stem[stem(member)].append(member)
    for key, together in by_stem.items():
        serials = {member: _serial(member) for member in together}
        numbers = set(serials.values()) - {""}
        is_id = any(letter.isdigit() for letter in key.rpartition("/")[2])
        # Numbered files that share a caption or a label are the views or frames of one sample.
        share_a_file = any(not serials[member] and member not in data for member in together)
        are_views = is_archive and is_id and all(len(number) < 3 for number in numbers)
        if not numbers or are_views or (share_a_file and (is_id or len(numbers) <= _MOST_VIEWS)):
            yield Group(key, together)
            continue
        by_serial = defaultdict(list)
        for member, serial in serials.items():
            by_serial[f"{key}.{serial}" if serial else key].append(member)
        yield from (Group(*pair) for pair in by_serial.items())


def _serial(name: str) -> str:
    """Return the number or hash after a name's first dot, as the 7 of `cat.7.jpg`, or nothing."""
    found = _SERIAL.fullmatch(name, len(stem(name)) + 1)
    return found[1] if found else ""


def _group_for_each(payloads: list[str], others: list[str]) -> list[Group]:
    """Return a group for each payload, with those of `others` that are named after it."""
    groups = [Group(without_extension(name), [name]) for name in payloads]
    by_key = {group.key: group for group in reversed(groups)}
    for name in others:
        key = name
        while key not in by_key and extension(key):
            key = without_extension(key)
        if key in by_key:
            by_key[key].members.append(name)
        elif len(groups) == 1:
            groups[0].members.append(name)
    return groups


def parse_label(value: object) -> Label | None:
    """Return the class that a stored value names, or None if it names no class."""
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
    if not 0 < len(text) <= _LONGEST_CLASS_NAME or not text.isprintable():
        return None
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text if any(letter.isalpha() for letter in text) else None


def is_plain_label(value: object) -> bool:
    """Return whether the class number says all that the value does, so no field need keep it."""
    label = parse_label(value)
    return value is None or (isinstance(label, int) and label >= -1)


def classes_of(folders: Collection[str]) -> list[int]:
    """Return each folder's class, which is its top folder's place as in torchvision's ImageFolder.

    Outer folders are skipped if one holds everything, or if they are splits such as `train`.
    """
    paths = [folder.split("/") if folder else [] for folder in folders]
    while any(len(path) > 1 for path in paths):
        tops = {path[0] if path else "" for path in paths}
        if len(tops) > 1 and not {top.lower() for top in tops} <= {*_SPLITS, ""}:
            break
        paths = [path[1:] for path in paths]
    classes = sorted({path[0] for path in paths if path})
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[path[0]] if path else -1 for path in paths]
