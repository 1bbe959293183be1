"""The memory that earlier tests left behind, which is in every later test's peak."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..meter.resources import ProcessTree, ProportionalMemory


def memory_in_use(servers: Callable[[], Collection[int]] = tuple) -> int:
    """Of this process and its descendants, as `peak_memory` counts it."""
    tree = ProcessTree(servers)
    exact = ProportionalMemory(tree)
    tree.read(0)
    exact.read(0)
    return sum(size for size, _ in exact.marks.values())
