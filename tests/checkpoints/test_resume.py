"""`resume()`: loaders that keep their place, lose it, or find it slowly."""

import random

import boto3
import pytest
import torch

from pytest_s3throughput import Meter, ThroughputError

from ..support.rig import Clock, write_files


class Loader:
    """64 samples in batches of 4."""

    def __init__(self, read=lambda key: None, ahead=0, replays=False, seed=0):
        self.read = read
        self.ahead = ahead
        self.replays = replays
        self.place = 0
        self.order = random.Random(seed).sample(range(64), 64)

    def __iter__(self):
        for key in self.order[: self.place] * self.replays:
            self.read(key)
        while keys := self.order[self.place : self.place + 4]:
            self.place += 4
            yield {"id": keys, "data": [*map(self.read, keys)]}

    def state_dict(self):
        return {"place": self.place + self.ahead}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loader(ahead=-32), r"32 before and 64 after, of 64; 32 samples came again.* anew"),
        (lambda: Loader(ahead=-4), r"4 samples came again, such as \d+\.$"),
        (lambda: Loader(ahead=8), r"8 samples never came, such as .* read ahead"),
        (lambda: Loader(ahead=64), r"32 before and 0 after"),
        (lambda: Loader(seed=None), r"came again.* never came.* another order"),
    ],
)
def test_a_loader_that_loses_its_place_fails(make, message):
    with pytest.raises(ThroughputError, match=message):
        Meter().resume(make, key="id")


def test_a_place_that_only_memory_holds_is_lost():
    loader = Loader()
    loader.state_dict = dict
    loader.load_state_dict = lambda state: None

    def make():
        loader.place %= 64
        return loader

    with pytest.raises(ThroughputError, match=r"4 samples never came.* only in memory"):
        Meter().resume(make, key="id")


@pytest.mark.parametrize("replays", [False, True])
def test_the_time_to_the_first_batch(rig, replays):
    clock = Clock()
    meter = rig.meter(clock=clock)
    result = meter.resume(lambda: Loader(lambda _: clock.sleep(1), replays=replays), 12, key="id")
    assert (result.samples, result.time_to_first_batch) == (16, 52 if replays else 4)
    assert ("resume-replays" in [finding.code for finding in result.findings]) == replays
    assert result.bytes_to_first_batch is None


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("has_fixture", [False, True])
@pytest.mark.slow
def test_the_bytes_to_the_first_batch(rig, tmp_path, replays, has_fixture):
    dataset = rig.dataset(
        source=write_files(tmp_path / "s", {f"{n}.jpg": bytes(100) for n in range(64)})
    )
    s3, limits = boto3.client("s3"), {"max_bytes_to_first_batch": 1000}
    meter = rig.meter(thresholds=limits, profile=False) if has_fixture else Meter()

    def read(number):
        return s3.get_object(Bucket=dataset.bucket, Key=f"{number}.jpg")["Body"].read()

    result = meter.resume(lambda: Loader(read, replays=replays), key="id")
    assert result.bytes_to_first_batch == (3600 if replays else 400)
    assert ("resume-replays" in [finding.code for finding in result.findings]) == replays
    assert [check.outcome for check in result.checks] == [
        "failed" if replays else "passed"
    ] * has_fixture


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": None}, "needs key="),
        ({"make_loader": Loader()}, "pass the function"),
        ({"make_loader": lambda: [{"id": [1]}]}, "a list cannot resume"),
        ({"batches": 3}, "takes no batches="),
        ({"after": 16}, "cannot stop after batch 16 of an epoch of 16"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ThroughputError, match=message):
        Meter().resume(**{"make_loader": Loader, "key": "id"} | arguments)


class Stream(torch.utils.data.IterableDataset):
    """It has no state of its own."""

    def __init__(self, dataset):
        self.bucket = dataset.bucket
        self.keys = dataset.keys

    def __iter__(self):
        s3, worker = boto3.client("s3"), torch.utils.data.get_worker_info()
        for key in self.keys[worker.id :: worker.num_workers]:
            s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            yield {"id": key}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torchdatas_loader(rig):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = rig.dataset(samples=256)
    replayed = rig.meter().resume(
        lambda: StatefulDataLoader(Stream(dataset), 4, num_workers=2), key="id"
    )
    assert replayed.samples == 128 and replayed.findings[0].code == "resume-replays"
    rows = [{"id": number} for number in range(250)]
    how = {"shuffle": True, "drop_last": True, "num_workers": 2, "multiprocessing_context": "fork"}
    indexed = Meter().resume(lambda: StatefulDataLoader(rows, 8, **how), key="id")
    assert indexed.samples == 128 and not indexed.findings


@pytest.mark.slow
def test_hugging_face_streaming_loses_its_shuffle_buffer():
    import datasets

    def make():
        return datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(4)

    assert Meter().resume(make, key="id", count=1).samples == 100
    with pytest.raises(ThroughputError, match="never came"):
        Meter().resume(lambda: make().shuffle(seed=1, buffer_size=30), key="id", count=1)
