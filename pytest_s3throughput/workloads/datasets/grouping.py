"""Which files make one sample: `0.jpg` with `0.txt` and `0.seg.png`, but not `cat.0.jpg` with
`cat.1.jpg`.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from . import names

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
    extension, field = names.extension(member), member[len(stem(member)) + 1 :]
    return (
        extension not in names.LABEL_EXTENSIONS,
        extension in names.IMAGE_EXTENSIONS,
        extension not in names.NOTE_EXTENSIONS,
        not names.is_annotation(field),
        "." not in field,
        extension in names.MEDIA_EXTENSIONS or extension in ("jpg", "jpeg"),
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
            if recurs or are_views or sum(not names.is_annotation(f) for f in found) == 1:
                yield Group(group.key, [*own, *rest])
                continue
        yield from _one_each(own, rest)


def _one_each(data: list[str], others: list[str]) -> Iterator[Group]:
    groups = [Group(names.without_extension(name), [name]) for name in data]
    by_key = {group.key: group for group in groups[::-1]}
    for name in others:
        key = name
        while key not in by_key and names.extension(key):
            key = names.without_extension(key)
        if owner := by_key.get(key) or (groups[0] if len(groups) == 1 else None):
            owner.members.append(name)
    return iter(groups)
