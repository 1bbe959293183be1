"""Finds each of today's tests in the base, and lends the base those that it lacks.

A test may hold data code of its own, such as the number of workers. So the base runs its own
version of a test wherever it has one, under whatever name. Test files, conftest.py files and
helpers may hold data code too. So in a file that is lent, the base keeps every definition that it
has, and today's file only adds those that it lacks.
"""

from __future__ import annotations

import ast
import contextlib
import difflib
import fnmatch
import importlib.util
import os
import re
import shutil
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..results.errors import SettingError
from .checkout import Revision
from .git import GitError

_MEASURES = re.compile(r"throughput|s3_dataset|s3_checkpoint|(?<![a-z])meter\b|\.watch\(")
_LEAST_SIMILARITY = 0.6
"""This is difflib's own rule of thumb for a close match."""
_TEST = re.compile(r"def (test|bench)")
"""A file without this is not worth parsing."""

_TEST_FOLDERS = ("test", "tests", "test[s_]*", "*_test", "*_tests", "testing", "bench*", "perf*")
"""Helpers are lent only from these folders. Elsewhere they may be the code that is measured."""
_ADDITIONS = "_s3throughput_additions"
"""The global variable that a lent module's `Additions` are kept in."""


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
                before = ""
                with contextlib.suppress(GitError):  # The checkout will say how to get the file.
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
        """Return the name of a vanished test that this new one may have replaced.

        That is a test which has no successor, and was in the same file or in a deleted one.
        """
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


@dataclass(frozen=True)
class Loan:
    """What a checkout is to be lent. Its paths are the working tree's."""

    tests: Mapping[Path, Collection[str]]
    """The names of the test functions and classes, by file."""
    configuration: Path | None
    lineage: Lineage

    def write(self, checkout: Path) -> None:
        try:
            for place, content in self._contents(checkout).items():
                # A link may lead to the user's own files, which both sides then share.
                if not place.resolve().is_relative_to(checkout):
                    continue
                place.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):  # A test's data may be larger than the memory.
                    shutil.copyfile(content, place)
                else:
                    place.write_bytes(content)
        except OSError as error:
            raise SettingError(f"could not lend today's tests to the base: {error}") from None

    def _contents(self, checkout: Path) -> dict[Path, bytes | Path]:
        """Return what to write or copy, by its path in the checkout."""
        root = self.lineage.revision.root
        changed = [root / name for name in self.lineage.revision.changes]
        removed = [path for path in changed if not path.exists()]
        contents: dict[Path, bytes | Path] = {}
        for path in filter(Path.is_file, self._files(root, changed)):
            namesakes = [old for old in removed if old.name == path.name != "__init__.py"]
            sources = [path, self.lineage.former_file(path), *namesakes]
            in_base = [checkout / source.relative_to(root) for source in sources]
            if path.suffix == ".py":
                own = next(filter(Path.is_file, in_base), None)
                contents[in_base[0]] = _completed(own, path, self.tests.get(path, ()))
            elif not in_base[0].exists():
                contents[in_base[0]] = path
        if self.configuration and self.configuration.is_relative_to(root):
            place = checkout / self.configuration.relative_to(root)
            contents[place] = self.configuration
        return contents

    def _files(self, root: Path, changed: list[Path]) -> set[Path]:
        """Return the tests' files, and those of their support that differ from the base's."""
        tests = {path for path in self.tests if path.is_relative_to(root)}
        above = {root / folder for path in tests for folder in path.relative_to(root).parents}
        folders = {folder for folder in above - {root} if _is_for_tests(folder)}
        return tests | {
            path
            for path in changed
            if (path.name == "conftest.py" and path.parent in above)
            or not folders.isdisjoint(path.parents)
        }


def _is_for_tests(folder: Path) -> bool:
    return any(fnmatch.fnmatch(folder.name.lower(), pattern) for pattern in _TEST_FOLDERS)


def _completed(own: Path | None, todays: Path, tests: Collection[str]) -> bytes:
    """Return the base's source, followed by those of today's statements that it lacks."""
    try:
        source = importlib.util.decode_source(own.read_bytes()) if own else ""
        old = list(_statements(ast.parse(source)))
        new = list(_statements(ast.parse(todays.read_bytes())))
    except (SyntaxError, ValueError):  # If a test needs the file, pytest will say what is wrong.
        return (own or todays).read_bytes()
    has_annotations = any(_is_future(statement) for statement in new)
    if has_annotations and not any(_is_future(statement) for statement in old):
        source = f"from __future__ import annotations\n{source}"
    known_names = {name for statement in old for name in _bound(statement)}
    known_names -= {*tests, *_sources_of_parameters(new, tests)}
    known_texts = set(map(ast.unparse, old))

    lines = source.split("\n")
    module = f"__import__({__name__!r}, fromlist=['Additions'])"
    lines.append(f"{_ADDITIONS} = {module}.Additions(first_line={len(lines) + 1})")
    for statement in new:
        names = _bound(statement)
        if names:
            is_lacking = not known_names.issuperset(names)
        else:
            is_lacking = ast.unparse(statement) not in known_texts
        if is_lacking and not _is_future(statement):
            guard = ast.parse(f"with {_ADDITIONS}.defining({sorted(names)}): pass").body[0]
            assert isinstance(guard, ast.With)
            guard.body = [statement]
            lines.append(ast.unparse(guard))
    return "\n".join([*lines, ""]).encode()


def _statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Yield the statements, with one import for each name, since the base may lack only some."""
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield ast.ImportFrom(statement.module, [alias], statement.level)
        else:
            yield statement


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _bound(node: ast.AST) -> set[str]:
    """Return the module's names that a statement binds. `import a.b` counts as binding a.b."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name} - {"*"}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension | ast.Lambda):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _sources_of_parameters(statements: list[ast.stmt], tests: Collection[str]) -> set[str]:
    """Return the names that parametrize the tests. They must be today's, for the IDs to match."""
    names = {"pytestmark", "pytest_plugins", "pytest_addoption", "pytest_generate_tests"}
    in_decorators = set()
    for statement in statements:
        decorators = [
            ast.unparse(decorator)
            for node in ast.walk(statement)
            for decorator in getattr(node, "decorator_list", ())
        ]
        has_parameters = any("fixture(" in text and "params=" in text for text in decorators)
        if has_parameters:
            names |= _bound(statement)
        if has_parameters or _bound(statement) & set(tests):
            nodes = ast.walk(ast.parse("\n".join(decorators)))
            in_decorators |= {node.id for node in nodes if isinstance(node, ast.Name)}
    constants = [
        statement for statement in statements if isinstance(statement, ast.Assign | ast.AnnAssign)
    ]
    return names | {name for statement in constants for name in _bound(statement) & in_decorators}


# What follows runs in the base's process.


class Additions:
    """Today's statements in a lent module, which begin at `first_line`."""

    def __init__(self, first_line: int) -> None:
        self.first_line = first_line
        self.undefined: dict[str, str] = {}
        """Each name that could not be defined, and what the base lacks for it."""

    @staticmethod
    def of(variables: Mapping[str, object]) -> Additions | None:
        additions = variables.get(_ADDITIONS)
        return additions if isinstance(additions, Additions) else None

    @contextlib.contextmanager
    def defining(self, names: list[str]) -> Iterator[None]:
        """Skip a statement that needs a new feature, so that the file's other tests can run."""
        try:
            yield
        except Exception as error:
            feature = lacking_feature(error)
            if not feature:
                raise
            for name in names:
                self.undefined[name.partition(".")[0]] = feature


def lacking_feature(error: BaseException) -> str | None:
    """Describe the error if today's test asked for a module, name or keyword that is not there.

    An import that fails within the base's own code shows a broken base, and no new feature.
    """
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("importlib")
    ]
    additions = Additions.of(frames[-1][0].f_globals) if frames else None
    if not additions or frames[-1][1] < additions.first_line:
        return None
    if isinstance(error, NameError):
        return additions.undefined.get(error.name or "")
    lacks_name = isinstance(error, AttributeError) and error.obj is not None
    lacks_keyword = isinstance(error, TypeError) and "unexpected keyword argument" in str(error)
    return str(error) if lacks_name or lacks_keyword or isinstance(error, ImportError) else None
