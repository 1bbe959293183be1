"""Profiles and findings on loaders and loops as teams write them."""

import ctypes
import pathlib
import random
import time
import urllib.request

import boto3
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from pytest_s3throughput import Meter
from pytest_s3throughput.findings.rounds import findings_of
from pytest_s3throughput.meter.recording import EpochRecord
from pytest_s3throughput.results.result import Finding, LoaderSettings

from ..support import team
from ..support.results import figures

pytestmark = pytest.mark.slow

TIMED = {"stall", "straggler", "slowing-epochs", "restart-each-epoch", "slow-samples"}
TIMED |= {"slowing-within-epoch", "garbage-collection", "costly-hand-over"}


def codes(result):
    return [finding.code for finding in result.findings if finding.code not in TIMED]


@pytest.mark.parametrize("workers, validating", [(0, 0), (1, 0), (0, 1)])
def test_a_validation_in_the_step_reads_nothing_for_the_loader(rig, workers, validating):
    dataset = rig.dataset(samples=32)
    meter = rig.meter()
    train = Subset(team.Objects(dataset), range(24))
    held_out = Subset(team.Objects(dataset, "head"), range(24, 32))
    for _ in meter.watch(DataLoader(train, 8, True, num_workers=workers), expect=24):
        list(DataLoader(held_out, 4, num_workers=validating))
    assert codes(meter.result) == []
    assert sorted(request.key for request in meter.result.request_log) == dataset.keys[:24]


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_that_the_step_starts_are_not_the_loaders(context):
    how = {"num_workers": 2, "multiprocessing_context": context}
    meter = Meter(profile=True)
    held_out = team.Numbers(16, team.Crop(), team.nap)
    for number, _ in enumerate(meter.watch(DataLoader(team.Numbers(32, team.tidy), 4, True))):
        if number == 3:
            list(DataLoader(held_out, 2, **how))
    assert codes(meter.result) == []
    assert "nap" not in {hotspot.function for hotspot in meter.result.hotspots}


def test_workers_behind_a_wrapper_are_the_loaders_although_they_start_late():
    def chained():
        yield from DataLoader(range(32), 2, True)
        yield from DataLoader(team.Draws("held"), 2, True, num_workers=2)

    assert codes(Meter().run(chained)) == ["same-seed-in-workers"]


def test_what_persistent_workers_fetch_for_a_pass_that_was_left_is_not_the_next_ones(rig):
    """As after Lightning's sanity check."""
    dataset = rig.configure(latency="40ms").dataset(samples=24)
    meter = rig.meter()
    how = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 12}
    loader = DataLoader(team.Objects(dataset), 2, **how)
    next(iter(loader))
    result = meter.run(loader)
    assert codes(result) == ["not-shuffled"] and len(result.request_log) <= 24


def test_a_loop_that_is_left_open_does_not_get_the_next_ones_requests(rig):
    """Lightning never asks for the batch after the last."""
    dataset = rig.dataset(samples=16)
    meter = rig.meter()
    how = {"num_workers": 1, "persistent_workers": True}
    loader = meter.watch(DataLoader(team.Objects(dataset), 4, **how), ordered=True)
    loops = []
    for _ in range(2):
        loops.append(iter(loader))
        for _ in range(4):
            next(loops[-1])
    while loops:
        loops.pop(0).close()
    assert codes(meter.result) == []


def test_a_frameworks_trial_run_is_no_stall():
    def epoch(samples, *found):
        seen = figures(samples=samples, complete=samples == 64)
        return EpochRecord(seen, seen, found, [], LoaderSettings(), "none", None, 1)

    stall = Finding.of("stall", "it waited", "do not")
    assert findings_of([[epoch(4, stall), epoch(64)]]) == []
    assert findings_of([[epoch(4), epoch(64, stall)]])[0].code == "stall"


def test_a_listing_that_makes_the_loader_is_seen_on_a_real_store(rig, minio):
    dataset = rig.on(minio).dataset(samples=16)

    def loader():
        listed = team.Objects(dataset, "list")
        for number in range(16):
            listed[number]
        return DataLoader(team.Objects(dataset), 4, True, num_workers=1)

    assert "slow-listing" in codes(rig.meter().run(loader))


@pytest.mark.parametrize("key", [None, lambda batch: batch], ids=["indices", "keys"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_epochs_that_end_at_different_batches_have_the_same_order(key, sets_epoch):
    meter = Meter()
    sampler = DistributedSampler(range(999), 1, 0)
    loader = meter.watch(DataLoader(range(999), 4, sampler=sampler, num_workers=2), key=key)
    for last in (9, 20):
        sampler.set_epoch(last * sets_epoch)
        for number, _ in enumerate(loader):
            if number == last:
                break
    assert codes(meter.result) == ([] if sets_epoch else ["same-order-each-epoch"])


@pytest.mark.parametrize(
    "key_of",
    [
        lambda number: b"%d.jpg" % number,
        lambda number: (f"shard-{number // 8}", number % 8),
        lambda number: pathlib.Path(f"{number}.jpg"),
        lambda number: f"class-{number % 50}/{number}.jpg",
        lambda number: f"{number}/image.jpg",
        lambda number: number ^ 3,  # delivered as they are ready
    ],
    ids=["bytes", "tuples", "paths", "class-folders", "sample-folders", "overtaken"],
)
def test_keys_of_any_kind_show_their_order(key_of):
    batches = [[key_of(number)] for number in range(200)]
    assert codes(Meter().run(batches, key=list, count=1)) == ["not-shuffled"]
    random.Random(0).shuffle(batches)
    assert codes(Meter().run(batches, key=list, count=1)) == []


@pytest.mark.parametrize("kind", [np.array, torch.tensor, tuple])
def test_batches_of_indices_of_any_kind_show_their_order(kind):
    batches = [kind(range(start, start + 4)) for start in range(0, 64, 4)]
    assert codes(Meter().run(DataLoader(range(64), batch_sampler=batches))) == ["not-shuffled"]


def test_a_dataset_that_picks_its_own_ranges_is_shuffled(rig):
    dataset = rig.dataset(samples=1)
    s3 = boto3.client("s3")
    starts = random.Random(0).sample(range(0, 3200, 100), 32)

    def read(number):
        span = f"bytes={starts[number]}-{starts[number] + 99}"
        s3.get_object(Bucket=dataset.bucket, Key=dataset.keys[0], Range=span)["Body"].read()

    assert codes(rig.meter().run(DataLoader(team.Numbers(32, read), 4), expect=32)) == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_synthetic_dataset_shows_its_order_across_its_class_folders(rig, shuffle):
    dataset = rig.dataset(samples=512, sample_size=2000)
    assert list(dataset.keys) != sorted(dataset.keys)
    loader = DataLoader(team.Objects(dataset), 8, shuffle, num_workers=4)
    assert codes(rig.meter().run(loader)) == ([] if shuffle else ["not-shuffled"])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_manifest_in_no_order_shows_that_each_epoch_repeats_it(rig, shuffle, workers):
    samples = team.Objects(rig.dataset(samples=64))
    samples.keys = random.Random(0).sample(samples.keys, 64)
    loader = DataLoader(samples, 4, shuffle, num_workers=workers)
    result = rig.meter(forbid=("not-shuffled",)).run(loader, epochs=2)
    assert codes(result) == ([] if shuffle else ["same-order-each-epoch"])
    assert any("was not looked for" in text for text in result.warnings) is not shuffle


def test_a_dataset_that_shuffles_itself_for_each_epoch_has_no_finding(rig):
    samples = team.Objects(rig.dataset(samples=64))
    meter = rig.meter()
    loader = meter.watch(DataLoader(samples, 4, num_workers=2))
    for epoch in range(2):
        samples.keys = random.Random(epoch).sample(samples.keys, 64)
        list(loader)
    assert codes(meter.result) == []


def test_a_long_key_loses_its_password_before_it_is_cut():
    keys = [[f"https://someone:{'hunter2' * 9}@example.com/{number}"] for number in range(20)]
    (found,) = Meter().run(keys, key=list).findings
    assert "hunter2" not in found.message and "example.com/0" in found.message


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crop = team.Crop()

    def forward(self, number):
        return self.crop(number)


class Slotted:
    __slots__ = ("chance", "unset")

    def __init__(self):
        self.chance = random.Random(0)

    def __call__(self, number):
        self.chance.random()


class Base:
    chance = random.Random(0)


class Heir(Base):
    def __call__(self, number):
        self.chance.random()


@pytest.mark.parametrize(
    "transform",
    [torch.nn.Sequential(*(torch.nn.Identity() for _ in range(24)), Jitter()), Slotted(), Heir()],
    ids=["modules", "slots", "inherited"],
)
def test_a_generator_is_found_wherever_a_transform_keeps_it(transform):
    loader = DataLoader(team.Numbers(32, transform), 2, True, num_workers=2)
    assert codes(Meter().run(loader)) == ["same-seed-in-workers"]


class Database:
    get = ctypes.CDLL(None).usleep


def look_up(number, key=8000):
    Database.get(key)


def test_a_native_get_of_a_key_is_no_wait_on_a_queue():
    loader = DataLoader(team.Numbers(32, look_up), 4, True, num_workers=1)
    own = [hotspot for hotspot in Meter(profile=True).run(loader).hotspots if hotspot.is_own]
    assert (own[0].function, own[0].kind) == ("look_up", "waiting")


@pytest.mark.parametrize("pause, bottleneck", [(0, "latency"), (0.15, "waiting")])
def test_a_wait_in_plain_http_is_for_the_store(rig, pause, bottleneck):
    dataset = rig.configure(latency="50ms").dataset(samples=8)
    s3 = boto3.client("s3")
    places = [{"Bucket": dataset.bucket, "Key": key} for key in dataset.keys]
    urls = [s3.generate_presigned_url("get_object", place) for place in places]

    def loader():
        for url in urls:
            time.sleep(pause)
            with urllib.request.urlopen(url) as reply:
                yield [reply.read()]

    assert rig.meter(profile=True).run(loader).bottleneck == bottleneck


def test_a_forbidden_code_that_takes_workers_says_so(rig):
    forbid = ("same-seed-in-workers", "idle-workers", "straggler", "connection-shared-across-fork")
    warnings = rig.meter(forbid=forbid).run([[0]] * 8).warnings
    assert {text.split()[0] for text in warnings if "was not looked for" in text} == set(forbid)
