"""Writes a commit into a repository of its own, which borrows the user's objects.

It has no remote, so it cannot fetch, and what a test does with git there stays there.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ..model.errors import SettingError
from .git import SUBMODULE, SYMLINK, Git, GitError
from .untracked import Linker, some

_LFS_POINTER = re.compile(rb"version https://git-lfs.*?\noid sha256:(\w{64})\nsize (\d+)\n", re.S)
_LARGE = 1 << 20


def write_commit(root: Path, commit: str, into: Path) -> tuple[list[str], list[Path]]:
    """Returns warnings, and what was linked from the working tree."""
    checkout = _Checkout(root, Linker(root, into))
    checkout.write(root, Git(root).path("objects").parent, commit, into)
    return checkout.warnings, checkout.linker.linked


def missing_submodule(folder: Path, commit: str) -> SettingError:
    return SettingError(
        f"the submodule {folder} lacks the base's commit {commit[:7]}: "
        f"run `git -C {shlex.quote(str(folder))} fetch origin {commit}`"
    )


@dataclass
class _Checkout:
    root: Path
    linker: Linker
    warnings: list[str] = field(default_factory=list)

    def write(self, tree: Path, store: Path, commit: str, into: Path) -> None:
        """One repository, whose working tree is `tree` and whose git folder is `store`."""
        theirs = Git(tree) if tree == self.root or (tree / ".git").exists() else None
        ours = _borrow(store, commit, into, theirs)
        if ours.ask("cat-file", "-e", commit) is None:
            raise missing_submodule(tree if theirs else store, commit)
        try:
            entries = ours.entries(commit)
        except GitError:
            raise _missing_objects(tree, commit, "folders") from None
        index = _index(theirs) if theirs else {}
        hidden = _hidden(tree, index)
        if hidden:
            entries = {n: e for n, e in entries.items() if hidden.isdisjoint(_and_parents(n))}
        files = {name: oid for name, (mode, oid) in entries.items() if mode != SUBMODULE}
        found = ours.run("cat-file", "--batch-check", feed="\n".join([*files.values(), ""]))
        absent = set(re.findall(r"(\w+) missing", found))
        if missing := [name for name, oid in files.items() if oid in absent]:
            raise _missing_objects(tree, commit, some(missing))
        ours.run("read-tree", commit)
        ours.run("checkout-index", "-u", "-z", "--stdin", feed="\0".join([*files, ""]))

        links = {name for name in files if entries[name][0] == SYMLINK}
        plain = {name: oid for name, oid in files.items() if name not in links}
        self._smudge(ours, theirs, store, plain, index)
        for name in links:
            self.linker.retarget(tree / name)
        for name in sorted(entries.keys() - files.keys()):
            self._submodule(ours, tree, store, name, entries[name][1], name in index)
        if theirs:
            self.linker.link_untracked(theirs)

    def _submodule(
        self, ours: Git, tree: Path, store: Path, name: str, commit: str, is_kept: bool
    ) -> None:
        (ours.folder / name).mkdir(parents=True, exist_ok=True)
        if (tree / name / ".git").exists():
            inner = Git(tree / name).path("objects").parent
        elif is_kept:  # and not initialised
            return
        else:  # git keeps the objects of a submodule that was removed or moved
            rows = ours.ask("config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$") or ""
            keys = {row.partition("\n")[2]: row.partition("\n")[0] for row in rows.split("\0")}
            module = keys.get(name, name).removeprefix("submodule.").removesuffix(".path")
            inner = store / "modules" / module
            if not (inner / "objects").is_dir():
                self.warnings.append(
                    f"the base's submodule {name} is empty, since this clone never had it: "
                    "run `git submodule update --init` once with the base checked out"
                )
                return
        self.write(tree / name, inner, commit, ours.folder / name)

    def _smudge(
        self,
        ours: Git,
        theirs: Git | None,
        store: Path,
        files: dict[str, str],
        index: dict[str, tuple[str, str]],
    ) -> None:
        """Does the work of git's filters, from what is on this machine."""
        rows = ours.fields("check-attr", "-z", "--stdin", "filter", feed="\0".join([*files, ""]))
        drivers = dict(zip(rows[::3], rows[2::3], strict=True))
        drivers = {n: d for n, d in drivers.items() if d not in ("unspecified", "unset", "set")}
        if not drivers or not theirs:
            return
        touched = set(theirs.fields("diff-files", "-z", "--name-only"))
        configured = theirs.run("config", "--name-only", "--list").split()
        left: dict[str, list[str]] = {}
        for name, driver in drivers.items():
            path, current = ours.folder / name, theirs.folder / name
            source: Path | None = None
            if index.get(name) == ("H", files[name]) and name not in touched:
                source = current
            elif driver == "lfs":
                source = _lfs_content(path, current, store)
            elif not {f"filter.{driver}.smudge", f"filter.{driver}.process"} & {*configured}:
                continue
            if source is None:
                left.setdefault(driver, []).append(name)
            elif source == current and source.stat().st_size > _LARGE and path.suffix != ".py":
                path.unlink()
                path.symlink_to(source)
            elif source != path:
                shutil.copyfile(source, path)
        for driver, names in left.items():
            fetch = f"run `git lfs fetch origin {ours.line('rev-parse', 'HEAD')}`"
            self.warnings.append(
                f"the base has {some(names)} as git stores it, without the filter {driver}: "
                + (fetch if driver == "lfs" else "its tests may not be able to read that")
            )


def _borrow(store: Path, commit: str, into: Path, theirs: Git | None) -> Git:
    into.mkdir(parents=True, exist_ok=True)
    own = into / ".git"
    for name in ("objects/info", "refs"):
        (own / name).mkdir(parents=True)
    (own / "HEAD").write_text(f"{commit}\n")
    (own / "objects/info/alternates").write_bytes(os.fsencode(store / "objects") + b"\n")
    is_sha256 = len(commit) == 64
    settings = ["[extensions]", "objectFormat = sha256"] if is_sha256 else []
    settings += ["[core]", f"repositoryFormatVersion = {is_sha256:d}", "sparseCheckout = false"]
    if theirs:
        for key in ("autocrlf", "eol"):
            if value := theirs.ask("config", f"core.{key}"):
                settings.append(f"{key} = {value}")
        if tags := theirs.ask("show-ref", "--tags"):  # for versions that come from `git describe`
            (own / "packed-refs").write_bytes(os.fsencode(f"{tags}\n"))
    (own / "config").write_text("\n".join([*settings, ""]))
    if (store / "shallow").exists():
        shutil.copyfile(store / "shallow", own / "shallow")
    return Git(into)


def _index(git: Git) -> dict[str, tuple[str, str]]:
    """Each tracked path's status letter and hash."""
    pairs = (row.split("\t", 1) for row in git.fields("ls-files", "-z", "--stage", "-v"))
    return {name: (about.split()[0], about.split()[2]) for about, name in pairs}


def _hidden(tree: Path, index: dict[str, tuple[str, str]]) -> set[str]:
    """The files and folders that a sparse checkout leaves out."""
    skipped = {p for name, (tag, _) in index.items() if tag in "Ss" for p in _and_parents(name)}
    return {name for name in skipped if not os.path.lexists(tree / name)}


def _and_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[: count + 1]) for count in range(len(parts))]


def _missing_objects(tree: Path, commit: str, what: str) -> SettingError:
    return SettingError(
        f"this partial clone lacks the base's {what}: run "
        f"`git -C {shlex.quote(str(tree))} diff --stat {commit}`, which downloads what differs"
    )


def _lfs_content(path: Path, current: Path, store: Path) -> Path | None:
    """A file with the content that `path` points to."""
    pointer = path.stat().st_size <= 1024 and _LFS_POINTER.match(path.read_bytes())
    if not pointer:
        return path
    oid = pointer[1].decode()
    if current.is_file() and current.stat().st_size == int(pointer[2]):
        digest = hashlib.sha256()
        with current.open("rb") as file:
            while block := file.read(_LARGE):
                digest.update(block)
        if digest.hexdigest() == oid:
            return current
    stored = store / "lfs" / "objects" / oid[:2] / oid[2:4] / oid
    return stored if stored.is_file() else None
