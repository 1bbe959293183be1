"""Sizes, times, shares and lists as people type them, and as we print them."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from .errors import SettingError

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*([a-zµ%/]*)\s*", re.I)
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_LONGEST_RANGE = 10_000
"""A longer range is a mistake, and would exhaust the memory as a list of tests."""
_TIME_UNITS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "min": 60.0, "h": 3600.0}


class _Quantity(NamedTuple):
    number: Decimal
    unit: str


def _split(value: object) -> _Quantity | None:
    """Return the number and its unit in lower case, or None if this is no quantity of 0 or more."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int | float):
        return _Quantity(Decimal(str(value)), "") if math.isfinite(value) and value >= 0 else None
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    return _Quantity(Decimal(match[1].replace("_", "")), match[2].lower()) if match else None


def parse_size(value: object) -> int:
    """Return a size in bytes. MB is 10^6 and MiB is 2^20, in upper or lower case."""
    quantity = _split(value)
    if quantity and quantity.unit in _SIZE_UNITS:
        size = int(quantity.number * _SIZE_UNITS[quantity.unit])
        if size > 0:
            return size
    raise SettingError(f"{value!r} is not a size; write bytes, or text such as '64MB' or '1 GiB'")


def parse_byte_rate(value: object) -> int:
    return parse_size(value.strip().removesuffix("/s") if isinstance(value, str) else value)


def parse_seconds(value: object) -> float:
    quantity = _split(value)
    if quantity and quantity.unit in _TIME_UNITS:
        return float(quantity.number) * _TIME_UNITS[quantity.unit]
    raise SettingError(f"{value!r} is not a time; write seconds, or text such as '40ms' or '2min'")


def parse_duration(value: object) -> float:
    seconds = parse_seconds(value)
    if seconds == 0:
        raise SettingError("the time must be above 0")
    return seconds


def parse_share(value: object) -> float:
    quantity = _split(value)
    if quantity and quantity.unit in ("", "%"):
        share = float(quantity.number / 100 if quantity.unit else quantity.number)
        if share <= 1:
            return share
        if not quantity.unit and share <= 100:
            raise SettingError(
                f"{value!r} is not a fraction from 0 to 1; write {share / 100:g} or '{share:g}%'"
            )
    raise SettingError(f"{value!r} is not a share; write a fraction such as 0.9, or '90%'")


def parse_number(value: object) -> float:
    quantity = _split(value)
    if quantity and not quantity.unit:
        return float(quantity.number)
    raise SettingError(f"{value!r} is not a number of 0 or more")


def parse_rate(value: object) -> float:
    rate = parse_number(value)
    if rate == 0:
        raise SettingError("the rate must be above 0")
    return rate


def parse_count(value: object, minimum: int = 1, maximum: int | None = None) -> int:
    quantity = _split(value)
    is_whole = quantity and not quantity.unit and quantity.number == int(quantity.number)
    if not (quantity and is_whole) or quantity.number < minimum:
        raise SettingError(f"{value!r} is not a whole number of {minimum} or more")
    if maximum is not None and quantity.number > maximum:
        raise SettingError(f"{value!r} is above the limit of {maximum:,}")
    return int(quantity.number)


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise SettingError(f"{value!r} is neither true nor false")
    return text in ("1", "true", "yes", "on")


def parse_choice(value: object, choices: Iterable[str], what: str) -> str:
    known = list(choices)
    text = str(value).strip()
    for choice in known:
        if choice.lower() == text.lower():
            return choice
    raise unknown(text, known, what)


def unknown(name: str, known: Iterable[str], what: str) -> SettingError:
    """Return the error for a name that is not among the known ones, with the likeliest of them."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return SettingError(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}")


def split_list(value: object) -> list[object]:
    """Split items that are separated by commas or white space. '64 MiB' stays one item."""
    if isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise SettingError(f"{value!r} has more than {_LONGEST_RANGE:,} values")
    if isinstance(value, list | tuple | range):
        return [item for part in value for item in split_list(part)]
    if not isinstance(value, str):
        return [value]
    joined = re.sub(r"(?i)(?<=\d)[^\S\n]+(?=(?:[kmgt]i?b?|b)\b)", "", value)
    items = (item.strip("'\"") for item in re.split(r"[\s,;\[\]]+", joined))
    return [item for item in items if item]


def size_label(size: int) -> str:
    """Return the shortest exact spelling, so that equal sizes get equal test IDs."""
    units = ("B", "KB", "MB", "GB", "TB", "KiB", "MiB", "GiB", "TiB")
    exact = [unit for unit in units if size % _SIZE_UNITS[unit.lower()] == 0]
    unit = max(exact, key=lambda unit: _SIZE_UNITS[unit.lower()])
    return f"{size // _SIZE_UNITS[unit.lower()]}{unit}"


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def format_share(share: float) -> str:
    return f"{share:.1%}"


def format_number(number: float) -> str:
    if abs(number) >= 1000:
        return f"{number:,.0f}"
    return f"{number:.1f}" if abs(number) >= 10 else f"{number:.3g}"


def plural(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}"


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Align the rows' cells to the right, except in the columns whose numbers `left` has."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
