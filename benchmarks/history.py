"""How long `s3throughput history` takes over 64 commits with two planted steps, and what it names.

python -m benchmarks.history [--trials 3] [--command script|pytest]
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMITS = 64
TARGET_SECONDS = 300

_DATA = """\
import hashlib
import time

import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, number):
        time.sleep(0.004)
        hashlib.sha256(bytes(100_000)).digest()
{planted}        return torch.full((8,), number)


def make_loader():
    return torch.utils.data.DataLoader(Samples(), batch_size=8, num_workers=2, shuffle=True)
"""
_TRAIN = """\
from data import make_loader

if __name__ == "__main__":
    for batch in make_loader():
        pass
"""
_TEST = """\
from data import make_loader


def test_loader(throughput_meter):
    throughput_meter.run(make_loader())
"""
_STEPS = ("        time.sleep(0.002)\n", "        time.sleep(0.003)\n")
"""Each costs about a third of the rate that is left."""
_COMMANDS = {"script": ["train.py"], "pytest": ["-m", "pytest"]}


def _git(folder: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-C", str(folder), *identity, *arguments]
    return subprocess.check_output(command, env=variables, text=True).strip()


def make_project(folder: Path, guilty: list[int]) -> list[str]:
    """Return the hashes of a first commit and `COMMITS` more, each of which edits the loader."""
    _git(folder, "init", "-q")
    (folder / "train.py").write_text(_TRAIN)
    (folder / "test_loader.py").write_text(_TEST)
    hashes = []
    for number in range(COMMITS + 1):
        planted = [line for line, commit in zip(_STEPS, guilty, strict=True) if commit <= number]
        text = _DATA.format(planted="".join(planted))
        (folder / "data.py").write_text(f"{text}\n\n# This is version {number}.\n")
        _git(folder, "add", "-A")
        _git(folder, "commit", "-q", "-m", f"Change number {number}")
        hashes.append(_git(folder, "rev-parse", "HEAD"))
    return hashes


def trial(seed: int, command: str) -> bool:
    guilty = sorted(random.Random(seed).sample(range(1, COMMITS + 1), len(_STEPS)))
    with tempfile.TemporaryDirectory() as name:
        project = Path(name, "project")
        project.mkdir()
        hashes = make_project(project, guilty)
        report = Path(name, "history.json")
        words = [sys.executable, "-m", "pytest_s3throughput.cli", "history", f"--json={report}"]
        words += [f"{hashes[0]}..", "--", sys.executable, *_COMMANDS[command]]
        began = time.monotonic()
        subprocess.run(words, cwd=project, check=True)
        seconds = time.monotonic() - began
        (measurement,) = json.loads(report.read_text())["measurements"]
    named = [
        (hashes.index(change["before"]), hashes.index(change["commit"]))
        for change in measurement["changes"]
    ]
    is_met = named == [(commit - 1, commit) for commit in guilty] and seconds < TARGET_SECONDS
    outcome = "met" if is_met else "MISSED"
    print(
        f"{command}: planted {guilty}, named {named}, in {seconds:.0f} s: {outcome}\n", flush=True
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial's guilty commits")
    parser.add_argument("--command", choices=_COMMANDS, action="append")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.trials)
    met = [trial(seed, command) for command in arguments.command or _COMMANDS for seed in seeds]
    print(
        f"{sum(met)} of {len(met)} trials named both steps and no other within {TARGET_SECONDS} s"
    )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
