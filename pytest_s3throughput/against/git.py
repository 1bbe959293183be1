"""Runs git so that it takes no lock, runs no hook or filter, and fetches nothing."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..results.errors import SettingError

# These are git's modes.
SUBMODULE = "160000"
SYMLINK = "120000"

_REPOSITORY_VARIABLES = frozenset(
    "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_PREFIX GIT_IMPLICIT_WORK_TREE "
    "GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_QUARANTINE_PATH GIT_SHALLOW_FILE "
    "GIT_GRAFT_FILE GIT_CONFIG GIT_LITERAL_PATHSPECS GIT_GLOB_PATHSPECS GIT_NOGLOB_PATHSPECS "
    "GIT_ICASE_PATHSPECS".split()
)
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",  # This is for a git that is too old for the line above.
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=", "core.splitIndex=false")


def without_git_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables with which git ties a hook's or an alias's commands to one repository."""
    return {name: value for name, value in variables.items() if name not in _REPOSITORY_VARIABLES}


class Entry(NamedTuple):
    """A file of a commit, or of the index."""

    mode: str
    hash: str
    status: str = "H"
    """The letter of `git ls-files -v`: H for a usual file, and S for one that is left out."""


class GitError(SettingError):
    """A git command failed. `said` is its own message, on one line."""

    def __init__(self, command: str, folder: Path, said: str) -> None:
        super().__init__(f"`git {command}` failed in {folder}: {said}")
        self.said = said


class Git:
    """The repository that holds `folder`, whichever one a hook's variables name."""

    def __init__(self, folder: Path, variables: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        self._variables = _VARIABLES | dict(variables or {})

    def run(self, *arguments: str, feed: str = "") -> str:
        return self._run(arguments, feed, [*_SETTINGS, *self._without_filters])

    def line(self, *arguments: str) -> str:
        return self.run(*arguments).removesuffix("\n")

    def ask(self, *arguments: str) -> str | None:
        """Return git's answer, or None if the command fails."""
        try:
            return self.line(*arguments)
        except GitError:
            return None

    def fields(self, *arguments: str, feed: str = "") -> list[str]:
        """Return the output of a command that was given -z."""
        return self.run(*arguments, feed=feed).split("\0")[:-1]

    def store(self) -> Path:
        """Return the git folder that has the objects, which a linked worktree shares."""
        return (self.folder / self.line("rev-parse", "--git-path", "objects")).parent

    def is_shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true"

    def has_object(self, name: str) -> bool:
        return self.ask("cat-file", "-e", name) is not None

    def verify(self, name: str) -> str | None:
        """Return the hash that `name` stands for, if any."""
        return self.ask("rev-parse", "-q", "--verify", name)

    def entries(self, commit: str, *paths: str) -> dict[str, Entry]:
        """Return the commit's entries for `paths`, or else for every file."""
        selection = (commit, "--", *paths) if paths else ("-r", commit)
        entries = {}
        for row in self.fields("--literal-pathspecs", "ls-tree", "-z", *selection):
            details, name = row.split("\t", 1)
            mode, _, hash = details.split()
            entries[name] = Entry(mode, hash)
        return entries

    def index(self) -> dict[str, Entry]:
        entries = {}
        for row in self.fields("ls-files", "-z", "--stage", "-v"):
            details, name = row.split("\t", 1)
            status, mode, hash, _ = details.split()
            entries[name] = Entry(mode, hash, status)
        return entries

    def changes(self, commit: str) -> set[str]:
        """Return the paths that differ between `commit` and the working tree, untracked or not."""
        # `git diff` would rewrite the index even when told to take no lock.
        options = "-z", "--no-renames", "--ignore-submodules=none"
        committed = self.fields("diff-tree", "-r", "--name-only", *options, commit, "HEAD")
        pending = self.fields("status", "--porcelain", "--untracked-files=all", *options)
        return {*committed, *(row[3:].rstrip("/") for row in pending)}

    @cached_property
    def _without_filters(self) -> list[str]:
        """The settings that turn filters off. Git LFS's would download files into .git."""
        keys = self._run(("config", "-z", "--name-only", "--list"), "", []).split("\0")
        drivers = {key.rpartition(".")[0] for key in keys if key.startswith("filter.")}
        parts = "clean=", "smudge=", "process=", "required=false"
        return [f"{driver}.{part}" for driver in sorted(drivers) for part in parts]

    def _run(self, arguments: tuple[str, ...], feed: str, settings: list[str]) -> str:
        options = [word for setting in settings for word in ("-c", setting)]
        try:
            done = subprocess.run(
                ["git", "-C", str(self.folder), *options, *arguments],
                input=os.fsencode(feed),
                capture_output=True,
                env=self._environment(),
            )
        except (FileNotFoundError, PermissionError):
            raise SettingError(
                "comparing with a revision needs the git program, which is not on PATH: install git"
            ) from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
            raise GitError(arguments[0], self.folder, said)
        return os.fsdecode(done.stdout)

    def _environment(self) -> dict[str, str]:
        kept = without_git_variables(os.environ)
        if os.environ.get("GIT_DIR") and os.environ.get("GIT_WORK_TREE"):
            top = Path(os.environ["GIT_WORK_TREE"]).resolve()
            inside = [up for up in (self.folder, *self.folder.parents) if up.is_relative_to(top)]
            # Without a .git, nothing but these variables leads to the repository.
            if inside and not any((folder / ".git").exists() for folder in inside):
                kept["GIT_DIR"] = os.path.abspath(os.environ["GIT_DIR"])
                kept["GIT_WORK_TREE"] = str(top)
        return kept | self._variables
