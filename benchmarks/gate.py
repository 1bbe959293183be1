"""The times, false alarms and catches of both gates, live, with a team's kinds of loader.

Real pytest processes run in a git repository. `times` needs an idle machine, and takes 6 minutes.
`errors` and `saved`, which compares with a saved baseline, run beside a noisy neighbour. `errors`
takes 30 to 75 minutes with `--jobs 2`. Processes that run at once also disturb each other.
`truth` times the planted slowdown of 15% without the meter, beside the neighbour.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import boto3

from pytest_s3throughput import load_results
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import describe_machine

from .neighbour import neighbour
from .rig import dataset_on, interleave, ratio, session_resources, show

LOADER = """
import io
import time

import boto3
import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

EXTRA = {extra}


class Photos(Dataset):
    def __init__(self, bucket, keys, extra):
        self.bucket, self.keys, self.extra, self.s3 = bucket, keys, extra, None

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, number):
        began = {clock}()
        self.s3 = self.s3 or boto3.client("s3")
        body = self.s3.get_object(Bucket=self.bucket, Key=self.keys[number])["Body"].read()
        image = Image.open(io.BytesIO(body)).convert("RGB").resize((224, 224), Image.BILINEAR)
        pixels = np.array(image)
        done = {clock}() + self.extra * ({clock}() - began)
        while {clock}() < done:
            {idle}
        return pixels


def make_loader(bucket, keys, test):
    return DataLoader(Photos(bucket, keys, EXTRA[test]), 4, shuffle=True, num_workers={workers})
"""
SHARDS = """
import io
import tarfile
import time

import boto3
import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

EXTRA = {extra}


class Shards(IterableDataset):
    def __init__(self, bucket, keys, extra):
        self.bucket, self.keys, self.extra = bucket, keys, extra

    def __iter__(self):
        began = {clock}()
        s3 = boto3.client("s3")
        for key in self.keys[get_worker_info().id :: {workers}]:
            body = s3.get_object(Bucket=self.bucket, Key=key)["Body"]
            for member in (tar := tarfile.open(fileobj={stream}, mode="r|")):
                if member.name.endswith(".jpg"):
                    image = Image.open(io.BytesIO(tar.extractfile(member).read()))
                    pixels = np.array(image.convert("RGB").resize((224, 224), Image.BILINEAR))
                    done = {clock}() + self.extra * ({clock}() - began)
                    while {clock}() < done:
                        {idle}
                    yield pixels
                    began = {clock}()


def make_loader(bucket, keys, test):
    return DataLoader(Shards(bucket, keys, EXTRA[test]), 4, num_workers={workers})
"""
THREADED = """

import collections
from concurrent.futures import ThreadPoolExecutor


def make_loader(bucket, keys, test):
    photos = Photos(bucket, keys, EXTRA[test])
    photos.s3 = boto3.client("s3")

    def batches():
        pending = collections.deque()
        with ThreadPoolExecutor({workers}) as pool:
            for number in range(len(photos)):
                pending.append(pool.submit(photos.__getitem__, number))
                if len(pending) == 16:
                    yield [pending.popleft().result() for _ in range(4)]
            yield [future.result() for future in pending]

    return batches
"""
TEST = """
import pytest
from team.data import make_loader


@pytest.mark.parametrize("test", range({tests}), ids="case{{}}".format)
@pytest.mark.s3_dataset(samples={samples})
@pytest.mark.throughput(max_regression=0.10)
def test_loader(s3_dataset, throughput_meter, test):
    throughput_meter.run(make_loader(s3_dataset.bucket, s3_dataset.keys, test))
"""


class Pipeline(NamedTuple):
    """A slowed one spends its extra time as it spends the rest: computing, or waiting."""

    latency: str
    workers: int
    samples: int
    clock: str
    idle: str
    stream: str | None = None
    """For a loader of shards, what it reads each one from."""
    has_threads: bool = False
    """Whether its workers are threads of its own, so that it cannot be sliced."""
    slowed_share: float = 1.0
    """The share of its time that goes on the code which is slowed, as `truth` shows."""

    def source(self, changes: Sequence[str]) -> str:
        """Return the loader's module, in which each test has one of these changes."""
        template = SHARDS if self.stream else LOADER
        if self.has_threads:
            template += THREADED
        extra = [CHANGES[change] / self.slowed_share for change in changes]
        return template.format(extra=extra, **self._asdict())


PIPELINES = {
    # The simulator and the consumer need the same cores, and are not slowed.
    "CPU-bound": Pipeline("none", 2, 320, "time.thread_time", "pass", slowed_share=0.8),
    "latency-bound": Pipeline("standard", 4, 192, "time.perf_counter", "time.sleep(0.0002)"),
    "shards": Pipeline("standard", 2, 512, "time.perf_counter", "pass", "io.BytesIO(body.read())"),
    "streaming": Pipeline("standard", 2, 512, "time.perf_counter", "pass", "body"),
    "threads": Pipeline(
        "standard", 4, 512, "time.perf_counter", "time.sleep(0.0002)", has_threads=True
    ),
}
CHANGES = {"unchanged": 0.0, "15% slower": 15 / 85, "25% slower": 1 / 3, "twice as slow": 1.0}


class Part(NamedTuple):
    flag: str
    tests: int
    """The most that one process runs."""
    comparisons: dict[str, tuple[int, ...]]
    """For each change, how many each pipeline gets."""


MOST_TESTS = 4
TRUTH_ROUNDS = 20
SHARD_BYTES = 8_000_000
AGAINST = "--throughput-against=main"
PARTS = {
    "times": Part(AGAINST, MOST_TESTS, {"unchanged": (2,) * 5, "twice as slow": (2,) * 5}),
    "errors": Part(AGAINST, MOST_TESTS, {"unchanged": (20,) * 5, "15% slower": (8,) * 5}),
    "saved": Part(
        "--benchmark-compare", 1, {"unchanged": (4, 4, 4, 4, 0), "25% slower": (2, 2, 2, 2, 0)}
    ),
}


class Trial(NamedTuple):
    has_failed: bool
    verdict: str
    ratio: float
    seconds: float
    """Of the test, up to its verdict."""
    overhead: float
    """Of its process, outside any test."""


class Project:
    def __init__(self, folder: Path, pipeline: Pipeline) -> None:
        self.folder = folder
        self._pipeline = pipeline
        (folder / "src/team").mkdir(parents=True)
        (folder / "src/team/__init__.py").touch()
        (folder / ".gitignore").write_text("__pycache__\n.benchmarks\n.pytest_cache\nreport.*\n")
        test = TEST.format(samples=pipeline.samples, tests=MOST_TESTS)
        if pipeline.stream:
            test = test.replace("def test", f"@pytest.mark.s3_shard_sizes({SHARD_BYTES})\ndef test")
        (folder / "test_loader.py").write_text(test)
        self._write(["unchanged"] * MOST_TESTS)
        git = ["git", "-C", str(folder), "-c", "user.name=CI", "-c", "user.email=ci@example.com"]
        for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Add the loader"]):
            subprocess.run([*git, *command], check=True, capture_output=True)

    def _write(self, changes: Sequence[str]) -> None:
        (self.folder / "src/team/data.py").write_text(self._pipeline.source(changes))

    def copy_to(self, folder: Path) -> Project:
        """Return a project of its own, so that several processes can change theirs at once."""
        other = copy.copy(self)
        other.folder = shutil.copytree(self.folder, folder / self.folder.name)
        return other

    def pytest(self, flag: str, changes: Sequence[str]) -> list[Trial]:
        """Runs one test for each change."""
        self._write(changes)
        command = [sys.executable, "-m", "pytest", flag, f"--s3-latency={self._pipeline.latency}"]
        command += ["--throughput-json=report.json", "--junitxml=report.xml"]
        command += ["-k", " or ".join(f"case{number}" for number in range(len(changes)))]
        paths = [str(self.folder / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        began = time.monotonic()
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True)
        overhead = time.monotonic() - began
        results = sorted(load_results(self.folder / "report.json"), key=lambda each: each.test)
        cases = list(ElementTree.parse(self.folder / "report.xml").iter("testcase"))
        if done.returncode not in (0, 1) or len(results) != len(changes):
            raise RuntimeError((done.stdout + done.stderr).decode())
        cases.sort(key=lambda case: case.attrib["name"])
        seconds = [float(case.attrib["time"]) for case in cases]
        trials = []
        for change, result, taken in zip(changes, results, seconds, strict=True):
            line = f"{self.folder.name}, {change}: {result.outcome} in {taken:.1f} s"
            print(f"{line}; {result.comparison}", file=sys.stderr)
            if seen := result.comparison:
                trials.append(
                    Trial(
                        result.outcome == "failed",
                        seen.verdict,
                        seen.ratio or 1,
                        seen.seconds or taken,
                        overhead - sum(seconds),
                    )
                )
        return trials


def plan(part: Part, share: float, chance: random.Random) -> list[tuple[str, list[str]]]:
    """Return the pipeline and the changes of each process, in a random order."""
    processes = []
    for place, kind in enumerate(PIPELINES):
        changes = [
            change
            for change, counts in part.comparisons.items()
            for _ in range(round(counts[place] * share))
        ]
        chance.shuffle(changes)
        starts = range(0, len(changes), part.tests)
        processes += [(kind, changes[start : start + part.tests]) for start in starts]
    chance.shuffle(processes)
    return processes


def row(name: tuple[str, str], trials: list[Trial]) -> list[str]:
    seconds = [trial.seconds for trial in trials]
    failed = sum(trial.has_failed for trial in trials)
    inconclusive = sum(trial.verdict == "inconclusive" for trial in trials)
    overhead = statistics.median(trial.overhead for trial in trials)
    return [
        ", ".join(name),
        *map(str, (len(trials), failed, inconclusive)),
        f"{statistics.median(trial.ratio for trial in trials) - 1:+.1%}",
        *map("{:.1f}".format, (statistics.median(seconds), max(seconds), overhead)),
    ]


def seconds_of_epoch(make_loader: Callable[[], Any]) -> float:
    began = time.perf_counter()
    loader = make_loader()
    for _ in loader() if callable(loader) else loader:
        pass
    return time.perf_counter() - began


def true_ratio(pipeline: Pipeline, rounds: int) -> str:
    """Return the slowed loader's rate over the unchanged one's, from whole epochs with no meter."""
    changes = ["unchanged", "15% slower"]
    module: dict[str, Any] = {}
    exec(pipeline.source(changes), module)
    shard_size = SHARD_BYTES if pipeline.stream else None
    case = CaseSpec(dataset=DatasetSpec(samples=pipeline.samples), shard_size=shard_size)
    with session_resources(pipeline.latency) as resources, dataset_on(resources, case) as dataset:
        boto3.client("s3")  # Otherwise each forked worker would load botocore's models anew.
        epochs = {}
        for test, change in enumerate(changes):
            make = functools.partial(module["make_loader"], dataset.bucket, dataset.keys, test)
            epochs[change] = functools.partial(seconds_of_epoch, make)
        seconds = interleave(epochs, rounds)
    return ratio(seconds["unchanged"], seconds["15% slower"], 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "truth"])
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    parser.add_argument("--share", type=float, default=1, help="of the comparisons")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no process later")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=PIPELINES, help="run this pipeline alone")
    asked = parser.parse_args()
    if asked.part == "truth":
        kinds = [asked.only] if asked.only else PIPELINES
        with neighbour(asked.seed):
            for kind in kinds:
                print(f"{kind}: {true_ratio(PIPELINES[kind], round(TRUTH_ROUNDS * asked.share))}")
        return
    part = PARTS[asked.part]
    processes = plan(part, asked.share, random.Random(asked.seed))
    processes = [(kind, changes) for kind, changes in processes if asked.only in (None, kind)]
    print(describe_machine(None).hardware, flush=True)
    trials: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    deadline = time.monotonic() + 60 * asked.minutes

    def run(kind: str, changes: list[str]) -> None:
        if time.monotonic() > deadline:
            return
        with tempfile.TemporaryDirectory() as name:
            found = projects[kind].copy_to(Path(name)).pytest(part.flag, changes)
        for change, trial in zip(changes, found, strict=True):
            trials[kind, change].append(trial)
            trials["all", change].append(trial)

    with tempfile.TemporaryDirectory() as name:
        projects = {kind: Project(Path(name, kind), PIPELINES[kind]) for kind in PIPELINES}
        if part.flag != AGAINST:  # The baselines are saved on a quiet day.
            for kind in {kind for kind, _ in processes}:
                projects[kind].pytest("--benchmark-autosave", ["unchanged"])
        noise = contextlib.nullcontext() if asked.part == "times" else neighbour(asked.seed)
        with noise, ThreadPoolExecutor(asked.jobs) as pool:
            for job in [pool.submit(run, *process) for process in processes]:
                if error := job.exception():
                    print(f"a process gave no trials: {error}", flush=True)
    heading = ["comparisons", "failed", "inconclusive", "change", "median s", "most s", "start s"]
    show([["", *heading], *(row(*item) for item in sorted(trials.items()))])


if __name__ == "__main__":
    main()
