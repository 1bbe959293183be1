"""The one way into the processes that this one starts.

| The child | How it is reached |
|---|---|
| a forked worker | It inherits everything. |
| a worker that is spawned, or comes from a fork server | `send_to_workers` |
| any other Python | `keep_in_environment` keeps a folder with our sitecustomize.py on PYTHONPATH. |

Each Python of a simulated run loads this module, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from ..runtime.roles import Role
from .imports import before_calls, when_imported

FRAME_ROLE = Role.PASSES_THROUGH

SITE_FOLDER = os.path.normpath(os.path.join(__file__, "../../site"))
"""The folder with our sitecustomize.py."""

SITE_VARIABLE = "S3THROUGHPUT_SITE"
"""Names a script's site folder for our .pth file, since a shell may replace PYTHONPATH."""

Packer = Callable[[], Callable[[], object] | None]
VariablesSource = Callable[[Mapping[str, str]], Mapping[str, str]]

# These are global, as the start of a process is.
_packers: list[Packer] = []
_sources: list[VariablesSource] = []


def send_to_workers(pack: Packer) -> None:
    """Have each new worker of multiprocessing that is not forked from this process run a call.

    `pack` is a module's function, and runs here as each worker starts. It returns the call, such as
    a `functools.partial`, or None. The worker makes the call before it unpickles its target, and
    uses `pack` in turn for workers of its own.
    """
    import multiprocessing

    if pack not in _packers:
        _packers.append(pack)
    # Each new Process copies this dictionary, and is pickled with it.
    vars(multiprocessing.current_process())["_config"]["s3throughput-delivery"] = _Delivery()


class _Delivery:
    """Makes the packers' calls in the process that unpickles it."""

    def __reduce__(self) -> tuple[object, ...]:
        calls = {pack: pack() for pack in _packers}
        due = {pack: call for pack, call in calls.items() if call}
        # With nothing to deliver, the worker need not even import this package.
        return (_receive, (due,)) if due else (tuple, ())


def _receive(calls: Mapping[Packer, Callable[[], object]]) -> _Delivery:
    for pack, call in calls.items():
        send_to_workers(pack)
        call()
    return _Delivery()


def keep_in_environment(source: VariablesSource) -> None:
    """Add variables to each subprocess, even if its caller gives it an environment of its own.

    `source` gets the variables that the child would have had, and returns those to set.
    """
    if not _sources:
        when_imported("subprocess", lambda module: before_calls(module.Popen, "__init__", _amend))
    if source not in _sources:
        _sources.append(source)


def _amend(arguments: list[Any], options: dict[str, Any]) -> None:
    """Add the sources' variables to the options of a new `Popen`."""
    given = os.environ if options.get("env") is None else options["env"]
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    for source in _sources:
        if added := source(variables):
            variables.update(added)
            options["env"] = variables


def python_path_with(folder: str, python_path: str | None) -> str:
    """Return the value of PYTHONPATH that has `folder` first, and only there."""
    entries = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([folder, *(entry for entry in entries if entry != folder)])


def link_sitecustomize(folder: str | os.PathLike[str]) -> None:
    """Link our sitecustomize.py into `folder`, whose other files then tell it what to install."""
    name = "sitecustomize.py"
    os.symlink(os.path.join(SITE_FOLDER, name), os.path.join(folder, name))
