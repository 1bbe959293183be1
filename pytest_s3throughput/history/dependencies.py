"""Tells whether two versions of a file ask for different packages."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

_LOCK = re.compile(
    r"(uv|poetry|pdm|pixi|Pipfile)\.lock|Pipfile|pylock.*\.toml|conda-.*\.lock"
    r"|.*(requirements|constraints).*\.(txt|in|lock)|(.*conda-lock|environment).*\.ya?ml"
)
_PROJECTS = {"pyproject.toml", "setup.cfg", "setup.py", "pixi.toml"}
_ABOUT_PACKAGES = re.compile(r"dependenc|require(?!d)|uv\.sources", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")
_STRING = re.compile(r""""[^"]*"|'[^']*'""")


def lists_dependencies(name: str) -> bool:
    path = PurePosixPath(name)
    in_folder = path.parent.name in ("requirements", "constraints") and path.suffix == ".txt"
    return in_folder or path.name in _PROJECTS or bool(_LOCK.fullmatch(path.name))


def dependencies(name: str, text: str) -> list[str]:
    """The words of `text` that plausibly name packages, whatever its layout and comments."""
    lines = [kept for line in text.splitlines() if (kept := _COMMENT.sub("", line).rstrip())]
    if PurePosixPath(name).name not in _PROJECTS:
        return lines
    # By eye and not by a parser, since Python 3.10 reads no TOML, and setup.py is a program.
    words: list[str] = []
    in_section, depth, indent = False, 0, None
    for line in lines:
        margin = len(line) - len(line.lstrip())
        continues = depth > 0 or (indent is not None and margin > indent)
        if not continues:
            indent = None
            if re.fullmatch(r"\s*\[.*\]", line):
                in_section = bool(_ABOUT_PACKAGES.search(line))
                continue
            key = re.search(rf"[\w-]*({_ABOUT_PACKAGES.pattern})[\w-]*\W?\s*[=:]", line, re.I)
            if not (in_section or key):
                continue
            indent, line = margin, line[key.start() if key and not in_section else 0 :]
        bare = _STRING.sub("", line)
        depth = max(0, depth + sum(map(bare.count, "[{(")) - sum(map(bare.count, "]})")))
        words += re.findall(r"[\w.*+/@-]+|[<>=!~^]+", line)
    return words
