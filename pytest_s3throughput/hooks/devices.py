"""Finds the CUDA devices that this process uses, and waits for them.

Every call names its device. The current one need not be the model's and differs from thread to
thread, and most calls on a device that has no context would create one.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import NamedTuple

from .torch_internals import has_cuda_context


class Usage(NamedTuple):
    """What this process has done with a device's memory."""

    allocations: int = 0
    bytes_held: int = 0


def usage_of(device: int) -> Usage:
    try:
        stats = sys.modules["torch"].cuda.memory_stats(device)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return Usage()
    return Usage(
        allocations=stats.get("allocation.all.allocated", 0),
        bytes_held=stats.get("allocated_bytes.all.current", 0),
    )


def devices_in_use() -> dict[int, Usage]:
    """Return the devices on which this process has a context, with the current one first."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return {}
    devices = dict.fromkeys([torch.cuda.current_device(), *range(torch.cuda.device_count())])
    usages = {device: usage_of(device) for device in devices}
    return {
        device: usage
        for device, usage in usages.items()
        if usage.allocations or has_cuda_context(device)
    }


def busiest_device(before: Mapping[int, Usage]) -> int | None:
    """Return the device that has allocated most often since `before`, or else holds the most."""
    now = devices_in_use()

    def activity(device: int) -> tuple[int, int]:
        earlier = before.get(device, Usage())
        return now[device].allocations - earlier.allocations, now[device].bytes_held

    return max(now, key=activity, default=None)


def name_and_uuid(device: int) -> tuple[str, str]:
    """Return the device's name and its UUID, which is empty before torch 2.5."""
    properties = sys.modules["torch"].cuda.get_device_properties(device)
    return str(properties.name), str(getattr(properties, "uuid", ""))


def wait_for_devices() -> None:
    for device in devices_in_use():
        sys.modules["torch"].cuda.synchronize(device)


def wait_for_current_streams() -> None:
    """Wait for the work that a training step would queue behind, and for no side stream."""
    for device in devices_in_use():
        sys.modules["torch"].cuda.current_stream(device).synchronize()
