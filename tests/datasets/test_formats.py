"""One contract for every format, and each one against its own tools."""

import subprocess
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tfrecord
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from pytest_s3throughput.datasets.formats import FOR_ANY_SAMPLE, load_format
from pytest_s3throughput.datasets.formats.base import inflated, local_shard, scan_shard
from pytest_s3throughput.results.errors import DataError, SettingError, StoreError

from ..support.rig import image_bytes, read_all, tar_bytes, write_files

TAR = load_format("tar")
FORMATS = pytest.mark.parametrize("format", FOR_ANY_SAMPLE)
SAMPLES = [(f"s{number}", number, image_bytes(number)) for number in range(6)]
MEMBERS = {
    name: content
    for key, label, data in SAMPLES
    for name, content in ((f"{key}.jpg", data), (f"{key}.cls", str(label).encode()))
}


def files_of(dataset):
    return [Path(dataset._access.backend.store.uri, key) for key in dataset.keys]


@FORMATS
def test_contract(rig, format):
    expected = read_all(rig.dataset())
    in_order = rig.dataset(format=format, shard_size=60_000, workers=2)
    assert len(in_order.keys) == 4
    assert read_all(in_order) == expected
    for options in ({"streaming": True}, {"concurrency": 4}):
        assert read_all(in_order, num_workers=0, **options) == expected
    assert rig.meter().run(in_order.loader(8, num_workers=0)).requests == {"GET": 4}
    ranged = rig.dataset(format=format, shard_size=60_000, access="random")
    assert read_all(ranged) == read_all(ranged, concurrency=4) == expected
    result = rig.meter().run(ranged.loader(8))
    assert result.requests_per_sample >= 1
    assert result.read_amplification > (10 if format == "parquet" else 0.999)


@FORMATS
@pytest.mark.parametrize("access", ["sequential", "random"])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "deleted"])
def test_damage_after_upload_names_the_shard(rig, format, access, damage):
    dataset = rig.dataset(format=format, shard_size=60_000, access=access, seed=99)
    path = files_of(dataset)[1]
    data = path.read_bytes()
    middle = data.index(b"\xff\xda", len(data) // 2) + 100
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[:middle] + (b"!!" + data[middle + 2 :]) * (damage == "flipped"))
    try:
        with pytest.raises((DataError, StoreError), match=path.name):
            read_all(dataset)
    finally:
        path.write_bytes(data)


@FORMATS
@pytest.mark.parametrize("keep", [0, 0.01, 0.63])
def test_a_users_truncated_shard_is_named(rig, tmp_path, format, keep):
    path = files_of(rig.dataset(format=format, shard_size=60_000))[0]
    data = path.read_bytes()
    write_files(tmp_path, {path.name: data[: int(len(data) * keep)]})
    with pytest.raises(DataError, match=f"{path.name}: it is (empty|truncated|not a tar)"):
        len(rig.dataset(source=tmp_path))


def by_webdataset(path):
    for sample in webdataset.WebDataset(str(path), shardshuffle=False):
        yield sample["__key__"], int(sample["cls"]), sample["jpg"]


def by_tfrecord(path):
    for record in tfrecord.tfrecord_loader(str(path), None):
        yield bytes(record["key"]).decode(), int(record["label"][0]), bytes(record["image"])


def by_pyarrow(path):
    return [(row["key"], row["label"], row["image"]) for row in pq.read_table(path).to_pylist()]


def by_h5py(path):
    with h5py.File(path) as file:
        return list(
            zip(file["key"].asstr()[:], file["label"][:], map(bytes, file["image"]), strict=True)
        )


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("format", "reader"),
    [("tar", by_webdataset), ("tfrecord", by_tfrecord), ("parquet", by_pyarrow), ("hdf5", by_h5py)],
)
def test_their_tools_read_our_shards(rig, format, reader):
    dataset = rig.dataset(format=format, shard_size=60_000)
    assert sorted(row for path in files_of(dataset) for row in reader(path)) == read_all(dataset)


def with_webdataset(folder):
    with webdataset.TarWriter(str(folder / "a.tar")) as writer:
        for key, label, data in SAMPLES:
            writer.write({"__key__": key, "jpg": data, "cls": label, "json": {"a": 1}})


def with_tfrecord(folder):
    writer = tfrecord.TFRecordWriter(str(folder / "train.tfrecord-00000-of-00001"))
    for key, label, data in SAMPLES:
        writer.write(
            {
                "image/encoded": (data, "byte"),
                "image/class/label": (label, "int"),
                "image/filename": (key.encode(), "byte"),
                "image/box": ([0.1, 0.2], "float"),
            }
        )
    writer.close()


def with_pyarrow(folder):
    rows = [{"id": k, "label": n, "image": {"bytes": data, "path": k}} for k, n, data in SAMPLES]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=4)


def with_h5py(folder):
    with h5py.File(folder / "a.hdf5", "w") as file:
        images = file.create_dataset("images", (6,), h5py.vlen_dtype(np.uint8))
        for _, label, data in SAMPLES:
            images[label] = np.frombuffer(data, np.uint8)
        file["labels"] = range(6)
        file["keys"] = [key for key, _, _ in SAMPLES]


@pytest.mark.parametrize("access", ["sequential", "random"])
@pytest.mark.parametrize("write", [with_webdataset, with_tfrecord, with_pyarrow, with_h5py])
def test_we_read_their_shards(rig, tmp_path, write, access):
    write(tmp_path)
    assert read_all(rig.dataset(source=tmp_path, access=access)) == SAMPLES


@pytest.mark.parametrize("flags", ["--format=ustar", "--format=gnu", "--format=pax", "--gzip"])
def test_gnu_tar_both_ways(rig, program, tmp_path, flags):
    loose = write_files(tmp_path / "loose", MEMBERS)
    shards = tmp_path / "shards"
    shards.mkdir()
    name = "a.tar.gz" if flags == "--gzip" else "a.tar"
    subprocess.run([program("tar"), flags, "-cf", shards / name, "-C", loose, "."], check=True)
    assert read_all(rig.dataset(source=shards)) == SAMPLES
    (ours,) = files_of(rig.dataset(source=shards, shard_size=10**6))
    extracted = subprocess.check_output(["tar", "-xOf", ours, "s3.jpg", "s3.cls"])
    assert extracted == SAMPLES[3][2] + b"3"


def renamed(rename):
    return {rename(name): data for name, data in MEMBERS.items()}


@pytest.mark.parametrize(
    ("members", "folder"),
    [
        ({"d": None, "d/._s0.jpg": b"x", "README.md": b"hi"} | renamed("d/{}".format), "d/"),
        (renamed("./v1.2/{}".format), "v1.2/"),
        (renamed(("long" * 60 + "é/{}").format), "long" * 60 + "é/"),
        (renamed(lambda name: name.replace("jpg", "JPEG").replace("cls", "CLS")), ""),
        (dict(sorted(MEMBERS.items(), key=lambda item: item[0][::-1])), ""),
        ({"s0.json": b"{}", "s1.txt": b"caption"} | MEMBERS | {"s2.seg.png": b"mask"}, ""),
    ],
    ids=["clutter", "dots", "long", "upper-case", "not-adjacent", "more-members"],
)
@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tars_as_people_write_them(rig, tmp_path, members, folder, dialect):
    dataset = rig.dataset(source=write_files(tmp_path, {"a.tar": tar_bytes(members, dialect)}))
    assert read_all(dataset) == [(folder + key, label, data) for key, label, data in SAMPLES]


def test_the_same_key_in_two_shards_is_two_samples(rig, tmp_path):
    write_files(tmp_path, {"a.tar": tar_bytes(MEMBERS), "b.tar": tar_bytes(MEMBERS)})
    dataset = rig.dataset(source=tmp_path)
    assert rig.meter().run(dataset.loader(4), key="key").samples == 12
    repacked = read_all(rig.dataset(source=tmp_path, shard_size=10**6))
    assert sorted(row[1:] for row in repacked) == sorted(row[1:] for row in SAMPLES * 2)


def header_of(name, size):
    header = tarfile.TarInfo(name)
    header.size = size
    return header.tobuf()


WHOLE = tar_bytes(MEMBERS, tarfile.GNU_FORMAT)
THIRD = WHOLE.index(b"s3.jpg")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WHOLE[:THIRD], "truncated after member s2.cls"),
        (
            WHOLE[:THIRD] + b"X" + WHOLE[THIRD + 1 :],
            "bad header, or a second archive, after member s2.cls",
        ),
        (WHOLE + WHOLE, "second archive"),
        (tar_bytes(MEMBERS, mode="w:gz")[:-9], "gzip stream is truncated"),
        (tar_bytes({k: v for k, v in MEMBERS.items() if k != "s4.jpg"}), "sample s4 has no image"),
        (tar_bytes([*MEMBERS.items(), ("s1.jpg", b"again")]), "member s1.jpg twice"),
        (header_of("a.jpg", 2**32), "limit"),
    ],
    ids=["between-members", "header", "concatenated", "gzip", "no-image", "twice", "huge"],
)
def test_damaged_tars_are_named(tmp_path, data, cause):
    with pytest.raises(DataError, match=f"a.tar: .*{cause}"):
        scan_shard(TAR, write_files(tmp_path, {"a.tar": data}) / "a.tar", "a.tar")


def test_a_compressed_tar_cannot_be_read_by_ranges(rig, tmp_path):
    write_files(tmp_path, {"a.tgz": tar_bytes(MEMBERS, mode="w:gz")})
    with pytest.raises(SettingError, match=r"a\.tgz is compressed"):
        read_all(rig.dataset(source=tmp_path, access="random"))


@given(
    samples=st.dictionaries(
        st.text("abé 日+", min_size=1, max_size=120),
        st.binary(max_size=1500),
        min_size=1,
        max_size=5,
    ),
    dialect=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    piece=st.integers(1, 3000),
    cut=st.floats(0, 1),
)
def test_a_tar_is_read_whole_or_refused(tmp_path_factory, samples, dialect, piece, cut):
    data = tar_bytes({f"{key}.bin": value for key, value in samples.items()}, dialect)
    path = tmp_path_factory.getbasetemp() / "property.tar"
    path.write_bytes(data)
    entries = scan_shard(TAR, path, path.name)
    pieces = [data[start : start + piece] for start in range(0, len(data), piece)]
    shard = local_shard(path, path.name)._replace(stream=lambda: iter(pieces))
    read = (bytes(data) for data, _ in TAR.in_order(shard, entries, with_fields=False))
    assert dict(zip((entry.key for entry in entries), read, strict=True)) == samples
    path.write_bytes(data[: int(len(data) * cut)])
    try:
        assert scan_shard(TAR, path, path.name) == entries
    except DataError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
@pytest.mark.parametrize("kind", [StoreError, OSError])
def test_a_failed_transfer_is_not_reported_as_damage(compression, kind):
    def broken_off():
        yield pa.compress(WHOLE, compression, asbytes=True)[:100]
        raise kind("the connection was reset")

    with pytest.raises(kind, match="the connection was reset"):
        list(inflated(broken_off(), compression))


@pytest.mark.parametrize("blocks_short", range(4))
def test_a_tar_may_end_at_the_edge_of_a_piece(tmp_path, blocks_short):
    """The end-of-archive marker is read twice, and only the current piece is kept."""
    size = 2**20 - blocks_short * tarfile.BLOCKSIZE
    for mode in ("w", "w:gz"):
        data = tar_bytes({"a.bin": bytes(size)}, tarfile.GNU_FORMAT, mode)
        (entry,) = scan_shard(TAR, write_files(tmp_path, {"a.tar": data}) / "a.tar", "a.tar")
        assert entry.length == size
