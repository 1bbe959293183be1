"""A real store's profile, as `s3throughput probe` writes it. It holds only numbers and a name."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....model.errors import DataError, SettingError
from ....model.versions import PROFILES as STORED
from .conditions import PROFILES, Profile, parse_built_in

_FORMAT = "s3throughput-profile"
_LARGEST_FILE = 1 << 20
_NAME = re.compile(r"[\w.-]{1,40}", re.A)


def dumps(
    name: str, quantiles: Sequence[float], one: float | None, total: float | None, burst: float = 0
) -> str:
    stored = {
        "format": _FORMAT,
        "version": STORED.version,
        "name": "-".join(_NAME.findall(name))[:40] or "store",
        "connection_bytes_per_second": one and round(one),
        "total_bytes_per_second": total and round(total),
        "burst_bytes": round(burst),
        "first_byte_seconds": [round(value, 5) for value in quantiles],
    }
    return json.dumps(stored, indent=1) + "\n"


def parse_profile(value: object) -> Profile:
    """A built-in one, a time, or a file."""
    try:
        return parse_built_in(value)
    except SettingError:
        path = Path(text := str(value).strip()).expanduser()
        if not ("/" in text or text.endswith(".json") or (text and path.is_file())):
            raise
    try:
        with path.open("rb") as file:
            return _profile_of(json.loads(file.read(_LARGEST_FILE)), str(path))
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is no profile from s3throughput probe: {error}") from None
    except DataError as error:
        raise SettingError(str(error)) from None


def _is_number(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _profile_of(stored: Any, origin: str) -> Profile:
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    stored = STORED.read(stored, origin)
    name, times = stored.get("name"), stored.get("first_byte_seconds")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError("its name must be up to 40 letters, digits, dots or dashes")
    are_times = isinstance(times, list) and all(_is_number(one, 0, 3600) for one in times)
    if not (times and are_times and times == sorted(times)):
        raise ValueError("first_byte_seconds must be a list of times that never fall")
    speeds = []
    for field in ("connection_bytes_per_second", "total_bytes_per_second"):
        if (speed := stored.get(field, 0)) is not None and not _is_number(speed, 1, 1e15):
            raise ValueError(f"{field} must be a number above 0, or null")
        speeds.append(speed and float(speed))
    if not _is_number(burst := stored.get("burst_bytes", 0), 0, 1e9):
        raise ValueError("burst_bytes must be a number from 0 on")
    quantiles = tuple(map(float, times))
    # Baselines match on the name, so another measurement must not pass for this one.
    digest = hashlib.sha256(repr((quantiles, speeds, float(burst))).encode()).hexdigest()[:8]
    median, p99 = (quantiles[math.ceil(share * (len(times) - 1))] for share in (0.5, 0.99))
    one, total = speeds[0], speeds[1] or PROFILES["standard"].total_bandwidth
    return Profile(f"probed {name} {digest}", median, p99, one, total, quantiles, burst)
