"""Gives the base its own version of each package that the two revisions ask for differently.

The environment belongs to the working tree, and is never changed. The base's versions are installed
in a cache, and a folder of links to them goes before site-packages in the base's processes.
"""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import packaging
from packaging.requirements import InvalidRequirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from ..results.redaction import redact
from ..results.result import Difference
from . import requirements
from .base_imports import is_environment
from .checkout import Revision, first_few
from .package_cache import Installer, PackageCache, PackagesError, files_of
from .requirements import Listing, Need

_SAME_ON_BOTH_SIDES = frozenset({"pytest-s3throughput", "pytest", "pytest-benchmark", "pluggy"})
"""These do the measuring, and the two sides' processes must understand each other."""
_MAIN_FILES = frozenset(
    "requirements.txt requirements.in requirements.lock constraints.txt pyproject.toml setup.cfg "
    "setup.py uv.lock poetry.lock pdm.lock Pipfile.lock pylock.toml environment.yml "
    "environment.yaml conda-lock.yml pixi.toml pixi.lock".split()
)
_FOR_DOCS = re.compile(r"(?<![a-z])docs?(?![a-z])")
_LEAST_INSTALLED = 0.75
"""An environment follows a list if it has this share of it. CI often leaves a package or two out,
and a list for another job has about half of its packages in common with any environment."""
_OR_NAME_AN_INTERPRETER = (
    "or name an interpreter that has the base's packages with --throughput-base-python"
)
_SECONDS_TO_ANSWER = 60
"""An interpreter answers in well under a second. This limit only ends a hang."""
_DESCRIBE_INTERPRETER = """
import sys
path = sys.path[:] = [entry for entry in sys.path if entry]
import json, sysconfig
sys.path = [*path, sys.argv[1]]
from packaging.markers import default_environment
platform = f"{sysconfig.get_config_var('EXT_SUFFIX')} {sysconfig.get_platform()}"
print(json.dumps([sys.executable, sys.prefix, path, platform, default_environment()]))
"""


@dataclass(frozen=True)
class BasePackages:
    """What the base has in place of the environment's packages. By default, that is nothing."""

    changes: list[Difference] = field(default_factory=list)
    """Each package with the base's version, and the environment's or None."""
    warnings: list[str] = field(default_factory=list)
    """Names the packages whose requirements differ, but which both sides run in one version."""
    links: Mapping[str, Path] = field(default_factory=dict)
    """The files and folders to put before site-packages, by their names there."""
    prefix: str = ""
    """The `sys.prefix` of the interpreter that they are for."""
    shadowed: tuple[str, ...] = ()
    """The entries of its `sys.path` that hold the other versions."""
    release: Callable[[], None] = lambda: None
    """Ends the use of the cached folders, so that `s3throughput clean` may delete them."""


def base_packages(revision: Revision, python: str, cache_folder: Path) -> BasePackages:
    """Install in the cache each package that the base needs in another version than `python` has.

    Raises:
        PackagesError: if the comparison would leave a changed package unmeasured.
    """
    sources = _read_sources(revision)
    if not any(source.has_changed for source in sources):
        return BasePackages()
    cache = PackageCache(cache_folder)
    try:
        return _Planner(sources, _Environment(python, revision.root), cache).packages()
    except BaseException:
        cache.release()
        raise


@dataclass(frozen=True)
class _Source:
    """One listing, as the base has it and as the working tree has it."""

    label: str
    is_main: bool
    """Whether a project in the current folder is usually installed from this file."""
    before: Listing
    after: Listing

    @property
    def has_changed(self) -> bool:
        markers = [[need.markers for need in side.needs] for side in (self.before, self.after)]
        return self.before != self.after or markers[0] != markers[1]


def _read_sources(revision: Revision) -> list[_Source]:
    root = revision.root
    changes = set(revision.changes)
    if not changes:
        return []

    @functools.cache
    def read_today(path: Path) -> bytes:
        return path.read_bytes() if path.is_file() else b""

    @functools.cache
    def read_base(path: Path) -> bytes:
        path = Path(os.path.realpath(path))
        if path.is_relative_to(root):
            name = path.relative_to(root)
            if not changes.isdisjoint(map(str, [name, *name.parents])):
                return revision.read(name)
        return read_today(path)

    here = Path.cwd().resolve()
    sources = []
    for name in sorted({*revision.git.fields("ls-files", "-z"), *changes}):
        if not requirements.lists_packages(name):
            continue
        path = root / name
        is_main = path.name in _MAIN_FILES and (path.parent in (root, here, *here.parents))
        # A requirements file changes with the files that it includes.
        may_matter = is_main or name in changes or requirements.is_requirements_file(name)
        folders = [root / parent for parent in PurePosixPath(name).parents[:-1]]
        if may_matter and not any(map(is_environment, folders)):
            before = requirements.listings(root, name, read_base)
            after = requirements.listings(root, name, read_today)
            for group in {**before, **after}:
                label = f"{name} [{group}]" if group else name
                sides = before.get(group, Listing()), after.get(group, Listing())
                sources.append(_Source(label, is_main and not group, *sides))
    return sources


class _Package:
    """An installed distribution."""

    def __init__(self, distribution: metadata.Distribution) -> None:
        self.distribution = distribution
        fields = distribution.metadata
        self.name: str = canonicalize_name(fields.get_all("Name", [""])[0])
        self.version: str = fields.get_all("Version", [""])[0]
        self.home = Path(str(distribution.locate_file("")))
        self._origin = json.loads(distribution.read_text("direct_url.json") or "{}")

    @property
    def label(self) -> str:
        commit = self._origin.get("vcs_info", {}).get("commit_id")
        return f"{self.version} ({commit[:7]})" if commit else self.version

    def is_built_from(self, tree: Path) -> bool:
        folder = unquote(urlsplit(self._origin.get("url", "")).path)
        return "dir_info" in self._origin and Path(folder).resolve().is_relative_to(tree)

    def satisfies(self, need: Need) -> bool:
        if not need.url:
            try:
                return not need.specifier or need.specifier.contains(self.version, prereleases=True)
            except InvalidVersion:
                return False
        wanted = _address(os.path.expandvars(need.url))
        address = _address(self._origin.get("url", ""))
        vcs = self._origin.get("vcs_info")
        if not vcs:
            return wanted == address
        if wanted == address:
            return "requested_revision" not in vcs
        repository, _, ref = wanted.rpartition("@")
        is_at_ref = vcs.get("requested_revision") == ref or vcs["commit_id"].startswith(ref)
        return repository == address and is_at_ref

    def needs(self, machine: Mapping[str, str], extras: Iterable[str]) -> list[Need]:
        found = []
        for text in self.distribution.requires or []:
            try:
                found.append(Need.parse(text))
            except InvalidRequirement:
                continue  # Some old releases have such lines, and their installers skipped them.
        return [need for need in found if need.applies(machine, extras)]


def _address(url: str) -> str:
    """Return a URL without the parts that installers record differently, or not at all."""
    parts = urlsplit(url)
    return (parts.hostname or "") + re.sub(r"(\.git)?/?(?=@|$)", "", unquote(parts.path))


def _packages_in(path: Iterable[str]) -> dict[str, _Package]:
    packages: dict[str, _Package] = {}
    for distribution in metadata.distributions(path=list(path)):
        # An interrupted installer leaves folders that have no metadata.
        if distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"):
            package = _Package(distribution)
            packages.setdefault(package.name, package)
    return packages


class _Environment:
    """The interpreter that both sides run, and what it has installed."""

    def __init__(self, python: str, tree: Path) -> None:
        self.tree = tree
        command = [
            python,
            "-B",
            "-c",
            _DESCRIBE_INTERPRETER,
            str(Path(packaging.__file__).parents[1]),
        ]
        try:
            answer = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                timeout=_SECONDS_TO_ANSWER,
            ).stdout.splitlines()[-1]
            executable, self.prefix, path, platform, self.machine = json.loads(answer)
            self.packages = _packages_in(path)
        except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
            raise PackagesError(
                f"{python} did not say which packages it has ({type(error).__name__}): check that "
                "it is Python 3.10 or later"
            ) from None
        installers = [
            package.distribution.read_text("INSTALLER") or "" for package in self.packages.values()
        ]
        prefers_uv = "uv" in map(str.strip, installers)
        self.installer = Installer(executable, platform, "pip" in self.packages, prefers_uv, tree)

    def has(self, name: str) -> bool:
        """Return whether it has this package, from any installer."""
        records = Path(self.prefix).glob("conda-meta/*.json")
        from_conda = {canonicalize_name(record.name.rsplit("-", 2)[0]) for record in records}
        return name in self.packages or name in from_conda


class _View:
    """A source's needs that apply on this machine, by package."""

    def __init__(self, source: _Source, environment: _Environment) -> None:
        self.source = source
        self.label = source.label
        self.is_for_docs = not source.is_main and bool(_FOR_DOCS.search(source.label))
        self._environment = environment
        self.before = self._by_name(source.before)
        self.after = self._by_name(source.after)
        names = {*self.before, *self.after}
        self.changed = {name for name in names if {*self.before[name]} != {*self.after[name]}}

    def _by_name(self, listing: Listing) -> defaultdict[str, list[Need]]:
        needs = defaultdict(list)
        for need in listing.needs:
            if need.applies(self._environment.machine):
                needs[need.name].append(need)
        return needs

    @cached_property
    def is_followed(self) -> bool:
        """Whether the environment seems to have been installed from this source."""
        if self.source.is_main or self.is_for_docs:
            return self.source.is_main
        before = {name for name, needs in self.before.items() if needs}
        after = {name for name, needs in self.after.items() if needs}
        names = before & after or before or after
        installed = names & self._environment.packages.keys()
        return bool(names) and len(installed) >= _LEAST_INSTALLED * len(names)


def _allows(needs: list[Need], package: _Package) -> bool:
    """Return whether the installed package meets the needs.

    Several pins are alternatives, as for conflicting extras, so one will do. Ranges must all hold.
    """
    pins = [need for need in needs if need.is_pinned]
    return any(map(package.satisfies, pins)) if pins else all(map(package.satisfies, needs))


def _is_pinned(needs: list[Need]) -> bool:
    return any(need.is_pinned for need in needs)


def _extras(needs: list[Need]) -> frozenset[str]:
    return frozenset(extra for need in needs for extra in need.extras)


class _Planner:
    """Chooses and installs the base's version of each changed package, and of its dependencies."""

    def __init__(
        self, sources: list[_Source], environment: _Environment, cache: PackageCache
    ) -> None:
        self._environment = environment
        self._installed = environment.packages
        self._cache = cache
        self._views = [_View(source, environment) for source in sources]
        self._followed = [view for view in self._views if view.is_followed]
        self._followed.sort(key=lambda view: not view.source.is_main)
        self._own: dict[str, _Package] = {}
        """The base's own packages so far."""
        self._unmeasured: dict[str, str] = {}
        """The installed version of each changed package, to warn of if the base runs it too."""

    def packages(self) -> BasePackages:
        changed = sorted({name for view in self._views for name in view.changed})
        self._refuse_what_was_not_read(changed)
        wanted = [need for name in changed if (need := self._decide(name))]
        seen: set[Need] = set()
        while wanted:
            seen.update(wanted)
            self._install([need for need in wanted if self._is_lacking(need)])
            wanted = [need for need in self._dependencies_of(wanted) if need not in seen]

        changes = []
        for name, package in sorted(self._own.items()):
            installed = self._installed.get(name)
            changes.append(Difference(name, package.label, installed and installed.label))
        same = [text for name, text in self._unmeasured.items() if name not in self._own]
        warnings = (
            [f"the requirements differ, but both sides ran {first_few(same)}"] if same else []
        )
        replaced = [self._installed[name] for name in self._own if name in self._installed]
        return BasePackages(
            changes,
            warnings,
            _links(self._own.values(), replaced),
            self._environment.prefix,
            tuple({str(package.home) for package in replaced}),
            self._cache.release,
        )

    def _refuse_what_was_not_read(self, changed: list[str]) -> None:
        for view in self._views:
            before = view.source.before
            after = view.source.after
            if view.is_followed and (lines := sorted(before.unreadable ^ after.unreadable)):
                raise PackagesError(
                    redact(
                        f"{view.label} has changed where it cannot be read ({lines[0]}): write "
                        f"each package as NAME==VERSION or NAME @ URL, {_OR_NAME_AN_INTERPRETER}"
                    )
                )
            named = set(map(requirements.conda_package, before.conda_lines ^ after.conda_lines))
            names = sorted(name for name in named if name and self._environment.has(name))
            names = [name for name in names if name not in {*changed, *_SAME_ON_BOTH_SIDES}]
            if names and not view.is_for_docs:
                raise PackagesError(
                    f"{view.label} changes {first_few(names)}, and conda's packages cannot be "
                    "installed for the base alone: make the base's environment, and name its "
                    "interpreter with --throughput-base-python"
                )

    def _decide(self, name: str) -> Need | None:
        """Return what the base asks of a package that changed, or None to leave it as it is."""
        views = [view for view in self._views if name in view.changed]
        package = self._installed.get(name)
        if package is None:
            # The base needs it only if it was dropped. Otherwise it is for another job.
            is_dropped = not any(view.after[name] for view in self._followed)
            needs = [need for view in views if view.is_followed for need in view.before[name]]
            is_needed = is_dropped and any(need.is_required for need in needs)
            return self._version_for_base(needs) if is_needed else None
        if package.is_built_from(self._environment.tree):
            return None
        self._unmeasured[name] = f"{name} {package.label}"
        if name in _SAME_ON_BOTH_SIDES:
            return None
        views = self._sources_of_installed(package, views)
        needs = [need for view in views for need in view.before[name]]
        if refusing := [view for view in views if not _allows(view.before[name], package)]:
            return self._version_for_base([need for view in refusing for need in view.before[name]])
        todays = [need for view in views for need in view.after[name]]
        return Need(name, extras=_extras(needs) - _extras(todays))

    def _sources_of_installed(self, package: _Package, views: list[_View]) -> list[_View]:
        """Return those of the changed `views` that the installed version may have come from.

        Raises:
            PackagesError: if the environment was not updated after one of them changed.
        """
        name = package.name
        unchanged_pins = [
            view
            for view in self._followed
            if name not in view.changed and _is_pinned(view.after[name])
        ]
        # If a main file explains the installed version, the other files are for other jobs.
        if any(
            view.source.is_main and _allows(view.after[name], package) for view in unchanged_pins
        ):
            views = [view for view in views if view.source.is_main]
        agreeing = [view for view in views if _allows(view.after[name], package)]
        # Files may be alternatives, as for CPUs and for GPUs, so one pin that agrees is enough.
        pinning = [view for view in agreeing if _is_pinned(view.after[name])]

        def has_old_pin(view: _View) -> bool:
            """Return whether the installed version is the base's pin, and no other file pins it."""
            if unchanged_pins or view.is_for_docs:
                return False
            return _is_pinned(view.before[name]) and _allows(view.before[name], package)

        relevant = [view for view in views if view.is_followed or has_old_pin(view)]
        stale = [view for view in relevant if view not in agreeing]
        if stale and not any(view.is_followed or not stale[0].source.is_main for view in pinning):
            asked = " or ".join(dict.fromkeys(map(str, stale[0].after[name])))
            raise PackagesError(
                redact(
                    f"{stale[0].label} now asks for {asked}, but {name} {package.label} is "
                    "installed, so the change would go unmeasured: install the working tree's "
                    "requirements first"
                )
            )
        return [view for view in agreeing if view.is_followed] or pinning

    def _version_for_base(self, needs: list[Need]) -> Need:
        """Return the base's pin of a package, or else all of its bounds together."""
        name = needs[0].name
        known = [need for view in self._followed for need in view.before[name]]
        pins = [need for need in needs if need.is_pinned]
        if not pins:
            pins = [need for need in known if need.is_pinned and _lies_within(need, needs)]
        extras = _extras([*needs, *known])
        if not pins:
            specifier = needs[0].specifier
            for need in needs[1:]:
                specifier &= need.specifier
            return replace(needs[0], specifier=specifier, extras=extras, hashes=())
        installed = self._installed.get(name)
        if installed and len({str(pin) for pin in pins}) > 1:
            # Of builds such as 2.5.1+cpu and 2.5.1+cu124, the base gets the kind that is installed.
            build = installed.version.partition("+")[2]
            pins = [pin for pin in pins if str(pin.specifier).partition("+")[2] == build] or pins
        if len({str(pin) for pin in pins if not pin.url}) > 1:
            raise PackagesError(
                f"the base asks for {' and for '.join(sorted({str(pin) for pin in pins}))}, and "
                f"nothing shows which applies here: make its files agree, {_OR_NAME_AN_INTERPRETER}"
            )
        # A lock file knows more of a pin than pyproject.toml does.
        best = max(pins, key=lambda pin: (bool(pin.url), bool(pin.options), bool(pin.hashes)))
        return replace(best, extras=extras)

    def _is_lacking(self, need: Need) -> bool:
        if need.name in self._own or need.name in _SAME_ON_BOTH_SIDES:
            return False
        installed = self._installed.get(need.name)
        if installed is None:
            return True
        return not (installed.satisfies(need) or installed.is_built_from(self._environment.tree))

    def _install(self, needs: list[Need]) -> None:
        # An installer takes one set of options, and wants hashes for all packages or for none.
        batches = defaultdict(list)
        for need in needs:
            batches[need.options, bool(need.hashes)].append(need)
        for batch in batches.values():
            try:
                folder = self._cache.get(batch, self._environment.installer)
            except PackagesError as error:
                raise PackagesError(f"{error}, {_OR_NAME_AN_INTERPRETER}") from None
            found = _packages_in([str(folder)])
            for need in batch:
                if need.name not in found or not (need.url or found[need.name].satisfies(need)):
                    raise PackagesError(
                        f"the installer gave another version than the base's {need}: remove what "
                        "overrides it and run `s3throughput clean --delete`, "
                        f"{_OR_NAME_AN_INTERPRETER}"
                    )
                self._own[need.name] = found[need.name]

    def _dependencies_of(self, needs: list[Need]) -> list[Need]:
        """Return the dependencies of these packages that the environment may not satisfy."""
        asked = defaultdict(list)
        machine = self._environment.machine
        for need in needs:
            todays = self._installed.get(need.name)
            package = self._own.get(need.name, todays)
            # A dependency that today's version has too stays as the team installed or omitted it.
            usual = todays.needs(machine, ()) if todays else []
            for inner in package.needs(machine, need.extras) if package else []:
                is_left_out = inner.name not in self._installed
                is_left_out &= any(inner.name == known.name for known in usual)
                if inner not in usual and not is_left_out:
                    asked[inner.name].append(replace(inner, options=need.options))
        found = []
        for name, bounds in asked.items():
            installed = self._installed.get(name)
            pins = [view.before[name] for view in self._followed if _is_pinned(view.before[name])]
            # A team may pin what a package's own metadata forbids.
            is_kept = installed and any(_allows(need, installed) for need in [bounds, *pins])
            found.append(
                Need(name, extras=_extras(bounds)) if is_kept else self._version_for_base(bounds)
            )
        return found


def _lies_within(pin: Need, bounds: list[Need]) -> bool:
    versions = [clause.version for clause in pin.specifier if clause.operator == "=="]
    return all(
        need.specifier.contains(version, prereleases=True)
        for need in bounds
        for version in versions
    )


def _links(own: Iterable[_Package], replaced: list[_Package]) -> dict[str, Path]:
    """Return the links that show the base's packages in one folder.

    Several distributions may share a package, such as `google` or `nvidia`. If the folder held only
    the base's part of that, Python would see that part alone, or the environment's in its place.
    So the other distributions' parts are linked too.
    """
    replaced_paths = {
        package.home / part
        for package in replaced
        for name in map(PurePosixPath, files_of(package.distribution))
        for part in (name, *name.parents)
    }
    links: dict[str, Path] = {}

    def merge(name: str, ours: list[Path], theirs: list[Path]) -> None:
        shared = [folder for folder in theirs if holds_others(folder)]
        is_leaf = not ours[0].is_dir() or (len(ours) == 1 and not shared)
        if name and is_leaf:
            links[name] = ours[0]
            return
        for child in sorted({entry for folder in ours for entry in _entries(folder)}):
            inside = [folder / child for folder in ours if os.path.lexists(folder / child)]
            merge(os.path.join(name, child), inside, [folder / child for folder in theirs])
        for path in (folder / child for folder in shared for child in _entries(folder) if name):
            is_ours = any(os.path.lexists(folder / path.name) for folder in ours)
            if not is_ours and (path not in replaced_paths or path.name == "__init__.py"):
                links.setdefault(os.path.join(name, path.name), path)

    def holds_others(folder: Path) -> bool:
        paths = [folder / entry for entry in _entries(folder)]
        return any(path not in replaced_paths or holds_others(path) for path in paths)

    homes = sorted({package.home for package in own})
    if homes:
        merge("", homes, sorted({package.home for package in replaced}))
    return links


def _entries(folder: Path) -> list[str]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if name != "__pycache__"]
