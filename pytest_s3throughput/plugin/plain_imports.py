"""Keeps pytest from rewriting the asserts in our own modules.

pytest rewrites every module of a plugin's package, and ignores the bytecode that pip has made. That
takes over a second in each pytest that measures, on any new CI runner and in every base revision.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        has_tests = name.startswith(f"{_PACKAGE}.study.")
        if name.startswith(f"{_PACKAGE}.") and not has_tests:
            return PathFinder.find_spec(name, path, target)
        return None


def install() -> None:
    """Go before pytest's import hook, which is in place by the time that it loads a plugin."""
    sys.meta_path.insert(0, _Finder)
