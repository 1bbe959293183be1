"""A git revision as the baseline. Nothing here writes in the user's repository, or fetches."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..results.errors import SettingError
from .git import SUBMODULE, SYMLINK, Git, GitError, dependencies, lists_dependencies
from .untracked import Linker, first_few, is_litter, stale_extensions

# Writes a commit into a repository of its own, which borrows the user's objects.
#
# It has no remote, so it cannot fetch, and what a test does with git there stays there.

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
            raise _missing_objects(tree, commit, first_few(missing))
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
                f"the base has {first_few(names)} as git stores it, without the filter {driver}: "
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
