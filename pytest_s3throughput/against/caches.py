"""Gives a side empty caches of its own, so that filling one is measured on both sides alike."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..backends.environment import set_variables
from ..runtime.disk import TEMPORARY_VARIABLE, Disk
from ..runtime.scratch import Janitor, settle_sockets

_CACHES_IN_HOME = (".cache", ".lightning")
_CACHE_VARIABLES = ("HF_DATASETS_CACHE", "LITDATA_CACHE_DIR", "WDS_CACHE", "WIDS_CACHE")
_KEPT = "huggingface torch clip whisper pip uv pypoetry ms-playwright pytest-s3throughput"
"""These folders of ~/.cache hold models, packages and our datasets, and nothing of a loader's."""


def cold_caches(variables: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Return the variables that lead to a home and a temporary folder in `scratch`.

    That home has links to all that is in the real one, but for its caches.
    """
    real_home = Path(variables.get("HOME") or Path.home())
    real_cache = Path(variables.get("XDG_CACHE_HOME") or real_home / ".cache")
    home = scratch / "home"
    cache = home / ".cache"
    folders = {"HOME": home, "XDG_CACHE_HOME": cache, "TMPDIR": scratch / "tmp"}
    for name in {*variables.keys() & _CACHE_VARIABLES, "HF_DATASETS_CACHE"}:
        folders[name] = cache / name
    if not home.exists():
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(real_home) if os.access(real_home, os.R_OK) else ():
            if name not in _CACHES_IN_HOME:
                (home / name).symlink_to(real_home / name)
        for name in _KEPT.split():
            if os.path.isdir(real_cache / name):
                (cache / name).symlink_to(real_cache / name)
    return {name: str(folder) for name, folder in folders.items()}


@contextlib.contextmanager
def cold_caches_here() -> Iterator[None]:
    """Do the same for this process, which is the candidate's pytest."""
    with Disk.temporary().writing():
        settle_sockets()  # Their folder must outlive this one.
    scratch = Disk.temporary().scratch("caches")
    with contextlib.closing(Janitor(scratch)):
        variables = cold_caches(os.environ, scratch.path)
        # Our own folders have janitors of their own, and users look into tmp_path afterwards.
        for name in (TEMPORARY_VARIABLE, "PYTEST_DEBUG_TEMPROOT"):
            variables[name] = os.environ.get(name) or str(scratch.path.parent)
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        tempfile.tempdir = None
        try:
            yield
        finally:
            set_variables(before)
            tempfile.tempdir = None
