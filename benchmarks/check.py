"""The times, false alarms and catches of `s3throughput check`, on a script with 8 s of set-up.

`times` needs an idle machine. `errors` runs beside a noisy neighbour, and takes over an hour unless
`--jobs` runs several checks at once, which then disturb each other too.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pytest_s3throughput.staging.resources import describe_machine

from .gate import CHANGES, LOADER, PIPELINES
from .neighbour import neighbour
from .rig import show

SCRIPT = """
import time

import torch

from data import make_loader

model = torch.nn.Linear(224 * 224 * 3, 10).cuda()
loader = make_loader("team", [f"{number % 200}.jpg" for number in range(1_000_000)], 0)
time.sleep(6)  # With the imports, the set-up takes 8 s.
for images in loader:
    model(images.flatten(1).float().cuda()).sum().backward()
"""
PARTS = {
    "times": {"unchanged": (3, 3), "twice as slow": (3, 3)},
    "errors": {"unchanged": (30, 70), "25% slower": (8, 12)},
}
"""The checks of each change, for the CPU-bound loader and for the latency-bound one."""


class Trial(NamedTuple):
    code: int
    seconds: float


def make_photos(folder: Path) -> None:
    folder.mkdir()
    for number in range(200):
        pixels = np.random.default_rng(number).integers(256, size=(60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((640, 480)).save(folder / f"{number}.jpg")


def check(photos: Path, kind: str, change: str) -> Trial:
    pipeline = PIPELINES[kind]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        (folder / "data.py").write_text(LOADER.format(extra=[0], **pipeline._asdict()))
        git = ["git", "-C", name, "-c", "user.name=CI", "-c", "user.email=ci@example.com"]
        for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Add the script"]):
            subprocess.run([*git, *words], check=True, capture_output=True)
        changed = LOADER.format(extra=[CHANGES[change]], **pipeline._asdict())
        (folder / "data.py").write_text(changed)

        command = [sys.executable, "-m", "pytest_s3throughput.cli", "check", "--against=main"]
        command += [f"--source={photos}", f"--s3-latency={pipeline.latency}"]
        began = time.monotonic()
        done = subprocess.run(
            [*command, sys.executable, "train.py"], cwd=folder, capture_output=True, text=True
        )
    seconds = time.monotonic() - began
    print(kind, change, f"{seconds:.1f} s", done.stdout.partition("\n")[0], file=sys.stderr)
    return Trial(done.returncode, seconds)


def row(name: tuple[str, str], trials: list[Trial]) -> list[str]:
    codes = [trial.code for trial in trials]
    seconds = [trial.seconds for trial in trials]
    counts = [len(trials), codes.count(1), codes.count(2)]
    times = [statistics.median(seconds), max(seconds)]
    return [", ".join(name), *map(str, counts), *map("{:.1f}".format, times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--jobs", type=int, default=1, help="checks at once")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    cases = [
        (kind, change)
        for change, counts in PARTS[asked.part].items()
        for kind, count in zip(("CPU-bound", "latency-bound"), counts, strict=True)
        for _ in range(count)
    ]
    random.Random(asked.seed).shuffle(cases)
    print(describe_machine(None).hardware, flush=True)
    noise = neighbour(asked.seed) if asked.part == "errors" else contextlib.nullcontext()
    trials = defaultdict(list)
    with tempfile.TemporaryDirectory() as name, noise, ThreadPoolExecutor(asked.jobs) as pool:
        photos = Path(name, "photos")
        make_photos(photos)
        found = pool.map(lambda case: check(photos, *case), cases)
        for case, trial in zip(cases, found, strict=True):
            trials[case].append(trial)
    heading = ["", "checks", "failed", "not measured", "median s", "most s"]
    show([heading, *(row(*item) for item in sorted(trials.items()))])


if __name__ == "__main__":
    main()
