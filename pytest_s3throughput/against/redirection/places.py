"""Which paths hold the candidate's code, and where the base has the same."""

from __future__ import annotations

import os
import sys

PINNED = "pytest_s3throughput"
SITE = "s3throughput-site"
"""The name of the folder that goes first on PYTHONPATH."""


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def in_environment(path: str, tree: str) -> bool:
    """Whether `path` belongs to an interpreter or a virtual environment inside `tree`."""
    prefix = os.path.realpath(sys.base_prefix)
    while path != tree and within(path, tree):
        if path == prefix or os.path.basename(path) in ("site-packages", "dist-packages"):
            return True
        if os.path.exists(f"{path}/pyvenv.cfg") or os.path.exists(f"{path}/conda-meta"):
            return True
        path = os.path.dirname(path)
    return False


class Places:
    """All arguments are real paths. `pinned` is the folder of our own package."""

    def __init__(self, tree: str, base: str, site: str, pinned: str) -> None:
        self.tree, self.base, self.site, self.pinned = tree, base, site, pinned
        self.copies: dict[str, str] = {}
        """Each installed copy of a package or module, and its source relative to the tree."""
        self.surveyed: set[str] = set()
        """The folders that were searched for them."""
        self._real: dict[str, str] = {}
        self._environments: dict[str, bool] = {}

    def real(self, path: str) -> str:
        """As realpath, with one system call for a file in a known folder."""
        folder, name = os.path.split(path)
        if not os.path.isabs(path) or name in ("", ".", "..") or os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real:
            self._real[folder] = self.real(folder)
        return os.path.join(self._real[folder], name)

    def is_users(self, real: str) -> bool:
        """Whether writing there would change the working tree."""
        return within(real, self.tree) and not (within(real, self.base) or within(real, self.site))

    def counterpart(self, path: str) -> str | None:
        """Where the base has, or would have, this code of the candidate. None for other paths."""
        real = self.real(path)
        name = None if within(real, self.pinned) else self._name(real)
        if name is None:
            return None
        ours = os.path.normpath(os.path.join(self.base, name))
        return None if os.path.realpath(ours) == real else ours  # a link: both sides share it

    def _name(self, real: str) -> str | None:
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
