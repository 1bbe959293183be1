"""How slow the simulator is, and how it misbehaves."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import mmap
import multiprocessing
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import xxhash

from ..results.errors import DataError, SettingError
from ..results.units import format_size, parse_seconds
from ..results.versions import PROFILES as STORED

# The few numbers that all processes of one simulator must agree on.

LINK_DOWN, LINK_UP, TOKENS, REFILLED, DRAWS, ACCOUNTS = range(6)
_FIRST_ACCOUNT = ACCOUNTS + 1
_CELLS = 4096


class SharedNumbers:
    """In memory that survives a fork. Hold `lock` to change them."""

    def __init__(self, across_processes: bool = False) -> None:
        self.cells: Any = memoryview(mmap.mmap(-1, 8 * _CELLS)).cast("d")
        self.lock: contextlib.AbstractContextManager[Any] = (
            multiprocessing.get_context("fork").Lock()
            if across_processes
            else contextlib.nullcontext()
        )

    def add(self, cell: int, amount: int = 1) -> int:
        """Returns the sum."""
        with self.lock:
            self.cells[cell] += amount
            return int(self.cells[cell])

    def take(self, cell: int) -> int:
        """Returns it, and sets it to 0."""
        with self.lock:
            value, self.cells[cell] = self.cells[cell], 0
        return int(value)

    def new_counter(self) -> int:
        """A cell at 0. Only a few are in use at once, so they are used again in turn."""
        cell = _FIRST_ACCOUNT + self.add(ACCOUNTS) % (_CELLS - _FIRST_ACCOUNT)
        self.take(cell)
        return cell


_NORMAL = NormalDist()
_Z_99 = 2.326
_FLOOR = 0.7
"""No reply is faster than this share of the median: real latencies have a floor and a tail."""


@dataclass(frozen=True)
class Profile:
    name: str
    median: float = 0.0
    p99: float = 0.0
    connection_bandwidth: float | None = None
    total_bandwidth: float | None = None
    quantiles: Sequence[float] = ()
    """Of a probed store's time to the first byte, from the least to the most in even steps."""
    burst: float = 0.0
    """The bytes that come with the first, as a connection's window lets them."""
    write_factor: float = 1.0
    """How many times a read's latency it takes to store data."""

    def first_byte(self, share: float) -> float:
        """The time that this share of requests stay under, which is above 0 and below 1.

        By the quantiles, or else a shifted log-normal with the median and 99th percentile.
        """
        if self.quantiles[1:]:
            step, within = divmod(share * (len(self.quantiles) - 1), 1)
            low, high = self.quantiles[int(step) : int(step) + 2]
            return low + within * (high - low)
        if self.p99 <= self.median:
            return self.median
        floor = _FLOOR * self.median
        sigma = math.log((self.p99 - floor) / (self.median - floor)) / _Z_99
        return floor + (self.median - floor) * math.exp(sigma * _NORMAL.inv_cdf(share))

    def limited_to(self, total_bandwidth: float | None) -> Profile:
        if total_bandwidth is None:
            return self
        name = f"{self.name}, {format_size(total_bandwidth)}/s"
        return replace(self, name=name, total_bandwidth=total_bandwidth)


_ONE_CONNECTION = 87.5e6
_NETWORK_CARD = 25e9 / 8
PROFILES = {
    "standard": Profile(
        "standard", 0.028, 0.100, _ONE_CONNECTION, _NETWORK_CARD, write_factor=200 / 28
    ),
    # No tail or bandwidth is published for Express: it takes Standard's, the tail to scale.
    "express": Profile("express", 0.006, 0.006 * 100 / 28, _ONE_CONNECTION, _NETWORK_CARD),
    "none": Profile("none"),
}


def parse_built_in(value: object) -> Profile:
    text = str(value).strip().lower()
    if text in PROFILES:
        return PROFILES[text]
    try:
        seconds = parse_seconds(text)
    except SettingError:
        seconds = None
    if seconds is None or (seconds and not text[-1].isalpha()):
        raise SettingError(
            f"{value!r} is not a latency; write {', '.join(PROFILES)}, a time such as 40ms, "
            "or a file from s3throughput probe"
        )
    return Profile(f"{seconds * 1000:g}ms", seconds, seconds, _ONE_CONNECTION, _NETWORK_CARD)


@dataclass(frozen=True)
class Faults:
    """The first five are shares of requests."""

    slow_down: float = 0.0
    errors: float = 0.0
    resets: float = 0.0
    truncations: float = 0.0
    stalls: float = 0.0
    stall_seconds: float = 5.0
    request_limit: float | None = None
    spike_latency: float = 0.0
    spike_start: float = 1.0
    spike_seconds: float = 2.0
    seed: int = 0

    def __post_init__(self) -> None:
        if sum(getattr(self, name) for name in _AT_RANDOM) > 1:
            raise SettingError("the shares of faulty requests add up to more than 100%")


_AT_RANDOM = ("slow_down", "errors", "resets", "truncations", "stalls")


class FaultModel:
    """Decides each request's delay and fault."""

    def __init__(
        self,
        profile: Profile,
        faults: Faults,
        now: float,
        round_number: int = 0,
        shared: SharedNumbers | None = None,
    ) -> None:
        """Those that have `shared` in common are one model, which one of them must `reset`."""
        self.profile, self.faults, self._began = profile, faults, now
        # Rounds draw differently, or their spread would hide the tail's effect.
        self._seed = f"{faults.seed} {round_number} %d".encode()
        self._shared = shared or SharedNumbers()
        if not shared:
            self.reset()

    def reset(self) -> None:
        cells = self._shared.cells
        with self._shared.lock:
            cells[LINK_DOWN] = cells[LINK_UP] = cells[REFILLED] = self._began
            cells[TOKENS], cells[DRAWS] = self.faults.request_limit or 0.0, 0

    def _next_shares(self) -> tuple[float, float]:
        """Hashed from the request's number, so that it draws the same in any process."""
        bits = xxhash.xxh3_64_intdigest(self._seed % self._shared.add(DRAWS))
        first, second = divmod(bits, 2**32)
        return (first + 0.5) / 2**32, (second + 0.5) / 2**32

    def draw(self, now: float, stores: bool = False) -> tuple[float, str | None]:
        faults = self.faults
        share, luck = self._next_shares()
        delay = self.profile.first_byte(share)
        delay *= self.profile.write_factor if stores else 1
        if faults.request_limit and not self._take_token(now, faults.request_limit):
            return delay, "slow_down"
        for name in _AT_RANDOM:
            luck -= getattr(faults, name)
            if luck < 0:
                return delay + (faults.stall_seconds if name == "stalls" else 0), name
        into_spike = now - self._began - faults.spike_start
        if faults.spike_latency and 0 <= into_spike < faults.spike_seconds:
            return delay + faults.spike_latency, "spikes"
        return delay, None

    def _take_token(self, now: float, limit: float) -> bool:
        cells = self._shared.cells
        with self._shared.lock:
            elapsed = max(0.0, now - cells[REFILLED])
            tokens: float = min(max(limit, 1), cells[TOKENS] + elapsed * limit)
            cells[TOKENS] = tokens - (tokens >= 1)
            cells[REFILLED] += elapsed
        return tokens >= 1

    def arrival(
        self, size: int, start: float, now: float, sent: int = 0, up: bool = False
    ) -> float:
        """When `size` bytes that leave at `start` have crossed the connection and the link.

        `sent` are those of the same reply before them.
        """
        paced = max(0, size - max(0, self.profile.burst - sent))
        done = start + paced / (self.profile.connection_bandwidth or math.inf)
        if bandwidth := self.profile.total_bandwidth:
            cells, side = self._shared.cells, LINK_UP if up else LINK_DOWN
            with self._shared.lock:
                cells[side] = free = max(cells[side], now) + size / bandwidth
            done = max(done, free)
        return done


# A real store's profile, as `s3throughput probe` writes it. It holds only numbers and a name.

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
