"""How short rounds stand in for whole ones, when a loader cannot be sliced."""

import math
import random
from dataclasses import replace

import pytest

from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.gate.glimpses import Glimpse, GlimpsedTrial
from pytest_s3throughput.gate.policy import Standing
from pytest_s3throughput.gate.sides import Sides
from pytest_s3throughput.results.metrics import RATE

from ..support.results import figures, result


def glimpse(rate=100.0, start=0.1, **more):
    seconds = start + 2
    return figures(rate, samples=2 * rate, seconds=seconds, time_to_first_batch=start, **more)


def whole(seconds=30.0, rate=None):
    return result([rate or 3000 / seconds], {"samples": 3000, "seconds": seconds})


def cut_short(figures):
    return result([figures.samples_per_second], {"seconds": figures.seconds}, is_cut_short=True)


def trial(next_pair, before=None, after=None):
    """Return the verdict if glimpses gave one, and how many pairs of them ran."""
    pairs = [Glimpse(*next_pair())]
    sides = (before or cut_short(pairs[0].base), after or cut_short(pairs[0].candidate))
    while GlimpsedTrial(Sides.aligned(*sides, paired=True), pairs, 0.1).wants_another():
        pairs.append(Glimpse(*next_pair()))
    judged = compare(*sides, {RATE: 0.1}, 20, Against.REVISION, glimpses=pairs)
    return judged.comparison.verdict if judged.standing is Standing.FINAL else None, len(pairs)


@pytest.mark.parametrize(
    ("candidate", "after", "verdict"),
    [
        pytest.param(glimpse(), whole(), "unchanged", id="same"),
        pytest.param(glimpse(85), whole(30 / 0.85), "regressed", id="slower"),
        pytest.param(glimpse(150), whole(20), "improved", id="faster"),
        pytest.param(glimpse(), whole(35), None, id="slower later on"),
        pytest.param(glimpse(93), whole(33.6), None, id="just beyond the tolerance"),
        pytest.param(glimpse(start=0.6), whole(30.5), None, id="a slower start in a long epoch"),
        pytest.param(glimpse(), whole(30, rate=85), None, id="a slower steady rate"),
    ],
)
def test_glimpses_decide_only_if_the_whole_pair_agrees(candidate, after, verdict):
    assert trial(lambda: (glimpse(), candidate), whole(), after) == (verdict, 2)


@pytest.mark.parametrize(
    ("base", "candidate", "expected"),
    [
        pytest.param(glimpse(), glimpse(50), ("regressed", 2), id="half the rate"),
        pytest.param(glimpse(), glimpse(), (None, 1), id="no pass without a whole round"),
        pytest.param(glimpse(), glimpse(start=3), (None, 1), id="a slower start"),
        pytest.param(glimpse(300, start=4), glimpse(), (None, 1), id="it no longer buffers"),
        pytest.param(glimpse(), glimpse(50, cpu_taken_by_others=0.5), (None, 1), id="neighbour"),
    ],
)
def test_only_a_plain_loss_spares_the_first_whole_round(base, candidate, expected):
    assert trial(lambda: (base, candidate)) == expected


def test_a_cold_first_pair_does_not_hide_a_plain_loss():
    pairs = iter([(glimpse(), glimpse(75)), (glimpse(), glimpse(55))])
    assert trial(lambda: next(pairs), whole(), whole(55)) == ("regressed", 2)


@pytest.mark.parametrize("later", [glimpse(cache="warm"), glimpse(400)], ids=["seen", "unseen"])
def test_glimpses_that_a_cache_served_are_void(later):
    pairs = iter([(glimpse(), glimpse()), (later, later)])
    assert trial(lambda: next(pairs), whole(), whole()) == (None, 2)


@pytest.mark.parametrize(
    ("base_later", "expected"),
    [(glimpse(400), ("regressed", 2)), (glimpse(), (None, 2))],
    ids=["both fill a cache", "only the first to read met a cold disk"],
)
def test_a_cache_that_fills_more_slowly_is_judged_by_the_first_pair(base_later, expected):
    pairs = iter([(glimpse(), glimpse(50)), (base_later, glimpse(400))])
    assert trial(lambda: next(pairs)) == expected


@pytest.mark.parametrize(
    ("base", "candidate", "verdict"),
    [(6, 13, "regressed"), (6, 6.3, "unchanged"), (0.3, 0.65, "unchanged")],
    ids=["slower", "same", "a moment of warming up"],
)
def test_a_cold_round_is_judged_though_it_has_no_steady_rate(base, candidate, verdict):
    def side(cold):
        rounds = [
            figures(3000 / seconds, samples=3000, seconds=seconds, time_to_first_batch=0.001)
            for seconds in (cold, *[base / 3] * 4)
        ]
        rounds[0] = replace(rounds[0], steady=False)
        return replace(whole(base / 3), rounds=rounds)

    found = compare(side(base), side(candidate), {RATE: 0.1}, 20, Against.REVISION).comparison
    assert (found.verdict == "regressed" or found.suspect) == (verdict == "regressed")


@pytest.mark.parametrize(("side", "is_said"), [(cut_short(glimpse()), True), (whole(), False)])
def test_a_pass_says_if_it_saw_only_the_start_of_the_epoch(side, is_said):
    found = compare(side, side, {RATE: 0.1}, 20, Against.REVISION).comparison
    assert any("only the epoch's start" in note for note in found.notes) == is_said


def test_no_glimpse_is_taken_that_costs_more_than_it_can_spare():
    rates = iter([90, 110] * 4)
    sides = whole(2.5), whole(2.5)
    assert trial(lambda: (glimpse(), glimpse(next(rates))), *sides) == (None, 2)


@pytest.mark.parametrize(("speed", "wrong"), [(1, "regressed"), (0.85, "unchanged")])
def test_error_rates_under_modelled_noise(speed, wrong):
    chance = random.Random(0)

    def noisy(value):
        return value * math.exp(chance.gauss(0, 0.03))

    def next_pair():
        return glimpse(noisy(100)), glimpse(noisy(100 * speed))

    verdicts = [trial(next_pair, whole(noisy(30)), whole(noisy(30 / speed)))[0] for _ in range(300)]
    assert verdicts.count(wrong) <= 1
    assert verdicts.count(None) < 150
