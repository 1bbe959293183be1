import math
import random
from dataclasses import replace

import pytest
from scipy import stats

from pytest_s3throughput.gate.baselines import History
from pytest_s3throughput.gate.outcome import check_thresholds, is_slow, outcome
from pytest_s3throughput.gate.policy import BASELINE_ROUNDS, RoundPolicy
from pytest_s3throughput.gate.statistics import t_quantile
from pytest_s3throughput.results.labels import Task
from pytest_s3throughput.results.metrics import METRICS, RATE, THRESHOLDS
from pytest_s3throughput.results.result import Machine
from pytest_s3throughput.results.runs import Run

from ..support.results import result

MACHINE = Machine("2 cores", versions={"torch": "2.5"})


@pytest.mark.parametrize("task", Task)
@pytest.mark.parametrize("name", THRESHOLDS)
def test_every_threshold_passes_fails_and_never_passes_unmeasured(name, task):
    figure = "peak_memory" if name == "max_memory" else name[4:]

    def decided(value):
        measured = result(**{figure: value}, workload={"task": task.value})
        checked = replace(measured, checks=check_thresholds(measured, {name: 0.5}))
        return outcome([checked], [name], strict=False).outcome

    low, high = ("failed", "passed") if name.startswith("min") else ("passed", "failed")
    wanted = [low, "passed", high, "failed"] if task in THRESHOLDS[name].tasks else ["failed"] * 4
    assert [decided(value) for value in (0.4, 0.5, 0.6, None)] == wanted


@pytest.mark.parametrize(
    ("name", "slept", "expected"),
    [
        ("min_samples_per_second", None, "failed"),
        ("max_data_wait", None, "passed"),
        ("max_data_wait", True, "failed"),
        ("max_time_to_first_batch", True, "passed"),
    ],
)
def test_a_threshold_that_rests_on_an_unconfirmed_count_fails(name, slept, expected):
    guessed = result(unconfirmed_count="axis 0", suggested_count="count=len", slept_by_count=slept)
    (check,) = check_thresholds(guessed, {name: 1})
    assert check.outcome == expected
    assert ("pass count=len" in check.message) == (expected == "failed")
    assert not is_slow(replace(guessed, checks=[check]))


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 11, 28])
@pytest.mark.parametrize("probability", [0.95, 0.998])
def test_students_t_agrees_with_scipy(freedom, probability):
    assert t_quantile(probability, freedom) == pytest.approx(stats.t.ppf(probability, freedom))


def judged(saved, candidate, machine=MACHINE, metric=RATE):
    history = History(True)
    history.add((f"run {number}", Run([old], MACHINE)) for number, old in enumerate(saved))
    return history.judge(candidate, machine, {metric: 0.1}, 20)


def against(*arguments, **named):
    return judged(*arguments, **named).comparison


@pytest.mark.parametrize(
    ("name", "factor", "verdict"),
    [
        ("peak_memory", 1.5, "regressed"),
        ("peak_memory", 1.02, "unchanged"),
        ("peak_memory", 0.5, "improved"),
        ("gpu_utilization", 0.5, "regressed"),
        ("gpu_utilization", 1.5, "improved"),
    ],
)
def test_the_gate_judges_any_metric_in_its_own_direction(name, factor, verdict):
    usual = 500e6 if name == "peak_memory" else 0.5
    old, new = (result([100] * 5, {name: value}) for value in (usual, usual * factor))
    seen = against([old], new, metric=METRICS[name])
    assert seen.verdict == verdict and name in seen.message


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ([99, 100, 101], "unchanged"),
        ([70, 71, 72], "regressed"),
        ([140, 141, 142], "improved"),
        ([89, 90, 91], "inconclusive"),
        ([88], "inconclusive"),
        ([50], "regressed"),
    ],
)
def test_verdicts(rates, verdict):
    assert against([result([99, 101] * 5)], result(rates)).verdict == verdict


@pytest.mark.parametrize(
    ("other", "machine"),
    [
        ({"backend": "s3"}, MACHINE),
        ({"accelerator": "none"}, MACHINE),
        ({"workload": {"samples": 5}}, MACHINE),
        ({}, Machine("64 cores")),
    ],
)
def test_results_from_different_sources_are_never_compared(other, machine):
    assert (
        against([result([100] * 5)], result([50] * 5, **other), machine).verdict == "incomparable"
    )


def test_changed_libraries_are_compared_and_named_beside_a_regression():
    seen = against(
        [result([100] * 5)], result([50] * 5), Machine("2 cores", versions={"torch": "2.6"})
    )
    assert seen.verdict == "regressed" and "torch 2.5 -> 2.6" in seen.message


def test_a_run_that_regressed_is_passed_over_as_a_baseline():
    good = result([100] * 5)
    bad = result([50] * 5, comparison=against([good], result([50] * 5)))
    seen = against([bad, good], result([50] * 5))
    assert (seen.verdict, seen.baseline) == ("regressed", "run 1")


def test_a_read_ahead_that_fetches_twice_the_data_is_caught_in_one_round():
    old, new = (result(counts={"read_amplification": factor}) for factor in (1, 2))
    seen = against([old], new)
    assert (seen.verdict, seen.message) == (
        "regressed",
        "2 bytes are now fetched for each that is used, up from 1",
    )


def gated(generator, factor, noise):
    def rounds(level):
        drift = generator.gauss(0, 0.03)
        while True:
            yield level * math.exp(drift + generator.gauss(0, noise))

    old = rounds(100)
    new = rounds(100 * factor)
    saved = result([next(old) for _ in range(BASELINE_ROUNDS)])
    rates = [next(new)]
    while RoundPolicy().wants_another(len(rates), lambda: judged([saved], result(rates)).standing):
        rates.append(next(new))
    return against([saved], result(rates)).verdict


@pytest.mark.parametrize("noise", [0.02, 0.12, 0.2])
@pytest.mark.slow
def test_adding_rounds_keeps_false_alarms_under_one_in_a_hundred(noise):
    generator = random.Random(0)
    assert [gated(generator, 1, noise) for _ in range(300)].count("regressed") <= 3


def test_a_quarter_slower_is_caught():
    generator = random.Random(0)
    assert [gated(generator, 0.75, 0.08) for _ in range(200)].count("regressed") >= 190
