"""Our loader beside its peers, interleaved, on the same cores, data and simulator."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import io
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from pytest_s3throughput import Result
from pytest_s3throughput.harness.resources import SessionResources
from pytest_s3throughput.harness.settings import CaseSpec
from pytest_s3throughput.runtime.threads import parallel_map, usable_cores
from pytest_s3throughput.workloads.datasets.spec import DatasetSpec
from pytest_s3throughput.workloads.datasets.synthetic import Synthesizer
from pytest_s3throughput.workloads.loading.decode import decode_pillow, decode_turbo
from pytest_s3throughput.workloads.trainers.base import EmulatedTrainer

from . import peers
from .rig import dataset_on, interleave, meter_on, ratio, session_resources, show, show_against

CORES = usable_cores()
BATCH, SHARD, SAMPLE = 64, 32 * 10**6, 115_000
SAMPLES = 278 * 6 * CORES


def photographs(folder: Path, count: int) -> list[bytes]:
    """Random crops of the folder's larger photographs, each scaled to about 115 KB."""
    paths = [path for path in sorted(folder.rglob("*.jpg")) if path.stat().st_size > 70_000]
    if not paths:
        raise SystemExit(f"{folder} has no photographs; install opencv-doc, or pass --photos")

    def crop(number: int) -> bytes:
        generator = random.Random(number)
        image = Image.open(paths[number % len(paths)]).convert("RGB")
        left, top = (generator.randrange(side // 8) for side in image.size)
        image, scale = image.crop((left, top, *image.size)), 1.0
        for _ in range(3):
            buffer = io.BytesIO()
            image.resize([round(side * scale) for side in image.size]).save(
                buffer, "JPEG", quality=90
            )
            scale *= (SAMPLE / buffer.tell()) ** 0.6
        return buffer.getvalue()

    distinct = list(parallel_map(crop, range(200), CORES))
    return [distinct[number % len(distinct)] for number in range(count)]


class InMemory(Dataset[torch.Tensor]):
    def __init__(self, images: list[bytes]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, number: int) -> torch.Tensor:
        return decode_turbo(self._images[number])


def at_best(
    settings: Mapping[str, Iterable[Any]], run: Callable[[str, Any], Result], rounds: int
) -> dict[str, list[Result]]:
    """Tries each contender's settings once, and then interleaves the best of each."""
    chosen = {}
    for name, options in settings.items():
        options = list(options)
        best = (
            max(options, key=lambda o: run(name, o).samples_per_second)
            if options[1:]
            else options[0]
        )
        chosen[name if name == "ours" else f"{name}, {best}"] = functools.partial(run, name, best)
        if name == "ours":
            print(f"ours: {best}")
    return interleave(chosen, rounds)


def rates(found: Mapping[str, list[Result]]) -> dict[str, list[float]]:
    return {name: [one.samples_per_second for one in results] for name, results in found.items()}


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
    # A little more than a twelfth each, so that the shards divide evenly among the workers.
    size = sum(map(len, images)) // (6 * CORES) + SAMPLE
    case = CaseSpec(shard_size=size, relaid=True, dataset=DatasetSpec(source=str(folder / "loose")))
    counts = [{"workers": n} for n in (CORES, CORES * 3 // 2, CORES * 2)]
    settings = {
        "ours": [{"num_workers": CORES, "concurrency": n} for n in (1, 4)],
        "webdataset": counts,
        "connector with tarfile": counts,
        "decoding from memory": counts[:1],
    }
    if importlib.util.find_spec("litdata"):
        peers.write_litdata(images, folder / "litdata", size)
        settings["litdata"] = counts
    else:
        print("litdata is not installed, and is left out")
    with dataset_on(resources, case) as dataset:

        def run(name: str, options: dict[str, int]) -> Result:
            if name == "ours":
                return meter_on(resources, dataset).run(dataset.loader(BATCH, **options))
            workers = options["workers"]
            with tempfile.TemporaryDirectory() as cache:
                uri = f"s3://{dataset.bucket}/{folder.name}/litdata"
                loader = {
                    "webdataset": lambda: peers.webdataset_loader(dataset, workers, BATCH),
                    "connector with tarfile": lambda: peers.tarfile_loader(
                        dataset, workers, BATCH, True
                    ),
                    "litdata": lambda: peers.litdata_loader(uri, cache, workers, BATCH),
                    "decoding from memory": lambda: DataLoader(
                        InMemory(images), BATCH, num_workers=workers
                    ),
                }[name]
                return meter_on(resources, dataset).run(loader)

        show_against(rates(at_best(settings, run, rounds)), "ours")


def read_only(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("shards: read only (lengths, not bytes, leave the workers of both)")
    case = CaseSpec(shard_size=256 * 10**6, dataset=DatasetSpec(samples=17_808))
    with dataset_on(resources, case) as dataset:

        def run(name: str, options: dict[str, Any]) -> Result:
            if name == "ours":
                return meter_on(resources, dataset).run(dataset.loader(128, decode=len, **options))
            return meter_on(resources, dataset).run(
                peers.tarfile_loader(dataset, options["workers"], 128, False)
            )

        ours = [
            {"num_workers": CORES, "client": client, "concurrency": concurrency}
            for client in ("s3torchconnector", "obstore")
            for concurrency in (1, 16)
        ]
        theirs = [{"workers": n * CORES} for n in (1, 2, 4)]
        found = at_best({"ours": ours, "connector with tarfile": theirs}, run, arguments.rounds)
    # These runs are so short that prefetching would flatter a steady rate: time the whole epoch.
    show_against({name: [r.samples / r.seconds for r in rs] for name, rs in found.items()}, "ours")


def objects(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("one object per sample")
    with dataset_on(resources, CaseSpec(dataset=DatasetSpec(samples=4096))) as dataset:

        def run(name: str, options: dict[str, int]) -> Result:
            if name == "ours":
                return meter_on(resources, dataset).run(dataset.loader(32, **options))
            return meter_on(resources, dataset).run(
                peers.map_style_loader(dataset, options["workers"], 32)
            )

        ours = [{"num_workers": n, "concurrency": 32} for n in (CORES, CORES + 1, 2 * CORES)]
        theirs = [{"workers": n * CORES} for n in (4, 8, 12, 16)]
        found = at_best({"ours": ours, "stock map-style": theirs}, run, arguments.rounds)
        show_against(rates(found), "ours")
        memory = {name: [(r.peak_memory or 0) / 1e6 for r in rs] for name, rs in found.items()}
        show_against(memory, "ours", "peak MB")
        for workers in (1, 2):
            loader = dataset.loader(concurrency=16, num_workers=workers)
            result = meter_on(resources, dataset).run(loader, EmulatedTrainer(138), batches=12)
            print(f"feeding 138 samples/s with {workers} workers: {result.gpu_utilization:.1%}")


def memory(resources: SessionResources, arguments: argparse.Namespace) -> None:
    print("peak resident MB of one worker, streaming 1 GB")
    sizes, clients = (16 * 10**6, 10**9), ("s3torchconnector", "fsspec", "boto3", "obstore")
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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    kinds = ["synthetic", "photographic"]
    parser.add_argument("--images", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--photos", type=Path, default=Path("/usr/share/doc/opencv-doc/examples/data")
    )
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with session_resources() as resources:
        (resources.settings.data_dir / "datasets").mkdir(parents=True, exist_ok=True)
        for part in arguments.parts or PARTS:
            PARTS[part](resources, arguments)
