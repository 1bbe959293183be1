"""A machine that is busier or slower than under the baseline is not taken for slower code."""

from dataclasses import replace

import pytest

from pytest_s3throughput.gate.baselines import Baseline, History, may_be_baseline
from pytest_s3throughput.gate.outcome import failures
from pytest_s3throughput.gate.policy import Standing
from pytest_s3throughput.meter import probes as reference
from pytest_s3throughput.results import metrics as pooling
from pytest_s3throughput.results import runs
from pytest_s3throughput.results.metrics import MEMORY, RATE, START_UP
from pytest_s3throughput.results.result import Machine
from pytest_s3throughput.staging.resources import with_reference

from ..support.results import figures, result

AS_SAVED = Machine("2 cores", reference_seconds=0.006)
SLOWER = replace(AS_SAVED, reference_seconds=0.009)


def quiet(rate=100.0, own=1.0, others=0.0, wait=0.0, **more):
    """By default, two workers that fill two cores."""
    shares = {"cpu_taken_by_test": own, "cpu_taken_by_others": others, "cpu_wait": wait}
    times = {"seconds": 1000 / rate, "time_to_first_batch": 50 / rate}
    return figures(rate, cpu_utilization=own, **shares | times | more)


def crowded(work=1.0, **more):
    """The same beside a neighbour that wants a core."""
    return quiet(100 * 2 / 3 / work, **{"own": 2 / 3, "others": 1 / 3, "wait": 0.4} | more)


def of(rounds):
    return replace(result(), **vars(pooling.over_rounds(rounds)), rounds=rounds, cores=2.0)


def judged(saved, rounds, machine=AS_SAVED, tolerances=None, saved_on=AS_SAVED, strict=False):
    saved = Baseline(of([saved] * 10), saved_on, "0001")
    history = History(True, tests={saved.result.test: [saved]}, strict=strict)
    rounds = rounds if isinstance(rounds, list) else [rounds] * 3
    return history.judge(of(rounds), machine, tolerances or {RATE: 0.1}, 20)


def verdict(*arguments, **named):
    return judged(*arguments, **named).comparison.verdict


@pytest.mark.parametrize("wait", [0.4, None])
def test_a_neighbour_is_named_and_the_code_is_not_blamed(wait):
    seen, standing, *_ = judged(quiet(), crowded(wait=wait))
    assert (seen.verdict, standing) == ("inconclusive", Standing.OPEN)
    assert "busier (other processes took 33% of the cores, against 0%)" in seen.message
    assert "--throughput-against" in seen.message and seen.ratio == pytest.approx(2 / 3)
    held = replace(of([crowded()]), comparison=seen)
    assert not failures(held) and not may_be_baseline(held)
    strictly = judged(quiet(), crowded(wait=wait), strict=True).comparison
    assert failures(replace(held, comparison=strictly), strict=True)


def test_a_slower_machine_is_named_and_is_no_change_of_setup():
    seen, standing, *_ = judged(quiet(), quiet(100 / 1.5), SLOWER)
    assert (seen.verdict, standing) == ("inconclusive", Standing.SETTLED)
    assert "slower (a fixed workload takes 9 ms, against 6 ms)" in seen.message
    assert verdict(quiet(), crowded(1.5), SLOWER) == "inconclusive"
    assert verdict(quiet(), quiet(), SLOWER) == "unchanged"
    worse = judged(quiet(), quiet(40), SLOWER).comparison
    assert worse.verdict == "regressed" and "Changed since" not in worse.message


@pytest.mark.parametrize("work", [1.3, 3])
def test_more_work_beside_a_neighbour_fails_with_a_word(work):
    seen, standing, *_ = judged(quiet(), crowded(work))
    assert (seen.verdict, standing) == ("regressed", Standing.SETTLED)
    assert "busier" in seen.message and "cannot explain" in seen.message


def test_more_cpu_for_each_sample_is_evidence_against_the_code():
    seen = judged(quiet(own=0.25), quiet(75, own=0.3, others=0.7, wait=0.3)).comparison
    assert seen.verdict == "regressed" and "CPU time per sample grew by 60%" in seen.message


@pytest.mark.parametrize(
    ("saved", "now", "machine"),
    [
        (quiet(own=0.04), quiet(70, own=0.028, others=0.95, wait=0.03), AS_SAVED),
        (quiet(own=0.04), quiet(70, own=0.042), SLOWER),
        (quiet(own=0.5), quiet(70, own=0.35, others=0.5, wait=0.01), AS_SAVED),
        (quiet(), quiet(70, others=0.0, wait=0.8), AS_SAVED),
        (quiet(own=0.5, others=0.5), quiet(70, own=0.35, others=0.4, wait=0.4), AS_SAVED),
        (quiet(), quiet(70, own=0.7), SLOWER),
        (quiet(), quiet(70), replace(SLOWER, versions={"python": "4.0"})),
        (quiet(gpu_utilization=0.99), crowded(gpu_utilization=0.99), AS_SAVED),
        (quiet(), quiet(70, own=None, others=None, wait=None), AS_SAVED),
    ],
    ids=[
        "latency-bound and busy",
        "latency-bound and slower",
        "others keep to a spare core",
        "its own processes crowd it",
        "the neighbour was always there",
        "a sleep on a slower machine",
        "another interpreter",
        "a slower step on the accelerator",
        "nothing is known",
    ],
)
def test_what_the_machine_does_not_excuse(saved, now, machine):
    assert verdict(saved, now, machine) == "regressed"


def test_counts_and_memory_still_fail():
    old, new = (
        pooling.with_ratios(replace(side, requests={"GET": gets}))
        for side, gets in ((quiet(), 1000), (crowded(), 2000))
    )
    assert verdict(old, new) == "regressed"
    both = {RATE: 0.1, MEMORY: 0.1}
    old = quiet(peak_memory=10**9)
    new = crowded(peak_memory=2 * 10**9)
    assert verdict(old, new, tolerances=both) == "regressed"


@pytest.mark.parametrize(("start", "expected"), [(0.75, "inconclusive"), (1.5, "regressed")])
def test_start_up_is_excused_as_far_as_speed_is(start, expected):
    now = crowded(time_to_first_batch=start)
    assert verdict(quiet(), now, tolerances={START_UP: 0.1}) == expected


def test_a_start_up_that_the_machine_stretched_brings_no_warning():
    assert not judged(quiet(), quiet(25, own=0.25, others=0.75, wait=0.8)).warnings


def test_the_rounds_after_a_neighbour_has_left_settle_it():
    assert judged(quiet(), [crowded()] * 6 + [quiet()] * 2).standing is Standing.OPEN
    seen, standing, *_ = judged(quiet(), [crowded()] * 5 + [quiet()] * 3)
    assert (seen.verdict, standing) == ("unchanged", Standing.SETTLED)
    assert "in 5 of 8 rounds" in seen.message
    assert not may_be_baseline(replace(of([quiet()]), comparison=seen))
    assert verdict(quiet(), [crowded()] * 5 + [quiet(80)] * 3) == "regressed"


def test_a_baseline_without_these_figures_is_taken_for_quiet():
    old = quiet(cpu_taken_by_test=None, others=None, wait=None)
    seen, _, warnings, _ = judged(old, crowded(), saved_on=Machine("2 cores"))
    assert seen.verdict == "inconclusive" and "an assumed 0%" in seen.message and not warnings


def test_a_baseline_from_a_worse_machine_is_warned_of():
    assert "was busier (other processes took 33%" in judged(crowded(), quiet(67)).warnings[0]
    assert "was slower" in judged(quiet(67), quiet(), saved_on=SLOWER).warnings[0]
    assert not judged(crowded(), crowded()).warnings
    assert verdict(crowded(), crowded(1.3)) == "regressed"
    spells = [quiet(50 / 1.3, own=0.5, others=0.5, wait=0.5)] * 17 + [quiet(100 / 1.3)] * 3
    assert verdict(crowded(), spells) == "regressed"
    saving = History(saving=True)
    assert "quiet machine" in saving.judge(of([crowded()]), AS_SAVED, {}, 20).warnings[0]
    assert not saving.judge(of([quiet()]), AS_SAVED, {}, 20).warnings


@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_are_no_strangers_to_each_other(hosts):
    total = pooling.over_ranks([quiet(own=0.2, others=0.7)] * 4 * hosts, hosts)
    assert (total.cpu_taken_by_test, total.cpu_taken_by_others) == pytest.approx((0.8, 0.1))


def test_only_runs_that_save_or_compare_time_the_reference(rig):
    rig.configure().meter()
    assert rig.resources.machine.reference_seconds is None
    rig.meter(history=History(saving=True))
    machine = rig.resources.machine
    entry = {"extra_info": {runs.BENCHMARK_KEY: runs.benchmark_entry(of([crowded()]), machine)}}
    saved = runs.from_benchmarks({"benchmarks": [entry]}, "0001")
    assert saved.machine.reference_seconds == machine.reference_seconds > 0
    assert saved.results[0].rounds == [crowded()]


@pytest.mark.parametrize(("times", "kept"), [([0.009, 0.009, 0.006], 0.006), ([0.009] * 9, 0.009)])
def test_a_slow_spell_is_not_taken_for_a_slower_machine(monkeypatch, times, kept):
    monkeypatch.setattr(reference, "reference_seconds", iter(times).__next__)
    monkeypatch.setattr(reference, "_PAUSE", 0)
    history = History(True, tests={"test": [Baseline(of([quiet()]), AS_SAVED, "0001")]})
    assert with_reference(Machine("2 cores"), history).reference_seconds == kept
