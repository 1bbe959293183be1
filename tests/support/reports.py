"""Loaders with the faults that people report, each of which can be mended as our advice says.

Each function measures its loader, with the fault or without it. The sources are in the docstrings.
"""

import contextlib
import functools
import gc
import hashlib
import io
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .team import Numbers


def slow_set_up(meter, is_faulty):
    """visionml/pytracking#374: each worker opens its files anew in every epoch."""
    is_open = []

    def open_once(_):
        if not is_open:
            is_open.append(True)
            time.sleep(1.5)

    numbers = Numbers(64, open_once)
    loader = DataLoader(numbers, 4, True, num_workers=2, persistent_workers=not is_faulty)
    return meter.run(loader, lambda _: time.sleep(0.05), epochs=3)


RARE = [7, 52, 97, 142, 187, 232]


def rare_slow_samples(meter, is_faulty):
    """pytorch/pytorch#105203: a few samples hold up all that come after them."""

    def load(number):
        time.sleep(0.7 if is_faulty and number in RARE else 0.004)

    return meter.run(DataLoader(Numbers(270, load), 4, True, num_workers=4))


def scan_from_the_start(meter, is_faulty):
    """huggingface/datasets#877: a sample costs more the further it is into the data."""

    def seek(number):
        time.sleep(0.004 + (number * 3e-5 if is_faulty else 0))

    return meter.run(DataLoader(Numbers(400, seek), 8), ordered=True)


def transform(_):
    points = torch.ones(512, 96)
    for _ in range(6):
        points = torch.tanh(points @ torch.eye(96))


def set_threads(count, _):
    torch.set_num_threads(count)


def too_many_threads(meter, is_faulty):
    """transferable-samplers#12: each worker computes on as many threads as there are cores."""
    cores = len(os.sched_getaffinity(0))
    how = {
        "num_workers": 2 * cores,
        "worker_init_fn": functools.partial(set_threads, max(2, cores) if is_faulty else 1),
        "multiprocessing_context": "forkserver",  # OpenMP may hang in a forked worker.
    }
    return meter.run(DataLoader(Numbers(480, transform), 8, True, **how))


class Indexed(Numbers):
    def __init__(self, index):
        super().__init__(240, pause)
        self.index = index


def pause(_):
    time.sleep(0.01)


def large_index(meter, is_faulty):
    """pytorch/pytorch#139792: a list of records is pickled for every worker."""
    rows = range(300_000)
    index = (
        [{"path": f"{row}.tif", "box": (row, 1)} for row in rows] if is_faulty else np.array(rows)
    )
    how = {"num_workers": 4, "multiprocessing_context": "forkserver"}
    return meter.run(DataLoader(Indexed(index), 8, True, **how))


def many_small_tensors(meter, is_faulty):
    """roboflow/rf-detr#1399: each of a batch's 113 tensors gets shared memory of its own."""

    def collate(numbers):
        boxes = [torch.zeros(1 + number % 5) for number in numbers for _ in range(7)]
        return torch.zeros(len(numbers), 3, 32, 32), boxes if is_faulty else torch.cat(boxes)

    return meter.run(DataLoader(Numbers(960), 16, True, num_workers=2, collate_fn=collate))


def large_heap(meter, is_faulty):
    """karpathy/nanochat#477: each full collection walks all the documents."""
    documents = [{"tokens": [number]} for number in range(400_000)]

    def batches():
        recent = []
        for _ in range(100):
            recent = [*recent[-1:], [[number, number] for number in range(12_000)]]
            time.sleep(0.004)
            yield documents[:16]

    if not is_faulty:
        gc.freeze()
    return meter.run(batches, count=16)


def decoder_in_a_child(meter, is_faulty):
    """Clips are decoded by a program such as ffmpeg, which the worker waits for."""

    def decode(_):
        if is_faulty:
            subprocess.run([sys.executable, "-S", "-c", "sum(range(1_500_000))"], check=True)

    return meter.run(DataLoader(Numbers(64, decode), 4, True, num_workers=1))


def decoder_on_threads(meter, is_faulty):
    """Clips are decoded on threads that Python knows nothing of, as PyAV's are."""
    import pyarrow.csv

    text = b"1.5,2.5,3.5\n" * (400_000 if is_faulty else 10)

    def decode(_):
        pyarrow.csv.read_csv(pyarrow.BufferReader(text))

    return meter.run(DataLoader(Numbers(48, decode), 4, True))


def huge_sampler(meter, is_faulty):
    """pytorch/pytorch#50689: the sampler shuffles millions of indices before each epoch."""

    class Sampler:
        def __iter__(self):
            order = list(range(3_000_000 if is_faulty else 128))
            random.shuffle(order)
            return (number for number in order if number < 128)

    sampler = Sampler()
    loader = DataLoader(Numbers(128, pause), 8, sampler=sampler, num_workers=2)
    return meter.run(loader, epochs=2)


def workers_slow_to_end(meter, is_faulty):
    """pytorch/pytorch#23642: every epoch ends with a wait for the workers to exit."""

    def linger(_):
        threading.Thread(target=time.sleep, args=(2.5,)).start()

    how = {"num_workers": 2, "worker_init_fn": linger, "persistent_workers": not is_faulty}
    return meter.run(DataLoader(Numbers(160, pause), 8, True, **how), epochs=2)


def shuffle_buffer(meter, is_faulty):
    """activeloopai/deeplake#1760: a large shuffle buffer is filled before each first batch."""

    class Buffered(IterableDataset):
        def __iter__(self):
            buffer = []
            for number in range(200):
                pause(number)
                buffer.append(number)
                if len(buffer) > (180 if is_faulty else 8):
                    yield buffer.pop(random.randrange(len(buffer)))
            yield from buffer

    return meter.run(DataLoader(Buffered(), 8, num_workers=1), lambda _: time.sleep(0.08), epochs=2)


def archive_read_for_each_sample(meter, is_faulty):
    """numpy/numpy#26498: each look into an .npz file unpacks the whole array again."""
    file = io.BytesIO()
    np.savez_compressed(file, rows=np.arange(640_000).reshape(160, -1))
    archive = np.load(io.BytesIO(file.getvalue()))
    arrays = archive if is_faulty else dict(archive)

    def row(number):
        hashlib.sha1(arrays["rows"][number])

    return meter.run(DataLoader(Numbers(160, row), 8, True, num_workers=1))


def lock_around_each_read(meter, is_faulty):
    """pytorch/pytorch#41064: all workers read under one lock."""
    lock = multiprocessing.Lock() if is_faulty else contextlib.nullcontext()

    def read(number):
        with lock:
            pause(number)

    return meter.run(DataLoader(Numbers(240, read), 4, True, num_workers=4))


class Report(NamedTuple):
    measure: Callable
    bottleneck: str
    finding: str | None = None
    named: str = ""
    """The finding's message holds this, or without a finding the advice does."""


REPORTS = [
    Report(slow_set_up, "start-up", "restart-each-epoch", "persistent_workers=True"),
    Report(rare_slow_samples, "straggler", "slow-samples", "in_order=False"),
    Report(scan_from_the_start, "waiting", "slowing-within-epoch"),
    Report(too_many_threads, "cpu", "oversubscribed", "set_num_threads(1)"),
    Report(large_index, "start-up", "large-dataset", "`index`"),
    Report(many_small_tensors, "hand-over", "costly-hand-over", "113 tensors"),
    Report(large_heap, "garbage-collection", "garbage-collection", "gc.freeze()"),
    Report(decoder_in_a_child, "cpu", named="in decode"),
    Report(decoder_on_threads, "cpu", named="in decode"),
    Report(huge_sampler, "start-up", "restart-each-epoch", "the sampler"),
    Report(workers_slow_to_end, "start-up", "restart-each-epoch", "persistent_workers=True"),
    Report(shuffle_buffer, "start-up", named="shuffle buffer"),
    Report(archive_read_for_each_sample, "cpu", named="in row"),
    Report(lock_around_each_read, "waiting", named="in read"),
]
