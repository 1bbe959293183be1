"""GitHub Actions' annotations, which show a verdict beside the line that it blames."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..results.labels import Outcome
from ..results.result import Result
from . import formatting
from .verdict import verdict_of


def annotations_for(results: Sequence[Result], root: Path) -> Iterator[str]:
    """Yield a workflow command for each blamed line. `root` is where profiles name files from."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    seen = set()
    for result in results:
        statement = verdict_of(result)
        path = _in_repository(statement.file, root) if statement.file else None
        if not path or (path, statement.line) in seen:
            continue
        seen.add((path, statement.line))
        level = "error" if result.outcome == Outcome.FAILED else "warning"
        title = formatting.printable(formatting.short_name(result.test))
        properties = f"file={_property(path)},line={statement.line},title={_property(title)}"
        lines = [statement.headline, f"Cause: {statement.cause}"]
        if statement.fix:
            lines.append(f"Fix: {statement.fix}")
        yield f"::{level} {properties}::{'%0A'.join(map(_data, lines))}"


def _in_repository(file: str, root: Path) -> str | None:
    """Return a file's name from the top of its repository, by which GitHub knows it."""
    root = root.resolve()
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    for folder in (top, root):  # A diff names files from the first, and a profile from the second.
        path = Path(os.path.normpath(folder / file))
        if path.is_relative_to(top) and os.path.isfile(path):
            return path.relative_to(top).as_posix()
    return None


def _data(text: str) -> str:
    """Escape a printable line, which has no line break that could begin another command."""
    return text.replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
