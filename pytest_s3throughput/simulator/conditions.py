"""How slow the simulator is, and how it misbehaves: profiles, their files, and faults."""

from __future__ import annotations

import contextlib
import ctypes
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

_NORMAL = NormalDist()
_Z_OF_P99 = 2.326
"""The 99th percentile of the standard normal distribution."""
_FLOOR_SHARE = 0.7
"""No reply is faster than this share of the median, since real latencies have a floor."""


@dataclass(frozen=True)
class Profile:
    """A store's time to the first byte, in seconds, and its bandwidths, in bytes a second."""

    name: str
    median: float = 0.0
    p99: float = 0.0
    connection_bandwidth: float | None = None
    total_bandwidth: float | None = None
    quantiles: Sequence[float] = ()
    """A probed store's times to the first byte, from the least to the most in even steps."""
    burst: float = 0.0
    """The bytes that arrive together with the first one, since they fit in the TCP window."""
    write_factor: float = 1.0
    """How many times a read's latency it takes to store data."""

    def first_byte(self, share: float) -> float:
        """Return the latency that this share of requests stay under, for 0 < share < 1.

        It follows the quantiles, or else a shifted log-normal with the median and the p99.
        """
        if len(self.quantiles) > 1:
            step, fraction = divmod(share * (len(self.quantiles) - 1), 1)
            low, high = self.quantiles[int(step) : int(step) + 2]
            return low + fraction * (high - low)
        if self.p99 <= self.median:
            return self.median
        floor = _FLOOR_SHARE * self.median
        sigma = math.log((self.p99 - floor) / (self.median - floor)) / _Z_OF_P99
        return floor + (self.median - floor) * math.exp(sigma * _NORMAL.inv_cdf(share))

    def limited_to(self, total_bandwidth: float | None) -> Profile:
        if total_bandwidth is None:
            return self
        name = f"{self.name}, {format_size(total_bandwidth)}/s"
        return replace(self, name=name, total_bandwidth=total_bandwidth)


_ONE_CONNECTION = 87.5e6
"""The S3 user guide gives 85 to 90 MB/s."""
_NETWORK_CARD = 25e9 / 8
"""We assume an instance with 25 Gbit/s."""
# The medians are from Mountpoint's published latency runs. Standard's tail, and its 200 ms for a
# write, are from sirupsen/napkin-math.
PROFILES = {
    "standard": Profile(
        "standard", 0.028, 0.100, _ONE_CONNECTION, _NETWORK_CARD, write_factor=200 / 28
    ),
    # No tail or bandwidth is published for Express, so it takes Standard's, the tail to scale.
    "express": Profile("express", 0.006, 0.006 * 100 / 28, _ONE_CONNECTION, _NETWORK_CARD),
    "none": Profile("none"),
}


def parse_profile(value: object) -> Profile:
    """Parse the name of a built-in profile, a time such as 40ms, or the path of a probe's file."""
    text = str(value).strip()
    profile = PROFILES.get(text.lower()) or _fixed_latency(text.lower())
    if profile:
        return profile
    path = Path(text).expanduser()
    if "/" in text or text.endswith(".json") or path.is_file():
        return _read_profile(path)
    raise SettingError(
        f"{value!r} is not a latency; write {', '.join(PROFILES)}, a time such as 40ms, "
        "or a file from s3throughput probe"
    )


def _fixed_latency(text: str) -> Profile | None:
    try:
        seconds = parse_seconds(text)
    except SettingError:
        return None
    if seconds and not text[-1].isalpha():  # A bare 40 more likely means 40 ms than 40 s.
        return None
    return Profile(f"{seconds * 1000:g}ms", seconds, seconds, _ONE_CONNECTION, _NETWORK_CARD)


# The file that `s3throughput probe` writes holds only numbers and a name.

_FORMAT = "s3throughput-profile"
_MAX_FILE_BYTES = 1 << 20
"""A profile takes 2 KB. The limit protects against a path that names some huge file."""
_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)


def dumps(
    name: str,
    quantiles: Sequence[float],
    connection_bandwidth: float | None,
    total_bandwidth: float | None,
    burst: float = 0,
) -> str:
    """Return the text of a profile's file."""
    stored = {
        "format": _FORMAT,
        "version": STORED.version,
        "name": "-".join(_NAME.findall(name))[:40] or "store",
        "connection_bytes_per_second": _rounded(connection_bandwidth),
        "total_bytes_per_second": _rounded(total_bandwidth),
        "burst_bytes": round(burst),
        "first_byte_seconds": [round(seconds, 5) for seconds in quantiles],
    }
    return json.dumps(stored, indent=1) + "\n"


def _rounded(bandwidth: float | None) -> int | None:
    return None if bandwidth is None else round(bandwidth)


def _read_profile(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            return _profile_of(json.loads(file.read(_MAX_FILE_BYTES)), str(path))
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is no profile from s3throughput probe: {error}") from None
    except DataError as error:
        raise SettingError(str(error)) from None


def _profile_of(stored: Any, origin: str) -> Profile:
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    stored = STORED.read(stored, origin)
    name = stored.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError("its name must be up to 40 letters, digits, dots or dashes")
    times = stored.get("first_byte_seconds")
    are_times = isinstance(times, list) and all(_is_number(value, 0, 3600) for value in times)
    if not (times and are_times and times == sorted(times)):
        raise ValueError("first_byte_seconds must be a list of times that never fall")
    connection = _bandwidth_in(stored, "connection_bytes_per_second")
    total = _bandwidth_in(stored, "total_bytes_per_second")
    burst = stored.get("burst_bytes", 0)
    if not _is_number(burst, 0, 1e9):
        raise ValueError("burst_bytes must be a number from 0 on")
    quantiles = tuple(map(float, times))
    # Baselines match on the name, so another measurement must not pass for this one.
    figures = repr((quantiles, [connection, total], float(burst)))
    digest = hashlib.sha256(figures.encode()).hexdigest()[:8]
    steps = len(quantiles) - 1
    return Profile(
        name=f"probed {name} {digest}",
        median=quantiles[math.ceil(0.5 * steps)],
        p99=quantiles[math.ceil(0.99 * steps)],
        connection_bandwidth=connection,
        total_bandwidth=total or _NETWORK_CARD,
        quantiles=quantiles,
        burst=burst,
    )


def _bandwidth_in(stored: dict[str, Any], field: str) -> float | None:
    bandwidth = stored.get(field, 0)  # The field may be null, but not missing.
    if bandwidth is None:
        return None
    if not _is_number(bandwidth, 1, 1e15):
        raise ValueError(f"{field} must be a number above 0, or null")
    return float(bandwidth)


def _is_number(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


_RANDOM_FAULTS = ("slow_down", "errors", "resets", "truncations", "stalls")


@dataclass(frozen=True)
class Faults:
    """The arguments of the `s3_faults` marker. The first five are shares of all requests."""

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
        if sum(getattr(self, name) for name in _RANDOM_FAULTS) > 1:
            raise SettingError("the shares of faulty requests add up to more than 100%")


class SharedNumbers(ctypes.Structure):
    """The few numbers that all processes of a simulator agree on. Hold `lock` to change them."""

    _fields_ = (
        ("downlink_free_at", ctypes.c_double),
        ("uplink_free_at", ctypes.c_double),
        ("tokens", ctypes.c_double),
        ("tokens_refilled_at", ctypes.c_double),
        ("draws", ctypes.c_int64),
        ("changes", ctypes.c_int64),  # To a scratch bucket. One test at a time writes to one.
    )
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    @classmethod
    def across_forks(cls) -> SharedNumbers:
        """Return numbers that the processes which are forked from this one will share."""
        numbers = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        numbers.lock = multiprocessing.get_context("fork").Lock()
        return numbers


class FaultModel:
    """Decides each request's latency and fault, and when its bytes arrive."""

    def __init__(
        self,
        profile: Profile,
        faults: Faults,
        now: float,
        round_number: int = 0,
        shared: SharedNumbers | None = None,
    ) -> None:
        """Start the link and the sequence of faults anew. Models with one `shared` act as one."""
        self._profile = profile
        self._faults = faults
        self._began = now
        # Each round draws differently, or the spread of rounds would hide the tail's effect.
        self._seed_template = f"{faults.seed} {round_number} %d".encode()
        self._shared = shared or SharedNumbers()
        with self._shared.lock:
            self._shared.downlink_free_at = now
            self._shared.uplink_free_at = now
            self._shared.tokens = faults.request_limit or 0.0
            self._shared.tokens_refilled_at = now
            self._shared.draws = 0

    def draw(self, now: float, stores_data: bool = False) -> tuple[float, str | None]:
        """Return the next request's latency, and the name of its fault if it meets one."""
        faults = self._faults
        latency_share, fault_share = self._next_shares()
        latency = self._profile.first_byte(latency_share)
        if stores_data:
            latency *= self._profile.write_factor
        if faults.request_limit and not self._take_token(now, faults.request_limit):
            return latency, "slow_down"
        for name in _RANDOM_FAULTS:
            fault_share -= getattr(faults, name)
            if fault_share < 0:
                if name == "stalls":
                    latency += faults.stall_seconds
                return latency, name
        seconds_into_spike = now - self._began - faults.spike_start
        if faults.spike_latency and 0 <= seconds_into_spike < faults.spike_seconds:
            return latency + faults.spike_latency, "spikes"
        return latency, None

    def _next_shares(self) -> tuple[float, float]:
        """Return two uniform numbers between 0 and 1.

        They are a hash of the request's number, so it draws the same in whichever process.
        """
        with self._shared.lock:
            self._shared.draws += 1
            seed = self._seed_template % self._shared.draws
        bits = xxhash.xxh3_64_intdigest(seed)
        high, low = divmod(bits, 2**32)
        return (high + 0.5) / 2**32, (low + 0.5) / 2**32

    def _take_token(self, now: float, per_second: float) -> bool:
        """Return whether a token bucket, which holds a second's requests, admits another."""
        shared = self._shared
        with shared.lock:
            elapsed = max(0.0, now - shared.tokens_refilled_at)
            tokens: float = min(max(per_second, 1), shared.tokens + elapsed * per_second)
            is_admitted = tokens >= 1
            shared.tokens = tokens - 1 if is_admitted else tokens
            shared.tokens_refilled_at += elapsed
        return is_admitted

    def arrival(
        self, size: int, start: float, now: float, sent: int = 0, up: bool = False
    ) -> float:
        """Return when `size` bytes that leave at `start` have crossed the connection and the link.

        `sent` bytes of the same body went before them. `up` is the direction of an upload.
        """
        profile = self._profile
        burst_left = max(0, profile.burst - sent)
        arrives = start + max(0, size - burst_left) / (profile.connection_bandwidth or math.inf)
        if not profile.total_bandwidth:
            return arrives
        link = "uplink_free_at" if up else "downlink_free_at"
        with self._shared.lock:
            free_at: float = max(getattr(self._shared, link), now) + size / profile.total_bandwidth
            setattr(self._shared, link, free_at)
        return max(arrives, free_at)
