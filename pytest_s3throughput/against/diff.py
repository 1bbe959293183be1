"""The lines that the working tree has added to the base revision, or changed."""

from __future__ import annotations

import difflib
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


def added_lines(revision: Revision) -> list[AddedLine]:
    """Compare the files here, since `git diff` would rewrite the index and miss untracked ones."""
    git = Git(revision.root)
    added = []
    for name in revision.changes:
        path = revision.root / name
        if not (name.endswith(_CODE_AND_SETTINGS) and path.is_file()):
            continue
        if path.stat().st_size > _LARGEST:
            continue
        before = (git.ask("cat-file", "blob", f"{revision.commit}:{name}") or "").splitlines()
        after = path.read_text(errors="replace").split("\n")
        # A line that was only indented is no new code.
        matcher = difflib.SequenceMatcher(None, [*map(str.strip, before)], [*map(str.strip, after)])
        for kind, _, _, first, last in matcher.get_opcodes():
            if kind in ("insert", "replace"):
                added += [
                    AddedLine(name, row + 1, after[row].strip()) for row in range(first, last)
                ]
    return [line for line in added if line.text and not line.text.startswith("#")]
