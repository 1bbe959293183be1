"""A WebDataset reads two samples for each that it delivers, until its shuffle buffer is full."""

import time

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter

from ..support.rig import Clock


def numbers():
    return ([number] for number in range(40))


def shards():
    return ({"url": f"shard-{number}.tar"} for number in range(4))


def samples_of(shards):
    return (sample for _ in shards for sample in numbers())


def shuffled():
    return wds.DataPipeline(numbers, wds.shuffle(700))


def behind_a_generator():
    yield from wds.shuffle(bufsize=20)(numbers())


@pytest.mark.parametrize(
    ("make", "samples"),
    [
        (numbers, 0),
        (shuffled, 700),
        (behind_a_generator, 20),
        (lambda: DataLoader(shuffled(), None, num_workers=2), 700),
        (lambda: DataLoader(shuffled(), None, num_workers=1, persistent_workers=True), 700),
        (lambda: wds.WebLoader(shuffled(), batch_size=None, num_workers=1).shuffle(300), 1000),
        (lambda: wds.DataPipeline(shards, wds.shuffle(50), samples_of), 0),
        (lambda: wds.DataPipeline(shards, wds.shuffle(50), samples_of, wds.shuffle()), 1000),
        (lambda: wds.DataPipeline(numbers, wds.shuffle(bufsize=20), wds.detshuffle(30)), 50),
    ],
)
def test_the_buffers_of_samples_are_among_the_arguments(rig, make, samples):
    result = rig.meter().run(make, count=1, epochs=2)
    assert result.settings["arguments"]["WebDataset shuffle buffer"] == samples


def test_measuring_leaves_the_order_as_it_is(rig):
    def loader():
        return wds.DataPipeline(numbers, wds.shuffle(10, seed=1))

    expected = list(loader())
    assert list(rig.meter().watch(loader(), count=1)) == expected != list(numbers())


@pytest.mark.parametrize(("buffer", "is_steady"), [(10, True), (1000, False)])
def test_a_run_that_ends_while_the_buffer_fills_gives_a_lower_bound(rig, buffer, is_steady):
    clock = Clock()

    def read():
        for number in range(5000):
            clock.sleep(0.01)
            yield [number]

    loader = wds.DataPipeline(read, wds.shuffle(buffer, initial=10))
    result = rig.meter(clock=clock).run(loader, count=1, batches=800)
    assert result.steady == is_steady
    assert result.samples_per_second == pytest.approx(100 if is_steady else 50, rel=0.03)


def test_a_profile_charges_the_reads_that_fill_the_buffer_to_their_own_samples():
    def read():
        for number in range(5000):
            time.sleep(0.004)
            yield [number]

    def decode(sample):
        time.sleep(0.004)
        return sample

    loader = wds.DataPipeline(read, wds.shuffle(1000, initial=1), wds.map(decode))
    result = Meter(profile=True).run(loader, count=1, batches=250)
    seconds = {hotspot.function: hotspot.seconds_per_sample for hotspot in result.hotspots}
    assert 0.6 < seconds["read"] / seconds["decode"] < 1.5  # It reads twice as many.
