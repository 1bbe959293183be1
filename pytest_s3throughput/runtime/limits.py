"""The cores and memory that this process may use, cgroups included."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from .threads import usable_cores


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup", "\n"):
        if line.count(":") < 2:  # Some sandboxes leave the file empty.
            continue
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            own = Path(path.lstrip("/"))
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            for group in (own, *own.parents):
                yield top / group


def _read(path: Path, separator: str | None = None) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).strip().split(separator)
    except (OSError, ValueError):  # No path can hold a null byte.
        return []


def _quotas(root: Path) -> Iterator[tuple[float, Path]]:
    """Yield each CPU quota that applies to this process, in cores, with its cgroup."""
    for group in _groups(root, "cpu"):
        quota = _read(group / "cpu.max") or (
            _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and all(word.isdecimal() and int(word) for word in quota):
            yield int(quota[0]) / int(quota[1]), group


def cores(root: Path = Path("/")) -> float:
    return min([float(usable_cores()), *(quota for quota, _ in _quotas(root))])


def quota_group(root: Path = Path("/")) -> Path | None:
    """Return the cgroup whose quota sets `cores`, if one does."""
    binding = [found for found in _quotas(root) if found[0] < usable_cores()]
    return min(binding)[1] if binding else None


def cpu_used(group: Path) -> float | None:
    """Return the CPU seconds that all processes of the cgroup have used."""
    words = _read(group / "cpu.stat")
    if "usage_usec" in words:
        return int(words[words.index("usage_usec") + 1]) / 1e6
    return next((int(value) / 1e9 for value in _read(group / "cpuacct.usage")), None)


def memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _groups(root, "memory"):
        values = _read(group / "memory.max") + _read(group / "memory.limit_in_bytes")
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits)
