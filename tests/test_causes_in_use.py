"""Profiles and findings on loaders and loops as teams write them."""

import pytest
from torch.utils.data import DataLoader, Subset

from pytest_s3throughput import Meter

from .support import team

TIMED = {"stall", "straggler", "slowing-epochs"}


def codes(result):
    return [one.code for one in result.findings if one.code not in TIMED]


@pytest.mark.parametrize("workers, validating", [(0, 0), (1, 0), (0, 1)])
def test_a_validation_in_the_step_reads_nothing_for_the_loader(rig, workers, validating):
    dataset, meter = rig.dataset(samples=32), rig.meter()
    train = Subset(team.Objects(dataset), range(24))
    held_out = Subset(team.Objects(dataset, "head"), range(24, 32))
    for _ in meter.watch(DataLoader(train, 8, True, num_workers=workers), expect=24):
        list(DataLoader(held_out, 4, num_workers=validating))
    assert codes(meter.result) == []
    assert sorted(one.key for one in meter.result.request_log) == dataset.keys[:24]


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_that_the_step_starts_are_not_the_loaders(context):
    how = {"num_workers": 2, "multiprocessing_context": context}
    meter, held_out = Meter(profile=True), team.Numbers(16, team.Crop(), team.nap)
    for number, _ in enumerate(meter.watch(DataLoader(team.Numbers(32, team.tidy), 4, True))):
        if number == 3:
            list(DataLoader(held_out, 2, **how))
    assert codes(meter.result) == []
    assert "nap" not in {one.function for one in meter.result.hotspots}


def test_workers_behind_a_wrapper_are_the_loaders_although_they_start_late():
    def chained():
        yield from DataLoader(range(32), 2, True)
        yield from DataLoader(team.Draws("held"), 2, True, num_workers=2)

    assert codes(Meter().run(chained)) == ["same-seed-in-workers"]


def test_a_listing_that_makes_the_loader_is_seen_on_a_real_store(rig, minio):
    dataset = rig.on(minio).dataset(samples=16)

    def loader():
        listed = team.Objects(dataset, "list")
        for number in range(16):
            listed[number]
        return DataLoader(team.Objects(dataset), 4, True, num_workers=1)

    assert "slow-listing" in codes(rig.meter().run(loader))
