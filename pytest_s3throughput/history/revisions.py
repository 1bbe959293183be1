"""A git revision as the baseline. Nothing here writes in the user's repository, or fetches."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..model.errors import SettingError
from .checkout import missing_submodule, write_commit
from .dependencies import dependencies, lists_dependencies
from .git import SUBMODULE, Git, GitError
from .untracked import is_litter, stale_extensions

_FULL_HISTORY = "in GitHub Actions, give actions/checkout `fetch-depth: 0`"


@dataclass(frozen=True)
class Revision:
    root: Path
    """The top of the user's working tree, resolved."""
    ref: str
    """As the user typed it."""
    commit: str

    @property
    def label(self) -> str:
        short = self.commit[:7]
        is_hash = len(self.ref) >= 4 and self.commit.startswith(self.ref.lower())
        return short if is_hash else f"{self.ref} ({short})"

    @cached_property
    def changes(self) -> list[str]:
        """The paths that differed from the working tree when first asked for. Caches are none."""
        return sorted(name for name in Git(self.root).changes(self.commit) if not is_litter(name))

    def is_working_tree(self) -> bool:
        """Whether nothing differs: no commit, and no staged, unstaged or untracked change."""
        return not self.changes

    def changed_lock_files(self) -> list[str]:
        """The files that ask for other packages in the working tree than here."""
        git, changed = Git(self.root), []
        for name in filter(lists_dependencies, self.changes):
            if any((self.root / p / "pyvenv.cfg").exists() for p in Path(name).parents[:-1]):
                continue
            path = self.root / name
            before = git.ask("cat-file", "blob", f"{self.commit}:{name}") or ""
            after = os.fsdecode(path.read_bytes()) if path.is_file() else ""
            if dependencies(name, before) != dependencies(name, after):
                changed.append(name)
        return changed

    def has(self, path: Path) -> bool:
        """Whether the base has this path. It shares what is ignored, or outside the tree."""
        path = (self.root / path).resolve()
        if not path.is_relative_to(self.root):
            return path.exists()
        return _has(self.root, self.commit, path.relative_to(self.root))


def _has(root: Path, commit: str, path: Path) -> bool:
    git = Git(root)
    if not path.parts or git.entries(commit, str(path)):
        return True
    for parent in path.parents[:-1]:
        if (root / parent / ".git").exists():
            mode, pinned = git.entries(commit, str(parent)).get(str(parent), ("", ""))
            if mode == SUBMODULE:
                _require_submodule(root / parent, pinned)
                return _has(root / parent, pinned, path.relative_to(parent))
    is_ignored = git.ask("check-ignore", "-q", "--", f"./{path}") is not None
    return is_ignored and (root / path).exists() and not is_litter(str(path))


def _require_submodule(folder: Path, commit: str) -> None:
    if Git(folder).ask("cat-file", "-e", commit) is None:
        raise missing_submodule(folder, commit)


def resolve(ref: str, start: Path) -> Revision:
    """A branch gives its merge base with HEAD. A commit, a tag or HEAD~2 is used as it is."""
    if not ref.strip() or ref.startswith(("-", "^")) or "\0" in ref:
        raise SettingError(f"{ref!r} is no git revision: name a branch, a tag or a commit")
    git = Git(_root(start))
    if not git.ask("rev-parse", "-q", "--verify", "HEAD^{commit}"):
        raise SettingError(f"{git.folder} has no commit yet to compare with: commit first")
    named = git.ask("rev-parse", "-q", "--verify", ref)  # apart, as :/text would swallow a suffix
    commit = named and git.ask("rev-parse", "-q", "--verify", f"{named}^{{commit}}")
    if not commit:
        raise SettingError(f"git knows no commit {ref!r} in {git.folder}: {_remedy(git, ref)}")
    name = git.ask("rev-parse", "-q", "--verify", "--symbolic-full-name", ref) or ""
    if name.startswith(("refs/heads/", "refs/remotes/")):
        commit = git.ask("merge-base", commit, "HEAD")
    if commit:
        return Revision(git.folder, ref, commit)
    if _is_shallow(git):
        raise SettingError(
            f"this clone is too shallow to show where HEAD left {ref}: "
            f"run `git fetch --unshallow {_remote(git, ref)}`; {_FULL_HISTORY}"
        )
    raise SettingError(
        f"{ref} and HEAD have unrelated histories, so no merge base: "
        f"name another branch, or {ref}~0 for that branch's last commit"
    )


def check_out(revision: Revision, into: Path) -> list[str]:
    """Makes `into`, with links to the data that git does not track. Returns warnings."""
    into = into.parent.resolve() / into.name
    try:
        warnings, links = write_commit(revision.root, revision.commit, into)
    except OSError as error:
        raise SettingError(
            f"could not check {revision.label} out in {into}: {error}; "
            "set TMPDIR to a folder with room for it"
        ) from error
    return warnings + stale_extensions(revision.root, links, revision.changes)


def _root(start: Path) -> Path:
    start = start.resolve()
    folder = next(path for path in (start, *start.parents) if path.is_dir())
    try:
        return Path(Git(folder).line("rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        if "not a git repository" in error.said or "work tree" in error.said:
            raise SettingError(
                f"{start} is not in the working tree of a git repository: run from a clone "
                "(actions/checkout makes none if git is missing), or use a saved baseline"
            ) from None
        raise SettingError(f"git refuses to read {start}: {error.said}") from None


def _is_shallow(git: Git) -> bool:
    return git.ask("rev-parse", "--is-shallow-repository") == "true"


def _remote(git: Git, ref: str) -> str:
    remotes = git.run("remote").split()
    named = [remote for remote in remotes if ref.startswith(f"{remote}/")]
    return (named or (remotes if "origin" not in remotes else []) or ["origin"])[0]


def _remedy(git: Git, ref: str) -> str:
    name = re.split(r"[~^]|@\{", ref.removeprefix("refs/").removeprefix("remotes/"))[0] or "HEAD"
    remote, is_shallow = _remote(git, name), _is_shallow(git)
    if not git.run("remote"):
        return "check the name with `git branch --all`; there is no remote to `git fetch` it from"
    if git.ask("rev-parse", "-q", "--verify", f"{name}^{{commit}}"):
        if is_shallow:
            return f"the clone is shallow, so run `git fetch --unshallow {remote}`; {_FULL_HISTORY}"
        return f"check it with `git log {name}`"
    if git.ask("rev-parse", "-q", "--verify", f"refs/remotes/{remote}/{name}"):
        return f"did you mean {remote}/{ref}?"
    fetch = f"git fetch {'--unshallow ' if is_shallow else ''}{remote}"
    branch = name.removeprefix(f"{remote}/")
    refspec = shlex.quote(f"+refs/heads/{branch}:refs/remotes/{remote}/{branch}")
    if branch != name:  # a single-branch clone stores nothing without the refspec
        advice = f"`{fetch} {refspec}`"
    elif re.fullmatch(r"[0-9a-f]{40,64}", name):
        advice = f"`{fetch} {name}`"
    else:
        advice = f"`{fetch} --tags`, or for a branch `{fetch} {refspec}` and name {remote}/{name}"
    return f"check the name, or run {advice}; {_FULL_HISTORY}"
