"""This process's peak of memory over a span, which no sampling would catch."""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path

import psutil


def memory_in_use() -> int:
    """After giving back what is free, which the allocator would reuse unseen."""
    with contextlib.suppress(OSError, AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return int(psutil.Process().memory_info().rss)


class Peak:
    def __init__(self) -> None:
        self.before = memory_in_use()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
            self._is_reset = True
        except OSError:
            self._is_reset = False

    def rise(self) -> int:
        """0 where the system does not say."""
        status = Path("/proc/self/status").read_text() if self._is_reset else ""
        found = re.search(r"VmHWM:\s*(\d+)", status)
        return max(0, int(found[1]) * 1024 - self.before) if found else 0
