"""Runs `s3throughput check` as a user would, on a project in a folder."""

import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

from pytest_s3throughput import load_results

from .repositories import write

PRELUDE = """
import multiprocessing, os, sys, time
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

multiprocessing.set_start_method("fork", force=True)  # These scripts have no main.
"""


class Checked(NamedTuple):
    code: int
    output: str
    result: object


def script(text):
    return PRELUDE + textwrap.dedent(text)


def check(folder, *options, files=None, command=("train.py",), variables=None):
    write(folder, files or {})
    report = folder.parent / f"{folder.name}.json"
    report.unlink(missing_ok=True)
    words = [sys.executable, "-m", "pytest_s3throughput.cli", "check", f"--json={report}"]
    done = subprocess.run(
        [*words, *options, "--", sys.executable, *command],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "COLUMNS": "120"} | (variables or {}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    output = done.stdout + done.stderr
    print(output)
    results = load_results(report) if report.exists() else []
    return Checked(done.returncode, output, results[0] if results else None)
