"""What the gate compares with what, on results whose figures are given."""

import math
import random
from dataclasses import replace

import boto3
import pytest

from pytest_s3throughput.gate.baselines import Baseline, History, may_be_baseline
from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.gate.outcome import failures, new_first
from pytest_s3throughput.gate.policy import RoundPolicy, Standing
from pytest_s3throughput.results import metrics as pooling
from pytest_s3throughput.results.metrics import MEMORY, RATE, START_UP, Figures
from pytest_s3throughput.results.result import Finding, Machine, Result
from pytest_s3throughput.results.runs import Run

from ..support.rig import Clock

HERE = Machine("2 cores")
ELSEWHERE = Machine("64 cores")
MB = 10**6


def a_round(work=1.0, start=0.1, samples=100, **more):
    """A round that takes `start`, and then `work` at a steady rate."""
    rate = samples / (work if more.get("steady", True) else start + work)
    known = {"samples_per_second": rate, "seconds": start + work, "data_wait": 1.0}
    return pooling.with_ratios(Figures(samples=samples, time_to_first_batch=start, **known | more))


def result_of(rounds, **more):
    return Result(**vars(pooling.over_rounds(rounds)), rounds=rounds, test="test", **more)


def judged(saved, candidate, tolerances=None, machine=HERE, budget=20):
    saved = saved if isinstance(saved, list) else [saved]
    history = History(True)
    history.add((f"run {number}", Run([old], HERE)) for number, old in enumerate(saved))
    return history.judge(
        candidate, machine, {RATE: 0.1} if tolerances is None else tolerances, budget
    )


def side_by_side(before, after, tolerances, max_rounds):
    return compare(before, after, tolerances, max_rounds, Against.LOADER)


def verdict(*arguments, **named):
    return judged(*arguments, **named).comparison.verdict


@pytest.mark.parametrize("steady", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("rounds", [(1, 1), (1, 3), (10, 1), (2, 2), (10, 3)])
def test_twice_as_slow_fails_whatever_the_rounds(rounds, steady):
    def side(n, factor):
        wobble = [factor * (1 + 0.08 * (-1) ** k) for k in range(rounds[n])]
        return result_of([a_round(f, f / 10, steady=steady[n]) for f in wobble])

    assert verdict(side(0, 1), side(1, 2)) == "regressed"
    assert verdict(side(0, 1), side(1, 1.15)) in ("unchanged", "inconclusive")


def test_one_unsteady_round_does_not_hide_the_steady_rate():
    old = result_of([a_round(1, 50)] * 9 + [a_round(1, 50, steady=False)])
    assert verdict(old, result_of([a_round(3, 50)] * 3)) == "regressed"
    assert verdict(old, result_of([a_round(1, 50)] * 3)) == "unchanged"


def test_wild_rounds_ask_for_more_and_still_fail_at_the_end():
    seen = judged(result_of([a_round(1), a_round(2.5)]), result_of([a_round(6), a_round(2.5)]))
    assert (seen.comparison.verdict, seen.standing) == ("regressed", Standing.OPEN)


@pytest.mark.parametrize(
    ("works", "standing"),
    [
        ((1.03, 1.04, 1.05), Standing.SETTLED),
        ((1.01, 1.04, 1.08), Standing.OPEN),
        ((0.80, 0.86, 0.99), Standing.OPEN),
    ],
    ids=["close together", "near the tolerance", "far apart"],
)
def test_a_pass_that_may_be_luck_asks_for_more_rounds(works, standing):
    before = result_of([a_round(start=0)] * 3)
    after = result_of([a_round(work, start=0) for work in works])
    seen = side_by_side(before, after, {RATE: 0.1}, 20)
    assert (seen.comparison.verdict, seen.standing) == ("unchanged", standing)


@pytest.mark.parametrize("judge", [judged, lambda *sides: side_by_side(*sides, {RATE: 0.1}, 20)])
def test_a_start_up_that_triples_the_epoch_fails(judge):
    seen = judge(result_of([a_round()] * 3), result_of([a_round(start=2.3)] * 3)).comparison
    assert seen.verdict == "regressed" and seen.ratio == pytest.approx(1 / 3)
    assert "for the whole epoch" in seen.message.partition(";")[0]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([a_round()] * 10, [a_round(start=5), a_round(), a_round()], "unchanged"),
        ([a_round(start=4), *[a_round()] * 9], [a_round(start=5)], "inconclusive"),
        ([a_round(start=4), *[a_round()] * 9], [a_round(2.5, 4, steady=False)], "regressed"),
        ([a_round(start=4, steady=False)], [a_round(3, 4), a_round(3), a_round(3)], "regressed"),
    ],
)
def test_the_first_rounds_imports_neither_fail_nor_hide_anything(old, new, expected):
    assert verdict(result_of(old), result_of(new)) == expected


def test_a_cache_is_compared_cold_with_cold():
    old = result_of([a_round()], warm_rounds=9)
    seen = judged(old, result_of([a_round(2)], warm_rounds=2))
    assert (seen.comparison.verdict, seen.standing) == ("regressed", Standing.SETTLED)
    unseen = result_of([a_round(1), *[a_round(0.1)] * 9])  # no counter shows this one
    assert verdict(unseen, result_of([a_round(3), a_round(0.1), a_round(0.1)])) == "regressed"
    assert verdict(unseen, result_of([a_round(1.1), a_round(0.1), a_round(0.1)])) != "regressed"


@pytest.mark.slow
def test_a_cache_is_compared_warm_with_warm(rig):
    clock = Clock()

    def measured(work, history):
        dataset = rig.dataset(samples=8)
        cache = {}
        s3 = boto3.client("s3")

        def loader():
            for key in dataset.keys:
                if key not in cache:
                    cache[key] = s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()
                    clock.sleep(5)
                clock.sleep(work)
                yield [cache[key]]

        return rig.meter(history=history, clock=clock, tolerances={RATE: 0.1}).run(loader)

    saved = Baseline(measured(1, History(saving=True)), rig.resources.machine, "saved")
    same, slower = (measured(work, History(True, tests={"test": [saved]})) for work in (1, 2))
    assert (same.comparison.verdict, same.warm_rounds) == ("unchanged", 2)
    assert slower.comparison.verdict == "regressed"
    assert "for the warm rounds" in slower.comparison.message.partition(";")[0]


def test_a_quick_save_neither_hides_a_full_one_nor_is_ignored():
    full = result_of([a_round()] * 10)
    slower = result_of([a_round(1.3)] * 3)
    assert judged([result_of([a_round(1.3)]), full], slower).comparison.baseline == "run 1"
    assert verdict([result_of([a_round(1.3)]), full], slower) == "regressed"
    assert verdict([result_of([a_round(0.3)]), full], result_of([a_round()] * 3)) == "regressed"
    assert verdict([result_of([a_round(1.3)], warm_rounds=9), full], slower) != "regressed"


@pytest.mark.parametrize(("saved", "fixed"), [(10, None), (1, None), (10, 1), (1, 1)])
def test_false_alarms_stay_near_one_in_a_hundred_with_both_tests(saved, fixed):
    generator = random.Random(1)
    policy = RoundPolicy(fixed)

    def rounds():
        drift = generator.gauss(0, 0.03)
        imports = generator.uniform(1.5, 2)
        while True:
            work, start = (math.exp(drift + generator.gauss(0, 0.1)) for _ in range(2))
            yield a_round(work, start + imports)
            imports = 0

    def trial():
        earlier = rounds()
        later = rounds()
        old = result_of([next(earlier) for _ in range(saved)])
        new = [next(later)]
        while policy.wants_another(len(new), lambda: judged(old, result_of(new)).standing):
            new.append(next(later))
        return verdict(old, result_of(new), budget=policy.budget)

    assert [trial() for _ in range(100)].count("regressed") <= 1


@pytest.mark.parametrize("tolerance", [0, 0.01, 0.03])
def test_a_fine_tolerance_settles(tolerance):
    old = result_of([a_round(1.001), a_round(0.999)] * 5)
    assert verdict(old, old, {RATE: tolerance}) == "unchanged"
    assert verdict(old, result_of([a_round(1.06)] * 5), {RATE: tolerance}) == "regressed"


def test_side_by_side_without_a_tolerance_or_on_moto_fails_nothing():
    old = result_of([a_round()] * 3)
    new = result_of([a_round(2)] * 3)
    seen = side_by_side(old, new, {}, 20).comparison
    assert seen.verdict == "regressed" and not failures(replace(new, comparison=seen), True)
    on_moto = side_by_side(old, replace(new, backend="moto"), {RATE: 0.1}, 20)
    assert (on_moto.comparison.verdict, on_moto.standing) == ("unchanged", Standing.FINAL)


def test_counts_are_compared_across_hardware():
    old = result_of([a_round(requests={"GET": 100})] * 3)
    new = result_of([a_round(0.2, requests={"GET": 100, "HEAD": 100})], accelerator="ViT on H100")
    seen = judged(old, new, machine=ELSEWHERE).comparison
    assert seen.verdict == "regressed" and not may_be_baseline(replace(new, comparison=seen))
    assert "counts are as before" in judged(old, old, machine=ELSEWHERE).comparison.message


def bounded(gets, heads=0, size=1000, ahead=None, workers=0, served=0.001):
    figures = {"requests": {"GET": gets, "HEAD": heads}, "bytes_fetched": gets * size}
    rounds = [a_round(samples=40, complete=False, store_seconds_per_sample=served, **figures)] * 3
    settings = {"workers": workers, "batch_size": 4}
    return result_of(rounds, workload={"format": "objects"}, settings=settings, batches_ahead=ahead)


@pytest.mark.parametrize(
    ("old", "new", "fails"),
    [
        (bounded(40), bounded(40, heads=40), True),
        (bounded(40), bounded(80), True),
        (bounded(40), bounded(40, size=2000), True),
        (bounded(50), bounded(210, size=250), True),
        (bounded(50, workers=2, ahead=4), bounded(104, workers=2, ahead=4), True),
        (bounded(44, workers=2, ahead=4), bounded(104, workers=4, ahead=16), False),
        (bounded(44, 44), bounded(133, 140), False),
        (bounded(40), bounded(80, served=0.2), False),
    ],
    ids="head twice larger ranges twice-in-workers deeper deeper-with-heads threads".split(),
)
def test_counts_of_bounded_runs(old, new, fails):
    assert (verdict(old, new) == "regressed") == fails


def memory(megabytes, left=0, rounds=3):
    return result_of(
        [a_round(peak_memory=megabytes and megabytes * MB)] * rounds, inherited_memory=left * MB
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (memory(200), memory(300), "regressed"),
        (memory(200, rounds=1), memory(300, rounds=1), "regressed"),
        (memory(200), memory(900, left=700), "unchanged"),
        (memory(900, left=700), memory(1000, left=700), "regressed"),
        (memory(900, left=700), memory(900), "inconclusive"),
        (memory(400), memory(600, left=350), "inconclusive"),
        (memory(400), memory(400, left=350), "unchanged"),
        (memory(None), memory(200), "inconclusive"),
    ],
)
def test_memory_is_gated_without_what_earlier_tests_left(old, new, expected):
    assert verdict(old, new, {MEMORY: 0.25}) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [(0, 0.0009, "unchanged"), (0, 1, "regressed"), (1, 2.2, "unchanged"), (1, 3, "regressed")],
)
def test_start_up_is_gated_alone(old, new, expected):
    sides = result_of([a_round(start=old)] * 5), result_of([a_round(5, new)] * 5)
    assert verdict(*sides, {START_UP: 1.5}) == expected


def test_a_large_growth_warns_where_it_is_not_gated():
    old, new = (result_of([a_round(100, n, peak_memory=n * 200 * MB)] * 3) for n in (1, 2))
    assert judged(old, new).warnings == (
        "peak_memory grew from 200 MB to 400 MB; max_memory_regression= would gate it",
        "time_to_first_batch grew from 1 s to 2 s; max_startup_regression= would gate it",
    )
    assert not judged(old, old).warnings
    assert "nothing is gated" in judged(old, old, {}).warnings[0]


COUNTED = {"requests": {"GET": 100}, "bytes_fetched": 10**5}


@pytest.mark.parametrize(
    "released",
    [
        {"samples_per_second": 6000},
        {"samples": 10},
        {"samples": 1600},
        {"bytes_delivered": 2 * 10**5},
    ],
)
def test_a_corrected_figure_is_no_regression_and_hides_none(released):
    old = result_of([a_round(**COUNTED | released)] * 10, method=1, accelerator="own step on A10G")

    def new(work=1.0, **more):
        figures = COUNTED | {"bytes_delivered": 10**5, "wait_at_end": 3} | more
        return result_of([a_round(work + 3, **figures)] * 3, accelerator="own step")

    assert verdict(old, new()) == "unchanged"
    assert "steady rate" not in judged(old, new()).comparison.message
    for worse in (new(2), new(requests={"GET": 200}), new(bytes_fetched=2 * 10**5)):
        assert verdict(old, worse) == "regressed"


def test_a_count_that_was_in_doubt_is_compared_by_the_epoch():
    old = result_of([a_round(samples=800, fewest_samples=100, most_samples=800)] * 5)
    assert verdict(old, result_of([a_round()] * 3)) == "unchanged"
    assert verdict(old, result_of([a_round(2)] * 3)) == "regressed"


def counted(samples, what, work=1.0, **more):
    rounds = [a_round(work, samples=samples, unconfirmed_count=what, **more)] * 3
    return result_of(rounds, settings={"batch_size": samples // 25})


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (counted(100, "axis 0"), counted(50, "axis 0"), "regressed"),
        (counted(800, "axis 0"), counted(100, "axis 1"), "unchanged"),
        (counted(100, "axis 0"), counted(800, None, work=2), "regressed"),
        (counted(100, "axis 0", complete=False), counted(100, None, complete=False), "unchanged"),
        (counted(800, "axis 0", complete=False), counted(100, None), "incomparable"),
        (counted(800, "axis 0", slept_by_count=True), counted(100, None), "incomparable"),
    ],
    ids=["one layout", "by the epoch", "slower", "confirmed since", "bounded", "emulated"],
)
def test_the_gate_needs_no_confirmed_count(old, new, expected):
    seen = judged(old, new).comparison
    assert seen.verdict == expected
    assert ("pass count=" in seen.message) == (expected == "incomparable")


def test_version_1_knew_neither_findings_nor_every_format():
    source = {"source": "data", "format": "objects", "access": "random"}
    old = result_of([a_round()] * 3, method=1, workload=source)
    shards = source | {"format": "tar", "access": "sequential"}
    new = result_of([a_round()] * 3, workload=shards, findings=[Finding("stall", "It stalled.")])
    judgement = judged(old, new)
    assert judgement.comparison.verdict == "unchanged"
    assert not new_first(judgement.before, new)[0].is_new
    assert verdict(replace(old, method=2), new) == "incomparable"


@pytest.mark.parametrize(
    ("options", "format", "expected"),
    [
        ({"filesystem": "fuse"}, "parquet", "unchanged"),
        ({"filesystem": "fuse"}, "objects", "regressed"),
        ({}, "parquet", "regressed"),
    ],
)
def test_a_mounts_read_ahead_does_not_trip_the_count_gate(options, format, expected):
    def side(gets):
        rounds = [
            a_round(work, requests={"GET": gets}, bytes_fetched=gets * MB) for work in (1, 1.01, 1)
        ]
        return result_of(rounds, settings={"client_options": options}, workload={"format": format})

    assert verdict(side(28), side(34)) == expected
