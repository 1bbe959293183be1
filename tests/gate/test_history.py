"""Which saved runs are read, in which order, and how much of them is kept."""

import json
import logging

import pytest
from pytest_benchmark.storage.file import FileStorage

from pytest_s3throughput.gate.baselines import History, saved_runs
from pytest_s3throughput.results import runs
from pytest_s3throughput.results.metrics import RATE
from pytest_s3throughput.results.result import Machine

from ..support.results import result

MACHINE = Machine("2 cores")


@pytest.fixture
def storage(tmp_path):
    return FileStorage(tmp_path, logging.getLogger(__name__))


def save(storage, name, day=None, authored=None, rounds=3):
    entry = runs.benchmark_entry(result([100] * rounds), MACHINE)
    commit = {"id": name, "time": None, "author_time": None}
    if day:
        commit["time"] = f"2026-01-{day:02}T00:00:00Z"
        commit["author_time"] = f"2026-01-{authored or day:02}T00:00:00+02:00"
    content = {"commit_info": commit, "benchmarks": [{"extra_info": {runs.BENCHMARK_KEY: entry}}]}
    number = len(storage.query()) + 1
    (storage.path / f"{number:04}_{name}.json").write_text(json.dumps(content, indent=4))


def loaded(storage):
    history = History(True)
    history.add(saved_runs(storage, True, history.problems))
    return history


def baseline(storage):
    return loaded(storage).judge(result([100] * 3), MACHINE, {RATE: 0.1}, 20).comparison.baseline


def test_a_backfill_of_any_length_leaves_the_newest_commit_as_the_baseline(storage):
    save(storage, "head", day=20)
    for _ in range(110):
        save(storage, "old", day=10)
    assert baseline(storage) == "0001_head"
    save(storage, "head", day=20)
    assert baseline(storage) == "0112_head"


def test_rebased_commits_are_ordered_by_when_they_were_written(storage):
    save(storage, "head", day=20, authored=5)
    save(storage, "parent", day=20, authored=4)
    assert baseline(storage) == "0001_head"


def test_a_run_without_a_commit_follows_the_earlier_ones(storage):
    save(storage, "head", day=20)
    save(storage, "unversioned")
    assert baseline(storage) == "0002_unversioned"
    save(storage, "next", day=21)
    assert baseline(storage) == "0003_next"


def test_only_a_damaged_run_that_would_have_been_the_baseline_is_reported(storage):
    save(storage, "first", day=1)
    (storage.path / "0002_cut.json").write_text('{"commit_info": {')
    assert "0002_cut.json is damaged" in loaded(storage).problems[0]
    save(storage, "second", day=2)
    assert not loaded(storage).problems


def test_only_the_runs_that_can_be_chosen_stay_in_memory(storage):
    for rounds in (3, 3, 3, 1, 1):
        save(storage, "run", rounds=rounds)
    (kept,) = loaded(storage).tests.values()
    assert [saved.origin for saved in kept] == ["0005_run", "0003_run"]
