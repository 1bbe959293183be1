"""How short rounds without the step are judged. tests/against runs them."""

from dataclasses import replace

import pytest

from pytest_s3throughput.gate import headroom
from pytest_s3throughput.gate.glimpses import Glimpse
from pytest_s3throughput.gate.sides import Sides

from ..support.results import figures, result


def behind_step(wait=0.0, accelerator="emulated 100/s"):
    measured = figures(100.0, data_wait=wait)
    return replace(result(), **vars(measured), rounds=[measured], accelerator=accelerator)


@pytest.mark.parametrize(
    ("rates", "pairs", "expected"),
    [
        ([(500, 200)] * 3, 3, (5, 2)),
        ([(500, 200), (400, 300), (520, 210)], 3, (5, 2.1)),
        ([(500, 450)], 1, None),
        ([(500, 200), (500, 490)], 2, None),  # A neighbour held one round up.
        ([(100_000, 20_000)], 1, None),  # The loader hardly counts either way.
    ],
)
def test_a_loss_must_show_in_three_pairs(rates, pairs, expected):
    sides = Sides.aligned(behind_step(), behind_step())
    taken = []
    while headroom.needs_another(sides, taken):
        taken.append(Glimpse(*map(figures, rates[len(taken)])))
    lost = headroom.loss(sides, taken)
    assert len(taken) == pairs
    assert (lost and (lost.before, lost.after)) == expected


def test_only_a_step_that_sets_the_pace_hides_anything():
    assert headroom.may_be_hidden(behind_step())
    assert not headroom.may_be_hidden(behind_step(wait=0.9))
    assert not headroom.may_be_hidden(behind_step(accelerator="none"))
