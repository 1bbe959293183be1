"""Sizes, times, shares and lists as people type them, and as we print them."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from .errors import SettingError

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*([a-zµ%/]*)\s*", re.I)
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_LONGEST_RANGE = 10_000
_TIME_UNITS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "min": 60.0, "h": 3600.0}


def _split(value: object) -> tuple[Decimal, str] | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, int | float):
        return (Decimal(str(value)), "") if math.isfinite(value) and value >= 0 else None
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    return (Decimal(match[1].replace("_", "")), match[2].lower()) if match else None


def parse_size(value: object) -> int:
    """Bytes. MB is 10^6 and MiB is 2^20, in any case."""
    parts = _split(value)
    if parts and (unit := _SIZE_UNITS.get(parts[1])) and (size := int(parts[0] * unit)) > 0:
        return size
    raise SettingError(f"{value!r} is not a size; write bytes, or text such as '64MB' or '1 GiB'")


def parse_byte_rate(value: object) -> int:
    return parse_size(value.strip().removesuffix("/s") if isinstance(value, str) else value)


def parse_seconds(value: object) -> float:
    parts = _split(value)
    if parts and parts[1] in _TIME_UNITS:
        return float(parts[0]) * _TIME_UNITS[parts[1]]
    raise SettingError(f"{value!r} is not a time; write seconds, or text such as '40ms' or '2min'")


def parse_duration(value: object) -> float:
    seconds = parse_seconds(value)
    if seconds == 0:
        raise SettingError("the time must be above 0")
    return seconds


def parse_share(value: object) -> float:
    parts = _split(value)
    if parts and parts[1] in ("", "%"):
        share = float(parts[0] / 100 if parts[1] else parts[0])
        if share <= 1:
            return share
        if not parts[1] and share <= 100:
            raise SettingError(
                f"{value!r} is not a fraction from 0 to 1; write {share / 100:g} or '{share:g}%'"
            )
    raise SettingError(f"{value!r} is not a share; write a fraction such as 0.9, or '90%'")


def parse_number(value: object) -> float:
    parts = _split(value)
    if parts and not parts[1]:
        return float(parts[0])
    raise SettingError(f"{value!r} is not a number of 0 or more")


def parse_rate(value: object) -> float:
    rate = parse_number(value)
    if rate == 0:
        raise SettingError("the rate must be above 0")
    return rate


def parse_count(value: object, minimum: int = 1, maximum: int | None = None) -> int:
    parts = _split(value)
    if not parts or parts[1] or parts[0] != int(parts[0]) or parts[0] < minimum:
        raise SettingError(f"{value!r} is not a whole number of {minimum} or more")
    if maximum is not None and parts[0] > maximum:
        raise SettingError(f"{value!r} is above the limit of {maximum:,}")
    return int(parts[0])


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
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return SettingError(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}")


def split_list(value: object) -> list[object]:
    """Items separated by commas or white space. '64 MiB' stays one item."""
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
    """The shortest exact spelling, so that equal sizes get equal test IDs."""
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
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
