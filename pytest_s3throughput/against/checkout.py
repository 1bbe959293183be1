"""Finds the base revision and checks it out, or copies the working tree in the same way.

Nothing here writes in the user's repository, or fetches. The checkout is a repository of its own,
which borrows the user's objects and has no remote, so what a test does with git there stays there.
It gets links to the data that git does not track, but never to the candidate's code.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..results.errors import SettingError
from ..runtime.scratch import MARK
from .base_imports import is_environment
from .git import SUBMODULE, SYMLINK, Entry, Git, GitError

_FULL_HISTORY = "in GitHub Actions, give actions/checkout `fetch-depth: 0`"
_SHORTEST_HASH = 4
"""git takes no shorter prefix for a hash."""
_SHA256_LENGTH = 64
_LFS_POINTER = re.compile(rb"version https://git-lfs.*?\noid sha256:(\w{64})\nsize (\d+)\n", re.S)
_LONGEST_POINTER = 1024
"""This is the limit in Git LFS's specification."""
_LARGE = 1 << 20
"""A tracked file above this size is data, which is linked and not copied."""
_LITTER = re.compile(
    r"__pycache__|.*\.py[co]|.*\.egg-info|__editable__.*|\.coverage(\..*)?|\.git|\.benchmarks"
    r"|\.(pytest|mypy|ruff|import_linter|grimp)_cache|\.hypothesis|\.ipynb_checkpoints"
    r"|\.testmondata.*|\.DS_Store"
)
_CODE = re.compile(
    r".*\.(py|pyw|pyx|pth)|\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg"
)
_COMPILED = re.compile(r".*\.(so(\.\d+)*|pyd|dylib)")
_NATIVE = re.compile(r".*\.(c|cc|cpp|cxx|h|hh|hpp|cu|cuh|pyx|pxd|pxi|rs|f|f90)|Cargo\.(toml|lock)")
_COMPILES = re.compile(rb"ext.modules|cythonize|maturin|setuptools.rust|scikit.build|mesonpy")
_BUILD_FOLDERS = {"build", "_build", "_skbuild", "dist"}
_MOST_NAMED = 3
"""A message names this many files, so that it stays on a line or two."""
_MOST_LINKS = 5000
"""A folder with more entries is lent as one link. This many take about a second to link."""


@dataclass(frozen=True)
class Revision:
    root: Path
    """The top of the user's working tree, resolved."""
    ref: str
    """The revision as the user typed it."""
    commit: str

    @property
    def label(self) -> str:
        short = self.commit[:7]
        is_hash = len(self.ref) >= _SHORTEST_HASH and self.commit.startswith(self.ref.lower())
        return short if is_hash else f"{self.ref} ({short})"

    @cached_property
    def git(self) -> Git:
        return Git(self.root)

    @cached_property
    def changes(self) -> list[str]:
        """The paths that differ from the working tree, without caches. They are listed once."""
        return sorted(name for name in self.git.changes(self.commit) if not is_litter(name))

    def is_working_tree(self) -> bool:
        """Return whether nothing differs: no commit, and no staged, unstaged or untracked file."""
        return not self.changes

    def read(self, name: Path) -> bytes:
        """Return the base's content of a file, or nothing if the base has no regular file there."""
        for path in (name, *name.parents[:-1]):
            if entry := self.git.entries(self.commit, str(path)).get(str(path)):
                if entry.mode == SUBMODULE and path != name:
                    submodule = Revision(self.root / path, entry.hash, entry.hash)
                    return submodule.read(name.relative_to(path))
                is_file = path == name and stat.S_ISREG(int(entry.mode, 8))
                return os.fsencode(self.git.run("cat-file", "blob", entry.hash)) if is_file else b""
        return b""


def resolve(ref: str, start: Path) -> Revision:
    """Return a branch's merge base with HEAD. A commit, a tag or HEAD~2 is used as it is."""
    if not ref.strip() or ref.startswith(("-", "^")) or "\0" in ref:
        raise SettingError(f"{ref!r} is no git revision: name a branch, a tag or a commit")
    git = Git(_root(start))
    if not git.verify("HEAD^{commit}"):
        raise SettingError(f"{git.folder} has no commit yet to compare with: commit first")
    # This takes two steps, since a ref such as :/text would swallow the suffix.
    named = git.verify(ref)
    commit = git.verify(f"{named}^{{commit}}") if named else None
    if not commit:
        advice = _advice_for_unknown_ref(git, ref)
        raise SettingError(f"git knows no commit {ref!r} in {git.folder}: {advice}")
    name = git.ask("rev-parse", "-q", "--verify", "--symbolic-full-name", ref) or ""
    if name.startswith(("refs/heads/", "refs/remotes/")):
        commit = git.ask("merge-base", commit, "HEAD")
    if commit:
        return Revision(git.folder, ref, commit)
    if git.is_shallow():
        raise SettingError(
            f"this clone is too shallow to show where HEAD left {ref}: "
            f"run `git fetch --unshallow {_remote(git, ref)}`; {_FULL_HISTORY}"
        )
    raise SettingError(
        f"{ref} and HEAD have unrelated histories, so no merge base: "
        f"name another branch, or {ref}~0 for that branch's last commit"
    )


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


def _remote(git: Git, ref: str) -> str:
    """Return the remote that `ref` would most likely be fetched from."""
    remotes = git.run("remote").split()
    for remote in remotes:
        if ref.startswith(f"{remote}/"):
            return remote
    return remotes[0] if remotes and "origin" not in remotes else "origin"


def _advice_for_unknown_ref(git: Git, ref: str) -> str:
    """Return what to do about a ref that git does not know."""
    if not git.run("remote"):
        return "check the name with `git branch --all`; there is no remote to `git fetch` it from"
    name = re.split(r"[~^]|@\{", ref.removeprefix("refs/").removeprefix("remotes/"))[0] or "HEAD"
    remote = _remote(git, name)
    is_shallow = git.is_shallow()
    fetch = f"git fetch --unshallow {remote}" if is_shallow else f"git fetch {remote}"
    if git.verify(f"{name}^{{commit}}"):
        if is_shallow:
            return f"the clone is shallow, so run `{fetch}`; {_FULL_HISTORY}"
        return f"check it with `git log {name}`"
    if git.verify(f"refs/remotes/{remote}/{name}"):
        return f"did you mean {remote}/{ref}?"
    branch = name.removeprefix(f"{remote}/")
    refspec = shlex.quote(f"+refs/heads/{branch}:refs/remotes/{remote}/{branch}")
    if branch != name:  # A single-branch clone stores nothing without the refspec.
        advice = f"`{fetch} {refspec}`"
    elif re.fullmatch(r"[0-9a-f]{40,64}", name):
        advice = f"`{fetch} {name}`"
    else:
        advice = f"`{fetch} --tags`, or for a branch `{fetch} {refspec}` and name {remote}/{name}"
    return f"check the name, or run {advice}; {_FULL_HISTORY}"


def check_out(revision: Revision, into: Path) -> list[str]:
    """Make the folder `into`, with links to the data that git does not track. Return warnings."""
    root = revision.root
    into = into.parent.resolve() / into.name
    writer = _Writer(root, Linker(root, into))
    try:
        writer.write(root, revision.git.store(), revision.commit, into)
    except OSError as error:
        raise SettingError(
            f"could not check {revision.label} out in {into}: {error}; "
            "set TMPDIR to a folder with room for it"
        ) from error
    return writer.warnings + stale_extensions(root, writer.linker.linked, revision.changes)


def root_of(start: Path) -> Path:
    """Return the top of the working tree that holds `start`, or outside git that folder itself."""
    try:
        return _root(start)
    except SettingError:
        return start.resolve()


def copy_working_tree(root: Path, into: Path) -> None:
    """Make the folder `into` from the files as they are now. `root` need not be in git."""
    into.mkdir()
    linker = Linker(root, into, copies_code=True)
    git = Git(root)
    if not ((root / ".git").exists() and shutil.which("git")):
        linker.link_folder(root)
        return
    if head := git.verify("HEAD^{commit}"):  # A script may log its commit.
        copy = _repository_that_borrows(git.store(), head, into, git)
        copy.run("update-ref", "--no-deref", "HEAD", head)
        copy.ask("read-tree", head)
    # A file with a merge conflict is listed more than once.
    for name in set(git.fields("ls-files", "-z", "--recurse-submodules")):
        path = root / name
        place = into / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            place.symlink_to(path.readlink())
            linker.retarget(path)
        elif path.is_file() and path.stat().st_size > _LARGE and path.suffix != ".py":
            place.symlink_to(path)
        elif path.is_file():
            shutil.copy(path, place)
    linker.link_untracked(git)
    for name, entry in git.index().items():
        if entry.mode == SUBMODULE and (root / name / ".git").exists():
            linker.link_untracked(Git(root / name))


class _Writer:
    """Writes a commit and its submodules."""

    def __init__(self, root: Path, linker: Linker) -> None:
        self._root = root
        self.linker = linker
        self.warnings: list[str] = []

    def write(self, tree: Path, store: Path, commit: str, into: Path) -> None:
        """Write a commit of the repository that has this working tree and this git folder."""
        # A submodule that was removed has a git folder, and no working tree.
        original = Git(tree) if tree == self._root or (tree / ".git").exists() else None
        checkout = _repository_that_borrows(store, commit, into, original)
        if not checkout.has_object(commit):
            raise _missing_submodule(tree if original else store, commit)
        try:
            entries = checkout.entries(commit)
        except GitError:
            raise _missing_objects(tree, commit, "folders") from None
        index = original.index() if original else {}
        if left_out := _left_out_by_sparse_checkout(tree, index):
            entries = {
                name: entry
                for name, entry in entries.items()
                if left_out.isdisjoint(_with_parents(name))
            }
        files = {name: entry.hash for name, entry in entries.items() if entry.mode != SUBMODULE}
        answers = checkout.run("cat-file", "--batch-check", feed=_lines(files.values()))
        absent = set(re.findall(r"(\w+) missing", answers))
        if missing := [name for name in files if files[name] in absent]:
            raise _missing_objects(tree, commit, first_few(missing))
        checkout.run("update-ref", "--no-deref", "HEAD", commit)
        checkout.run("read-tree", commit)
        checkout.run("checkout-index", "-u", "-z", "--stdin", feed=_lines(files, "\0"))

        links = {name for name in files if entries[name].mode == SYMLINK}
        if original:
            regular = {name: files[name] for name in files if name not in links}
            self._apply_filters(checkout, original, store, regular, index)
        for name in links:
            self.linker.retarget(tree / name)
        for name in sorted(entries.keys() - files.keys()):
            self._write_submodule(checkout, tree, store, name, entries[name].hash, name in index)
        if original:
            self.linker.link_untracked(original)

    def _write_submodule(
        self, checkout: Git, tree: Path, store: Path, name: str, commit: str, is_tracked: bool
    ) -> None:
        (checkout.folder / name).mkdir(parents=True, exist_ok=True)
        if (tree / name / ".git").exists():
            inner_store = Git(tree / name).store()
        elif is_tracked:  # The user has not initialised it either.
            return
        else:  # git keeps the objects of a submodule that was removed or moved.
            inner_store = store / "modules" / _submodule_name(checkout, name)
            if not (inner_store / "objects").is_dir():
                self.warnings.append(
                    f"the base's submodule {name} is empty, since this clone never had it: "
                    "run `git submodule update --init` once with the base checked out"
                )
                return
        self.write(tree / name, inner_store, commit, checkout.folder / name)

    def _apply_filters(
        self,
        checkout: Git,
        original: Git,
        store: Path,
        files: dict[str, str],
        index: dict[str, Entry],
    ) -> None:
        """Give filtered files their content, from the working tree or from Git LFS's store.

        The filters themselves are not run, since they may download or write in the repository.
        """
        rows = checkout.fields("check-attr", "-z", "--stdin", "filter", feed=_lines(files, "\0"))
        drivers = {
            name: driver
            for name, driver in zip(rows[::3], rows[2::3], strict=True)
            if driver not in ("unspecified", "unset", "set")
        }
        if not drivers:
            return
        edited = set(original.fields("diff-files", "-z", "--name-only"))
        settings = set(original.run("config", "--name-only", "--list").split())
        unfiltered = defaultdict(list)
        for name, driver in drivers.items():
            path = checkout.folder / name
            current = original.folder / name
            content: Path | None = None
            tracked = index.get(name)
            is_same = tracked and tracked.status == "H" and tracked.hash == files[name]
            if is_same and name not in edited:
                content = current
            elif driver == "lfs":
                content = _lfs_content(path, current, store)
            elif settings.isdisjoint([f"filter.{driver}.smudge", f"filter.{driver}.process"]):
                continue
            if content is None:
                unfiltered[driver].append(name)
            elif content == current and content.stat().st_size > _LARGE and path.suffix != ".py":
                path.unlink()
                path.symlink_to(content)
            elif content != path:
                shutil.copyfile(content, path)
        for driver, names in unfiltered.items():
            advice = "its tests may not be able to read that"
            if driver == "lfs":
                advice = f"run `git lfs fetch origin {checkout.line('rev-parse', 'HEAD')}`"
            self.warnings.append(
                f"the base has {first_few(names)} as git stores it, "
                f"without the filter {driver}: {advice}"
            )


def _repository_that_borrows(store: Path, commit: str, into: Path, original: Git | None) -> Git:
    """Make an empty repository that reads its objects from the git folder `store`.

    `git clone --shared` does this only for a complete clone. From a shallow one, as in CI, it
    copies the objects instead, and only those of local branches and tags.
    """
    # With this folder in place, no variable can lead git to the user's repository.
    (into / ".git").mkdir(parents=True)
    git = Git(into, {"GIT_DEFAULT_HASH": "sha256" if len(commit) == _SHA256_LENGTH else "sha1"})
    git.run("init", "--quiet", "--template=")
    (into / ".git/objects/info/alternates").write_bytes(os.fsencode(store / "objects") + b"\n")
    if (store / "shallow").exists():
        shutil.copyfile(store / "shallow", into / ".git/shallow")
    git.run("config", "core.sparseCheckout", "false")
    if original:
        for key in ("core.autocrlf", "core.eol"):
            if value := original.ask("config", key):
                git.run("config", key, value)
        # A project may take its version from `git describe`.
        tags = original.ask("for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        if tags:
            git.run("update-ref", "--stdin", feed=f"{tags}\n")
    return git


def _lines(items: Iterable[str], end: str = "\n") -> str:
    return "".join(item + end for item in items)


def _left_out_by_sparse_checkout(tree: Path, index: dict[str, Entry]) -> set[str]:
    skipped = [name for name, tracked in index.items() if tracked.status in "Ss"]
    paths = {path for name in skipped for path in _with_parents(name)}
    return {path for path in paths if not os.path.lexists(tree / path)}


def _with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[: count + 1]) for count in range(len(parts))]


def _submodule_name(git: Git, path: str) -> str:
    """Return the name that .gitmodules gives to the submodule at `path`."""
    rows = git.ask("config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$") or ""
    for row in rows.split("\0"):
        key, _, value = row.partition("\n")
        if value == path:
            return key.removeprefix("submodule.").removesuffix(".path")
    return path


def _lfs_content(path: Path, current: Path, store: Path) -> Path | None:
    """Return a file with the content that `path` points to, if this machine has one."""
    if path.stat().st_size > _LONGEST_POINTER:
        return path
    pointer = _LFS_POINTER.match(path.read_bytes())
    if not pointer:
        return path
    wanted = pointer[1].decode()
    if current.is_file() and current.stat().st_size == int(pointer[2]):
        digest = hashlib.sha256()
        with current.open("rb") as file:
            while block := file.read(_LARGE):
                digest.update(block)
        if digest.hexdigest() == wanted:
            return current
    stored = store / "lfs" / "objects" / wanted[:2] / wanted[2:4] / wanted
    return stored if stored.is_file() else None


def _missing_submodule(folder: Path, commit: str) -> SettingError:
    return SettingError(
        f"the submodule {folder} lacks the base's commit {commit[:7]}: "
        f"run `git -C {shlex.quote(str(folder))} fetch origin {commit}`"
    )


def _missing_objects(tree: Path, commit: str, what: str) -> SettingError:
    return SettingError(
        f"this partial clone lacks the base's {what}: run "
        f"`git -C {shlex.quote(str(tree))} diff --stat {commit}`, which downloads what differs"
    )


def is_litter(name: str) -> bool:
    """Return whether this path is, or is in, what Python or a tool leaves behind."""
    return any(_LITTER.fullmatch(part) for part in name.split("/"))


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else shown


class Linker:
    """Makes links in the checkout `into`. Its methods take paths of the working tree `root`.

    With `copies_code` the checkout is the candidate's own, and gets copies of its untracked code.
    """

    def __init__(self, root: Path, into: Path, copies_code: bool = False) -> None:
        self._copies_code = copies_code
        self._root = root
        self._into = into
        self.linked: list[Path] = []

    def link_untracked(self, git: Git) -> None:
        listing = "ls-files", "-z", "--others", "--exclude-standard", "--directory"
        # Untracked paths go first, so that a folder of data is lent as a whole.
        for name in git.fields(*listing, "--no-empty-directory"):
            self._link(git.folder / name, with_code=False)
        for name in git.fields(*listing, "--ignored"):
            is_build = not _BUILD_FOLDERS.isdisjoint(name.split("/")[:-1])
            self._link(git.folder / name, with_code=not is_build)
        for name in git.fields(*listing):  # What is left is empty, such as a folder for output.
            if name.endswith("/") and (place := self._free_place(git.folder / name)):
                place.mkdir(parents=True, exist_ok=True)

    def link_folder(self, folder: Path) -> None:
        """Link the contents of a folder that is not in git."""
        for path in folder.iterdir():
            self._link(path, with_code=False)

    def retarget(self, path: Path) -> None:
        """Mend a tracked link that leads to the working tree, or out of the checkout."""
        link = self._place(path)
        if link.is_symlink():
            target = os.readlink(link)
            inside = os.path.normpath(path.parent.relative_to(self._root) / target)
            if os.path.isabs(target) or inside.split("/")[0] == "..":
                link.unlink()
                link.symlink_to(self._destination(path.parent / target))

    def _place(self, path: Path) -> Path:
        return self._into / path.relative_to(self._root)

    def _destination(self, path: Path) -> Path:
        """Return where a link to `path` must lead, which is never into the working tree."""
        path = Path(os.path.abspath(path))
        for parent in (*reversed(path.parents), path):
            real = Path(os.path.realpath(parent))
            if real.is_relative_to(self._root):
                return self._place(real / path.relative_to(parent))
        return path

    def _free_place(self, path: Path) -> Path | None:
        """Return the checkout's place for `path`, unless a file or a link is in the way."""
        place = self._place(path)
        if is_litter(str(path.relative_to(self._root))) or os.path.exists(path / MARK):
            return None
        for step in (place, *place.parents):
            if step == self._into:
                break
            if step.is_symlink() or step.is_file():
                return None
        return None if path == self._into else place

    def _link(self, path: Path, with_code: bool) -> None:
        """Link a file or a folder. Code is linked only `with_code`, as generated code is."""
        place = self._free_place(path)
        if place is None:
            return
        if not with_code and _CODE.fullmatch(path.name):
            if self._copies_code and path.is_file():
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, place)
            return
        if not path.is_symlink() and os.path.isdir(path):
            with_code = with_code or is_environment(path)
            is_mixed = self._into.is_relative_to(path) or (not with_code and _holds_code(path))
            if not is_mixed and _is_like_output(path):
                place.mkdir(parents=True, exist_ok=True)
            if is_mixed or place.is_dir():
                for name in os.listdir(path) if os.access(path, os.R_OK | os.X_OK) else ():
                    self._link(path / name, with_code)
                return
        if not place.exists():
            place.parent.mkdir(parents=True, exist_ok=True)
            is_link = path.is_symlink()
            place.symlink_to(self._destination(path.parent / path.readlink()) if is_link else path)
            self.linked.append(path)


def _is_like_output(folder: Path) -> bool:
    """Return whether the folder is small and has no code, so that it is lent file by file.

    The base's code may clear such a folder, which would fail if the folder were a link.
    """
    if os.path.ismount(folder) or is_environment(folder):
        return False
    entries = 0
    for parent, folders, names in os.walk(folder):
        entries += len(folders) + len(names)
        has_mount = any(os.path.ismount(os.path.join(parent, name)) for name in folders)
        if entries > _MOST_LINKS or has_mount or any(map(_CODE.fullmatch, names)):
            return False
    return True


def _holds_code(folder: Path) -> bool:
    return any(_CODE.fullmatch(name) for _, _, names in os.walk(folder) for name in names)


def stale_extensions(root: Path, linked: list[Path], changes: list[str]) -> list[str]:
    """Return a warning if both sides will run one build of native code that has changed."""
    built = [path for path in linked if _COMPILED.fullmatch(path.name)]
    # Cython and mypyc compile a Python module into a file beside it.
    compiled_modules = {path.parent / f"{path.name.split('.')[0]}.py" for path in built}
    sources = [
        name
        for name in changes
        if _NATIVE.fullmatch(os.path.basename(name)) or root / name in compiled_modules
    ]
    if not sources:
        return []
    for folder in linked:
        if not _BUILD_FOLDERS.isdisjoint(folder.relative_to(root).parts):
            built += [path for path in folder.rglob("*") if _COMPILED.fullmatch(path.name)]
    projects = {root / parent for name in sources for parent in Path(name).parents}
    recipes = [folder / name for folder in projects for name in ("setup.py", "pyproject.toml")]
    compiles = any(recipe.is_file() and _COMPILES.search(recipe.read_bytes()) for recipe in recipes)
    if not built and not compiles:
        return []
    what = first_few([str(path.relative_to(root)) for path in built]) or "the compiled extensions"
    return [
        f"{first_few(sources)} changed, but both sides use the working tree's build of {what}, "
        "so that change is not measured: compare it with a saved baseline"
    ]
