"""How an epoch is cut into slices, and in which order two sides take their turns."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children, get_context

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pytest_s3throughput import ThroughputMeter
from pytest_s3throughput.gate.slices import Part, SlicePlan
from pytest_s3throughput.hooks.torch_internals import drop_persistent_workers, shut_down
from pytest_s3throughput.meter import slicing
from pytest_s3throughput.meter.gating import Gate, MeterConfig
from pytest_s3throughput.meter.monitor import Monitor
from pytest_s3throughput.meter.recording import CANDIDATE, Purpose, Recording, Sources, Turn
from pytest_s3throughput.meter.session import MeterSession

from ..support.rig import Clock


class OneSlicedRound(Gate):
    """Asks for a whole round, and then for one in four slices, with a pause after each."""

    def __init__(self, monitor, batches, pause):
        super().__init__(monitor)
        self._batches = batches
        self._pause = pause

    def other_sides(self, measurement):
        return {"pause": self}

    def take_turn(self, turn):
        self._pause()
        return Recording(turn, Sources())

    def policy(self, measurement):
        return self

    def next_turn(self, recordings):
        if not recordings:
            return Turn()
        number = sum(bool(recording.slice) for recording in recordings)
        if number == 4:
            return None
        if recordings[-1].slice:
            return Turn("pause", Purpose.WHAT_IF)
        plan = SlicePlan(recordings[0].epochs[0].cadence, self._batches, pauses=3)
        return Turn(CANDIDATE, Purpose.SLICE, number, plan)


def sliced(loader, step, batches, pause, clock=None):
    monitor = Monitor()
    monitor.clock = clock or monitor.clock
    gate = OneSlicedRound(monitor, batches, pause)
    result = ThroughputMeter(MeterSession(MeterConfig(), monitor, gate)).run(loader, step)
    return result, [each.slice for each in gate.measurements["1"].recordings if each.slice]


def test_a_pause_is_in_no_slice_and_in_no_figure():
    clock = Clock()

    def loader():
        clock.sleep(2)
        for _ in range(20):
            clock.sleep(0.3)
            yield [0] * 5
        clock.sleep(1)

    result, slices = sliced(loader, lambda _: clock.sleep(0.2), 4, lambda: clock.sleep(50), clock)
    assert [each.part for each in slices] == [Part.OPENING, Part.STEADY, Part.STEADY, Part.CLOSING]
    assert [each.seconds for each in slices] == pytest.approx([4, 2, 2, 5])
    assert [each.paused_seconds for each in slices] == pytest.approx([0, 50, 50, 50])
    assert [each.samples for each in slices] == [20, 20, 20, 40]
    assert len(result.rounds) == 1
    assert result.seconds == pytest.approx(13)


class Counted:
    made = get_context("fork").Value("i", 0)

    def __len__(self):
        return 40

    def __getitem__(self, number):
        time.sleep(0.005)
        with self.made.get_lock():
            self.made.value += 1
        return number


def passed_on(loader):
    yield from loader


def one_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


class WithState(DataLoader):
    """LitData's and accelerate's loaders are like this."""

    def __iter__(self):
        yield from super().__iter__()


def counted(kind=DataLoader):
    return kind(Counted(), 2, num_workers=2, multiprocessing_context="fork")


@pytest.mark.parametrize(
    ("make", "held"),
    [
        pytest.param(counted, 0, id="bare"),
        pytest.param(lambda: counted(WithState), 0, id="subclass"),
        pytest.param(lambda: passed_on(counted()), 0, id="generator"),
        pytest.param(lambda: one_ahead(counted()), 2, id="one ahead"),
    ],
)
def test_workers_have_finished_every_task_before_a_pause(make, held, monkeypatch):
    # Workers that wait for something unseen would look still, so that must not be what shows it.
    monkeypatch.setattr(slicing, "wait_until_still", lambda monitor: monitor.clock())
    Counted.made.value = 0
    made = []
    batches = []
    sliced(make, batches.append, 4, lambda: made.append(Counted.made.value - 40 - held))
    assert made == [8 + 8, 16 + 8, 24 + 8]  # Those that were taken, and a full queue.
    assert [number for batch in batches for number in batch.tolist()] == [*range(40)] * 2


def test_a_pause_waits_for_each_of_two_loaders_in_a_wrapper(monkeypatch):
    monkeypatch.setattr(slicing, "wait_until_still", lambda monitor: monitor.clock())
    Counted.made.value = 0
    made = []

    def pairs():
        others = DataLoader(range(40), 2, num_workers=1)
        return (batch for batch, _ in zip(counted(), others, strict=True))

    sliced(pairs, None, 4, lambda: made.append(Counted.made.value - 40))
    assert made == [8 + 8, 16 + 8, 24 + 8]


def test_a_pause_does_not_wait_for_a_pass_that_its_wrapper_has_left():
    def two_passes():
        loader = DataLoader(range(40), 2, num_workers=2)
        first = iter(loader)
        yield from itertools.islice(first, 6)
        shut_down(first)
        yield from loader

    _, slices = sliced(two_passes, None, batches=4, pause=lambda: None)
    assert [piece.samples for piece in slices] == [8, 8, 8, 28]


class UnevenShards(IterableDataset):
    def __iter__(self):
        return iter(range(40 if get_worker_info().id else 4))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pause_does_not_wait_for_a_worker_that_has_run_out(persistent):
    loader = DataLoader(UnevenShards(), 2, num_workers=2, persistent_workers=persistent)
    _, slices = sliced(loader, None, batches=4, pause=lambda: None)
    drop_persistent_workers(loader, set(active_children()))
    assert [piece.samples for piece in slices] == [8, 8, 8, 20]


def cadence_of(meter):
    return meter._session._latest.recordings[0].epochs[0].cadence


def test_a_wrapper_that_passes_batches_on_has_the_cadence_of_its_loader(rig):
    meter = rig.meter()
    meter.run(lambda: passed_on(DataLoader(range(40), 2, num_workers=2, prefetch_factor=3)))
    cadence = cadence_of(meter)
    assert (cadence.batches, cadence.workers, cadence.depth) == (20, 2, 6)
    assert meter.result.settings["workers"] == 2


def in_a_thread(loader):
    batches = iter(loader)
    with ThreadPoolExecutor(1) as pool:
        while (batch := pool.submit(next, batches, None).result()) is not None:
            yield batch


def through_a_pool(loader):
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(lambda batch: batch, loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("wrap", "prefetch"), [(in_a_thread, None), (through_a_pool, None), (passed_on, 8)]
)
def test_a_loader_that_works_in_the_background_unseen_is_not_sliced(rig, wrap, prefetch, workers):
    meter = rig.meter()
    meter.run(lambda: wrap(DataLoader(range(40), 2, num_workers=workers)), prefetch=prefetch)
    assert cadence_of(meter) is None


def test_two_loaders_take_turns_in_abba_order(rig):
    clock = Clock()
    order = []

    def loader(name):
        def batches():
            order.append(name)
            for _ in range(10):
                clock.sleep(0.1)
                yield [0]

        return batches

    rig.meter(clock=clock).compare(loader("A"), loader("B"), rounds=4)
    assert "".join(order) == "ABBAABBA"
