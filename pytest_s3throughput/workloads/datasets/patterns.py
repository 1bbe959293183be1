"""Brace patterns, such as `shard-{000..127}.tar`, counted before they are expanded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from braceexpand import braceexpand

from ...model.errors import DataError, SettingError
from ...storage.backends.stores import Store, Stored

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
