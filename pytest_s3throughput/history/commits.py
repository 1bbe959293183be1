"""Lists the commits of a range."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..against.checkout import Revision, resolve
from ..against.git import Git
from ..results.errors import SettingError

_FORMAT = "--format=%H %P%x00%s"


@dataclass(frozen=True)
class Commit:
    revision: Revision
    subject: str
    parents: tuple[str, ...]

    @property
    def hash(self) -> str:
        return self.revision.commit

    @property
    def short(self) -> str:
        return self.revision.label


def commits_in(text: str, start: Path) -> list[Commit]:
    """Return the commit that `A..B` starts from, and then the range's commits, oldest first.

    Only first parents are followed, so a merge is one commit. The commits of a merged branch lack
    what the main line gained meanwhile, so they would show steps that nobody made.
    """
    older, dots, newer = text.partition("..")
    if not dots:
        raise SettingError(f"{text!r} is no range of commits; from there to HEAD, it is {text}..")
    if not older or newer.startswith("."):
        raise SettingError(f"{text!r} is no range that can be searched; write OLDER..NEWER")
    newer = newer or "HEAD"
    git = resolve("HEAD", start).git
    first = _hash_of(older, git)
    last = _hash_of(newer, git)
    if first == last:
        raise SettingError(f"{text} holds no commits, since both ends are {first[:7]}")
    commits = _listed(git, "--first-parent", "--reverse", f"{first}..{last}")
    if not commits:
        raise SettingError(f"{text} holds no commits; the older one comes first: {newer}..{older}")
    if commits[0].parents:
        return [*_listed(git, "--max-count=1", commits[0].parents[0]), *commits]
    if git.is_shallow():
        raise SettingError(
            f"this clone is too shallow to hold all of {text}: run `git fetch --unshallow`; "
            "in GitHub Actions, give actions/checkout `fetch-depth: 0`"
        )
    raise SettingError(f"the history of {newer} does not lead back to {older}")


def _hash_of(ref: str, git: Git) -> str:
    """Resolve a ref. Here a branch stands for its last commit, and not for its merge base."""
    named = None if ref.startswith(("-", "^")) else git.verify(ref)
    return resolve(named or ref, git.folder).commit


def _listed(git: Git, *selection: str) -> list[Commit]:
    commits = []
    for row in git.run("rev-list", "--encoding=UTF-8", _FORMAT, *selection, "--").split("\n"):
        hashes, is_entry, subject = row.partition("\0")
        if is_entry:
            own, *parents = hashes.split()
            commits.append(Commit(Revision(git.folder, own, own), subject, tuple(parents)))
    return commits
