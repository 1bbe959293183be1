"""Whole results of scripted loaders on the injected clock, against those in golden.json.

A change to the meter's structure must leave them as they are. After a deliberate change to its
arithmetic, run this file with UPDATE_GOLDEN=1, and read the diff.
"""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from pytest_s3throughput.trainers.base import EmulatedTrainer

from ..support.rig import Clock

GOLDEN = Path(__file__).with_name("golden.json")
FIGURES = (
    "samples seconds samples_per_second bytes_per_second tokens tokens_per_second padding "
    "data_wait gpu_utilization time_to_first_batch window_seconds wait_p50 wait_p99 wait_max "
    "steady complete"
).split()


class Bench:
    def __init__(self, rig):
        self.clock = Clock()
        self.meter = rig.meter(clock=self.clock)

    def loader(self, costs):
        def batches():
            for cost in costs:
                self.clock.sleep(cost)
                yield {"input_ids": np.ones((10, 16), np.int64), "label": np.zeros(10, np.int64)}

        return batches

    def trainer(self, rate):
        return EmulatedTrainer(rate, clock=self.clock, sleep=self.clock.sleep)


def jittered(seed, mean, count):
    generator = random.Random(seed)
    return [mean * (0.5 + generator.random()) for _ in range(count)]


def alone(bench):
    bench.meter.run(bench.loader(jittered(1, 0.1, 60)), size=lambda batch: 5000)


def behind_a_step(bench):
    bench.meter.run(bench.loader([2, *jittered(2, 0.02, 80)]), bench.trainer(100), prefetch=0)


def slow_start(bench):
    bench.meter.run(bench.loader([5] + [0.1] * 20), bench.trainer(400))


def stall(bench):
    bench.meter.run(bench.loader([0.01] * 20 + [4] + [0.01] * 20), bench.trainer(400))


def waves(bench):
    bench.meter.run(bench.loader([0.8, 0, 0, 0] * 15), bench.trainer(200), prefetch=4)


def epochs_and_rounds(bench):
    costs = iter(jittered(3, 0.05, 180))

    def loader():
        return bench.loader(itertools.islice(costs, 30))()

    bench.meter.run(loader, bench.trainer(500), epochs=2, rounds=3)


def bounded_by_time(bench):
    bench.meter.run(bench.loader(itertools.repeat(0.07)), seconds=3, tokens="input_ids")


def training_and_validation(bench):
    train = bench.meter.watch(bench.loader(jittered(4, 0.04, 40)), name="train")
    validation = bench.meter.watch(bench.loader([0.03] * 8), name="val")
    for _ in range(2):
        for _ in train:
            bench.clock.sleep(0.06)
        for _ in validation:
            bench.clock.sleep(0.01)


def side_by_side(bench):
    bench.meter.compare(bench.loader([0.1] * 30), bench.loader([0.14] * 30), rounds=3)


SCENARIOS = [
    alone,
    behind_a_step,
    slow_start,
    stall,
    waves,
    epochs_and_rounds,
    bounded_by_time,
    training_and_validation,
    side_by_side,
]


def rounded(value):
    return float(f"{value:.6g}") if isinstance(value, float) else value


def described(result):
    description = {name: rounded(getattr(result, name)) for name in FIGURES}
    description["rounds"] = [rounded(each.samples_per_second) for each in result.rounds]
    description["epochs"] = [rounded(each.samples_per_second) for each in result.epochs]
    description["findings"] = [finding.code for finding in result.findings]
    if result.comparison:
        description["verdict"] = result.comparison.verdict
        description["ratio"] = rounded(result.comparison.ratio)
    return description


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_result_is_the_golden_one(rig, scenario):
    bench = Bench(rig)
    scenario(bench)
    found = {name: described(result) for name, result in bench.meter.results.items()}
    golden = json.loads(GOLDEN.read_text())
    if os.environ.get("UPDATE_GOLDEN"):
        golden[scenario.__name__] = found
        GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
    assert found == golden[scenario.__name__]
