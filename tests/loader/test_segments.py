"""Batches share memory with earlier ones, and no batch that is still held ever changes."""

import os
import pickle
import threading

import pytest
import torch

from pytest_s3throughput.loader.batches import SegmentPool
from pytest_s3throughput.runtime.threads import Pool

SHAPE = (2, 3, 4)


def received(lease):
    rebuild, arguments = lease.__reduce__()
    return rebuild(*arguments)


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1, :2], torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_segment_is_free_once_its_last_view_is_gone(view):
    pool = SegmentPool()
    first = pool.lease(SHAPE)
    held = view(received(first))
    assert pool.lease(SHAPE).segment is not first.segment
    del held
    assert pool.lease((1, 3, 4)).segment is first.segment


def test_a_larger_batch_gets_a_larger_segment():
    pool = SegmentPool()
    received(pool.lease(SHAPE))
    assert pool.lease((3, 3, 4)).tensor.shape == (3, 3, 4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_that_was_held_across_a_fork_is_never_written_to():
    pool = SegmentPool()
    first = pool.lease(SHAPE)
    held = received(first)
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    del held
    assert pool.lease(SHAPE).segment is not first.segment


@pytest.mark.parametrize("shard_size", [None, 50_000])
def test_batches_from_workers_stay_as_they_came(rig, shard_size):
    dataset = rig.dataset(samples=100, shard_size=shard_size)
    truth = {b["key"][0]: b["image"][0] for b in dataset.loader(1)}
    loader = dataset.loader(3, 4, num_workers=2, persistent_workers=True)
    kept = {}
    files = set()
    for epoch in range(2):
        for number, batch in enumerate(loader):
            images = batch["image"]
            assert type(images) is torch.Tensor and images.is_contiguous()
            assert all(map(torch.equal, images, map(truth.get, batch["key"])))
            files.add(file_of(images))
            if number % 8 == epoch:
                kept[batch["key"][0]] = images[0]
    assert all(torch.equal(image, truth[key]) for key, image in kept.items())
    assert torch.equal(pickle.loads(pickle.dumps(images)), images)
    assert files == {None} or len(files) < 40


class Flipped(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch["image"].flip(3) for batch in self.loader)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_loader_inside_a_users_worker_gives_tensors(rig):
    inner = rig.dataset(samples=8, client="boto3").loader(4)
    how = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    outer = torch.utils.data.DataLoader(Flipped(inner), None, **how)
    assert [images.shape for images in outer] == [(4, 3, 224, 224)] * 2


def file_of(tensor):
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            return next(row.split()[4] for row in maps if row.startswith(f"{tensor.data_ptr():x}-"))


def test_concurrent_reads_keep_the_samplers_order(rig):
    dataset = rig.configure("standard").dataset()
    keys, labels = zip(
        *((b["key"], b["label"].tolist()) for b in dataset.loader(16, 16)), strict=True
    )
    alone = rig.configure().dataset().loader(16)
    assert [*zip(keys, labels, strict=True)] == [(b["key"], b["label"].tolist()) for b in alone]


def test_a_slow_read_does_not_hold_the_others_up():
    pool = Pool(2)
    released = threading.Event()
    results = pool.as_completed(lambda n: n or released.wait(30), [0, 5, 6])
    assert [next(results), next(results)] == [(1, 5), (2, 6)]
    released.set()
    assert list(results) == [(0, True)]
    pool.close()
