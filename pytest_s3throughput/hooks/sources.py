"""Which code is the user's own, what a line of it calls, and where it makes an object."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..runtime.installs import local_installs
from ..runtime.roles import PACKAGE
from . import collector
from .agent import Caller

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/(.*)")
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
"""The fields in which a statement holds other statements."""

End = tuple[int | None, int | None]
"""Where a call ends: its line and column, or on Python 3.10 its line and its place there."""


class SourceFiles:
    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        self._parsed = functools.cache(_parse)
        self._real = functools.cache(os.path.realpath)

    def is_own(self, module: str, file: str) -> bool:
        if module.partition(".")[0] == PACKAGE:
            return False
        if file.startswith("<"):
            return module == "__main__"
        if installed := _INSTALLED.fullmatch(file):
            return installed[2].partition("/")[0] in _built_here(installed[1])
        return not file.startswith(_standard_library())

    def name(self, file: str) -> str:
        """Return the name of a file as a report gives it, which is the same in any checkout."""
        if installed := _INSTALLED.fullmatch(file):
            return installed[2]
        if file.startswith(("<", _standard_library())):
            return file.removeprefix(_standard_library())
        real: str = self._real(file)
        if f"/{PACKAGE}/" in real:
            return real[real.rindex(f"/{PACKAGE}/") + 1 :]
        is_near = os.path.commonpath([real, self._root]) != "/"
        return os.path.relpath(real, self._root) if is_near else file

    def nearest(self, callers: Iterable[Caller]) -> str:
        """Return ' (file:line)' for the innermost of the user's own callers, or else nothing."""
        for caller in callers:
            if self.is_own(caller.module, caller.file):
                return f" ({self.name(caller.file)}:{caller.line})"
        return ""

    def syntax(self, file: str) -> ast.AST:
        return self._parsed(file).tree

    def assignment(self, name: str, start: Caller) -> Caller:
        """Return the first line from `start` on that sets the name, or else the file's first."""
        lines = sorted(
            node.lineno
            for node in ast.walk(self._parsed(start.file).tree)
            if isinstance(node, ast.Name | ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and (node.id if isinstance(node, ast.Name) else node.attr) == name
        )
        later = [line for line in lines if line >= start.line]
        return start._replace(line=min(later or lines, default=start.line))

    def callee(self, file: str, line: int, end: End) -> str | None:
        """Return the dotted name that a line calls, which native code has no frame to tell.

        It holds no argument, since that may be a secret.
        """
        call = self._call_at(file, line, end)
        node = call.func if call else None
        names: list[str] = []
        while isinstance(node, ast.Attribute):
            names.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            names.insert(0, self._parsed(file).imports.get(node.id, node.id))
        return ".".join(names) or None

    def looks_up(self, file: str, line: int, end: End) -> bool:
        """Return whether the call is given a key, as a store's `get` is and a queue's is not."""
        call = self._call_at(file, line, end)
        return bool(call and call.args and ast.unparse(call.args[0]) not in ("True", "block"))

    def _call_at(self, file: str, line: int, end: End) -> ast.Call | None:
        end_line, column = end if end[0] else (line, -1)
        nodes = [*_nodes_on_line(self._parsed(file).tree, end_line or line)]
        for block in (node for node in nodes if isinstance(node, ast.For | ast.With)):
            # On Python 3.11, the step that a block's first line takes ends where its body does.
            if block.lineno == line and (block.end_lineno, block.end_col_offset) == end:
                head = block.iter if isinstance(block, ast.For) else block.items[0].context_expr
                return head if isinstance(head, ast.Call) else None
        calls = {
            (node.end_lineno, node.end_col_offset): node
            for node in nodes
            if isinstance(node, ast.Call)
        }
        if column is None or column >= 0:
            return calls.get(end)
        # The calls of a line run in the order in which they end.
        in_order = [calls[key] for key in sorted(calls) if calls[key].lineno == end_line]
        return in_order[-column - 1] if -column <= len(in_order) else None


class _Module(NamedTuple):
    tree: ast.AST
    imports: dict[str, str]
    """The full name of each name that it imports."""


def _parse(file: str) -> _Module:
    try:
        with tokenize.open(file) as source, collector.paused():
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return _Module(ast.Pass(), {})
    imports = {}
    # This visits only statements, since a walk of every node takes five times as long as parsing.
    statements: list[ast.AST] = [tree]
    for node in statements:
        for block in _BLOCKS:
            statements += getattr(node, block, ())
        if isinstance(node, ast.Import):
            imports.update({alias.asname: alias.name for alias in node.names if alias.asname})
        elif isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    return _Module(tree, imports)


def _nodes_on_line(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the nodes beneath `parent` that span the line."""
    for node in ast.iter_child_nodes(parent):
        first = getattr(node, "decorator_list", None) or [node]
        if getattr(first[0], "lineno", line) <= line <= getattr(node, "end_lineno", line):
            yield node
            yield from _nodes_on_line(node, line)


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + "/"


@functools.cache
def _built_here(site: str) -> frozenset[str]:
    """Return the packages that `pip install .` copied from a folder on this machine."""
    return frozenset(name.partition("/")[0] for _, files in local_installs(site) for name in files)


class Site(NamedTuple):
    """A line of the user's that is running."""

    module: str
    code: CodeType
    line: int

    def place(self, files: SourceFiles) -> str:
        return f"{files.name(self.code.co_filename)}:{self.line}"


def own_site(files: SourceFiles, frame: FrameType | None) -> Site | None:
    """Return the innermost frame of the user's own."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if files.is_own(module, frame.f_code.co_filename):
            return Site(module, frame.f_code, frame.f_lineno or 0)
        frame = frame.f_back
    return None


def intercept(kind: Any, before: Callable[[object, dict[str, Any]], None]) -> Callable[[], None]:
    """Call `before` with each new instance of a class, and its arguments by name to change.

    Return the function that undoes this.
    """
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
