"""A team's kind of loader, and faults to plant in it. Nothing here knows of the plugin."""

from __future__ import annotations

import copy
import hashlib
import io
import json
import os
import random
import re
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
import numpy as np
from PIL import Image, ImageFilter
from torch.utils.data import Dataset, IterableDataset, get_worker_info

LABELS = {str(number): [number, {"name": f"class {number}"}] for number in range(3000)}
LABELS_TEXT = json.dumps(LABELS)


class Photos(Dataset[Any]):
    """Calls `fault` on each sample, and adds its CPU and wall time to the file `log`."""

    def __init__(self, bucket: str, keys: list[str], fault: Any = None, log: str = "") -> None:
        self.bucket = bucket
        self.keys = keys
        self.fault = fault
        self.log = log
        self.s3: Any = None
        self.rng = np.random.default_rng(0)
        self.kept = []
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, key: str) -> bytes:
        self.s3 = self.s3 or boto3.client("s3")
        return self.s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def __getitem__(self, number: int) -> dict[str, Any]:
        image = decode(self.read(key := self.keys[number]))
        if self.fault:
            cpu = time.thread_time()
            wall = time.perf_counter()
            self.fault(self, key, image)
            spent = f"{time.thread_time() - cpu} {time.perf_counter() - wall}\n"
            with open(self.log or os.devnull, "a") as log:
                log.write(spent)
        return {"id": key, "image": np.array(image)}


def decode(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data)).convert("RGB").resize((224, 224), Image.BILINEAR)
    return image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def in_threads(photos: Photos, threads: int = 4) -> Iterator[list[dict[str, Any]]]:
    photos.s3 = boto3.client("s3")
    order = random.sample(range(len(photos)), len(photos))
    batch_size = 2 * threads
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(order), batch_size):
            yield list(pool.map(photos.__getitem__, order[start : start + batch_size]))


class Shards(IterableDataset[Any]):
    """`read` gives the samples of one key. `split` is how many workers get any."""

    def __init__(self, keys: list[str], read: Callable[[str], Any], split: int = 0) -> None:
        self.keys = keys
        self.read = read
        self.split = split

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker
        keys = random.Random(worker.seed - worker.id).sample(self.keys, len(self.keys))
        split = self.split or worker.num_workers
        for key in keys[worker.id :: split] if worker.id < split else ():
            yield from self.read(key)


def python_loop(photos: Photos, key: str, image: Image.Image) -> None:
    total = 0
    for number in range(100_000):
        total += number % 7


def blur(photos: Photos, key: str, image: Image.Image) -> None:
    image.resize((448, 448)).filter(ImageFilter.GaussianBlur(3))


def noise(photos: Photos, key: str, image: Image.Image) -> None:
    np.clip(np.asarray(image) + np.random.normal(0, 4, (224, 224, 3)), 0, 255)


def regex(photos: Photos, key: str, image: Image.Image) -> None:
    re.match("(a+)+b", "a" * 17)


def checksum(photos: Photos, key: str, image: Image.Image, data: bytes = bytes(3 << 20)) -> None:
    hashlib.sha512(data).digest()


def compress(photos: Photos, key: str, image: Image.Image) -> None:
    zlib.compress(image.tobytes(), 9)


def parse_labels(photos: Photos, key: str, image: Image.Image) -> None:
    json.loads(LABELS_TEXT)


def copy_labels(photos: Photos, key: str, image: Image.Image) -> None:
    copy.deepcopy(list(LABELS.values())[:1000])


def sleep(photos: Photos, key: str, image: Image.Image) -> None:
    time.sleep(0.008)


def shell_out(photos: Photos, key: str, image: Image.Image) -> None:
    subprocess.run(["sleep", "0.01"], check=True)


def sidecar(photos: Photos, key: str, image: Image.Image) -> None:
    photos.s3.get_object(Bucket=photos.bucket, Key=key, Range="bytes=0-99")["Body"].read()


def new_client(photos: Photos, key: str, image: Image.Image) -> None:
    photos.s3 = boto3.client("s3")


def head_and_get(photos: Photos, key: str, image: Image.Image) -> None:
    photos.s3.head_object(Bucket=photos.bucket, Key=key)
    sidecar(photos, key, image)


def get_again(photos: Photos, key: str, image: Image.Image) -> None:
    photos.read(key)


def read_ahead(photos: Photos, key: str, image: Image.Image) -> None:
    for start in (100, 200):
        photos.s3.get_object(Bucket=photos.bucket, Key=key, Range=f"bytes={start}-")["Body"].read()


def listing(photos: Photos, key: str, image: Image.Image) -> None:
    photos.s3.list_objects_v2(Bucket=photos.bucket, Prefix=key)


def slow_worker(photos: Photos, key: str, image: Image.Image) -> None:
    time.sleep(0.05 * (getattr(get_worker_info(), "id", 0) == 1))


def hang_once(photos: Photos, key: str, image: Image.Image) -> None:
    photos.kept.append(key)
    time.sleep(3 * (len(photos.kept) == 50 and getattr(get_worker_info(), "id", 0) == 1))


def leak(photos: Photos, key: str, image: Image.Image) -> None:
    photos.kept.append(np.asarray(image, np.float32))


def ever_slower(photos: Photos, key: str, image: Image.Image) -> None:
    photos.kept.append(key)
    time.sleep(len(photos.kept) * 6e-5)


def own_generator(photos: Photos, key: str, image: Image.Image) -> None:
    image.rotate(photos.rng.uniform(-10, 10))


def seed_each(worker: int) -> None:
    about: Any = get_worker_info()
    about.dataset.rng = np.random.default_rng(about.seed)
