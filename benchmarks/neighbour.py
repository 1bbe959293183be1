"""A process that takes 0 to 1 core in random spells, as another job on the machine would."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def neighbour(seed: int) -> Iterator[None]:
    # It must be no descendant of ours, or the meter would count it as a part of the loader.
    command = ["setsid", "--fork", sys.executable, __file__, str(seed), str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout
        pid = int(launcher.stdout.readline())
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)


def main(seed: int, benchmark_pid: int) -> None:
    print(os.getpid(), flush=True)
    chance = random.Random(seed)
    while psutil.pid_exists(benchmark_pid):
        share = chance.random()
        until = time.monotonic() + chance.uniform(2, 15)
        while time.monotonic() < until:
            began = time.monotonic()
            due = time.process_time() + 0.02 * share
            while time.process_time() < due:
                pass
            time.sleep(max(0.0, began + 0.02 - time.monotonic()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
