"""Keeps the base revision's code from changing the user's files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...history.untracked import is_environment, some
from ...model.errors import SettingError
from ...runtime import write_protection
from ..settings import SessionSettings


def launcher_for_base(
    tree: Path, checkout: Path, scratch: Path, settings: SessionSettings
) -> list[str]:
    """Return the words to put before the base's command, so that it cannot change the tree.

    A link such as `out -> /scratch/out` is part of the tree to its user, so its target is
    protected too. The folders that the user gave the plugin to write in stay shared.
    """
    targets = {target for _, target in _links_out_of(tree) if not tree.is_relative_to(target)}
    protected = [tree, *sorted(targets)]
    shared = []
    for name in filter(None, [settings.data_dir, settings.cache_dir, scratch.parent]):
        folder = Path(name).resolve()
        if any(path in folder.parents for path in protected):
            folder.mkdir(parents=True, exist_ok=True)
            shared.append(folder)
    try:
        return write_protection.launcher(protected, shared, scratch.resolve())
    except write_protection.NoProtectionError as error:
        lent = sorted(str(link.relative_to(checkout)) for link, _ in _links_out_of(checkout))
        if not lent:  # Nothing in the checkout leads to a file of the user's.
            return []
        raise SettingError(
            f"the base's code could change your files ({some(lent)}), and this system cannot "
            f"protect them ({error}). Run on Linux 6.2 or later, or where user namespaces are "
            "allowed, or in a clone that has no untracked or ignored files"
        ) from None


def _links_out_of(root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each symbolic link that leads out of `root` to a file or a folder, with its target."""
    folders = [root]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    target = Path(os.path.realpath(entry))
                    is_data = os.path.isfile(target) or os.path.isdir(target)
                    if is_data and not target.is_relative_to(root):
                        yield Path(entry), target
                elif entry.is_dir() and _is_worth_searching(Path(entry)):
                    folders.append(Path(entry))


def _is_worth_searching(folder: Path) -> bool:
    """Return False for what is large and holds no links to data. A mount may even be a bucket."""
    return not (folder.name == ".git" or os.path.ismount(folder) or is_environment(folder))
