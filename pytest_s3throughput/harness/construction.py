"""Sees where a user's code makes a DataLoader, and can change what it is given."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..workloads.profiling.sources import SourceFiles


class Site(NamedTuple):
    module: str
    code: CodeType
    line: int


def own_site(files: SourceFiles, frame: FrameType | None) -> Site | None:
    """The innermost frame of the user's own."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if files.is_own(module, frame.f_code.co_filename):
            return Site(module, frame.f_code, frame.f_lineno or 0)
        frame = frame.f_back
    return None


def intercept(kind: Any, before: Callable[[object, dict[str, Any]], None]) -> Callable[[], None]:
    """`before` gets each new instance, and its arguments by name to change. Returns the undoing."""
    initialise = kind.__init__
    _, *names = inspect.signature(initialise).parameters

    @functools.wraps(initialise)
    def intercepted(self: object, *arguments: object, **options: object) -> None:
        named = dict(zip(names, arguments, strict=False)) | options
        given = dict(named)
        before(self, named)
        if named.keys() == given.keys() and all(named[key] is given[key] for key in given):
            initialise(self, *arguments, **options)
        else:
            initialise(self, **named)

    kind.__init__ = intercepted
    return functools.partial(setattr, kind, "__init__", initialise)
