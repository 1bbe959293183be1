"""The meter's arithmetic, with an injected clock."""

import itertools

import pytest

from pytest_s3throughput.results.errors import AuditError, SettingError
from pytest_s3throughput.results.metrics import RATE
from pytest_s3throughput.trainers.base import EmulatedTrainer

from ..support.rig import Clock


@pytest.fixture
def clock():
    return Clock()


def paced(clock, costs, size=10):
    for cost in costs:
        clock.sleep(cost)
        yield range(size)


def trainer_on(clock, rate):
    return EmulatedTrainer(rate, clock=clock, sleep=clock.sleep)


def test_start_up_is_apart_from_the_steady_rate(rig, clock):
    loader = paced(clock, [5] + [0.1] * 20)
    result = rig.meter(clock=clock).run(loader, trainer_on(clock, 400), prefetch=0)
    assert result.steady and result.samples == 210
    assert result.time_to_first_batch == pytest.approx(5)
    assert result.samples_per_second == pytest.approx(80)
    assert (result.data_wait, result.gpu_utilization) == pytest.approx((0.8, 0.2))
    assert result.gpu_utilization_source == "emulated"
    assert result.wait_max == pytest.approx(0.1)


def test_a_start_up_that_may_have_been_a_download_is_charged(rig, clock):
    result = rig.meter(clock=clock).run(paced(clock, [5] + [0.1] * 20), trainer_on(clock, 400))
    assert not result.steady and result.samples_per_second == pytest.approx(210 / 7.525)
    assert result.gpu_utilization == pytest.approx(0.525 / 7.525)


@pytest.mark.parametrize("batch", [0, 1, 20, 39, None])
def test_a_stall_anywhere_shows(rig, clock, batch):
    def loader():
        yield from paced(clock, [3 * (number == batch) for number in range(40)])
        clock.sleep(3 * (batch is None))

    result = rig.meter(clock=clock).run(loader, lambda _: clock.sleep(0.025))
    assert (result.seconds, result.data_wait) == pytest.approx((4, 0.75))
    assert result.samples_per_second == pytest.approx(100)
    (finding,) = result.findings
    where = {0: "for its first batches", None: "after its last batch"}.get(batch)
    assert finding.code == result.bottleneck == "stall" and finding.message in result.warnings
    assert "waited 3 s of a 4 s epoch " + (where or f"for batch {batch + 1} of") in result.evidence


def test_rounds_are_all_steady_or_all_whole(rig, clock):
    start_ups = iter([0.2, 0.9, 0.2])
    meter = rig.meter(clock=clock, rounds=3)
    result = meter.run(lambda: paced(clock, [next(start_ups)] + [0.1] * 40))
    assert [one.steady for one in result.rounds] == [False] * 3
    assert [one.samples_per_second * one.seconds for one in result.rounds] == pytest.approx(
        [410] * 3
    )


def test_what_was_not_measured_is_none(rig, clock):
    result = rig.meter(clock=clock).run(paced(clock, [0.1] * 20), lambda batch: clock.sleep(0.1))
    assert result.data_wait == pytest.approx(0.5)
    unknown = ("gpu_utilization", "bytes_per_second", "requests", "read_amplification", "gpu_power")
    assert [getattr(result, name) for name in unknown] == [None] * 5


@pytest.mark.parametrize(
    ("costs", "rate"),
    [
        ([1.0 * (n % 10 == 0) for n in range(47)], 100),
        ([0.1 + 3 * (n % 30 == 29) for n in range(100)], 50),
        ([9] + [0] * 90 + [0.1] * 30, 100),
    ],
    ids=["bursts", "stalls", "prefetched"],
)
def test_uneven_generators(rig, clock, costs, rate):
    result = rig.meter(clock=clock).run(paced(clock, costs))
    assert result.steady and result.samples_per_second == pytest.approx(rate)


@pytest.mark.parametrize("costs", [[3, 0.1], [3] + [0] * 30, [3] + [0] * 30 + [0.1] * 3])
def test_a_short_run_warns_and_understates(rig, clock, costs):
    result = rig.meter(clock=clock).run(paced(clock, costs))
    assert not result.steady
    assert result.samples_per_second == pytest.approx(10 * len(costs) / sum(costs))
    assert f"needs about {result.samples_needed:,} samples" in result.warnings[0]


def test_oversleeping_does_not_add_up(rig):
    clock = Clock(oversleep=0.002)
    result = rig.meter(clock=clock).run([range(10)] * 100, trainer_on(clock, 1000))
    assert (result.samples_per_second, result.gpu_utilization) == pytest.approx((1000, 1))


def test_time_that_the_loop_spends_outside_the_trainer_is_not_utilisation(rig, clock):
    trainer = trainer_on(clock, 100)
    meter = rig.meter(trainer, clock=clock)
    for batch in meter.watch([range(10)] * 20):
        trainer(batch)
        clock.sleep(0.3)
    assert (meter.result.gpu_utilization, meter.result.data_wait) == pytest.approx((0.25, 0))


@pytest.mark.parametrize(("bound", "samples"), [({"batches": 12}, 120), ({"seconds": 1.95}, 210)])
def test_an_endless_loader_can_be_bounded(rig, clock, bound, samples):
    result = rig.meter(clock=clock).run(paced(clock, itertools.repeat(0.1)), **bound)
    assert (result.samples, result.complete) == (samples, False)
    assert result.samples_per_second == pytest.approx(100)


def test_a_loop_may_break(rig, clock):
    meter = rig.meter(clock=clock)
    for number, _ in enumerate(meter.watch(paced(clock, itertools.repeat(0.1)))):
        if number == 9:
            break
    assert (meter.result.samples, meter.result.samples_per_second) == (100, pytest.approx(100))


def test_epochs_one_by_one_and_rounds_by_their_median(rig, clock):
    costs = iter([0.1, 0.05, 0.2, 0.05, 0.4, 0.05])
    meter = rig.meter(clock=clock, rounds=3, epochs=2)
    result = meter.run(lambda: paced(clock, [next(costs)] * 10))
    assert [epoch.samples_per_second for epoch in result.epochs] == pytest.approx([50, 200])
    assert (len(result.rounds), result.samples) == (3, 200)
    assert result.samples_per_second == pytest.approx(80)


def test_count_and_size_are_the_users_to_give(rig, clock):
    trainer = trainer_on(clock, 70)
    result = rig.meter(clock=clock).run([object()] * 9, trainer, count=7, size=lambda batch: 700)
    assert (result.samples_per_second, result.bytes_per_second) == pytest.approx((70, 7000))


@pytest.mark.parametrize(
    ("loader", "options", "error", "message"),
    [
        ([], {}, AuditError, "no samples"),
        (5, {}, SettingError, "an iterable or a function"),
        (iter([[1]]), {"epochs": 2}, SettingError, "pass the function that makes it"),
        ([[1]], {"batchs": 2}, SettingError, "Did you mean 'batches'"),
        ([[1]], {"seconds": -1}, SettingError, "seconds=: -1 is not a time"),
    ],
)
def test_misuse_is_named(rig, loader, options, error, message):
    with pytest.raises(error, match=message):
        rig.meter().run(loader, **options)


@pytest.mark.parametrize(
    ("cost", "verdict"), [(0.1, "unchanged"), (0.14, "regressed"), (0.05, "improved")]
)
def test_side_by_side(rig, clock, cost, verdict):
    order = []

    def side(name, cost):
        return lambda: (order.append(name), paced(clock, [cost] * 10))[1]

    meter = rig.meter(clock=clock, tolerances={RATE: 0.1})
    comparison = meter.compare(side("A", 0.1), side("B", cost))
    assert (comparison.verdict, comparison.ratio) == (verdict, pytest.approx(0.1 / cost))
    assert comparison.interval[0] <= comparison.ratio <= comparison.interval[1]
    assert "".join(order) == "ABBAAB"


def test_a_start_that_is_charged_comes_with_the_way_to_vouch_for_it(rig):
    clock = Clock()

    def loader():
        clock.sleep(0.9)
        for _ in range(20):
            clock.sleep(0.1)
            yield [0]

    (warning,) = rig.meter(clock=clock).run(loader).warnings
    assert "lower bound" in warning and "prefetch=" in warning
    vouched = rig.meter(clock=clock).run(loader, prefetch=0)
    assert vouched.samples_per_second == pytest.approx(10) and not vouched.warnings
