"""Which of the base's tests each of today's descends from, across renames and moves.

A test may hold data code of its own, such as the number of workers. So the base runs its own
version of a test wherever it has one, under whatever name.
"""

from __future__ import annotations

import ast
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .checkout import Revision

_MEASURES = re.compile(r"throughput|s3_dataset|s3_checkpoint|(?<![a-z])meter\b|\.watch\(")
_LEAST_SIMILARITY = 0.6
"""This is difflib's own rule of thumb for a close match."""
_TEST = re.compile(r"def (test|bench)")
"""A file without this is not worth parsing."""


class Place(NamedTuple):
    path: Path
    name: str
    """The node ID after the file, without parameters."""


class Lineage:
    """Reads the tests in the files that differ between the revision and the working tree."""

    def __init__(self, revision: Revision) -> None:
        self.revision = revision
        self._old: dict[Place, str] = {}
        self._new: dict[Place, str] = {}
        for name in revision.changes:
            path = revision.root / name
            if path.suffix == ".py":
                before = os.fsdecode(revision.read(Path(name)))
                after = os.fsdecode(path.read_bytes()) if path.is_file() else ""
                self._old.update(_measuring_tests(path, before))
                self._new.update(_measuring_tests(path, after))
        self.former: dict[Place, Place] = self._matched()
        """The base's place for each test that was renamed or moved."""

    def _matched(self) -> dict[Place, Place]:
        """Pair the tests that appeared with those that vanished, the most alike first."""
        pairs = []
        for new in self._new.keys() - self._old.keys():
            for old in self._old.keys() - self._new.keys():
                similarity = _similarity(self._old[old], self._new[new])
                has_same_name = old.name == new.name
                if has_same_name or similarity >= _LEAST_SIMILARITY:
                    likeness = (similarity + has_same_name, _similarity(old.name, new.name))
                    pairs.append((likeness, new, old))
        former: dict[Place, Place] = {}
        for _, new, old in sorted(pairs, reverse=True):
            if new not in former and old not in former.values():
                former[new] = old
        return former

    def former_file(self, path: Path) -> Path:
        """Return the base's file that the tests in this one came from."""
        sources = (old.path for new, old in self.former.items() if new.path == path)
        return next(sources, path)

    def has_changed(self, place: Place) -> bool:
        """Return whether the base has this test with other code, apart from names and markers."""
        old = self._old.get(self.former.get(place, place))
        return old is not None and old != self._new.get(place)

    def may_replace(self, place: Place) -> str | None:
        """Return the name of a test without a successor, from this file or from a deleted one."""
        if place in self._old or place in self.former:
            return None
        gone = self._old.keys() - self._new.keys() - set(self.former.values())
        files = (place.path, self.former_file(place.path))
        names = [old.name for old in gone if old.path in files or not old.path.exists()]
        return min(names, default=None)

    def describe(self, place: Place) -> str:
        return f"{place.path.relative_to(self.revision.root)}::{place.name}"


def _measuring_tests(path: Path, text: str) -> Iterator[tuple[Place, str]]:
    """Yield each test that seems to measure, with its code in a form that ignores names."""
    if not _TEST.search(text):
        return
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):  # pytest reports it, on the side that has it.
        return
    is_marked = bool(re.search(r"pytestmark\b[^=]*=.*?mark\.throughput", text, re.S))
    for name, function in _functions(module.body):
        is_test = _TEST.match(f"def {function.name}")
        is_fixture = any(
            "fixture" in ast.unparse(decorator) for decorator in function.decorator_list
        )
        if is_test and not is_fixture and (is_marked or _MEASURES.search(ast.unparse(function))):
            yield Place(path, name), _without_names(function)


def _functions(body: Sequence[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for statement in body:
        if isinstance(statement, ast.FunctionDef):
            yield prefix + statement.name, statement
        elif isinstance(statement, ast.ClassDef):
            yield from _functions(statement.body, f"{prefix}{statement.name}::")


def _without_names(function: ast.FunctionDef) -> str:
    """Return the function's body without its docstring, or the names of its measurements."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("run", "watch"):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "name"]
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return "\n".join(map(ast.unparse, body))


def _similarity(old: str, new: str) -> float:
    words = [re.findall(r"[^\W_]+", text) for text in (old, new)]
    return difflib.SequenceMatcher(None, words[0], words[1], autojunk=False).ratio()
