"""Makes one of the base's processes import the checkout wherever it would import the working tree.

Our sitecustomize.py calls `install` as each of them starts, so this module imports little. The
work is done below sys.meta_path, since pytest's hook goes first there and asks PathFinder. The
entries of sys.path stay as they are, so that a project's metadata is still found.
"""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import os
import sys
import zipimport
from collections import defaultdict
from collections.abc import Mapping
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..hooks import children
from ..hooks.imports import when_imported
from ..runtime.roles import PACKAGE

SITE = "s3throughput-site"
"""The name of the folder on PYTHONPATH through which the base's processes get here."""
SETTINGS = "redirect"
"""The file in that folder with the keyword arguments of `_install`."""
SOURCES = "sources"
"""The file in that folder with the names of the working tree's Python files."""
METADATA = "plugin"
"""The subfolder with this plugin's entry point."""
PACKAGES = "site-packages"
"""The subfolder with the base's own packages. This name makes profiles treat them as libraries."""
MARSHAL_VERSION = 4
"""The base may run under another Python, and every supported one reads this version."""

_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_spec_from_file = importlib.util.spec_from_file_location

watch: StrayWatch | None = None
"""This is None unless the redirect has been installed in this process."""


def install(site: str) -> None:
    _install(site, **marshal.loads(read(f"{site}/{SETTINGS}")))


def _install(
    site: str, tree: str, base: str, never_writes_bytecode: bool, prefix: str, shadowed: list[str]
) -> None:
    """The base's own packages are for the interpreter at `prefix`, and hide those in `shadowed`."""
    global watch
    sys.dont_write_bytecode = True
    sys.path.insert(0, f"{site}/{METADATA}")
    places = Places(tree, base, site)
    _restart_script(places)
    # Another environment's Python, such as the aws command's, keeps the packages that it has.
    if prefix and os.path.realpath(prefix) == os.path.realpath(sys.prefix):
        places.shadowed = shadowed
        _add_packages(f"{site}/{PACKAGES}", shadowed)
    _redirect_imports(places)
    new_watch = StrayWatch(places)
    new_watch.install(never_writes_bytecode)
    when_imported("runpy", lambda module: _redirect_run_path(module, places))
    _keep_in_children(site)
    watch = new_watch


def is_environment(folder: str | os.PathLike[str]) -> bool:
    """Return whether the folder is a virtual or conda environment, or holds installed packages."""
    if os.path.basename(folder) in ("site-packages", "dist-packages"):
        return True
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")


def in_environment(path: str, tree: str) -> bool:
    """Return whether `path` belongs to an interpreter or a virtual environment inside `tree`."""
    prefix = os.path.realpath(sys.base_prefix)
    while path != tree and within(path, tree):
        if path == prefix or is_environment(path):
            return True
        path = os.path.dirname(path)
    return False


class Places:
    """Knows which paths hold the candidate's code, and where the base has the same.

    Its arguments are real paths.
    """

    def __init__(self, tree: str, base: str, site: str) -> None:
        self.tree = tree
        self.base = base
        self.site = site
        self.copies: dict[str, str] = {}
        """Each installed copy of a package or module, and its source relative to the tree."""
        self.shadowed: list[str] = []
        """The folders with packages of which the base has its own version."""
        self._surveyed = {os.path.dirname(os.path.realpath(os.__file__ or ""))}
        self._real_folders: dict[str, str] = {}
        self._environments: dict[str, bool] = {}

    def survey(self, entry: str) -> None:
        """Find the installed copies in an entry of sys.path.

        The first process to search a folder saves what it found, for the other processes to read.
        """
        folder = os.path.realpath(entry)
        if folder in self._surveyed or within(folder, self.base) or within(folder, self.site):
            return
        self._surveyed.add(folder)
        if not os.path.isdir(folder):
            return
        status = os.stat(folder)
        note = f"{self.site}/copies-{status.st_dev}-{status.st_ino}-{status.st_mtime_ns}"
        if not os.path.exists(note):
            sources = Sources(self.tree, marshal.loads(read(f"{self.site}/{SOURCES}")))
            copies = sources.copies_in(folder)
            sources.lend_built_files(copies, self.base)
            copies |= sources.only_in_base(copies, self.base)
            with open(f"{note}.{os.getpid()}", "wb") as file:
                marshal.dump(copies, file, MARSHAL_VERSION)
            os.replace(file.name, note)
        self.copies.update(marshal.loads(read(note)))

    def real(self, path: str) -> str:
        """Return the real path, with only one system call for a file in a known folder."""
        folder, name = os.path.split(path)
        if not os.path.isabs(path) or name in ("", ".", "..") or os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = self.real(folder)
        return os.path.join(self._real_folders[folder], name)

    def is_users(self, real: str) -> bool:
        """Return whether writing there would change the working tree."""
        return within(real, self.tree) and not (within(real, self.base) or within(real, self.site))

    def counterpart(self, path: str) -> str | None:
        """Return where the base has, or would have, this code of the candidate's, or else None."""
        real = self.real(path)
        # Both sides run the same copy of this plugin, even if it lies in the working tree.
        name = None if within(real, _OUR_FOLDER) else self._name_in_tree(real)
        if name is None:
            return None
        in_base = os.path.normpath(os.path.join(self.base, name))
        is_shared_by_link = os.path.realpath(in_base) == real
        return None if is_shared_by_link else in_base

    def is_shadowed(self, path: str) -> bool:
        """Return whether this is an installed file of which the base has its own version."""
        for folder in self.shadowed:
            if within(real := self.real(path), folder):
                own = f"{self.site}/{PACKAGES}{real[len(folder) :]}"
                if os.path.isfile(own) and not os.path.samefile(own, real):
                    return True
        return False

    def _name_in_tree(self, real: str) -> str | None:
        folder = real
        while self.copies and folder:
            if folder in self.copies:
                return self.copies[folder] + real[len(folder) :]
            folder = folder.rpartition("/")[0]
        if not self.is_users(real):
            return None
        folder = real if os.path.isdir(real) else os.path.dirname(real)
        if folder not in self._environments:
            self._environments[folder] = in_environment(folder, self.tree)
        return None if self._environments[folder] else os.path.relpath(real, self.tree)


def _restart_script(places: Places) -> None:
    """Run the base's file in place of `python /tree/train.py`, which takes no import."""
    script = sys.argv[0]
    is_file = script not in ("", "-", "-c", "-m") and os.path.isfile(script)
    if is_file and (in_base := places.counterpart(script)):
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, in_base, *sys.argv[1:]])


def _add_packages(folder: str, shadowed: list[str]) -> None:
    """Put the folder of the base's own packages on sys.path, just before the installed ones."""
    is_installed = [
        entry.endswith(("site-packages", "dist-packages")) or os.path.realpath(entry) in shadowed
        for entry in sys.path
    ]
    sys.path.insert([*is_installed, True].index(True), folder)
    # A .pth file may have imported one already, or have made its namespace package.
    own = {name.removesuffix(".py") for name in os.listdir(folder)} - sys.stdlib_module_names
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]


def _redirect_run_path(runpy: Any, places: Places) -> None:
    original = runpy.run_path

    def run_path(path_name: Any, *arguments: Any, **options: Any) -> Any:
        in_base = places.counterpart(os.fsdecode(path_name))
        return original(in_base or path_name, *arguments, **options)

    runpy.run_path = run_path


def _keep_in_children(site: str) -> None:
    """Keep the redirect in children, though a test sets PYTHONPATH or gives a bare environment."""

    def with_site(python_path: str) -> str:
        # A test that compares revisions itself has a site of its own, which replaces ours.
        entries = python_path.split(os.pathsep)
        first = next((entry for entry in entries if os.path.basename(entry) == SITE), site)
        return children.python_path_with(first, python_path)

    def missing_from(variables: Mapping[str, str]) -> dict[str, str]:
        python_path = with_site(variables.get("PYTHONPATH", ""))
        needed = {"PYTHONPATH": python_path, "PYTHONDONTWRITEBYTECODE": "1"}
        return {name: value for name, value in needed.items() if variables.get(name) != value}

    children.keep_in_environment(missing_from)

    # multiprocessing and os.system start their children without the subprocess module.
    original_put = os.putenv
    original_unset = os.unsetenv

    def putenv(name: Any, value: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            value = with_site(os.fsdecode(value))
        original_put(name, value)

    def unsetenv(name: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            original_put(name, site)
        else:
            original_unset(name)

    os.putenv = putenv
    os.unsetenv = unsetenv


def _redirect_imports(places: Places) -> None:
    def finder_for(entry: str) -> Any:
        if entry in sys.path or ("" in sys.path and entry == os.getcwd()):
            places.survey(entry)
        real = places.real(entry)
        in_base = places.counterpart(entry)
        if in_base and os.path.isfile(in_base):
            return zipimport.zipimporter(in_base)
        if in_base and (os.path.exists(entry) or os.path.exists(in_base)):
            holds_copies = any(within(copy, real) and copy != real for copy in places.copies)
            return _Finder(entry if holds_copies and real != places.tree else in_base, places)
        if os.path.isdir(entry):
            return _Finder(entry, places)
        raise ImportError("not a folder", path=entry)

    def spec_from_file(name: str, location: Any = None, **options: Any) -> ModuleSpec | None:
        in_base = None
        if location and not options.get("loader"):
            in_base = places.counterpart(os.fsdecode(location))
        if in_base and not os.path.exists(in_base):
            raise ModuleNotFoundError(f"the base revision has no {location}", name=name)
        return _spec_from_file(name, in_base or location, **options)

    for entry in list(sys.path):
        places.survey(entry)
    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()
    standard = machinery.BuiltinImporter, machinery.FrozenImporter, machinery.PathFinder
    for finder in sys.meta_path:
        if finder not in standard and hasattr(finder, "find_spec"):
            _redirect_finder(finder, places)
    importlib.util.spec_from_file_location = spec_from_file  # type: ignore[assignment]


def _redirect_finder(finder: Any, places: Places) -> None:
    """Redirect an editable install's finder, which has its own table of the candidate's files."""
    original = finder.find_spec

    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == PACKAGE:
            return None
        return _relocated(original(name, path, target), places)

    finder.find_spec = find_spec


class _Finder(FileFinder):
    """Finds the modules of one folder, with the base's in place of any of the candidate's."""

    def __init__(self, path: str, places: Places) -> None:
        super().__init__(path, *_LOADERS)
        self._places = places
        self._real = places.real(path)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        places = self._places
        stem = f"{self._real}/{fullname.rpartition('.')[2]}"
        if source := places.copies.get(stem) or places.copies.get(f"{stem}.py"):
            return _spec_at(fullname, os.path.normpath(f"{places.base}/{source}"))
        spec = super().find_spec(fullname, target)
        if spec and not spec.loader and _holds_only_lent_data(stem, places):
            return None
        return _relocated(spec, places)


def _relocated(spec: ModuleSpec | None, places: Places) -> ModuleSpec | None:
    if not (spec and spec.has_location and spec.origin):
        return spec
    in_base = places.counterpart(spec.origin)
    if not in_base:
        return spec
    is_package = os.path.basename(in_base).startswith("__init__.")
    return _spec_at(spec.name, os.path.dirname(in_base) if is_package else in_base)


def _spec_at(name: str, path: str) -> ModuleSpec | None:
    """Find the package or module at `path`. Today's package may be a module in the base."""
    folder, stem = os.path.split(path)
    if not os.path.isdir(path):
        stem = stem.partition(".")[0]
    package = f"{folder}/{stem}"
    if os.path.isfile(f"{package}/__init__.py"):
        return _spec_from_file(name, f"{package}/__init__.py")
    found = FileFinder(folder, *_LOADERS).find_spec(stem)
    if found and found.origin:
        return _spec_from_file(name, found.origin)
    if not found or not _holds_code(package):
        return None
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [package]
    return namespace


def _holds_only_lent_data(folder: str, places: Places) -> bool:
    """Return whether the checkout has this folder only to link the data of a newer package."""
    if not within(folder, places.base) or os.path.islink(folder):
        return False
    in_tree = places.tree + folder[len(places.base) :]
    return os.path.exists(f"{in_tree}/__init__.py") and not _holds_code(folder)


def _holds_code(folder: str) -> bool:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return any(path.endswith(".py") and not os.path.islink(path) for path in paths)


def loaded_modules() -> list[tuple[str, str]]:
    """Return each module's name and file, without waking a lazy module."""
    found = []
    for name, module in sys.modules.copy().items():
        try:
            path = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(path, str):
            found.append((name, path))
    return found


class StrayWatch:
    """Records the candidate's modules that get past the redirect, in a file for all processes."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._file = f"{places.site}/strays"
        self._seen: set[str] = set()

    def install(self, never_writes_bytecode: bool) -> None:
        """Check each module as it loads, since a worker may end without notice."""
        places = self._places
        original = SourceFileLoader.get_code
        prefix = sys.pycache_prefix

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            path = os.fsdecode(loader.path)
            self._check(fullname, path)
            # Bytecode is kept as on the candidate's side, but never in the working tree.
            is_users = not prefix and places.is_users(places.real(os.path.dirname(path)))
            is_diverted = is_users and not os.path.exists(importlib.util.cache_from_source(path))
            if is_diverted:
                sys.pycache_prefix = f"{places.site}/bytecode"
            sys.dont_write_bytecode = never_writes_bytecode or (is_users and not is_diverted)
            try:
                return original(loader, fullname)
            finally:
                sys.dont_write_bytecode = True  # This is for pytest, which writes its own.
                if is_diverted:
                    sys.pycache_prefix = prefix

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
        self._check_loaded_modules()

    def _check(self, name: str, path: str) -> None:
        if path not in self._seen:
            self._seen.add(path)
            if self._places.counterpart(path) or self._places.is_shadowed(path):
                with open(self._file, "ab") as file:
                    file.write(os.fsencode(f"{name} was imported from {path}\0"))

    def _check_loaded_modules(self) -> None:
        """Check the modules that were loaded before the redirect, or by another kind of loader."""
        for name, path in loaded_modules():
            if path not in self._seen and os.path.isfile(path):
                self._check(name, path)

    def strays(self) -> list[str]:
        self._check_loaded_modules()
        return list(dict.fromkeys(os.fsdecode(read(self._file)).split("\0")[:-1]))


class Sources:
    """The working tree's Python files, by which it finds the copies that an installer has made.

    `pip install .` records the project's folder in direct_url.json, and the files that it copied in
    RECORD. A package that came by way of a wheel, as under tox, has no such record. It is a copy if
    the tree has a package of its name, and the two share a file byte for byte.

    All names are relative to the tree.
    """

    def __init__(self, tree: str, names: list[str]) -> None:
        self.tree = tree
        self._names = set(names)
        self._parts = {part for name in names for part in name.split("/")}
        self._by_basename: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_basename[os.path.basename(name)].append(name)

    def copies_in(self, folder: str) -> dict[str, str]:
        """Return the source of each package and module in this entry of sys.path that is a copy."""
        projects = self._installed_from_tree(folder)
        copies = {}
        pending = [name for name in _listing(folder) if name != PACKAGE]
        while pending:
            name = pending.pop()
            path = os.path.join(folder, name)
            if name not in projects and os.path.basename(name) not in self._parts:
                continue
            if _is_importable(path):
                if source := self._source_of(path, projects.get(name)):
                    copies[path] = source
            elif not os.path.islink(path):  # Other projects may share a namespace package.
                pending += [f"{name}/{inner}" for inner in _listing(path)]
        return copies

    def _installed_from_tree(self, folder: str) -> dict[str, str]:
        """Return the project's folder for each file and folder that was installed from the tree."""
        # Only the first process to search a folder gets here, so the others skip this import.
        from ..runtime.installs import local_installs

        installed = {}
        if os.path.basename(folder).startswith("__editable__.") and within(folder, self.tree):
            # This is setuptools' tree of links, which has no record of its own.
            installed = {suffix[1:]: self.tree for suffix in _suffixes(folder)}
        for project, names in local_installs(folder):
            if within(project, self.tree):
                installed.update(dict.fromkeys(names, project))
        return {
            name.rsplit("/", depth)[0]: project
            for name, project in installed.items()
            for depth in range(name.count("/") + 1)
            if name.endswith(".py")
        }

    def _source_of(self, copy: str, project: str | None) -> str | None:
        """Return the package or module of the tree that `copy` was made from, if any."""
        # For each place in the tree that has some of the copy's files: whether each is identical.
        places: defaultdict[str, list[bool]] = defaultdict(list)
        for suffix in _suffixes(copy):
            for name in self._by_basename.get(os.path.basename(copy + suffix), []):
                place = f"./{name}".removesuffix(suffix)
                if f"/{name}".endswith(suffix) and self._may_be_source(place, copy, project):
                    places[place].append(self._is_identical(copy + suffix, name))
        namesakes = [place for place in places if _have_same_name(place, copy)]
        # A build may rename a package, and a project may have tests/shop beside src/shop.
        source = max(
            namesakes or places,
            key=lambda place: (sum(places[place]), len(places[place]), -len(place)),
            default=None,
        )
        if source is None:
            return None
        is_itself = copy == os.path.realpath(copy) == os.path.normpath(f"{self.tree}/{source}")
        is_recorded = project is not None and source in namesakes
        return source if not is_itself and (is_recorded or any(places[source])) else None

    def _may_be_source(self, place: str, copy: str, project: str | None) -> bool:
        if project:
            return within(os.path.normpath(f"{self.tree}/{place}"), project)
        is_vendored = os.path.normpath(f"{place}/../__init__.py") in self._names
        return _have_same_name(place, copy) and not is_vendored

    def _is_identical(self, path: str, name: str) -> bool:
        content = read(path)
        return bool(content.strip()) and content == read(os.path.join(self.tree, name))

    def lend_built_files(self, copies: dict[str, str], base: str) -> None:
        """Link into the base's packages the files that only the build has made."""
        for copy, source in copies.items():
            package = os.path.normpath(f"{base}/{source}")
            if not os.path.isdir(package):
                continue
            for suffix in _suffixes(copy):
                leads_out = not within(os.path.realpath(package + suffix), base)
                if leads_out or os.path.lexists(f"{self.tree}/{source}{suffix}"):
                    continue
                # A build may take a file from elsewhere in the tree.
                target = copy + suffix
                for name in self._by_basename.get(os.path.basename(target), []):
                    if self._is_identical(target, name):
                        target = f"{base}/{name}"
                        break
                with contextlib.suppress(OSError):  # The base has its own.
                    os.makedirs(os.path.dirname(package + suffix), exist_ok=True)
                    os.symlink(target, package + suffix)

    def only_in_base(self, copies: dict[str, str], base: str) -> dict[str, str]:
        """Return the place where each package that only the base has would be, with its source."""
        found = {}
        for copy, source in copies.items():
            parent = os.path.dirname(source)
            for name in _listing(f"{base}/{parent}") if parent else ():
                place = f"{os.path.dirname(copy)}/{name}"
                is_taken = os.path.lexists(place) or os.path.lexists(f"{self.tree}/{parent}/{name}")
                if _is_importable(f"{base}/{parent}/{name}") and not is_taken:
                    found[place] = f"{parent}/{name}"
        return found


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def read(path: str) -> bytes:
    """Return the file's content, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _have_same_name(path: str, other: str) -> bool:
    return os.path.basename(path) == os.path.basename(other)


def _is_importable(path: str) -> bool:
    return path.endswith(".py") or os.path.exists(f"{path}/__init__.py")


def _suffixes(path: str) -> list[str]:
    """Return the path of each file below `path`, as a suffix such as "/data/load.py"."""
    if not os.path.isdir(path):
        return [""]
    found = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += [f"{folder[len(path) :]}/{name}" for name in names]
    return found


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
