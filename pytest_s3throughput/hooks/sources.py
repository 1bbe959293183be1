"""Which code is the user's own, how its files are named, and what a line of it calls."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import os
import re
import sysconfig
import tokenize
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..runtime.roles import PACKAGE
from .agent import Caller

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/(.*)")


class SourceFiles:
    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        self._parsed = functools.cache(_parse)

    def is_own(self, module: str, file: str) -> bool:
        if module.partition(".")[0] == PACKAGE:
            return False
        if file.startswith("<"):
            return module == "__main__"
        if installed := _INSTALLED.fullmatch(file):
            return installed[2].partition("/")[0] in _built_here(installed[1])
        return not file.startswith(_standard_library())

    def name(self, file: str) -> str:
        """The same in any checkout."""
        if installed := _INSTALLED.fullmatch(file):
            return installed[2]
        if file.startswith(("<", _standard_library())):
            return file.removeprefix(_standard_library())
        real = os.path.realpath(file)
        if (at := real.rfind(f"/{PACKAGE}/")) >= 0:
            return real[at + 1 :]
        is_near = os.path.commonpath([real, self._root]) != "/"
        return os.path.relpath(real, self._root) if is_near else file

    def nearest(self, callers: Iterable[Caller]) -> str:
        """' (file:line)' of the innermost of the user's own; empty if there is none."""
        own = (one for one in callers if self.is_own(one.module, one.file))
        return next((f" ({self.name(one.file)}:{one.line})" for one in own), "")

    def assignment(self, name: str, start: Caller) -> Caller:
        """The first line from `start` on that sets the name, or else the file's first."""
        tree = self._parsed(start.file)[0]
        lines = sorted(
            node.lineno
            for node in ast.walk(tree)
            if isinstance(node, ast.Name | ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and (node.id if isinstance(node, ast.Name) else node.attr) == name
        )
        later = [line for line in lines if line >= start.line]
        return start._replace(line=[*later, *lines, start.line][0])

    def callee(self, file: str, line: int, end: tuple[int | None, int | None]) -> str | None:
        """Only names, since an argument may be a secret. Native code has no frame to name it."""
        call, imports = self._call(file, line, end), self._parsed(file)[2]
        node = call.func if call else None
        names: list[str] = []
        while isinstance(node, ast.Attribute):
            names, node = [node.attr, *names], node.value
        if isinstance(node, ast.Name):
            names.insert(0, imports.get(node.id, node.id))
        return ".".join(names) or None

    def looks_up(self, file: str, line: int, end: tuple[int | None, int | None]) -> bool:
        """Whether the call is given a key, as a store's `get` is and a queue's is not."""
        call = self._call(file, line, end)
        return bool(call and call.args and ast.unparse(call.args[0]) not in ("True", "block"))

    def _call(self, file: str, line: int, end: tuple[int | None, int | None]) -> ast.Call | None:
        return self._parsed(file)[1].get(end if end[0] else (line, -1))


_Calls = dict[tuple[int | None, int | None], ast.Call]
"""By the line and column of their end, and by their line and place in it: -1, -2 and so on."""


def _parse(file: str) -> tuple[ast.AST, _Calls, dict[str, str]]:
    tree: ast.AST = ast.Pass()
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as source:
        tree = ast.parse(source.read())
    calls: _Calls = {}
    imports: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls[node.end_lineno, node.end_col_offset] = node
        elif isinstance(node, ast.Import):
            imports |= {one.asname: one.name for one in node.names if one.asname}
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
    places: Counter[int] = Counter()
    for _, call in sorted(calls.items(), key=lambda pair: pair[0]):  # the order in which they run
        places[call.lineno] -= 1
        calls[call.lineno, places[call.lineno]] = call
    return tree, calls, imports


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + "/"


@functools.cache
def _built_here(site: str) -> frozenset[str]:
    """The packages that `pip install .` copied from a folder on this machine."""
    names = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            about = json.loads(origin.read_bytes())
            if "dir_info" in about and os.path.isdir(unquote(urlsplit(about["url"]).path)):
                lines = origin.with_name("RECORD").read_text().splitlines()
                names |= {re.split("[/,]", line)[0] for line in lines}
    return frozenset(names)


# Sees where a user's code makes a DataLoader, and can change what it is given.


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
