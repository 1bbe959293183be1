"""How an epoch is cut into slices, and in which order two sides take their turns."""

import time
from multiprocessing import active_children, get_context

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pytest_s3throughput import ThroughputMeter
from pytest_s3throughput.hooks.torch_internals import drop_persistent_workers
from pytest_s3throughput.meter.gating import Gate, MeterConfig
from pytest_s3throughput.meter.monitor import Monitor
from pytest_s3throughput.meter.recording import CANDIDATE, Purpose, Recording, Sources, Turn
from pytest_s3throughput.meter.session import MeterSession
from pytest_s3throughput.results.result import Part, SlicePlan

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

    def policy(self, measurement, config):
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


def test_workers_have_finished_every_task_before_a_pause():
    made = []
    batches = []
    loader = DataLoader(Counted(), 2, num_workers=2, multiprocessing_context="fork")
    sliced(loader, batches.append, 4, lambda: made.append(Counted.made.value - 40))
    assert made == [8 + 8, 16 + 8, 24 + 8]  # Those that were taken, and a full queue.
    assert [number for batch in batches for number in batch.tolist()] == [*range(40)] * 2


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


def test_a_loader_that_works_in_the_background_unseen_is_not_sliced(rig):
    loader = DataLoader(range(40), 2, num_workers=1)
    for source, can_pause in ((loader, True), (lambda: (batch for batch in loader), False)):
        meter = rig.meter()
        meter.run(source)
        assert bool(cadence_of(meter)) == can_pause
        assert meter.result.settings["workers"] == 1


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
