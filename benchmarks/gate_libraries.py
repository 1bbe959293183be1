"""The gate's time to a verdict, with the libraries whose loaders read ahead.

Each reads 16 shards of 256 samples, and computes for 1 ms on each sample, or 2.5 ms when slowed.
It needs an idle machine, and takes 6 minutes. An argument selects tests as pytest's -k does.
"""

from __future__ import annotations

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from litdata.streaming import Cache

from pytest_s3throughput import load_results
from tests.support.recipes import ray_at

from .rig import show

SHARDS = 16
ROWS = 256
SAMPLE = 2000
CHANGES = {"unchanged": 0.001, "regressed": 0.0025}
"""The seconds for each sample, by the verdict that they should get."""

PIPELINE = """
import time


def decode(sample):
    done = time.thread_time() + {seconds}
    while time.thread_time() < done:
        pass
    return sample
"""
TESTS = """
import tempfile

import boto3
import datasets
import litdata
import pyarrow.dataset
import pytest
import ray
import webdataset
from torch.utils.data import DataLoader

from pipeline import decode

litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
pytestmark = pytest.mark.throughput(max_regression=0.10)


@pytest.mark.s3_dataset(source="../tar")
def test_webdataset(s3_dataset, throughput_meter):
    s3 = boto3.client("s3")
    urls = [
        s3.generate_presigned_url("get_object", {"Bucket": s3_dataset.bucket, "Key": key})
        for key in s3_dataset.keys
    ]
    samples = webdataset.WebDataset(urls, shardshuffle=100, empty_check=False)
    samples = samples.shuffle(100).to_tuple("__key__", "bin").map(decode)
    throughput_meter.run(DataLoader(samples, 32, num_workers=2), key=0)


@pytest.mark.s3_dataset(source="../parquet")
def test_hugging_face(s3_dataset, throughput_meter):
    files = [f"s3://{s3_dataset.bucket}/{key}" for key in s3_dataset.keys]
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    throughput_meter.run(DataLoader(rows.map(decode), 32, num_workers=2), key="id")


@pytest.mark.s3_dataset(source="../parquet")
def test_pyarrow(s3_dataset, throughput_meter):
    def loader():
        table = pyarrow.dataset.dataset(f"{s3_dataset.uri}?region={s3_dataset.region}")
        for batch in table.to_batches(batch_size=32):
            for row in batch["id"]:
                decode(row)
            yield batch

    throughput_meter.run(loader, key="id")


@pytest.mark.s3_dataset(source="../litdata")
def test_litdata(s3_dataset, throughput_meter, tmp_path):
    def loader():
        cache = tempfile.mkdtemp(dir=tmp_path)
        samples = litdata.StreamingDataset(s3_dataset.uri, cache_dir=cache, transform=decode)
        return litdata.StreamingDataLoader(samples, batch_size=32, num_workers=2)

    throughput_meter.run(loader, key="id")


@pytest.mark.s3_dataset(source="../parquet")
def test_ray(s3_dataset, throughput_meter):
    with ray.init("local", include_dashboard=False):
        rows = ray.data.read_parquet(f"{s3_dataset.uri}?region={s3_dataset.region}")
        throughput_meter.run(rows.map(decode).iter_batches(batch_size=32), key="id")
"""


def write_data(root: Path) -> None:
    for kind in ("tar", "parquet", "litdata"):
        (root / kind).mkdir()
    chunks = Cache(str(root / "litdata"), chunk_size=ROWS)
    for shard in range(SHARDS):
        numbers = range(shard * ROWS, (shard + 1) * ROWS)
        rows = [{"id": number, "data": os.urandom(SAMPLE)} for number in numbers]
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), root / f"parquet/{shard}.parquet")
        with tarfile.open(root / f"tar/{shard}.tar", "w") as archive:
            for row in rows:
                chunks[row["id"]] = row
                member = tarfile.TarInfo(f"{row['id']}.bin")
                member.size = SAMPLE
                archive.addfile(member, io.BytesIO(row["data"]))
    chunks.done()
    chunks.merge()


def write_project(folder: Path) -> None:
    folder.mkdir()
    (folder / "test_loaders.py").write_text(TESTS)
    (folder / "pipeline.py").write_text(PIPELINE.format(seconds=CHANGES["unchanged"]))
    git = ["git", "-C", str(folder), "-c", "user.name=CI", "-c", "user.email=ci@example.com"]
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Add the loaders"]):
        subprocess.run([*git, *command], check=True, capture_output=True)


def main() -> bool:
    rows = [["test", "expected", "verdict", "change", "seconds"]]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        project = root / "project"
        write_data(root)
        write_project(project)
        command = [sys.executable, "-m", "pytest", "--throughput-against=main"]
        command += ["--throughput-json=../report.json", "-k", " ".join(sys.argv[1:])]
        variables = os.environ | ray_at(root) | {"HF_HUB_OFFLINE": "1"}
        for expected, seconds in CHANGES.items():
            (project / "pipeline.py").write_text(PIPELINE.format(seconds=seconds))
            done = subprocess.run(command, cwd=project, env=variables, capture_output=True)
            results = load_results(root / "report.json")
            if not results or not all(result.comparison for result in results):
                raise RuntimeError((done.stdout + done.stderr).decode())
            for result in results:
                found = result.comparison
                test = result.test.partition("::")[2]
                change = f"{(found.ratio or 1) - 1:+.1%}"
                rows.append([test, expected, found.verdict, change, f"{found.seconds:.1f}"])
    show(rows)
    return all(expected == verdict for _, expected, verdict, *_ in rows[1:])


if __name__ == "__main__":
    raise SystemExit(not main())
