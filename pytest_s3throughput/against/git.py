"""Runs git so that it only reads: no lock, hook, filter or fetch."""

from __future__ import annotations

import os
import re
import subprocess
from functools import cached_property
from pathlib import Path, PurePosixPath

from ..results.errors import SettingError
from .redirect import GIT_VARIABLES

SUBMODULE, SYMLINK = "160000", "120000"
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",  # for a git that is too old for the line above
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=", "core.splitIndex=false")


class GitError(SettingError):
    """A git command failed. `said` is its own message, on one line."""

    def __init__(self, command: str, folder: Path, said: str) -> None:
        super().__init__(f"`git {command}` failed in {folder}: {said}")
        self.said = said


class Git:
    """The repository that holds `folder`, whichever one a hook's variables name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, *arguments: str, feed: str = "") -> str:
        return self._run(arguments, feed, [*_SETTINGS, *self._without_filters])

    def line(self, *arguments: str) -> str:
        return self.run(*arguments).removesuffix("\n")

    def ask(self, *arguments: str) -> str | None:
        """The answer, or None if git has none."""
        try:
            return self.line(*arguments)
        except GitError:
            return None

    def fields(self, *arguments: str, feed: str = "") -> list[str]:
        """The output of a command that was given -z."""
        return self.run(*arguments, feed=feed).split("\0")[:-1]

    def path(self, name: str) -> Path:
        """Where the repository keeps `name`, which a linked worktree may share."""
        return self.folder / self.line("rev-parse", "--git-path", name)

    def entries(self, commit: str, *paths: str) -> dict[str, tuple[str, str]]:
        """The mode and the hash of each of `paths`, or else of every file."""
        which = (commit, "--", *paths) if paths else ("-r", commit)
        rows = self.fields("--literal-pathspecs", "ls-tree", "-z", *which)
        pairs = (row.split("\t", 1) for row in rows)
        return {name: (about.split()[0], about.split()[2]) for about, name in pairs}

    def changes(self, commit: str) -> set[str]:
        """The paths that differ between `commit` and the working tree, untracked ones included."""
        # Not `git diff`, which rewrites the index even when told to take no lock.
        options = "-z", "--no-renames", "--ignore-submodules=none"
        committed = self.fields("diff-tree", "-r", "--name-only", *options, commit, "HEAD")
        pending = self.fields("status", "--porcelain", "--untracked-files=all", *options)
        return {*committed, *(row[3:].rstrip("/") for row in pending)}

    @cached_property
    def _without_filters(self) -> list[str]:
        """Git LFS's filters download files, and store them under .git."""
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
        kept = {name: value for name, value in os.environ.items() if name not in GIT_VARIABLES}
        if os.environ.get("GIT_DIR") and os.environ.get("GIT_WORK_TREE"):
            top = Path(os.environ["GIT_WORK_TREE"]).resolve()
            inside = [p for p in (self.folder, *self.folder.parents) if p.is_relative_to(top)]
            if inside and not any((p / ".git").exists() for p in inside):  # no other way to find it
                kept["GIT_DIR"] = os.path.abspath(os.environ["GIT_DIR"])
                kept["GIT_WORK_TREE"] = str(top)
        return kept | _VARIABLES


# Tells whether two versions of a file ask for different packages.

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
