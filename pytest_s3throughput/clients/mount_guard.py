"""Runs mount-s3, and unmounts however it or pytest ends.

Arguments: the parent's PID, then mount-s3's command line.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from ..runtime.scratch import remove_folder


def _unmount(mount: str) -> None:
    for command in (["fusermount3", "-uz"], ["fusermount", "-uz"], ["umount", "-l"]):
        if shutil.which(command[0]):
            subprocess.run([*command, mount], capture_output=True, check=False)
            return


def main(parent: int, command: list[str]) -> None:
    asked: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))
    daemon = subprocess.Popen(command)
    while not asked and daemon.poll() is None and os.getppid() == parent:
        time.sleep(0.05)
    if daemon.poll() is not None:
        print(f"(exit status {daemon.returncode})", flush=True)
    daemon.terminate()
    try:
        daemon.wait(5)
    except subprocess.TimeoutExpired:
        daemon.kill()
    _unmount(command[2])
    if os.getppid() != parent:
        remove_folder(Path(command[2]).parent)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
