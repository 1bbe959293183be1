"""Removes the checkout if the candidate is killed while the base cannot.

The base may not have started yet, hang in an import, or have been stopped. This file is also the
janitor's program, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

_GROUP = "group"
_POLL = 0.25
_SECONDS_FOR_BASE = 2


class Janitor:
    def __init__(self, folder: Path) -> None:
        from ..runtime import scratch

        self._note = folder / _GROUP
        arguments = str(folder), str(os.getpid()), scratch.__file__
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", __file__, *arguments],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def watch(self, group: int | None) -> None:
        """Names the process group that must go with the folder."""
        with contextlib.suppress(OSError):
            self._note.write_text(str(group)) if group else self._note.unlink()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve(folder: Path, parent: int, scratch_module: str) -> None:
    remove = runpy.run_path(scratch_module)["remove_folder"]
    while os.getppid() == parent:
        time.sleep(_POLL)
    deadline = time.monotonic() + _SECONDS_FOR_BASE  # it knows of more to clean up than we do
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(_POLL / 10)
    with contextlib.suppress(OSError, ValueError):
        os.killpg(int((folder / _GROUP).read_text()), signal.SIGKILL)
    any(remove(folder) for _ in range(3))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
