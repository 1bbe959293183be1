"""Tells whether two versions of a file ask for different packages."""

from __future__ import annotations

import ast
import configparser
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PROJECT_FILES = {"pyproject.toml", "setup.cfg", "setup.py", "pixi.toml"}
_LOCK_FILE = re.compile(
    r"(uv|poetry|pdm|pixi|Pipfile)\.lock|Pipfile|pylock.*\.toml|conda-.*\.lock"
    r"|.*(requirements|constraints).*\.(txt|in|lock)|(.*conda-lock|environment).*\.ya?ml"
)
_ABOUT_PACKAGES = re.compile(r"dependenc|require(?!d)|uv\.sources", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")


def lists_dependencies(name: str) -> bool:
    path = PurePosixPath(name)
    in_folder = path.parent.name in ("requirements", "constraints") and path.suffix == ".txt"
    return in_folder or path.name in _PROJECT_FILES or bool(_LOCK_FILE.fullmatch(path.name))


def dependencies(name: str, text: str) -> object:
    """Return the part of the file that names packages, without its layout and comments."""
    basename = PurePosixPath(name).name
    try:
        if basename == "setup.py":
            return list(_in_program(ast.parse(text)))
        if basename == "setup.cfg":
            parser = configparser.RawConfigParser()
            parser.read_string(text)
            return dict(_in_table(parser))
        if basename in _PROJECT_FILES:
            return dict(_in_table(tomllib.loads(text)))
    except (ValueError, SyntaxError, configparser.Error):
        pass  # Any change to a damaged file counts.
    lines = [_COMMENT.sub("", line).rstrip() for line in text.splitlines()]
    return [line for line in lines if line]


def _in_table(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value whose dotted key is about packages."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _in_table(value, f"{prefix}{key}.")
        elif _ABOUT_PACKAGES.search(prefix + key):
            yield prefix + key, value.split() if isinstance(value, str) else value


def _in_program(program: ast.AST) -> Iterator[str]:
    """Yield each argument, variable and dictionary item whose name is about packages."""
    for node in ast.walk(program):
        if isinstance(node, ast.keyword):
            pairs = [(node.arg or "", node.value)]
        elif isinstance(node, ast.Assign):
            pairs = [(ast.unparse(node.targets[0]), node.value)]
        elif isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value:
            pairs = [(ast.unparse(node.target), node.value)]
        elif isinstance(node, ast.Dict):
            keys = [ast.unparse(key) if key else "" for key in node.keys]
            pairs = list(zip(keys, node.values, strict=True))
        else:
            continue
        yield from (ast.unparse(value) for name, value in pairs if _ABOUT_PACKAGES.search(name))
