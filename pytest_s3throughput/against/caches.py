"""Gives a side empty caches of its own, so that filling one is measured on both sides alike."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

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
