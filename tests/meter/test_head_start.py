"""Work that a loader does before its loop is not free, and a function makes one loader a round."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput.trainers.base import EmulatedTrainer

from ..support.rig import Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def meter(rig, clock):
    meter = rig.meter(clock=clock)
    meter._session.end_setup()  # The test function begins, on the injected clock.
    return meter


def paced(clock, costs):
    for cost in costs:
        clock.sleep(cost)
        yield [0] * 10


def read_with(how, meter, loader, **options):
    if how == "run":
        return meter.run(loader, **options)
    for _ in meter.watch(loader, **options):
        pass
    return meter.result


@pytest.mark.parametrize("how", ["run", "watch"])
def test_batches_that_were_made_early_are_charged(meter, clock, how):
    clock.sleep(2)  # Enough for ten batches, at 50 samples a second.
    result = read_with(how, meter, paced(clock, [0] * 10 + [0.2] * 2))
    assert result.samples_per_second == pytest.approx(50)
    assert not result.steady
    assert (result.setup_seconds, result.seconds) == pytest.approx((2, 2.4))
    assert any("in the 2 s before its loop began" in text for text in result.warnings)


def test_a_preloaded_list_is_charged_in_every_round(meter, clock):
    batches = list(paced(clock, [0.2] * 10))
    trainer = EmulatedTrainer(50, clock=clock, sleep=clock.sleep)
    result = meter.run(batches, trainer, rounds=3)
    assert [each.samples_per_second for each in result.rounds] == pytest.approx([25] * 3)
    assert (result.gpu_utilization, result.data_wait) == pytest.approx((0.5, 0.5))


def test_a_pool_is_charged_although_its_batches_take_time_to_hand_over(meter, clock):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(clock.sleep, 2).result()
        result = meter.run(paced(clock, [0.01] * 20))
    assert result.samples_per_second == pytest.approx(200 / 2.2)


@pytest.mark.parametrize("is_function", [False, True])
def test_other_work_before_the_loop_is_shown_and_not_charged(meter, clock, is_function):
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()  # As a progress bar would.
    clock.sleep(30)  # The model is built.

    def loader():
        return paced(clock, [0.1] * 20)

    result = meter.run(loader if is_function else loader())
    done.set()
    assert result.steady
    assert (result.samples_per_second, result.setup_seconds) == pytest.approx((100, 30))


def test_a_generator_that_has_little_to_do_is_not_charged_for_the_model(meter, clock):
    clock.sleep(2)
    trainer = EmulatedTrainer(200, clock=clock, sleep=clock.sleep)
    assert meter.run(paced(clock, [0] * 20), trainer).samples_per_second == pytest.approx(200)


@pytest.mark.parametrize(("costs", "rate"), [([0] * 10 + [0.2] * 2, 50), ([0.1] * 12, 100)])
def test_a_pool_may_have_worked_during_an_earlier_measurement(meter, clock, costs, rate):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        meter.run(lambda: paced(clock, [0.1] * 20))
        assert meter.run(paced(clock, costs)).samples_per_second == pytest.approx(rate)


def test_an_earlier_measurement_is_no_part_of_the_set_up(meter, clock):
    meter.run(paced(clock, [0.1] * 20))
    assert meter.run(paced(clock, [0.1] * 20)).setup_seconds == 0


class Objects:
    def __init__(self, dataset, clock, preloaded=0):
        self._dataset = dataset
        self._clock = clock
        self._client = boto3.client("s3")
        self._ready = {number: self._fetch(number) for number in range(preloaded)}

    def _fetch(self, number):
        self._clock.sleep(0.075)
        reply = self._client.get_object(Bucket=self._dataset.bucket, Key=self._dataset.keys[number])
        return len(reply["Body"].read())

    def __len__(self):
        return len(self._dataset.keys)

    def __getitem__(self, number):
        self._clock.sleep(0.025)
        return self._ready.get(number) or self._fetch(number)


@pytest.mark.parametrize("store", ["simulated", "real"])
@pytest.mark.parametrize("preloaded", [24, 48])
def test_a_dataset_that_downloads_when_it_is_made_is_charged(rig, clock, request, store, preloaded):
    if store == "real":
        rig.on(request.getfixturevalue("minio"))
    dataset = rig.dataset()
    meter = rig.meter(clock=clock)
    meter._session.end_setup()
    result = meter.run(DataLoader(Objects(dataset, clock, preloaded), 4))
    assert result.setup_requests == preloaded
    assert result.samples_per_second == pytest.approx(10)


def test_reading_the_data_once_before_is_not_charged_if_the_loop_reads_it_again(rig, meter, clock):
    loader = DataLoader(Objects(rig.dataset(), clock), 4)
    list(loader)
    result = meter.run(loader)
    assert result.steady
    assert result.setup_requests == 48
    assert result.samples_per_second == pytest.approx(10)


class WorkerPid:
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return os.getpid()


def persistent():
    return DataLoader(WorkerPid(), 2, num_workers=1, persistent_workers=True)


def test_a_function_makes_one_loader_for_all_epochs_of_a_round(rig):
    pids = []
    rig.meter().run(persistent, lambda batch: pids.append(int(batch[0])), epochs=3, rounds=2)
    assert len(set(pids[:6])) == len(set(pids[6:])) == 1
    assert len(set(pids)) == 2
    for pid in set(pids):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_watched_function_makes_one_loader_for_all_passes(rig):
    watched = rig.meter().watch(persistent)
    assert len({int(batch[0]) for _ in range(3) for batch in watched}) == 1
