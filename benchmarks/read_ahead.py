"""The meter on users' loaders that read ahead, on a capped link.

The truth is a long run without the meter, less a short one, so that start-up cancels.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import boto3
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pytest_s3throughput import S3Dataset
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources
from pytest_s3throughput.trainers.base import EmulatedTrainer
from tests.support.recipes import ray_at

from .rig import dataset_on, meter_on, session_resources, show

SAMPLE = 20_000
ROWS = 160
BATCH = 16
LINK = 20_000_000
"""The link carries 1,000 samples a second, and a shard in 0.16 s."""
SHARDS = 64
LITDATA_SHARDS = 192
"""LitData settles only after about 60 shards, when it has gone over to one download at a time."""
RAY_SHARDS = 256
"""Ray Data stays about 130 shards ahead of its loop."""
RAY_TRUTH = (256, 1536)
"""Its batches come in groups of about 40 shards, so the truth needs many of those."""


def fetch(s3: Any, dataset: S3Dataset, key: str) -> list[int]:
    data = s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()
    return [data[start] for start in range(0, len(data), SAMPLE)]


def batched(shards: Iterable[list[int]]) -> Iterator[list[int]]:
    return (shard[start : start + BATCH] for shard in shards for start in range(0, ROWS, BATCH))


class Shards(IterableDataset[int]):
    def __init__(self, dataset: S3Dataset, shards: int) -> None:
        self.dataset = dataset
        self.keys = dataset.keys[:shards]

    def __iter__(self) -> Iterator[int]:
        worker = get_worker_info()
        s3 = boto3.client("s3")
        for key in self.keys[worker.id :: worker.num_workers] if worker else self.keys:
            yield from fetch(s3, self.dataset, key)


class Rows(Dataset[int]):
    """Map-style, with the latest shard kept."""

    def __init__(self, dataset: S3Dataset, shards: int) -> None:
        s3 = boto3.client("s3")
        keys = dataset.keys
        self.samples = shards * ROWS
        self.shard = functools.lru_cache(1)(lambda number: fetch(s3, dataset, keys[number]))

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, number: int) -> int:
        return self.shard(number // ROWS)[number % ROWS]


def by_workers(workers: int) -> Callable[[S3Dataset, int], Iterable[Any]]:
    return lambda dataset, n: DataLoader(Shards(dataset, n), BATCH, num_workers=workers)


def everything_first(dataset: S3Dataset, shards: int) -> Iterator[list[int]]:
    s3 = boto3.client("s3")
    yield from batched([fetch(s3, dataset, key) for key in dataset.keys[:shards]])


def in_threads(dataset: S3Dataset, shards: int) -> Iterator[list[int]]:
    read = functools.partial(fetch, boto3.client("s3"), dataset)
    with ThreadPoolExecutor(4) as pool:
        yield from batched(pool.map(read, dataset.keys[:shards]))


def with_pyarrow(dataset: S3Dataset, shards: int) -> Iterator[Any]:
    files, _ = pa.fs.FileSystem.from_uri(f"{dataset.uri}?region={dataset.region}")
    paths = [f"{dataset.bucket}/{key}" for key in dataset.keys[:shards]]
    yield from pyarrow.dataset.dataset(paths, filesystem=files).to_batches(batch_size=BATCH)


def with_lance(dataset: S3Dataset, shards: int) -> Iterator[Any]:
    import lance

    table = lance.dataset(f"{dataset.uri}table")
    fragments = table.get_fragments()[:shards]
    yield from table.scanner(batch_size=BATCH, fragments=fragments).to_batches()


def with_hugging_face(dataset: S3Dataset, shards: int) -> Iterator[Any]:
    import datasets

    files = [f"s3://{dataset.bucket}/{key}" for key in dataset.keys[:shards]]
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    yield from rows.iter(BATCH)


def with_webdataset(dataset: S3Dataset, shards: int) -> Iterable[Any]:
    import webdataset

    s3 = boto3.client("s3")
    urls = [
        s3.generate_presigned_url("get_object", {"Bucket": dataset.bucket, "Key": key})
        for key in dataset.keys[:shards]
    ]
    samples = webdataset.WebDataset(urls, shardshuffle=False, empty_check=False)
    return DataLoader(samples.shuffle(100).to_tuple("bin"), BATCH, num_workers=2)


def with_litdata(dataset: S3Dataset, shards: int) -> Iterator[Any]:
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        samples = litdata.StreamingDataset(dataset.uri, cache, subsample=shards / LITDATA_SHARDS)
        yield from litdata.StreamingDataLoader(samples, batch_size=BATCH)


def with_ray(dataset: S3Dataset, shards: int) -> Iterator[Any]:
    import ray

    files, _ = pa.fs.FileSystem.from_uri(f"{dataset.uri}?region={dataset.region}")
    paths = [f"{dataset.bucket}/{key}" for key in dataset.keys[:shards]]
    yield from ray.data.read_parquet(paths, filesystem=files).iter_batches(batch_size=BATCH)


@contextlib.contextmanager
def ray_cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, ray_at(Path(home))):
        import ray

        with ray.init("local", include_dashboard=False, log_to_driver=False):
            yield


def write_tar(path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for row in range(ROWS):
            member = tarfile.TarInfo(f"{path.stem}-{row}.bin")
            member.size = SAMPLE
            archive.addfile(member, io.BytesIO(os.urandom(SAMPLE)))


def write_litdata(folder: Path) -> None:
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=ROWS)
    for row in range(LITDATA_SHARDS * ROWS):
        cache[row] = {"data": os.urandom(SAMPLE)}
    cache.done()
    cache.merge()


def write(kind: str, folder: Path) -> None:
    if kind == "litdata":
        write_litdata(folder)
        return
    table = pa.table({"data": [os.urandom(SAMPLE) for _ in range(ROWS)]})
    if kind == "lance":
        import lance

        rows = pa.concat_tables([table] * SHARDS)
        lance.write_dataset(rows, folder / "table", max_rows_per_file=ROWS)
        return
    if kind == "ray":  # Copies would take 5 GB.
        first = folder / "0000.parquet"
        pyarrow.parquet.write_table(table, first)
        for number in range(1, max(RAY_TRUTH)):
            os.link(first, folder / f"{number:04d}.parquet")
        return
    for path in (folder / f"{number:02d}.{kind}" for number in range(SHARDS)):
        if kind == "parquet":
            pyarrow.parquet.write_table(table, path)
        elif kind == "tar":
            write_tar(path)
        else:
            path.write_bytes(os.urandom(SAMPLE * ROWS))


class Kind(NamedTuple):
    name: str
    files: str
    loader: Callable[[S3Dataset, int], Iterable[Any]]
    trainer: float | None = None
    workers: int = 1
    cluster: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """It is started once the environment points at the simulator, so that it inherits that."""
    short_and_long: tuple[int, int] | None = None
    """The shards of the two runs that give the truth, if the usual ones are too few."""
    most: int = SHARDS
    """The shards of the longest run under the meter."""


KINDS = [
    Kind("shard, then yield, 2 workers", "bin", by_workers(2), None, 2),
    Kind("shard, then yield, 2 workers, trainer", "bin", by_workers(2), 1500, 2),
    Kind("shard, then yield, 8 workers, trainer", "bin", by_workers(8), 1600, 8),
    Kind("shard, then yield, no workers, trainer", "bin", by_workers(0), 2000),
    Kind("shard behind an index", "bin", lambda *on: DataLoader(Rows(*on), BATCH), 2000),
    Kind("everything first", "bin", everything_first, 4000),
    Kind("everything, in threads", "bin", in_threads, 1500, 2),
    Kind("everything, in threads, slow trainer", "bin", in_threads, 700, 2),
    Kind("pyarrow", "parquet", with_pyarrow, 1500, 2),
    Kind("Lance", "lance", with_lance, 1500, 2),
    Kind("Hugging Face streaming", "parquet", with_hugging_face, 1500, short_and_long=(8, SHARDS)),
    Kind("WebDataset", "tar", with_webdataset, 1500, 2),
    Kind(
        "LitData",
        "litdata",
        with_litdata,
        1500,
        2,
        short_and_long=(64, LITDATA_SHARDS),
        most=LITDATA_SHARDS,
    ),
    Kind(
        "Ray Data", "ray", with_ray, 1500, 2, ray_cluster, short_and_long=RAY_TRUTH, most=RAY_SHARDS
    ),
]


def truth_of(kind: Kind, dataset: S3Dataset) -> float:
    def seconds(shards: int) -> float:
        gc.collect()  # The garbage of earlier loaders would be a stall in a short run.
        began = time.perf_counter()
        step = EmulatedTrainer(kind.trainer or 1e12)
        for _ in kind.loader(dataset, shards):
            step(range(BATCH))
        return time.perf_counter() - began

    usual = max(8, 2 * kind.workers), SHARDS if kind.workers > 1 else SHARDS // 2
    few, many = kind.short_and_long or usual
    seconds(1)  # imports
    return (many - few) * ROWS / (seconds(many) - seconds(few))


def errors(resources: SessionResources, kind: Kind, dataset: S3Dataset) -> tuple[list[str], bool]:
    truth = truth_of(kind, dataset)
    cells = []
    met = True
    for shards in [*(each * kind.workers for each in (1, 2, 4, 8)), kind.most]:
        loader = functools.partial(kind.loader, dataset, shards)
        trainer = EmulatedTrainer(kind.trainer) if kind.trainer else None
        gc.collect()
        result = meter_on(resources, dataset).run(loader, trainer, count=BATCH, resampled=True)
        error = result.samples_per_second / truth - 1
        met &= error <= 0.03 and (error >= -0.05 or not result.steady)
        cells.append(f"{'' if result.steady else '>= '}{error:+.1%}")
        if len(cells) == 4 and error >= -0.05:  # Only a loader that is still far off runs longer.
            cells.append("")
            break
    return [kind.name, f"{truth:.0f}", *cells, "" if met else "MISSED"], met


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rows = [["loader", "truth/s", "1 shard a worker", "2", "4", "8", "all", ""]]
    all_met = True
    with session_resources(bandwidth=LINK) as resources, tempfile.TemporaryDirectory() as root:
        for kind in (kind for kind in KINDS if "".join(sys.argv[1:]) in kind.name):
            if not (folder := Path(root, kind.files)).exists():
                folder.mkdir()
                write(kind.files, folder)
            case = CaseSpec(dataset=DatasetSpec(source=str(folder)))
            with dataset_on(resources, case) as data, kind.cluster():
                row, met = errors(resources, kind, data)
            rows.append(row)
            all_met &= met
    show(rows)
    raise SystemExit(not all_met)
