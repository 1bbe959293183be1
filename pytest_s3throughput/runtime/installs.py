"""The distributions that were installed from a folder on this machine, as by `pip install .`."""

from __future__ import annotations

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit


def local_installs(site: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the project's folder and the installed files of each such distribution in `site`."""
    for name in glob.glob("*.dist-info/direct_url.json", root_dir=site):
        metadata = os.path.join(site, os.path.dirname(name))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with open(f"{metadata}/direct_url.json", "rb") as file:
                origin = json.load(file)
            url = urlsplit(origin["url"])
            project = os.path.join(unquote(url.path), origin.get("subdirectory", ""))
            if url.scheme == "file" and os.path.isdir(project):
                with open(f"{metadata}/RECORD", encoding="utf-8", errors="surrogateescape") as rows:
                    files = [row.rsplit(",", 2)[0].strip('"') for row in rows]
                yield os.path.realpath(project), files
