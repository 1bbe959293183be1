"""A home for multiprocessing's sockets, whose paths may be only about 100 bytes long."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import tempfile
from multiprocessing import util
from pathlib import Path

from .scratch import PREFIX, Scratch

_LONGEST_PATH = 103
"""On macOS. Linux allows 107."""
_SOCKET = "/listener-12345678"
_FOLDERS = f"/{PREFIX}mp-12345678/pymp-12345678"
_SHORT_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_AFTER_MULTIPROCESSING = -101


@functools.cache
def settle_sockets() -> Path:
    """Moves them into a scratch folder with a short path, and returns the folder's parent.

    multiprocessing chooses its folder once, and hands it down to every worker.
    """
    scratch, usual = _short_scratch(), tempfile.tempdir
    util.Finalize(None, scratch.remove, exitpriority=_AFTER_MULTIPROCESSING)
    tempfile.tempdir = str(scratch.path)
    try:
        util.get_temp_dir()
    finally:
        tempfile.tempdir = usual
    return scratch.path.parent


def _short_scratch() -> Scratch:
    usual = tempfile.gettempdir()
    if len(os.fsencode(usual + _FOLDERS + _SOCKET)) <= _LONGEST_PATH:
        return Scratch("mp")
    for place in filter(os.path.isdir, _SHORT_PLACES):
        with contextlib.suppress(OSError):
            return Scratch("mp", place)
    raise OSError(errno.ENAMETOOLONG, "its path is too long for the workers' sockets", usual)
