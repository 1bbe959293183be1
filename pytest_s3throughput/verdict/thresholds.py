"""A result against the thresholds of its marker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .. import units
from ..result import Check, Result


class Threshold(NamedTuple):
    parse: Callable[[object], float]
    show: Callable[[float], str]
    unmeasured: str = ""
    """Why the figure may be None."""
    figure: str | None = None
    is_speed: bool = True


_NO_COUNTS = (
    "it takes whole epochs of s3_dataset, on a local backend or with a client that counts its "
    "requests (boto3, fsspec)"
)
THRESHOLDS = {
    "min_samples_per_second": Threshold(units.parse_number, units.format_number),
    "min_bytes_per_second": Threshold(
        units.parse_byte_rate,
        lambda rate: f"{units.format_size(rate)}/s",
        "read whole epochs of s3_dataset, or pass size=, a function that gives a batch's bytes",
    ),
    "min_gpu_utilization": Threshold(
        units.parse_share,
        units.format_share,
        "no step ran on a GPU or on the emulated accelerator; pass gpu_trainer as the step, "
        "or use max_data_wait",
    ),
    "max_data_wait": Threshold(units.parse_share, units.format_share),
    "max_time_to_first_batch": Threshold(units.parse_seconds, units.format_seconds),
    "max_cpu_utilization": Threshold(
        units.parse_share, units.format_share, "the window was under 0.2 s; use more samples"
    ),
    "max_memory": Threshold(
        units.parse_size, units.format_size, "this system does not report it", "peak_memory", False
    ),
    "max_requests_per_sample": Threshold(
        units.parse_number, units.format_number, _NO_COUNTS, is_speed=False
    ),
    "max_read_amplification": Threshold(
        units.parse_number, units.format_number, _NO_COUNTS, is_speed=False
    ),
}


def check(result: Result, required: Mapping[str, float]) -> list[Check]:
    return [_check(result, name, limit) for name, limit in required.items()]


def _check(result: Result, name: str, limit: float) -> Check:
    threshold = THRESHOLDS[name]
    figure = threshold.figure or name[4:]
    measured: float | None = getattr(result, figure)
    is_floor = name.startswith("min_")
    wanted = f"required {'at least' if is_floor else 'at most'} {threshold.show(limit)} ({name})"
    if threshold.is_speed and result.backend == "moto":
        return Check(name, limit, measured, "not evaluated", f"{name}: moto has no real speed")
    if measured is None:
        message = f"{figure} was not measured, {wanted}: {threshold.unmeasured}"
        return Check(name, limit, None, "failed", message)
    passed = measured >= limit if is_floor else measured <= limit
    shown = threshold.show(measured)
    if not passed and shown == threshold.show(limit):
        shown += f" ({measured:.6g})"
    return Check(
        name, limit, measured, "passed" if passed else "failed", f"{figure} is {shown}, {wanted}"
    )
