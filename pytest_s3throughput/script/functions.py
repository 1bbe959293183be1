"""Wraps the function that --loader names, as soon as the script has defined it.

An import hook would miss the main script, and a function that is defined inside another. So the
frame that holds the definition is traced until the name is bound. Nothing is traced before that
file begins to run, or afterwards.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ..results.errors import SettingError
from ..results.units import unknown
from ..runtime.roles import Role

FRAME_ROLE = Role.PASSES_THROUGH

Handler = Callable[["functools.partial[Any]"], Any]
"""A handler gets each call of the function with its arguments, and returns the call's result."""


def split(name: str | None) -> tuple[str, str] | None:
    """Return the file and the function in 'train.py:get_batch', or None for any other name."""
    file, _, function = (name or "").rpartition(":")
    is_function = all(part.isidentifier() for part in function.split("."))
    return (file, function) if file and is_function else None


def find(name: str | None, moved: Callable[[str], str] = str) -> tuple[str, str] | None:
    """Return the real path of the file and the function's name, if `name` is of a function.

    `moved` gives the place of a file in the copy of the tree that is to run.
    """
    parts = split(name)
    if not parts:
        return None
    file, function = parts
    if not os.path.isfile(file):
        raise SettingError(f"the loader {name} names the file {file}, which does not exist")
    words = re.findall(r"\bdef\s+(\w+)", Path(file).read_text(errors="replace"))
    if function.rpartition(".")[2] not in words:
        raise unknown(function, words, f"function in {file}")
    return os.path.realpath(moved(os.path.abspath(file))), function


def wrap_when_defined(file: str, qualified_name: str, handle: Handler) -> None:
    """Have `handle` take each call of a function, once the script has defined that function.

    `file` is a real path. The name may be that of a method, as in 'Reader.next_batch'.
    """
    *outer, name = qualified_name.split(".")

    def defines_it(code: CodeType) -> bool:
        if outer and code.co_name != outer[-1]:
            return False
        return any(
            isinstance(inner, CodeType) and inner.co_name == name for inner in code.co_consts
        )

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "exec" or not isinstance(code := arguments[0], CodeType):
            return
        is_alike = os.path.basename(code.co_filename) == os.path.basename(file)
        is_file = is_alike and os.path.realpath(code.co_filename) == file
        if is_file and (holders := set(filter(defines_it, _nested_codes(code)))):
            _trace(holders, name, handle)

    sys.addaudithook(on_audit_event)


def _nested_codes(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(nested for constant in inner for nested in _nested_codes(constant))]


def _trace(holders: set[CodeType], name: str, handle: Handler) -> None:
    """Follow the frames that run these codes, each until it has bound the name."""
    earlier = sys.gettrace()
    waiting = set(map(id, holders))  # Hashing a code object takes long.

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if id(frame.f_code) in waiting else None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        names = frame.f_locals
        function = names.get(name)
        if not (callable(function) or isinstance(function, classmethod)):
            return on_line
        names[name] = _wrapped(function, handle)
        waiting.discard(id(frame.f_code))
        if not waiting:
            sys.settrace(earlier)
        frame.f_trace = None
        return None

    sys.settrace(on_call)


def _wrapped(function: Any, handle: Handler) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrapped(function.__func__, handle))

    @functools.wraps(function)
    def wrapper(*arguments: object, **options: object) -> Any:
        return handle(functools.partial(function, *arguments, **options))

    return wrapper


def holds_batches(result: object) -> bool:
    """Return whether a function's result is an iterable of batches, and not itself a batch."""
    is_batch = isinstance(result, list | tuple | str | bytes) or any(
        hasattr(type(result), name) for name in ("keys", "shape")
    )
    return hasattr(type(result), "__iter__") and not is_batch
