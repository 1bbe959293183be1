"""Tuning a user's loader and the built-in one. A made-up clock sets each setting's speed."""

import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput.hooks.sources import SourceFiles
from pytest_s3throughput.results.errors import SettingError
from pytest_s3throughput.tune.built_in import COSTLY
from pytest_s3throughput.tune.knobs import Knobs
from pytest_s3throughput.tune.search import Climb

from ..support.rig import Clock, write_files


@pytest.fixture
def clock():
    return Clock()


def paced(clock, cost, batches=40):
    for _ in range(batches):
        clock.sleep(cost)
        yield range(10)


@pytest.mark.slow
def test_it_finds_the_best_confirms_it_and_prints_the_line(rig, clock, capsys):
    def make(codec="slow", threads=1):
        return paced(clock, (2 if codec == "slow" else 1) / min(threads, 8))

    vary = {"threads": [2, 4, 8, 16], "codec": ["fast"]}
    tuning = rig.meter(clock=clock).tune(make, vary=vary)
    assert tuning.best == {"threads": 8, "codec": "fast"}
    assert tuning.comparison.ratio == pytest.approx(16)
    (line,) = tuning.lines
    place = f"test_tuning.py:{make.__code__.co_firstlineno}"
    assert line.endswith(f"{place}: def make(codec='fast', threads=8):")
    assert line in capsys.readouterr().out


def test_a_lucky_trial_is_not_confirmed(rig, clock):
    luck = iter([0.1])

    def make(threads=1):
        return paced(clock, 1 if threads == 1 else next(luck, 1))

    tuning = rig.meter(clock=clock).tune(make, vary={"threads": [2]})
    assert tuning.best == tuning.current and not tuning.lines
    assert tuning.comparison.ratio == pytest.approx(1) and "keep threads=1" in str(tuning)


def test_settings_that_fail_or_duplicate_are_out(rig, clock):
    def make(mode="plain"):
        if mode == "broken":
            raise OSError("no such codec")
        return paced(clock, 0.1) if mode == "plain" else paced(clock, 0.01, 80)

    tuning = rig.meter(clock=clock).tune(make, vary={"mode": ["broken", "twice"]})
    assert tuning.best == {"mode": "plain"}
    assert [why for _, why in tuning.trials[1:]] == [
        "OSError: no such codec",
        "it delivers 800 samples an epoch, not 400",
    ]


@pytest.mark.parametrize("start", [1, 16])
def test_it_takes_the_fewest_workers_that_suffice(start):
    def rate(settings):
        return 100 * settings["workers"]

    climb = Climb({"workers": [1, 2, 4, 8, 16]}, rate, lambda s: rate(s) >= 350, {"workers": start})
    climb.run(["workers"])
    assert climb.best == {"workers": 4}


@pytest.mark.parametrize(
    ("target", "workers", "client", "concurrency"),
    [(100, 1, "slow", 4), (700, 4, "slow", 16), (5000, 4, "fast", 16)],
)
def test_it_finds_cheap_settings_or_else_the_fastest(target, workers, client, concurrency):
    def rate(settings):
        reading = 1000 if settings["shard_size"] else 30 * settings["concurrency"]
        decoding = 300 if settings["client"] == "fast" else 200
        return min(settings["workers"], 4) * min(reading, decoding)

    space = {
        "workers": [1, 2, 4, 8],
        "shard_size": [None, 10**7],
        "client": ["slow", "fast"],
        "prefetch_factor": [2, 4],
        "concurrency": [1, 4, 16],
    }
    start = {name: values[0] for name, values in space.items()} | {"concurrency": 16}
    climb = Climb(space, rate, lambda settings: rate(settings) >= target, start)
    climb.run(COSTLY)
    assert climb.best == start | {"workers": workers, "client": client, "concurrency": concurrency}


def test_no_trial_begins_after_the_budget(rig, clock):
    tuning = rig.meter(clock=clock).tune(
        lambda threads=1: paced(clock, 1 / threads), vary={"threads": [2, 4]}, budget=1e-6
    )
    assert [settings for settings, _ in tuning.trials] == [{"threads": 1}]
    assert "the budget ran out" in str(tuning)


def fixed_loader():
    return DataLoader(range(64), batch_size=8, num_workers=1)


def test_a_dataloaders_own_arguments_are_varied_where_they_are_written(pytestconfig):
    knobs = Knobs(fixed_loader, None, SourceFiles(pytestconfig.rootpath), 2)
    assert knobs.current == {"num_workers": 1, "prefetch_factor": 2, "batch_size": 8}
    best = {"num_workers": 2, "prefetch_factor": 4, "batch_size": 8}
    made = knobs.make(best)
    assert (made.num_workers, made.prefetch_factor, fixed_loader().num_workers) == (2, 4, 1)
    place = f"tests/tune/test_tuning.py:{fixed_loader.__code__.co_firstlineno + 1}"
    assert knobs.lines(best) == [
        f"{place}: return DataLoader(range(64), batch_size=8, num_workers=2)",
        f"{place} (prefetch_factor): pass prefetch_factor=4",
    ]


@pytest.mark.parametrize(
    ("function", "vary", "message"),
    [
        ([1, 2], None, "the function that makes a loader"),
        (list, None, "nothing to vary"),
        (lambda threads=1: [], ["thread"], "cannot vary .*threads"),
        (lambda threads=1: [], {"threads": 4}, "are a list"),
        (lambda codec="a": [], ["codec"], "name the values"),
        (lambda path: [], None, "needs path"),
    ],
)
def test_what_cannot_be_tuned_is_named(rig, function, vary, message):
    with pytest.raises(SettingError, match=message):
        rig.meter().tune(function, vary=vary)


def test_a_rate_is_not_reached_on_a_count_that_nothing_confirms(command, tmp_path, monkeypatch):
    (tmp_path / "time_major.py").write_text(
        "import time, numpy\n"
        "def make(threads=1):\n"
        "    for _ in range(12):\n"
        "        time.sleep(0.01)\n"
        "        yield numpy.zeros((200, 4, 16), 'f')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ["tune", "--loader=time_major:make", "--vary=threads=1,2", "--rate=1000"]
    code, output = command(*arguments, "--budget=1ms")
    assert code and "axis 0 of float32[200, 4, 16]" in output and "--count N" in output
    code, output = command(*arguments, "--budget=1ms", "--count=4")
    assert code == 1 and "The target was not reached" in output


@pytest.mark.slow
def test_the_command(tmp_path):
    loader = b"""
from concurrent.futures import ThreadPoolExecutor
import boto3

def make(bucket, keys, threads=1):
    s3 = boto3.client("s3")
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda k: [s3.get_object(Bucket=bucket, Key=k)["Body"].read()], keys)
"""
    write_files(tmp_path, {"team.py": loader, **{f"data/{n}.wav": b"a" for n in range(24)}})
    command = [
        sys.executable,
        "-m",
        "pytest_s3throughput.cli",
        "tune",
        "data",
        "--loader=team:make",
    ]
    options = ["--vary=threads=8", "--s3-latency=60ms", "--rate=100000"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert "team.py:5: def make(bucket, keys, threads=8):" in done.stdout, done.stderr
    assert done.returncode == 1 and "The target was not reached" in done.stdout
