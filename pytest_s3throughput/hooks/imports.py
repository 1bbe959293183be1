"""Patches a library once it is imported, without importing it, and intercepts its calls.

This runs in Pythons that have none of our dependencies, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..runtime.roles import Role

FRAME_ROLE = Role.PASSES_THROUGH

Patch = Callable[[ModuleType], None]
Before = Callable[[list[Any], dict[str, Any]], object]
"""Gets a call's positional and keyword arguments before it is made, and may change them."""

# This is global, as the import system is.
_waiting: dict[str, list[Patch]] = {}


def before_calls(owner: object, name: str, before: Before) -> None:
    """Patch a module's function or a class's method, so that `before` sees each call first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*given: Any, **options: Any) -> Any:
        arguments = list(given)
        before(arguments, options)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch` with the module now, or as soon as it has been imported."""
    if module := sys.modules.get(name):
        _apply(patch, module)
        return
    _waiting.setdefault(name, []).append(patch)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _apply(patch: Patch, module: ModuleType) -> None:
    # A library that changes what we patch costs us the observation, and the user nothing.
    with contextlib.suppress(AttributeError):
        patch(module)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _waiting.pop(module.__spec__.name, []):
            _apply(patch, module)


_FINDER = _Finder()
