"""A team's kind of loader, which knows nothing of the plugin. Spawned workers import it."""

import contextlib
import ctypes
import hashlib
import random
import time

import boto3
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(200))


def augment(sample):
    burn(0.004)


def nap(sample):
    time.sleep(0.004)


def holds_the_gil(sample):
    sum(range(400_000))


def frees_the_gil(sample, data=bytes(3_000_000)):
    hashlib.sha512(data).digest()


def waits_with_the_gil(sample, libc=ctypes.PyDLL(None)):  # noqa: B008
    libc.usleep(8000)


def tidy(sample):
    time.sleep(0.001)


class Numbers(Dataset):
    def __init__(self, size=96, *steps):
        self.size = size
        self.steps = steps

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        for step in self.steps:
            step(number)
        return number


class Objects(Dataset):
    def __init__(self, dataset, fault=None):
        self.bucket = dataset.bucket
        self.keys = dataset.keys
        self.fault = fault
        self.s3 = None
        if fault == "shared":
            self.s3 = boto3.client("s3")
            self.s3.head_object(Bucket=self.bucket, Key=self.keys[0])

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, number):
        where = {"Bucket": self.bucket, "Key": self.keys[number]}
        if self.s3 is None or self.fault == "client":
            self.s3 = boto3.client("s3")  # made here
        if self.fault == "head":
            self.s3.head_object(**where)
        if self.fault == "sidecar":
            with contextlib.suppress(self.s3.exceptions.ClientError):
                self.s3.get_object(Bucket=self.bucket, Key=where["Key"] + ".json")
        if self.fault == "twice":
            self.s3.get_object(**where)["Body"].read()
        if self.fault == "list":
            self.s3.list_objects_v2(Bucket=self.bucket, Prefix=where["Key"])
        return {"id": where["Key"], "size": len(self.s3.get_object(**where)["Body"].read())}


MODULE_RNG = np.random.default_rng(0)


class Crop:
    def __init__(self):
        self.chance = random.Random(0)

    def __call__(self, number):
        return [self.chance.random() for _ in range(number % 7 + 1)]


class Draws(Dataset):
    def __init__(self, how):
        self.how = how
        self.transforms = [Crop()]
        self.rng = np.random.default_rng(0)  # the generator
        self.old = np.random.RandomState(0)
        self.own = torch.Generator().manual_seed(0) if how == "torch" else None

    def __len__(self):
        return 32

    def __getitem__(self, number):
        if self.how == "reseeded":
            self.rng = np.random.default_rng(number)
            np.random.seed(number)
            torch.manual_seed(number)
        if self.how in ("held", "reseeded"):
            self.rng.random(number + 1)
        if self.how in ("global", "reseeded"):
            np.random.rand(), random.random(), torch.rand(1)
        {
            "legacy": self.old.rand,
            "torch": lambda: torch.rand(1, generator=self.own),
            "module": MODULE_RNG.random,
            "nested": lambda: self.transforms[0](number),
        }.get(self.how, int)()
        return number


def seed_all_alike(worker):
    np.random.seed(0)


def seed_each(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


class Shards(IterableDataset):
    """All workers shuffle the shards alike, and then split them."""

    def __init__(self, shards, size=16, shuffle=True):
        self.shards = shards
        self.size = size
        self.shuffle = shuffle
        self.rng = random.Random(1)

    def __iter__(self):
        shards = list(range(self.shards))
        worker = get_worker_info()
        if self.shuffle:
            self.rng.shuffle(shards)
        for shard in shards[worker.id :: worker.num_workers] if worker else shards:
            yield from range(shard * self.size, (shard + 1) * self.size)
