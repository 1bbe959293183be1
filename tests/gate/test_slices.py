"""How slices of a round are planned and judged, and how the budget is shared."""

import math
import random
from dataclasses import replace

import pytest

from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.gate.policy import Budget, Standing
from pytest_s3throughput.gate.slices import (
    Cadence,
    Part,
    Slice,
    SlicedRounds,
    Wanted,
    plans,
    wanted,
)
from pytest_s3throughput.meter.gating import Gate, MeterConfig
from pytest_s3throughput.meter.monitor import Monitor
from pytest_s3throughput.meter.session import MeterSession
from pytest_s3throughput.results.metrics import RATE
from pytest_s3throughput.results.traffic import Request

from ..support.results import result
from ..support.rig import Clock

LIMITS = {RATE: 0.1}


def test_both_sides_get_whole_waves_and_about_the_same_samples():
    old, new = plans([Cadence(400, 8, 4, 8, 0), Cadence(100, 32, 3, 6, 0)], [100, 100])
    assert (old.batches, new.batches, old.pauses, new.pauses) == (24, 6, 15, 15)
    stepping = Cadence(400, 8, 4, 8, step_seconds=0.2)
    assert plans([stepping] * 2, [40, 40])[0].batches == 16
    assert plans([Cadence(20, 8, 4, 8, 0)] * 2, [100, 100]) is None


def wants_slices(before, after, slices):
    return wanted(before, after, slices, LIMITS[RATE]) is not Wanted.NOTHING


def against_revision(before, after, slices):
    return compare(before, after, LIMITS, 20, Against.REVISION, slices)


def whole(seconds, **figures):
    return result([1000 / seconds], {"seconds": seconds, **figures})


def trial(chance, noise, slower=1.0, opening=1.0, first=None, cost=lambda at: 1.0):
    """Rounds of 10 slices, until there is a verdict."""

    def noisy(seconds, times=1):
        return seconds * math.exp(chance.gauss(0, noise * times))

    def piece(at, factor):
        part = {0: Part.OPENING, 9: Part.CLOSING}.get(at, Part.STEADY)
        return Slice(part, 100, noisy(factor), 0.1)

    costs = [slower * cost(at) * (opening if at == 0 else 1) for at in range(10)]
    sides = whole(noisy(10, 2)), whole(first or noisy(sum(costs), 2))
    slices = SlicedRounds()
    while len(slices.rounds) < 19 and wants_slices(*sides, slices):
        slices.rounds.append(([], []))
        for at in range(10):
            slices.rounds[-1][0].append(piece(at, 1))
            slices.rounds[-1][1].append(piece(at, costs[at]))
            if slices.is_look and not wants_slices(*sides, slices):
                break
    found = against_revision(*sides, slices)
    return found.comparison.verdict, len(slices.pairs(Part.STEADY)), found.standing


def test_error_rates_under_modelled_noise():
    chance = random.Random(0)
    same, slower = ([trial(chance, 0.07, by)[0] for _ in range(100)] for by in (1, 4 / 3))
    assert same.count("regressed") <= 1 and same.count("unchanged") >= 95
    assert slower.count("regressed") >= 98


@pytest.mark.parametrize(
    ("change", "verdict", "pairs"),
    [
        ({}, "unchanged", 6),
        ({"slower": 2}, "regressed", 1),
        ({"slower": 1.33}, "regressed", 4),
        ({"opening": 4}, "regressed", 8),
        ({"first": 13}, "unchanged", 8),  # a neighbour, which it takes a full round to show
        ({"cost": lambda at: 4 if at == 9 else 1}, "regressed", 8),  # a stall at the end
        ({"cost": lambda at: 4 if at == 4 else 1}, "regressed", 16),  # one in each epoch's middle
        ({"cost": lambda at: 1.3 if at < 5 else 0.7}, "unchanged", None),  # work that moved
    ],
)
def test_verdicts_without_noise(change, verdict, pairs):
    seen, spent, _ = trial(random.Random(0), 0, **change)
    assert seen == verdict and spent == (pairs or spent)


def test_slices_that_ended_early_do_not_excuse_a_whole_round_that_was_slower():
    pieces = [Slice(part, 100, 1, 0.1) for part in (Part.OPENING, *[Part.STEADY] * 6)]
    slices = SlicedRounds([(pieces, pieces)])
    found = against_revision(whole(10), whole(13), slices).comparison
    assert (found.verdict, found.suspect) == ("inconclusive", True)
    assert wants_slices(whole(10), whole(13), slices)


def test_a_dataset_that_has_shrunk_is_no_slower_and_is_named():
    def epoch(steady):
        parts = [(Part.OPENING, 4), *[(Part.STEADY, 1)] * steady, (Part.CLOSING, 1)]
        return [Slice(part, 100, seconds, 0.1) for part, seconds in parts]

    before, after = (
        result([100], {"samples": samples, "seconds": seconds, "time_to_first_batch": 3})
        for samples, seconds in ((1000, 13), (500, 8))
    )
    found = against_revision(before, after, SlicedRounds([(epoch(8), epoch(3))] * 4))
    assert found.comparison.verdict == "unchanged"
    assert "the loader now delivers 500 samples, where the baseline's had 1,000" in found.warnings


def test_a_loss_of_the_whole_epoch_has_its_own_rates_and_says_that_the_steady_one_held():
    def epoch(opening):
        parts = [(Part.OPENING, opening), *[(Part.STEADY, 1)] * 8, (Part.CLOSING, 1)]
        return [Slice(part, 100, seconds, 0.1) for part, seconds in parts]

    slices = SlicedRounds([(epoch(1), epoch(6))] * 4)
    comparison = against_revision(whole(10), whole(15), slices).comparison
    assert comparison.message.startswith("100 -> 66.7 samples/s, -33.3% ")
    assert "the rate within an epoch has held" in comparison.notes[0]


@pytest.mark.parametrize(("others", "goes_on"), [(0.05, False), (0.5, True)])
def test_a_large_loss_in_one_slice_decides_only_on_a_quiet_machine(others, goes_on):
    base, candidate = (
        [Slice(part, 100, seconds, 0.1) for part in (Part.OPENING, Part.STEADY)]
        for seconds in (1, 2)
    )
    sides = whole(10), whole(20, cpu_taken_by_others=others)
    assert wants_slices(*sides, SlicedRounds([(base, candidate)])) == goes_on


def test_slices_never_overrule_a_gross_loss_in_the_whole_round():
    verdict, _, standing = trial(random.Random(0), 0, first=30)
    assert verdict == "regressed" and standing is not Standing.FINAL  # more whole rounds follow


@pytest.mark.parametrize(
    ("piece", "is_sound"),
    [
        (Slice(Part.STEADY, 100, 1, 1, 1000, 1, 0.01), True),
        (Slice(Part.STEADY, 100, 1, 1, 1000, 1, 0.5), False),  # it worked while paused
        (Slice(Part.STEADY, 100, 0.5, 1, 1000), False),  # it waited while paused
        (Slice(Part.STEADY, 100, 1, 1, 100), False),  # a cache served it
    ],
)
def test_slices_that_gained_from_a_pause_or_a_cache_are_void(piece, is_sound):
    side = whole(10, bytes_fetched=10_000)
    assert wants_slices(side, side, SlicedRounds([([piece] * 3, [piece] * 3)])) == is_sound


@pytest.mark.parametrize(("taken_by_others", "is_sound"), [(0.0, False), (0.5, True)])
def test_slices_may_outrun_a_round_that_a_neighbour_held_up(taken_by_others, is_sound):
    side = whole(10, cpu_taken_by_others=taken_by_others)
    twice_as_fast = [Slice(Part.STEADY, 100, 0.5, 0.1)] * 3
    assert wants_slices(side, side, SlicedRounds([(twice_as_fast, twice_as_fast)])) == is_sound


def test_an_epoch_may_end_with_a_slice_of_no_samples():
    pieces = [Slice(Part.OPENING, 100, 1.0, 0.1), *[Slice(Part.STEADY, 100, 1.0, 0.1)] * 9]
    pieces.append(Slice(Part.CLOSING, 0, 0.05, 0.01))
    judged = against_revision(whole(10), whole(10), SlicedRounds([(pieces, pieces)]))
    assert judged.comparison.verdict == "unchanged"


def test_time_that_a_test_does_not_need_goes_to_those_that_are_open():
    clock = Clock()
    budget = Budget(100, clock)
    budget.begin_test(later_tests=3)
    assert budget.allows(25) and budget.left_for_test == 25
    clock.sleep(10)
    budget.end_test()
    budget.begin_test(later_tests=2)
    assert budget.left_for_test == 90 - 2 * 15 and not budget.allows(61)
    clock.sleep(60)
    budget.end_test()
    budget.begin_test(later_tests=0)
    assert budget.left_for_test == 30


@pytest.mark.slow
def test_the_budget_bounds_a_side_by_side_comparison_too():
    clock = Clock()
    monitor = Monitor()
    chance = random.Random(0)
    monitor.clock = clock

    def loader(cost):
        cost *= chance.uniform(0.8, 1.2)
        return (clock.sleep(cost) or [0] for _ in range(10))

    meter = MeterSession(MeterConfig(), monitor, Gate(monitor, Budget(9, clock)))
    seen = meter.compare([lambda: loader(0.1), lambda: loader(0.11)], None, {})
    assert clock.now < 9.5 and seen.rounds in (3, 4)
    assert seen.verdict == "inconclusive" and "--throughput-budget" in seen.message


def cut_short(**changes):
    """The first 2 s of an epoch, at 100 samples a second."""
    figures = {"samples": 200, "seconds": 2, "complete": False}
    return replace(result([100], figures), is_cut_short=True, **changes)


def epoch_start(opening, steady=8, closing=0):
    parts = [(Part.OPENING, opening), *[(Part.STEADY, 0.5)] * steady]
    parts += [(Part.CLOSING, 0.5)] * closing
    return [Slice(part, 50, seconds, 0.1) for part, seconds in parts]


@pytest.mark.parametrize(
    ("stated", "closing", "ratio"),
    [(1000, 0, 10 / 13), (1_000_000, 0, 1), (None, 0, 1), (None, 1, 5 / 8)],
)
def test_a_slower_opening_counts_by_the_length_of_an_epoch_that_was_cut(stated, closing, ratio):
    rounds = [(epoch_start(0.5, closing=closing), epoch_start(3.5, closing=closing))] * 4
    found = against_revision(cut_short(), cut_short(), SlicedRounds(rounds, stated)).comparison
    assert found.ratio == pytest.approx(ratio)
    assert found.verdict == ("unchanged" if ratio == 1 else "regressed")
    assert found.values == pytest.approx([100, 100 * ratio])
    assert any("only the epoch's start" in note for note in found.notes) == (ratio == 1)


@pytest.mark.parametrize(
    ("starts", "objects", "steady", "stated", "goes_on"),
    [
        ([5.0], 1, 8, None, True),
        ([5.0], 0, 8, None, True),
        ([5.0], 1, 16, None, False),
        ([5.0], 3, 8, None, False),
        ([5.0], 1, 8, 1_000_000, False),
        ([], 1, 8, None, False),  # A test goes on to read a whole epoch.
    ],
)
def test_a_scripts_stream_is_read_on_until_it_may_have_passed_a_shards_end(
    starts, objects, steady, stated, goes_on
):
    log = [Request("GET", f"{number}.tar", 0, 1, size=1000) for number in range(objects)]
    side = cut_short(starts=starts, request_log=log)
    pieces = epoch_start(0.5, steady)
    assert wants_slices(side, side, SlicedRounds([(pieces, pieces)], stated)) == goes_on


def test_a_stall_beyond_the_first_round_is_in_the_rates_shown_and_within_the_profiles_reach():
    base = epoch_start(0.5, steady=120)
    stalling = [
        replace(piece, seconds=3.5) if at % 12 == 11 else piece for at, piece in enumerate(base)
    ]
    slices = SlicedRounds([(base, stalling)])
    found = against_revision(cut_short(), cut_short(), slices).comparison
    assert found.verdict == "regressed" and found.values == pytest.approx([100, 100 / 1.5])
    assert slices.seconds_to_loss() == 11 * 0.5 + 3.5


def test_filling_a_longer_queue_is_no_loss_in_an_epoch_that_was_cut():
    before = cut_short(batches_ahead=4, settings={"batch_size": 10})
    after = cut_short(batches_ahead=34, settings={"batch_size": 10})
    slices = SlicedRounds([(epoch_start(0.9), epoch_start(3.9))] * 4, stated_samples=1000)
    found = against_revision(before, after, slices).comparison
    assert found.verdict == "unchanged" and found.figures["seconds"] == pytest.approx([10, 10])
