"""`watch` leaves the training as it is: the same batches, random numbers and errors."""

import contextlib
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import threading
import time

import boto3
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from pytest_s3throughput import Meter, ThroughputError
from pytest_s3throughput.results.errors import AuditError, PipelineError, SettingError

from ..support.rig import Clock


class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, number):
        return number, torch.rand(1), random.random(), np.random.rand()


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


class Flaky(Noisy):
    def __getitem__(self, number):
        if number == 9:
            raise OSError(24, "Too many open files")
        return number


@pytest.fixture(params=["plain", "fixture"])
def meter(request, rig):
    return Meter() if request.param == "plain" else rig.meter()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_batches_and_random_numbers(meter, workers):
    def train(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        loader, seen = wrap(DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)), []
        for _ in range(2):
            batches = iter(loader)
            seen.append(torch.rand(1).item())  # after the loader has drawn its seed
            seen += [[column.tolist() for column in batch] for batch in batches]
        return seen, torch.rand(1).item(), random.random(), np.random.rand()

    assert train(meter.watch) == train(lambda loader: loader)
    assert [epoch.samples for epoch in meter.result.epochs] == [24, 24]


def test_it_stands_in_for_the_loader(meter):
    loader = DataLoader(range(10), 4)
    watched = meter.watch(loader)
    assert isinstance(watched, DataLoader) and len(watched) == 3 and watched
    assert (watched.dataset, watched.sampler) == (loader.dataset, loader.sampler)
    watched.timeout = 0.0
    assert loader.timeout is watched.timeout and "batch_size" in dir(watched)
    assert not hasattr(watched, "state_dict")
    for twin in (copy.deepcopy(watched), pickle.loads(pickle.dumps(watched))):
        assert type(twin) is DataLoader and twin.batch_size == 4
    assert len(meter.watch(loader, batches=2, epochs=3)) == 6
    assert not hasattr(meter.watch(batch for batch in loader), "__len__")
    with pytest.raises(TypeError):
        len(meter.watch(DataLoader(Endless())))


def test_a_stateful_loader_is_saved_and_restored_through_it(meter):
    first, second = (meter.watch(StatefulDataLoader(range(12), 2, num_workers=1)) for _ in "ab")
    head = [batch.tolist() for batch in itertools.islice(first, 2)]
    second.load_state_dict(first.state_dict())
    assert head + [batch.tolist() for batch in second] == [[n, n + 1] for n in range(0, 12, 2)]
    assert (first.result.samples, second.result.samples) == (4, 8)


class Resettable:
    def __init__(self):
        self.reset()

    def reset(self):
        self.batches = iter([[0], [1], [2]])

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


class Rewinding(Resettable):
    def __iter__(self):
        self.reset()
        return self


@pytest.mark.parametrize(("kind", "sizes"), [(Resettable, [3, 3]), (Rewinding, [1, 3, 3])])
def test_a_loader_that_is_its_own_iterator_gives_every_epoch(meter, kind, sizes):
    def train(loader):
        seen = [next(iter(loader)), *loader]
        loader.reset()
        return [*seen, *loader]

    assert train(meter.watch(kind())) == train(kind())
    assert [epoch.samples for epoch in meter.result.epochs] == sizes


def test_validation_inside_the_training_loop(meter):
    for number, _ in enumerate(meter.watch([[0] * 8] * 40, name="train"), start=1):
        assert meter.result.samples == meter.snapshot().samples == 8 * number
        if number % 10 == 0:
            assert len(list(meter.watch([[0] * 2] * 5, name="val"))) == 5
            assert meter.result.samples == number
    sizes = {name: [epoch.samples for epoch in r.epochs] for name, r in meter.results.items()}
    assert sizes == {"train": [320], "val": [10] * 4}
    assert meter.result.test.endswith("train") and meter.result.complete


def test_each_loop_has_its_own_requests_and_stays_warm(rig):
    dataset, s3 = rig.dataset(client="boto3+cache"), boto3.client("s3")

    def validation():
        for key in dataset.keys[:5]:
            yield [s3.head_object(Bucket=dataset.bucket, Key=key)]

    meter = rig.meter()
    train = meter.watch(dataset.loader(12), name="train")
    for _ in itertools.chain(train, train):
        list(meter.watch(validation, name="val", expect=5))
    assert [(e.cache, e.requests) for e in train.result.epochs] == [
        ("cold", {"GET": 48}),
        ("warm", {}),
    ]
    assert meter.results["val"].requests == {"HEAD": 40}


def test_a_framework_that_stops_at_the_length_has_a_whole_epoch(rig):
    clock = Clock()
    meter = rig.meter(clock=clock)
    batches = iter(meter.watch([[0] * 5] * 8, name="train"))
    for _ in range(8):
        next(batches)
        clock.sleep(1)
    for _ in meter.watch([[0]] * 3):
        clock.sleep(100)
    del batches
    result = meter.results["train"]
    assert (result.complete, result.samples, result.seconds) == (True, 40, 8)


def test_a_generator_is_one_pass_however_it_is_taken(meter):
    watched = meter.watch([n] for n in range(9))
    taken = [next(iter(watched)), *itertools.islice(watched, 3), *watched, *watched]
    assert taken == [[n] for n in range(9)]
    assert [(epoch.samples, epoch.complete) for epoch in meter.result.epochs] == [(9, True)]


def test_next_inside_a_loop_takes_from_that_loop(meter):
    watched = meter.watch([[n] for n in range(6)])
    assert [batch + next(watched) for batch in watched] == [[0, 1], [2, 3], [4, 5]]


def test_a_pass_that_delivers_nothing_is_no_epoch(meter):
    once = iter([[0]] * 3)
    watched = meter.watch(lambda: once)
    iter(watched)
    assert [len(list(watched)) for _ in range(2)] == [3, 0]
    assert meter.result.samples == 3 and "exhausted iterator" in meter.result.warnings[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_may_go_on_after_the_loaders_error(meter, workers):
    def train(loader):
        batches, seen = iter(loader), []
        for _ in range(6):
            try:
                seen.append(next(batches).tolist())
            except OSError as error:
                seen.append((type(error), "Too many open files" in str(error)))
        assert next(batches, None) is None  # Left to the collector, workers take 5 s each to end.
        return seen

    loader = DataLoader(Flaky(), 4, num_workers=workers)
    assert train(meter.watch(loader)) == train(loader)
    assert meter.result.samples == 20


def test_run_keeps_the_errors_of_steps_and_loaders(rig):
    def step(batch):
        raise RuntimeError("kernel is out of resource: shared memory")

    with pytest.raises(RuntimeError, match=r"^kernel is out of resource: shared memory$"):
        rig.meter().run([[1]] * 8, step)
    with pytest.raises(OSError, match="Too many open files") as raised:
        rig.meter().run(rig.dataset(workers=2).loader(4, collate_fn=lambda _: Flaky()[9]))
    assert "SIGTERM" not in raised.exconly() and not multiprocessing.active_children()


def die(_):
    os.kill(os.getpid(), 9)


def test_a_killed_worker_stays_torchs_error_and_gains_its_cause(meter):
    loader = DataLoader(range(8), num_workers=1, collate_fn=die)
    with pytest.raises(RuntimeError, match="killed by SIGKILL") as raised:
        list(meter.watch(loader))
    assert type(raised.value) is RuntimeError


def test_outside_a_test_a_failed_audit_waits_for_the_result():
    meter = Meter()
    assert len(list(meter.watch([[1], [1]], key=list))) == 2
    with pytest.raises(AuditError, match="duplicated"):
        meter.result  # noqa: B018
    assert len(list(meter.watch([object()] * 3))) == 3
    with pytest.raises(SettingError, match="count="):
        meter.result  # noqa: B018


def test_nothing_runs_once_the_loops_are_left(meter):
    gc.collect()
    before = set(threading.enumerate())
    for _ in meter.watch(DataLoader(Endless(), 2, num_workers=1)):
        break
    assert meter.result.samples == 2 and not multiprocessing.active_children()
    assert not [t for t in set(threading.enumerate()) - before if "s3throughput" in t.name]


@pytest.mark.slow
def test_a_stall_gets_out_of_bare_retry_loops():
    def fetch():
        while True:
            try:
                time.sleep(600)
            except:  # noqa: E722
                continue

    def loader():
        while True:
            try:
                yield fetch()
            except:  # noqa: E722
                time.sleep(0.01)

    with pytest.raises(PipelineError, match="no batch for 200 ms"):
        Meter(timeout=0.2).run(loader)


def test_a_swallowed_stall_still_fails():
    def loader():
        for number in range(4):
            try:
                time.sleep(600 * (number == 2))
            except:  # noqa: E722
                continue
            yield [number]

    with pytest.raises(ThroughputError, match="stalled"):
        list(Meter(timeout=0.2).watch(loader))


@pytest.mark.slow
def test_in_a_test_each_loop_is_judged_in_each_round(run):
    outcome = run(
        """
        def slow():
            for _ in range(6):
                time.sleep(0.02)
                yield [0]

        @pytest.fixture
        def train(throughput_meter):
            return throughput_meter.watch([[0] * 1000] * 6)

        @pytest.mark.throughput(min_samples_per_second=100, rounds=3)
        def test_it(train, throughput_meter):
            for _ in train:
                list(throughput_meter.watch(slow, name="val"))
            list(throughput_meter.watch([[0] * 1000] * 5))
            results = throughput_meter.results.items()
            print({name: (len(result.rounds), result.samples) for name, result in results})

        @pytest.mark.throughput(timeout=0.3)
        def test_retries_for_ever(throughput_meter):
            batches = iter(throughput_meter.watch(time.sleep(600) for _ in range(2)))
            while True:
                try:
                    next(batches)
                except:
                    pass

        @pytest.mark.throughput
        def test_left_open(throughput_meter):
            global held
            held = throughput_meter.watch([[1], [1], [2]], key=list)
            next(held), next(held)
        """
    )
    outcome.assert_outcomes(failed=3)
    outcome.stdout.fnmatch_lines(
        [
            "{'1': (3, 6000), 'val': (3, 36), '2': (3, 5000)}",
            "the pipeline stalled*",
            "samples were duplicated*",
            "#val *",
        ]
    )


def test_the_iterator_of_a_dataloader_keeps_its_length():
    assert len(iter(Meter().watch(DataLoader(range(8), 2)))) == 4
    loop = iter(Meter().watch([[0], [1]]))
    with pytest.raises(TypeError):
        len(loop)
    assert loop and list(loop) == [[0], [1]]


@pytest.mark.parametrize("is_swallowed", [False, True])
def test_cleaning_up_after_a_stall_may_take_longer_than_the_timeout(is_swallowed):
    cleaned = []

    def loader():
        try:
            yield [0]
            with contextlib.suppress(*[BaseException] if is_swallowed else []):
                time.sleep(600)
            yield [1]
        finally:
            time.sleep(0.7)
            cleaned.append(True)

    class Loader:  # The meter closes an iterator that it made itself.
        def __iter__(self):
            return loader()

    with pytest.raises(ThroughputError, match="stalled"):
        list(Meter(timeout=0.2).watch(Loader()))
    assert cleaned
