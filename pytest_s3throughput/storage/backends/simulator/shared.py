"""The few numbers that all processes of one simulator must agree on."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
from typing import Any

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
