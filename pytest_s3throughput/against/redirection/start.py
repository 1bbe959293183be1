"""Installs the redirect in this process, and passes it on to those that it starts."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

from . import finders
from .places import SITE, Places
from .watch import Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

watch: Watch | None = None
"""Set once all is installed."""


def install(tree: str, base: str, site: str, pinned: str, no_bytecode: bool) -> None:
    global watch
    sys.dont_write_bytecode = True
    places = Places(tree, base, site, pinned)
    _restart_script(places)
    finders.install(places)
    watching = Watch(places)
    watching.install(no_bytecode)
    _pass_on(site)
    _redirect_run_path(places)
    watch = watching
    _run_other_sitecustomize()


def _restart_script(places: Places) -> None:
    """`python /tree/train.py` runs its file with no import."""
    is_script = sys.argv[0] not in ("", "-", "-c", "-m") and os.path.isfile(sys.argv[0])
    if is_script and (ours := places.counterpart(sys.argv[0])):
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, ours, *sys.argv[1:]])


def _redirect_run_path(places: Places) -> None:
    import runpy

    original = runpy.run_path

    def run_path(path_name: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        ours = places.counterpart(os.fsdecode(path_name))
        return original(ours or path_name, *arguments, **options)

    runpy.run_path = run_path


def _pass_on(site: str) -> None:
    """A test that sets PYTHONPATH, or gives a child a bare environment, must not shed us."""
    import subprocess

    def with_site(value: Any) -> str:
        entries = os.fsdecode(value).split(os.pathsep) if value else []
        first = next((entry for entry in entries if os.path.basename(entry) == SITE), site)
        return os.pathsep.join([first, *(entry for entry in entries if entry != first)])

    put, unset, start = os.putenv, os.unsetenv, subprocess.Popen.__init__

    def putenv(name: Any, value: Any) -> None:
        put(name, with_site(value) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unsetenv(name: Any) -> None:
        put(name, site) if os.fsdecode(name) == "PYTHONPATH" else unset(name)

    def init(self: Any, *arguments: Any, **options: Any) -> None:
        if options.get("env") is not None:
            variables = {os.fsdecode(name): value for name, value in options["env"].items()}
            variables["PYTHONPATH"] = with_site(variables.get("PYTHONPATH"))
            options["env"] = variables | {"PYTHONDONTWRITEBYTECODE": "1"}
        start(self, *arguments, **options)

    init.__wrapped__ = start  # type: ignore[attr-defined]
    os.putenv, os.unsetenv = putenv, unsetenv
    subprocess.Popen.__init__ = init  # type: ignore[method-assign]


def _run_other_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.basename(entry) != SITE]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)
