"""Bytes delivered, against bytes fetched: amplification, MB/s and the cache."""

import io
import os

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pytest_s3throughput.datasets.index import Index
from pytest_s3throughput.results.errors import StoreError

from ..support.rig import tar_bytes, write_files


def shards(parts, suffix="tar", make=os.urandom):
    def shard(first):
        members = {f"{n}.{part}": make(50_000) for n in range(first, first + 8) for part in parts}
        return tar_bytes(members, mode="w" if suffix == "tar" else "w:gz")

    return {f"{first}.{suffix}": shard(first) for first in (0, 8)}


def tables():
    buffer = io.BytesIO()
    columns = {name: [os.urandom(50_000) for _ in range(8)] for name in ("image", "mask")}
    pq.write_table(pa.table(columns), buffer, write_statistics=False)
    return dict.fromkeys(("0.parquet", "1.parquet"), buffer.getvalue())


SOURCES = {
    "stereo": lambda: shards(["left.jpg", "right.jpg"]),
    "captions": lambda: shards(["jpg", "txt", "mask.npy"]),
    "gzip": lambda: shards(["bin"], "tar.gz", lambda size: os.urandom(size // 10).ljust(size)),
    "parquet": tables,
}


def fetching(dataset, times=1, keys=None, each=8):
    s3 = boto3.client("s3")

    def batches():
        for key in keys or dataset.keys:
            for _ in range(times):
                s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()
            yield [b"sample"] * each

    return batches


@pytest.mark.parametrize("name", SOURCES)
def test_every_part_of_a_sample_counts_as_it_is_stored(rig, tmp_path, name):
    dataset = rig.dataset(source=write_files(tmp_path / name, SOURCES[name]()))
    for times, cache in ((1, "cold"), (2, "cold"), (0, "warm")):
        for options in ({}, {"expect": 16}):
            result = rig.meter().run(fetching(dataset, times), **options)
            assert result.read_amplification == pytest.approx(times, rel=0.03)
            assert result.cache == cache
    assert rig.meter().run(fetching(dataset, keys=dataset.keys[:1], each=16)).cache == "warm"
    own = rig.meter().run(dataset.loader(4, decode=False, num_workers=0))
    assert (own.read_amplification, own.cache) == (pytest.approx(1, rel=0.03), "cold")


def test_a_loader_may_leave_a_part_where_it_is(rig, tmp_path):
    dataset = rig.dataset(source=write_files(tmp_path / "s", SOURCES["stereo"]()), access="random")
    loader = dataset.loader(4, decode=False, num_workers=0)
    s3 = boto3.client("s3")
    place = {"Bucket": dataset.bucket, "Range": "bytes=0-49999"}

    def left_only():
        for key in dataset.keys * 8:
            yield [s3.get_object(Key=key, **place)["Body"].read()]

    for result in (rig.meter().run(loader), rig.meter().run(left_only)):
        assert (result.bytes_delivered, result.read_amplification) == (16 * 50_000, 1)
        assert result.cache == "cold"


def test_a_subset_or_a_bounded_run_has_a_byte_rate(rig, tmp_path):
    dataset = rig.dataset(
        source=write_files(tmp_path / "s", {f"{n}.bin": bytes(800) for n in range(12)})
    )
    for loader, options, size in [
        (fetching(dataset, keys=dataset.keys[:5], each=1), {"expect": 5}, 800),
        (fetching(dataset, 2, dataset.keys[:5], each=1), {"expect": 5}, 800),
        (fetching(dataset, each=1), {"batches": 5}, 800),
        (fetching(dataset), {"expect": 96}, 100),
        (fetching(dataset, 2), {"expect": 96}, 100),
    ]:
        result = rig.meter().run(loader, **options)
        assert result.bytes_per_second == pytest.approx(size * result.samples_per_second)
    assert result.read_amplification == 2
    assert rig.meter().run(fetching(dataset), batches=5).bytes_per_second is None


def test_an_index_without_the_other_parts_sizes_estimates_them(rig, tmp_path):
    rig.dataset(source=write_files(tmp_path / "s", SOURCES["stereo"]()))
    with np.load(io.BytesIO(rig.access.index().to_bytes())) as stored:
        np.savez(older := io.BytesIO(), **{n: stored[n] for n in stored if n != "extras"})
    index = Index.from_bytes(older.getvalue(), "older")
    assert index.stored_bytes == pytest.approx((800_000, 1_600_000), rel=0.02)


@pytest.mark.parametrize("workers", [0, 1])
def test_drop_last_does_not_drop_a_read_error(rig, tmp_path, workers):
    folder = write_files(tmp_path / "s", shards(["jpg"]))
    loader = rig.dataset(source=folder).loader(5, decode=False, drop_last=True, num_workers=workers)
    (folder / "8.tar").unlink()
    with pytest.raises(StoreError, match=r"8\.tar"):
        list(loader)
