"""Ordinary files are read as their own readers would, and what is left out is said."""

import bz2
import gzip
import io
import json
import lzma
import zlib

import boto3
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from pytest_s3throughput.backends.stores import FolderStore
from pytest_s3throughput.datasets.layout import SourceSamples
from pytest_s3throughput.datasets.source import Source
from pytest_s3throughput.loader.batches import decode_turbo
from pytest_s3throughput.results.errors import AuditError, DataError, SettingError
from pytest_s3throughput.runtime.progress import Progress

from ..support.files import Files, arrow, chunk, example, hdf5, parquet, records
from ..support.rig import image_bytes, read_all, tar_bytes, write_files

JPEG = image_bytes()
PNG = image_bytes(1, format="PNG")
LINES = b"".join(b'{"text": "row %d"}\n' % number for number in range(10))
# Parquet takes views from pyarrow 21.
VIEW = pa.binary_view() if int(pa.__version__.split(".")[0]) >= 21 else pa.large_binary()
EXAMPLES = records(*[example(**{"image/encoded": (JPEG, "byte")})] * 5)


@pytest.fixture
def opened(tmp_path):
    """A source, with its samples and all that it warns of."""

    def opened(files, **options):
        source = Source(FolderStore(write_files(tmp_path, files)), **options)
        index = source.index(Progress())
        source.samples = list(SourceSamples(source, index).read(range(len(index))))
        source.said = "\n".join([*source.warnings, *index.remarks.warnings()])
        return source

    return opened


def loose_or_packed(names, is_packed):
    files = {name: JPEG if name.endswith(("jpg", "png")) else b"7" for name in names}
    return {"a.tar": tar_bytes(files)} if is_packed else files


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("names", "samples"),
    [
        ("cat.0.jpg cat.1.jpg", {"cat.0": "", "cat.1": ""}),
        ("cat.0.jpg cat.0.txt cat.1.jpg cat.1.txt", {"cat.0": "txt", "cat.1": "txt"}),
        ("cat.0.jpg cat.0.seg.png cat.1.jpg", {"cat.0": "seg.png", "cat.1": ""}),
        ("p1.2020-01.jpg p1.2020-02.jpg", {"p1.2020-01": "", "p1.2020-02": ""}),
        ("0.depth.png 0.jpg 0.json 1.jpg", {"0": "depth.png json", "1": ""}),
        ("0.png 0.jpg 1.png 1.jpg", {"0": "png", "1": "png"}),
        ("a.left.jpg a.right.jpg b.left.jpg b.right.jpg", {"a": "right.jpg", "b": "right.jpg"}),
        ("s1.0.jpg s1.1.jpg s1.json s2.0.jpg s2.json", None),
        ("a.wav a.txt b.wav b.txt", {"a": "txt", "b": "txt"}),
        ("a.jpg a.npy b.jpg b.npy", {"a": "npy", "b": "npy"}),
    ],
)
def test_which_files_make_one_sample(opened, names, samples, is_packed):
    found = opened(loose_or_packed(names.split(), is_packed)).samples
    fields = {sample.key: " ".join(sorted(sample.fields)) for sample in found}
    if samples is None:
        assert sorted(fields.values()) == ["1.jpg json", "json"]
    else:
        assert fields == samples
    assert not {sample.extension for sample in found} & {"depth.png", "seg.png", "png", "txt"}


def test_loose_images_stay_apart_without_evidence(opened):
    names = "john.doe.jpg john.smith.jpg john.smith.txt 1.jpg 1.png 2.jpg 3.jpg".split()
    found = opened(loose_or_packed(names, False)).samples
    assert len(found) == 6 and [sample.key for sample in found if sample.fields] == ["john.smith"]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("n01/images n02/images n03/images", [0, 1, 2]),
        ("data/cat/x data/cat/y data/dog", [0, 0, 1]),
        ("train/cat train/dog val/cat val/dog", [0, 1, 0, 1]),
    ],
)
def test_labels_come_from_the_top_folder(opened, folders, labels, is_packed):
    files = loose_or_packed([f"{folder}/a.jpg" for folder in folders.split()], is_packed)
    assert [sample.label for sample in opened(files).samples] == labels


IMAGES = np.array([JPEG] * 2)


@pytest.mark.parametrize(
    "files",
    [
        {"a.h5": hdf5(image=IMAGES, label=np.array([[1], [0]]))},
        {"a.h5": hdf5(image=IMAGES, label=np.array([1.0, 0.0]))},
        {"a.h5": hdf5(image=IMAGES, label=["dog", "cat"])},
        {"a.parquet": parquet(image=[JPEG] * 2, label=[True, False])},
        {f"{n}.parquet": parquet(image=[JPEG], label=[c]) for n, c in enumerate(["dog", "cat"])},
        {"a.tar": tar_bytes({"0.jpg": JPEG, "0.cls": b"dog\n", "1.jpg": JPEG, "1.cls": b"cat"})},
        {"0.jpg": JPEG, "0.cls": b"1.0", "1.jpg": JPEG, "1.cls": b"0"},
        {"a.tfrecord": records(*(example(a=(JPEG, "byte"), label=(n, "float")) for n in (1, 0)))},
    ],
)
def test_labels_of_any_type(opened, files):
    assert [sample.label for sample in opened(files).samples] == [1, 0]


def test_a_label_that_is_no_class_is_said_and_kept(opened):
    source = opened({"a.parquet": parquet(image=[JPEG] * 2, label=[0.5, 2.0])})
    assert [(sample.label, sample.fields) for sample in source.samples] == [
        (-1, {"label": 0.5}),
        (2, {}),
    ]
    assert "labels that are no class" in source.said and "row 0 of a.parquet" in source.said


@pytest.mark.parametrize("is_built_in", [True, False])
def test_only_the_built_in_loader_is_warned_of_such_labels(rig, tmp_path, is_built_in):
    files = {"a.parquet": parquet(image=[JPEG] * 2, label=[0.5, 2.0])}
    dataset = rig.dataset(source=write_files(tmp_path / "source", files))

    def own():
        body = boto3.client("s3").get_object(Bucket=dataset.bucket, Key=dataset.keys[0])["Body"]
        yield pq.read_table(io.BytesIO(body.read())).to_pylist()

    result = rig.meter().run(dataset.loader(2) if is_built_in else own, count=lambda batch: 2)
    assert any("no class" in warning for warning in result.warnings) == is_built_in


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", parquet(sha=[b"x" * 32], mask=[PNG * 9], photo=[JPEG], text=["a"])),
        ("a.parquet", parquet(images=[[{"bytes": JPEG, "path": "a"}, {"bytes": PNG, "path": ""}]])),
        ("a.parquet", parquet(image=pa.array([JPEG], VIEW))),
        ("a.feather", arrow(pa.ipc.new_file, thumbnail=[PNG], jpg=[JPEG])),
        ("a.tfrecord", records(example(depth=(PNG * 9, "byte"), rgb=(JPEG, "byte")))),
        ("a.tfrecord", records(example({"frames": ([JPEG, PNG], "byte")}, n=(2, "int")))),
        ("a.tar", tar_bytes({"__meta__": b"{}", "0.depth.png": PNG, "0.jpg": JPEG})),
    ],
)
def test_the_obvious_payload(opened, name, data):
    assert [bytes(sample.data) for sample in opened({name: data}).samples] == [JPEG]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


TAR = tar_bytes({f"{number}.jpg": JPEG for number in range(10)})
MDS = {"shards": [{"samples": 10, "raw_data": {"basename": "shard.00000.mds"}, "zip_data": None}]}
LITDATA = {"chunks": [{"chunk_size": 10, "filename": "chunk-0-0.zstd.bin"}], "config": {}}
TEXT = [f"row {number}" for number in range(10)]
TEN = {
    "xz": {"a.tar.xz": lzma.compress(TAR)},
    "bz2": {"a.tar.bz2": bz2.compress(TAR)},
    "zstd": {"a.tar.zst": zstd(TAR)},
    "misnamed-gzip": {"a.tar": gzip.compress(TAR)},
    "numbered": {f"train-0000{n}-of-00002": EXAMPLES for n in range(2)},
    "numbered-gzip": {f"train-0000{n}-of-00002": gzip.compress(EXAMPLES) for n in range(2)},
    "tfrecord.gz": {"a.tfrecord.gz": gzip.compress(EXAMPLES * 2)},
    "zlib": {"a.tfrecords": zlib.compress(EXAMPLES * 2)},
    "integers": {"a.tfrecord": records(*[example(input_ids=([1, 2], "int"))] * 10)},
    "jsonl": {"a.jsonl": b"\xef\xbb\xbf\n" + LINES.replace(b"\n", b"\r\n")[:-2], "b.jsonl": b""},
    "beside-code": {f"{n}.jsonl": b"{}\n" for n in range(10)} | {"load.py": b"#" * 999},
    "jsonl.zst": {"a.jsonl.zst": zstd(LINES)},
    "json.gz": {"c4.00000-of-01024.json.gz": gzip.compress(LINES)},
    "text-parquet": {"a.parquet": parquet(id=range(10), text=[None, *TEXT[1:]])},
    "numbers-parquet": {"a.parquet": parquet(x=range(10))},
    "arrow": {"data-00000-of-00001.arrow": arrow(text=TEXT), "state.json": b"{}"},
    "strings-hdf5": {"a.h5": hdf5(data=TEXT)},
    "mds": {"index.json": json.dumps(MDS).encode(), "shard.00000.mds": chunk(*[b"ab"] * 10)},
    "litdata": {
        "t/index.json": json.dumps(LITDATA).encode(),
        "t/chunk-0-0.zstd.bin": zstd(chunk(*[b"ab"] * 10)),
    },
}


@pytest.mark.parametrize("name", TEN)
def test_rows_are_counted_and_read(rig, tmp_path, name):
    dataset = rig.dataset(source=write_files(tmp_path, TEN[name]), client="boto3")
    assert len(dataset) == 10 == len(read_all(dataset))


def test_parquet_on_a_real_store_is_counted_by_its_footers(rig, minio):
    noise = np.random.default_rng(0)
    minio.put({"a.parquet": parquet(text=[noise.bytes(50_000).hex() for _ in range(20)])})
    rig.configure(endpoint_url=minio.url, max_transfer=200_000)
    assert len(rig.dataset(source=f"s3://{minio.bucket}")) == 20


def test_what_is_left_out_is_counted_and_named(opened):
    files = {"a.jpg": JPEG, ".old/b.jpg": JPEG, "all.csv": b"", "_SUCCESS": b"", "._a.jpg": b""}
    source = opened(files | {"metadata.jsonl": LINES * 99})
    assert "3 objects" in source.said and ".old/b.jpg, all.csv, metadata.jsonl" in source.said
    assert source.clutter == ["._a.jpg", "_SUCCESS"] and len(source.samples) == 1


def test_members_that_are_left_out_are_named(opened):
    said = opened({"a.tar": tar_bytes({"__meta__": b"", "0.jpg": JPEG, "about.txt": b"a"})}).said
    assert "1, such as __meta__ of a.tar" in said and "1, such as about.txt of a.tar" in said


def rows_of(data):
    return [{"row": n} for n in range(pa.parquet.read_table(io.BytesIO(data)).num_rows)]


def test_null_rows_are_left_out_and_a_loader_may_keep_them(rig, tmp_path):
    files = {"0.parquet": parquet(key=list("abcde"), jpg=[JPEG, None, JPEG, JPEG, JPEG])}
    dataset = rig.dataset(source=write_files(tmp_path, files))
    assert [key for key, _, _ in read_all(dataset)] == list("acde")
    result = rig.meter().run(DataLoader(Files(dataset, rows_of), 2))
    assert result.samples == 5 and "jpg is null: 1, such as row 1" in " ".join(result.warnings)
    with pytest.raises(AuditError, match="3 of 4"):
        rig.meter().run(DataLoader(Files(dataset, lambda data: rows_of(data)[:3]), 1))


def lines_of(data):
    return [json.loads(line) for line in data.splitlines()]


def test_a_loader_of_jsonl_is_audited_by_its_rows(rig, tmp_path):
    dataset = rig.dataset(source=write_files(tmp_path, {f"{n}.jsonl": LINES for n in range(4)}))
    result = rig.meter().run(DataLoader(Files(dataset, lines_of), 5))
    assert (result.samples, result.read_amplification) == (40, 1)
    assert "audited" not in " ".join(result.warnings)
    with pytest.raises(AuditError, match="30 of 40"):
        rig.meter().run(DataLoader(Files(dataset, lines_of, dataset.keys[1:]), 5))


def test_files_of_unknown_content_are_not_taken_for_samples(rig, tmp_path):
    dataset = rig.dataset(source=write_files(tmp_path, {f"{n}.bin": bytes(64) for n in range(8)}))

    def run(cut, workers=0, **how):
        start = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        return rig.meter().run(DataLoader(Files(dataset, cut, **how), 4, **start))

    result = run(list)
    assert (result.samples, result.read_amplification) == (512, 1)
    assert "count of samples was not audited, since a file such as 0.bin" in str(result.warnings)
    assert "audited" not in str(run(lambda data: [data]).warnings)
    with pytest.raises(AuditError, match="4 of 8"):
        run(lambda data: [data], keys=dataset.keys[4:])
    with pytest.raises(AuditError, match="16 of 8"):
        run(lambda data: [data], workers=2, is_split=False)


def test_a_shard_that_an_index_lists_must_be_there(opened):
    with pytest.raises(DataError, match=r"index\.json lists shard\.00000\.mds, which does not"):
        opened({"index.json": json.dumps(MDS).encode(), "shard.00001.mds": chunk(b"a")})


def test_records_that_only_their_library_decodes_are_not_repacked(opened):
    with pytest.raises(SettingError, match="cannot be repacked"):
        opened(TEN["mds"])


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((2, 16, 16, 3), 128, np.uint8),
        np.full((2, 3, 16, 16), 0.5, np.float32),
        np.full((2, 16, 16), 2**15, np.uint16),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"shard_size": 10**6}])
def test_pixel_arrays(rig, tmp_path, pixels, layout):
    dataset = rig.dataset(source=write_files(tmp_path, {"a.h5": hdf5(images=pixels)}), **layout)
    (batch,) = dataset.loader()
    assert batch["image"].shape == (2, 3, 224, 224) and batch["image"].float().mean() // 2 in (
        63,
        64,
    )
    assert read_all(dataset)[0][2] == pixels[0].tobytes()


def test_hdf5_with_odd_types_and_filters(opened):
    with h5py.File(buffer := io.BytesIO(hdf5(image=IMAGES)), "r+") as file:
        h5py.h5d.create(file.id, b"when", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
    assert "such as when of a.h5" in opened({"a.h5": buffer.getvalue()}).said
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("data", (2, 4), np.uint8, compression=400, allow_unknown_filter=True)
    with pytest.raises(DataError, match=r"a\.h5: its dataset data needs HDF5's filter 400"):
        opened({"a.h5": buffer.getvalue()})


def test_sixteen_bits_are_scaled():
    ramp = np.tile(np.linspace(0, 65535, 224).astype(np.uint16), (224, 1))
    Image.fromarray(ramp).save(buffer := io.BytesIO(), "PNG")
    assert decode_turbo(buffer.getvalue()).float().mean() == pytest.approx(127.5, abs=1)


def test_odd_names_of_photographs(rig, tmp_path):
    files = {"a.jpg?versionId=3.jpg": JPEG, "b.mpo": JPEG, "c.mpo": JPEG}
    loose = rig.dataset(source=write_files(tmp_path / "a", files), client="fsspec")
    assert len(next(iter(loose.loader()))["image"]) == 3
    shards = write_files(tmp_path / "b", {"a?versionId=3.tar": TAR})
    assert len(read_all(rig.dataset(source=shards, client="fsspec"))) == 10
