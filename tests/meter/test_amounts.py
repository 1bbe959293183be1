"""Amounts in a unit of the user's: counting them, their thresholds, the gate and the tables."""

import math
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_s3throughput import Meter, load_results
from pytest_s3throughput.gate.compare import compare
from pytest_s3throughput.gate.facts import Against
from pytest_s3throughput.gate.outcome import check_thresholds
from pytest_s3throughput.report import markdown, terminal
from pytest_s3throughput.results import metrics
from pytest_s3throughput.results.errors import SettingError
from pytest_s3throughput.results.metrics import RATE
from pytest_s3throughput.results.runs import Run

from ..gate.test_gate_rules import ELSEWHERE, HERE, a_round, judged, result_of, verdict
from ..support.rig import Clock
from .test_tokens import paced

FIXTURES = Path(__file__).parents[2] / "fixtures"
SECONDS = [0.25, 0.5, 0.75, 0.3]


@pytest.mark.parametrize(
    ("batch", "amount"),
    [
        ({"seconds": torch.tensor(SECONDS)}, "seconds"),
        ([{"seconds": seconds} for seconds in SECONDS], "seconds"),
        ((np.zeros((4, 9)), np.array(SECONDS)), 1),
        (SECONDS, sum),
        (SECONDS, lambda batch: [torch.tensor(seconds) for seconds in batch]),
    ],
)
def test_fractions_and_padding_are_counted(rig, batch, amount):
    clock = Clock()
    options = {"unit": "audio-seconds", "amount": amount, "padded": lambda batch: 3, "count": 4}
    result = rig.meter(clock=clock).run(paced(clock, [batch] * 100), **options)
    figures = (result.amount, result.amount_per_second, result.padding)
    assert figures == pytest.approx((180, 18, 0.4))
    assert (result.unit, result.tokens, result.tokens_per_second) == ("audio-seconds", None, None)


def test_tokens_are_a_unit_and_keep_their_fractions():
    meter = Meter()
    for _ in meter.watch([[0]] * 100, tokens=lambda batch: 1.8, padded=lambda batch: 2):
        pass
    result = meter.result
    assert (result.tokens, result.amount, result.padding) == pytest.approx((180, 180, 0.1))
    assert (result.unit, result.tokens_per_second) == ("tokens", result.amount_per_second)


def test_narrow_numbers_do_not_overflow():
    lengths = torch.full((8,), 16_000, dtype=torch.float16)
    assert Meter().run([lengths] * 2, amount=lambda batch: batch).amount == 256_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "frames"}, "unit='frames' needs amount="),
        ({"padded": len}, "padded= needs amount="),
        ({"amount": len, "tokens": len}, "either amount= or tokens="),
        ({"amount": len, "unit": "frames/s"}, "not its rate: 'frames'"),
        ({"amount": len, "unit": "samples"}, "has samples/s already"),
        ({"amount": len, "unit": "a\x1b[2J"}, "is not a unit"),
        ({"amount": 1.5}, "neither a field nor a function"),
        ({"amount": "seconds"}, "no 'seconds' .* which has audio, text; pass amount="),
        ({"amount": "audio"}, r"not an array of shape \[2, 9\]"),
        ({"amount": "text"}, "amount= must give a number.* not str"),
        ({"amount": lambda batch: None}, "amount= returned None"),
        ({"amount": lambda batch: [5, -1]}, "amount= gave -1"),
        ({"amount": lambda batch: math.nan}, "amount= gave nan"),
        ({"amount": lambda batch: 0}, "0 units for every batch"),
        ({"tokens": lambda batch: -1}, "tokens= gave -1"),
        ({"amount": len, "padded": lambda batch: math.inf}, "padded= gave inf"),
        ({"amount": len, "padded": lambda batch: 1}, "padded= gave 1 for a batch that holds 2"),
    ],
)
def test_bad_values_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        Meter().run([{"audio": np.zeros((2, 9)), "text": ["1", "2"]}] * 3, **options)


def test_a_floor_on_tokens_is_not_met_by_frames():
    result = Meter().run([[0]] * 3, unit="frames", amount=len)
    limits = {"min_amount_per_second": 0, "min_tokens_per_second": 0, "max_padding": 1}
    outcomes = [check.outcome for check in check_thresholds(result, limits)]
    assert outcomes == ["passed", "failed", "failed"]


def test_the_padding_of_ranks_is_weighted_by_their_sizes():
    ranks = [a_round(unit="frames", amount=900, padding=0.1)]
    ranks.append(a_round(unit="frames", amount=50, padding=0.5))
    assert metrics.over_ranks(ranks, hosts=1).padding == pytest.approx(150 / 1100)


def rounds(work=1.0, amount=90.5, unit="frames", **known):
    works = (work, 1.01 * work, 0.99 * work)
    known |= {"padding_error": 0.001, "unit": unit, "amount": amount}
    return result_of([a_round(each, amount_per_second=amount / each, **known) for each in works])


def test_the_gate_judges_the_amount_if_both_sides_have_its_unit():
    assert verdict(rounds(), rounds(samples=50)) == "unchanged"
    slower = judged(rounds(), rounds(amount=45)).comparison
    assert (slower.verdict, slower.rate.column) == ("regressed", "frames/s")
    in_samples = judged(rounds(), rounds(amount=3, unit="video-seconds")).comparison
    assert (in_samples.verdict, in_samples.rate.column) == ("unchanged", "samples/s")


@pytest.mark.parametrize("start", [0.1, 3])
def test_the_rates_of_a_verdict_agree_with_its_percentage(start):
    after = rounds(1.0 if start > 1 else 1.5, start=start)
    message = compare(rounds(), after, {RATE: 0.1}, 3, Against.REVISION).comparison.message
    old, new, percent = re.search(r"([\d.]+) -> ([\d.]+) frames/s, (\S+)%", message).groups()
    assert float(new) / float(old) - 1 == pytest.approx(float(percent) / 100, abs=0.005)


def test_padding_that_grew_fails_beyond_the_tolerance_and_warns_within_it():
    before = rounds(padding=0.05)
    for machine in (HERE, ELSEWHERE):
        comparison = judged(before, rounds(padding=0.4), machine=machine).comparison
        assert (comparison.verdict, comparison.decided_by) == ("regressed", "padding")
        assert "40% of each batch, up from 5%" in comparison.message
    tolerated = judged(before, rounds(padding=0.1))
    assert tolerated.comparison.verdict == "unchanged"
    assert "10% of each batch, up from 5%" in tolerated.warnings[0]
    assert not judged(rounds(padding=0.4), before).warnings


def test_another_shuffle_is_no_growth_of_padding_but_lost_buckets_are(rig):
    chance = random.Random(0)
    lengths = [chance.lognormvariate(1, 0.7) for _ in range(64)]

    def measured(order):
        clock = Clock()
        batches = [order[start : start + 8] for start in range(0, 64, 8)]
        options = {"amount": sum, "padded": lambda batch: 8 * max(batch), "count": 8}
        return rig.meter(clock=clock).run(paced(clock, batches), **options)

    shuffled = [measured(chance.sample(lengths, 64)) for _ in range(12)]
    shuffled.sort(key=lambda result: result.padding)
    assert shuffled[-1].padding - shuffled[0].padding > 0.05
    assert judged(shuffled[0], shuffled[-1]).comparison.decided_by != "padding"
    assert judged(measured(sorted(lengths)), shuffled[6]).comparison.decided_by == "padding"


def test_stored_tokens_are_an_amount_and_compare_with_one():
    (stored,) = load_results(FIXTURES / "results-v2-tokens.json")
    assert (stored.unit, stored.amount, stored.rounds[0].amount) == ("tokens", 240, 240)
    halved = [
        replace(each, amount=120, amount_per_second=each.amount_per_second / 2)
        for each in (stored, *stored.rounds)
    ]
    comparison = judged(stored, replace(halved[0], rounds=halved[1:])).comparison
    assert (comparison.ratio, comparison.rate.column) == (pytest.approx(0.5), "tokens/s")


def test_each_unit_heads_its_own_column_as_text():
    results = [rounds(unit="<b>|{x}"), replace(rounds(amount=7), test="other")]
    heading, *rows = (text.split() for text, _ in list(terminal.table_of(results, 200))[1:4])
    assert heading[:3] == ["samples/s", "<b>|{x}/s", "frames/s"]
    assert [row[2:4] for row in rows] == [["90.5", "-"], ["-", "7"]]
    assert r"| &lt;b>\|{x}/s | frames/s |" in markdown.render(Run(results, HERE))
