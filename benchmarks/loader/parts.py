"""The kinds of work that are compared."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import io
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from pytest_s3throughput.datasets.layout import Synthesizer
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.loader.batches import decode_pillow, decode_turbo
from pytest_s3throughput.runtime.threads import parallel_map, usable_cores
from pytest_s3throughput.settings import SessionSettings
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources

from ..rig import dataset_on, interleave, meter_on, ratio, show, show_against
from . import peers
from .race import Contender, grid, race

CORES = usable_cores()
BATCH = 64
SHARD = 32 * 10**6
SAMPLE = 115_000
SHARDS = 8 * CORES
SAMPLES = 278 * SHARDS
FAST_CLIENTS = ("s3torchconnector", "obstore")


def photographs(folder: Path, count: int) -> list[bytes]:
    """Random crops of the folder's larger photographs, each scaled to about 115 KB."""
    paths = [path for path in sorted(folder.rglob("*.jpg")) if path.stat().st_size > 70_000]
    if not paths:
        raise SystemExit(f"{folder} has no photographs; install opencv-doc, or pass --photos")

    def crop(number: int) -> bytes:
        generator = random.Random(number)
        image = Image.open(paths[number % len(paths)]).convert("RGB")
        left, top = (generator.randrange(side // 8) for side in image.size)
        image = image.crop((left, top, *image.size))
        scale = 1.0
        for _ in range(3):
            buffer = io.BytesIO()
            image.resize([round(side * scale) for side in image.size]).save(
                buffer, "JPEG", quality=90
            )
            scale *= (SAMPLE / buffer.tell()) ** 0.6
        return buffer.getvalue()

    distinct = list(parallel_map(crop, range(200), CORES))
    return [distinct[number % len(distinct)] for number in range(count)]


class InMemory(Dataset[Any]):
    def __init__(self, images: list[bytes]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, number: int) -> Any:
        return decode_turbo(self._images[number]), 0


def shards(resources: SessionResources, arguments: argparse.Namespace) -> None:
    synthetic = [sample.data for sample in map(Synthesizer(SAMPLE, 0).sample, range(200))]
    kinds = {
        "synthetic": (synthetic * SAMPLES)[:SAMPLES],
        "photographic": photographs(arguments.photos, SAMPLES),
    }
    for kind in arguments.images:
        images = kinds[kind]
        errors = [
            (decode_turbo(i).float() - decode_pillow(i).float()).square().mean()
            for i in images[:200]
        ]
        worst = 10 * torch.log10(255**2 / max(errors))
        print(f"shards: read, decode, resize; {kind}; lowest PSNR against Pillow {worst:.1f} dB")
        with tempfile.TemporaryDirectory(dir=resources.settings.data_dir / "datasets") as folder:
            compare_on_shards(resources, images, Path(folder), arguments.rounds)


def compare_on_shards(
    resources: SessionResources, images: list[bytes], folder: Path, rounds: int
) -> None:
    (folder / "loose/0").mkdir(parents=True)
    for number, image in enumerate(images):
        (folder / f"loose/0/{number:06d}.jpg").write_bytes(image)
    # A little more than their share each, so that the shards divide evenly among the workers.
    size = sum(map(len, images)) // SHARDS + SAMPLE
    case = CaseSpec(shard_size=size, relaid=True, dataset=DatasetSpec(source=str(folder / "loose")))
    workers = grid(workers=(CORES, 2 * CORES))
    with dataset_on(resources, case) as dataset:
        ours = functools.partial(dataset.loader, BATCH, num_workers=CORES)
        ours()  # starts the fork server, as a test's set-up does once for a whole run
        webdataset = functools.partial(peers.webdataset_loader, dataset, batch=BATCH)
        contenders = {
            "ours": Contender(ours, grid(client=FAST_CLIENTS, concurrency=(1, 4))),
            "webdataset, Pillow": Contender(webdataset, workers),
            "webdataset, our decoder": Contender(
                functools.partial(webdataset, decode=decode_turbo), workers
            ),
            "SPDL, our decoder": Contender(
                functools.partial(peers.spdl_batches, dataset, batch=BATCH, decode=decode_turbo),
                grid(readers=(CORES, 2 * CORES), decoders=(CORES, 2 * CORES)),
            ),
            "decoding from memory": Contender(
                lambda: DataLoader(InMemory(images), BATCH, num_workers=CORES)
            ),
        }
        if importlib.util.find_spec("litdata"):
            peers.write_litdata(images, folder / "litdata", size)
            uri = f"s3://{dataset.bucket}/{folder.name}/litdata"
            litdata = functools.partial(peers.litdata_batches, uri, batch=BATCH)
            contenders["LitData, Pillow"] = Contender(litdata, workers)
        else:
            print("litdata is not installed, and is left out")
        race(contenders, len(images), rounds)


def read_only(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("shards: read only (lengths, not bytes, leave the workers of both)")
    case = CaseSpec(shard_size=256 * 10**6, dataset=DatasetSpec(samples=17_808))
    with dataset_on(resources, case) as dataset:
        ours = functools.partial(dataset.loader, 128, decode=len, num_workers=CORES)
        ours()
        contenders = {
            "ours": Contender(ours, grid(client=FAST_CLIENTS, concurrency=(1, 16))),
            "connector with tarfile": Contender(
                functools.partial(peers.tarfile_loader, dataset, batch=128),
                grid(workers=(CORES, 2 * CORES, 4 * CORES)),
            ),
        }
        race(contenders, len(dataset), arguments.rounds)


@contextlib.contextmanager
def on_objects(resources: SessionResources) -> Iterator[tuple[Any, dict[str, Contender]]]:
    with dataset_on(resources, CaseSpec(dataset=DatasetSpec(samples=4096))) as dataset:
        contenders = {
            "ours": Contender(
                functools.partial(dataset.loader, 32, 32),
                grid(client=FAST_CLIENTS, num_workers=(CORES * 3 // 2, 2 * CORES)),
            ),
            "ours, forked": Contender(
                functools.partial(dataset.loader, 32, 32, multiprocessing_context="fork"),
                grid(client=FAST_CLIENTS, num_workers=[CORES * 3 // 2]),
            ),
            "stock map-style": Contender(
                functools.partial(peers.map_style_loader, dataset, batch=32),
                grid(workers=[n * CORES for n in (12, 16)]),
            ),
        }
        yield dataset, contenders


def peak_megabytes(name: str, options: Mapping[str, Any]) -> float:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with (
        contextlib.closing(SessionResources(SessionSettings())) as resources,
        on_objects(resources) as (dataset, contenders),
    ):
        result = meter_on(resources, dataset).run(contenders[name].make(**options))
        return (result.peak_memory or 0) / 1e6


def objects(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("one object per sample")
    with on_objects(resources) as (dataset, contenders):
        dataset.loader(num_workers=1)
        best = race(contenders, len(dataset), arguments.rounds, ["ours", "ours, forked"])

    def alone(name: str) -> float:
        """In a new process, so that our fork server is no part of the peer's memory."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(peak_megabytes, name, best[name]).result()

    peaks = interleave({name: functools.partial(alone, name) for name in best}, 2)
    for ours in ("ours", "ours, forked"):
        show_against(peaks, ours, "peak MB")


def memory(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("peak resident MB of one worker, streaming 1 GB")
    sizes = (16 * 10**6, 10**9)
    clients = ("s3torchconnector", "fsspec", "boto3", "obstore")
    rows = [["client", "16 MB shards", "1 GB shards", "ratio"]]
    for client in clients:
        peaks = []
        for size in sizes:
            case = CaseSpec(
                client=client, workers=1, shard_size=size, dataset=DatasetSpec(samples=8696)
            )
            with dataset_on(resources, case) as dataset:
                peak = 0
                for _ in dataset.loader(concurrency=8, decode=len, streaming=True):
                    for worker in multiprocessing.active_children():
                        peak = max(peak, psutil.Process(worker.pid).memory_info().rss)
                peaks.append(peak / 1e6)
        rows.append([client, *(f"{peak:.0f}" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}"])
    show(rows)


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def making(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("making a dataset")
    synthesizer = Synthesizer(SAMPLE, 0)

    def make(shard_size: int | None) -> float:
        with tempfile.TemporaryDirectory() as folder:
            fresh = SessionResources(replace(resources.settings, data_dir=Path(folder)))
            fresh.stager.stage(CaseSpec(dataset=DatasetSpec(samples=1)))  # starts the simulator
            case = CaseSpec(shard_size=shard_size, dataset=DatasetSpec(samples=2224))
            rate = 2224 / timed(lambda: fresh.stager.stage(case))
            fresh.close()
            return rate

    def encode() -> float:
        return 2224 / timed(
            lambda: sum(1 for _ in parallel_map(synthesizer.sample, range(2224), CORES))
        )

    found = interleave(
        {"encoder": encode, "objects": lambda: make(None), "shards": lambda: make(SHARD)},
        arguments.rounds,
    )
    print(f"the encoder on {CORES} cores: {statistics.median(found['encoder']):.0f} samples/s")
    for name in ("objects", "shards"):
        print(f"{name} / encoder: {ratio(found[name], found['encoder'])}")


PARTS = {part.__name__: part for part in (shards, read_only, objects, memory, making)}
