"""A WebDataset reads two samples for each that it delivers, until its shuffle buffer is full."""

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from pytest_s3throughput.meter.loaders import facts_of

from ..support.rig import Clock


def shards():
    return wds.WebDataset("shard-{0..3}.tar", shardshuffle=50)


@pytest.mark.parametrize(
    ("make", "samples"),
    [
        (shards, 0),
        (lambda: shards().shuffle(700), 700),
        (lambda: DataLoader(shards().shuffle(700).decode(), 8), 700),
        (lambda: wds.WebLoader(shards().shuffle(700), batch_size=None).shuffle(300), 1000),
        (
            lambda: wds.DataPipeline([], wds.shuffle(50), wds.tarfile_to_samples(), wds.shuffle()),
            1000,
        ),
        (lambda: wds.DataPipeline([], wds.shuffle(bufsize=20), wds.detshuffle(30)), 50),
        (lambda: DataLoader(range(8)), None),
    ],
)
def test_the_buffers_of_samples_are_among_the_arguments(make, samples):
    assert facts_of(make()).arguments.get("shuffle_buffer") == samples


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
