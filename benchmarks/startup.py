"""What the plugin adds to the start of a pytest run that does not use it."""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .rig import interleave


def seconds(folder: str, *arguments: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_idle.py").write_text("def test_idle():\n    assert True\n")
        run = functools.partial(seconds, folder)
        run()
        times = interleave({"with": run, "without": lambda: run("-p", "no:s3throughput")}, 30)
    added = [a - b for a, b in zip(times["with"], times["without"], strict=True)]
    low, median, high = (1000 * value for value in statistics.quantiles(added))
    print(f"added: {median:.0f} ms (quartiles {low:.0f} and {high:.0f}; target: under 30)")
