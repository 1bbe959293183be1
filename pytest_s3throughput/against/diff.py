"""The lines that a change has edited, and which of them the evidence for a regression points to."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..results.result import Comparison, Edit, Link, Result
from .checkout import Revision

_CODE_AND_SETTINGS = (
    *(".py", ".sh", ".gin", ".yaml", ".yml", ".toml", ".json", ".jsonnet"),
    *(".cfg", ".ini", ".txt", ".in", ".env"),
)
_LARGEST = 1 << 20
"""A larger file holds data, and no code or settings."""
_FEW_LINES = 3
"""If more lines than this fit the evidence equally well, none of them is blamed."""
_SHORTEST_NAME = 5
"""A shorter name, such as `get` or `open`, is on too many lines to single one out."""
_OTHER_NAMES = {
    "workers": ("worker", "nproc", "njobs"),
    "batch_size": ("batchsize",),
    "prefetch_factor": ("prefetch",),
    "persistent_workers": ("persistent",),
    "collate_fn": ("collat",),
    "sampler": ("sampler", "shuffle"),
    "batch_sampler": ("sampler", "bucket"),
    "start_method": ("startmethod", "context"),
    "torch threads": ("numthreads",),
    "OpenCV threads": ("numthreads",),
    "Arrow threads": ("cpucount",),
}
"""The words to look for in code and configuration, for the settings that have several names."""


class EditedLine(NamedTuple):
    """A line that was added, rewritten or removed. The number is that in the newer file."""

    file: str
    number: int
    text: str
    old_text: str

    def as_edit(self, link: Link, about: str = "") -> Edit:
        return Edit(self.file, self.number, link, about, is_removal=not self.text)


def edited_lines(revision: Revision, later: Revision | None = None) -> list[EditedLine]:
    """Return the lines that differ between `revision` and `later`, or else the working tree.

    This uses difflib, since `git diff` would rewrite the index and miss untracked files.
    """
    if later:
        listing = "diff-tree", "-r", "-z", "--name-only"
        names = revision.git.fields(*listing, revision.commit, later.commit)
    else:
        names = revision.changes
    edited: list[EditedLine] = []
    for name in names:
        text = _text_of(name, revision.root, later) if name.endswith(_CODE_AND_SETTINGS) else ""
        if text:
            before = os.fsdecode(revision.read(Path(name)))
            edited += _edits_in(name, _code_of(before), _code_of(text))
    return edited


def _text_of(name: str, root: Path, commit: Revision | None) -> str:
    """Return a file of the commit or else of the working tree, or nothing if it is too large."""
    if commit:
        content = commit.read(Path(name))
        return os.fsdecode(content) if len(content) <= _LARGEST else ""
    path = root / name
    try:
        is_small = path.is_file() and path.stat().st_size <= _LARGEST
        return path.read_text(errors="replace") if is_small else ""
    except OSError:  # A file that cannot be read must not cost the verdict.
        return ""


def _code_of(text: str) -> list[tuple[int, str]]:
    """Return the numbered lines, without what changes nothing: comments, gaps and indentation."""
    lines = (re.sub(r"(^|\s)#(\s.*|$)", "", line).strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]


def _edits_in(
    name: str, before: list[tuple[int, str]], after: list[tuple[int, str]]
) -> Iterator[EditedLine]:
    old_lines = [text for _, text in before]
    matcher = difflib.SequenceMatcher(None, old_lines, [text for _, text in after])
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "equal":
            continue
        removed = old_lines[old_start:old_end]
        added = after[start:end]
        for place, (number, text) in enumerate(added):
            old_text = _former_text(text, removed, is_in_step=len(removed) == len(added) - place)
            yield EditedLine(name, number, text, old_text)
        number = after[min(start, len(after) - 1)][0] if after else 1
        yield from (EditedLine(name, number, "", text) for text in removed)


def _former_text(text: str, removed: list[str], is_in_step: bool) -> str:
    """Take from `removed` the line that this one has replaced, if there is one."""
    nearest = removed[: 2 * _FEW_LINES]  # A rewritten file must not take quadratic time.
    similar = difflib.get_close_matches(text, nearest, n=1)
    if similar:
        removed.remove(similar[0])
        return similar[0]
    return removed.pop(0) if is_in_step else ""


def with_edits(result: Result, comparison: Comparison, lines: Sequence[EditedLine]) -> Comparison:
    """Return the comparison with those of the change's lines that its evidence points to."""
    edits = []
    others = [line for line in lines if not _is_import(line)]
    for name, (old, new) in (comparison.settings | comparison.packages).items():
        setting = _lines_that_set(name, old, new, lines)
        edits += [line.as_edit(Link.SETS, name) for line in setting]
        others = [line for line in others if line not in setting]
    added = [line for line in lines if line.text]
    for change in comparison.changes:
        numbers = {line.line for line in change.lines} if change.growth > 0 else set()
        edits += [
            line.as_edit(Link.PROFILED, change.file)
            for line in added
            if line.number in numbers and _is_same_file(line.file, change.file)
        ]
    names = _names_that_grew(result, comparison)
    calling = [line for line in others if any(name in _plain(line.text) for name in names)]
    edits += [line.as_edit(Link.CALLS) for line in _if_few(calling)]
    edits += [line.as_edit(Link.ONE_OF_FEW) for line in _if_few(others)]
    return replace(comparison, edits=list(dict.fromkeys(edits)), other_edits=len(others))


def _if_few(lines: list[EditedLine]) -> list[EditedLine]:
    return lines if len(lines) <= _FEW_LINES else []


def _is_import(line: EditedLine) -> bool:
    return (line.text or line.old_text).startswith(("import ", "from "))


def _is_same_file(in_repository: str, in_profile: str) -> bool:
    """Return whether both paths name one file.

    A profile's path is relative to pytest's root or to site-packages, so it may be the shorter.
    """
    return f"/{in_repository}".endswith("/" + re.sub(r"^(\.\./)+", "", in_profile))


def _lines_that_set(
    name: str, old: object, new: object, lines: Sequence[EditedLine]
) -> list[EditedLine]:
    """Return the lines that most likely changed a setting from `old` to `new`.

    The best lines have the setting's name and a value. Next come those with both values, and then
    those with the name alone.
    """
    words = _OTHER_NAMES.get(name, (_plain(name.rpartition(".")[2]),))
    fits: dict[EditedLine, int] = {}
    for line in lines:
        if _is_import(line):
            continue
        texts = [_plain(line.text), _plain(line.old_text)]
        if name == "workers":  # This is not about persistent_workers or worker_init_fn.
            texts = [re.sub("persistentworkers?|workerinit", "", text) for text in texts]
        is_named = any(word in text for word in words for text in texts)
        now = _words_in(line.text)
        before = _words_in(line.old_text)
        values = (_as_word(old) in before - now) + (_as_word(new) in now - before)
        if is_named:
            fits[line] = 2 + values if values else 1
        elif values == 2 and not isinstance(new, bool):  # Any switch has the same two values.
            fits[line] = 2
    best = max(fits.values(), default=0)
    return _if_few([line for line, fit in fits.items() if fit == best])


def _words_in(text: str) -> Counter[str]:
    return Counter(re.findall(r"\d[\w.+]*|\w+", text.lower()))


def _as_word(value: object) -> str:
    return str(value).lower().partition(" ")[0]  # A version may be followed by its commit.


def _names_that_grew(result: Result, comparison: Comparison) -> set[str]:
    """Return the functions on the candidate's stacks that hold much of the added time."""
    seconds: dict[str, float] = {}
    for sign, stacks in ((1, result.stacks), (-1, comparison.stacks)):
        for stack in stacks:
            for name in {_plain(frame.split()[0].rpartition(".")[2]) for frame in stack.frames}:
                seconds[name] = seconds.get(name, 0) + sign * stack.seconds_per_sample
    most = max(seconds.values(), default=0)
    is_profiled = bool(comparison.grown_functions)
    return {
        name
        for name in seconds
        if is_profiled and seconds[name] > most / 2 and len(name) >= _SHORTEST_NAME
    }


def _plain(text: str) -> str:
    """Return a name without its style, so that `GaussianBlur` matches `gaussian_blur`."""
    return re.sub(r"[^a-z0-9]", "", text.lower())
