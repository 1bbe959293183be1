"""The lines that the working tree or a later commit has added to the base revision, or changed."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import NamedTuple

from .checkout import Revision
from .git import Git

_CODE_AND_SETTINGS = (
    ".py",
    ".yaml",
    ".yml",
    ".toml",
    ".json",
    ".cfg",
    ".ini",
    ".gin",
    ".sh",
    ".txt",
)
_LARGEST = 1 << 20
"""A larger file holds data, and no code or settings."""


class AddedLine(NamedTuple):
    file: str
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


def added_lines(revision: Revision, later: Revision | None = None) -> list[AddedLine]:
    """Compare the files here, since `git diff` would rewrite the index and miss untracked ones."""
    git = Git(revision.root)
    added = []
    if later:
        names = git.fields("diff-tree", "-r", "-z", "--name-only", revision.commit, later.commit)
    else:
        names = revision.changes
    for name in names:
        text = _text_of(name, revision.root, later) if name.endswith(_CODE_AND_SETTINGS) else ""
        if not text:
            continue
        before = (git.ask("cat-file", "blob", f"{revision.commit}:{name}") or "").splitlines()
        after = text.split("\n")
        # A line that was only indented is no new code.
        matcher = difflib.SequenceMatcher(None, [*map(str.strip, before)], [*map(str.strip, after)])
        for kind, _, _, first, last in matcher.get_opcodes():
            if kind in ("insert", "replace"):
                added += [
                    AddedLine(name, row + 1, after[row].strip()) for row in range(first, last)
                ]
    return [line for line in added if line.text and not line.text.startswith("#")]


def _text_of(name: str, root: Path, commit: Revision | None) -> str:
    """Return a file of the commit or else of the working tree, or nothing if it is too large."""
    if commit:
        content = commit.read(Path(name))
        return os.fsdecode(content) if len(content) <= _LARGEST else ""
    path = root / name
    is_small = path.is_file() and path.stat().st_size <= _LARGEST
    return path.read_text(errors="replace") if is_small else ""
