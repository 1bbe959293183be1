"""Samples keep all their fields through the built-in loader, repacking and `pack`."""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import webdataset

from pytest_s3throughput.cli import main
from pytest_s3throughput.datasets.formats import FOR_ANY_SAMPLE, tables
from pytest_s3throughput.results.errors import DataError

from ..support.files import example, parquet, records
from ..support.rig import image_bytes, tar_bytes, write_files

FIXTURES = Path(__file__).parents[2] / "fixtures"
MASK = image_bytes(9, format="PNG")
FIELDS = {
    f"s{n}": {"txt": b"caption %d" % n, "seg.png": MASK, "json": b'{"n": %d}' % n} for n in range(6)
}
FILES = {f"{key}.jpg": image_bytes(n) for n, key in enumerate(FIELDS)} | {
    f"{key}.{name}": data for key, fields in FIELDS.items() for name, data in fields.items()
}
SOURCES = {"loose": FILES, "tar": {"a.tar": tar_bytes(FILES)}}


def fields_of(dataset, **options):
    batches = dataset.loader(4, fields=True, client="boto3", **options)
    return {k: f for batch in batches for k, f in zip(batch["key"], batch["fields"], strict=True)}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("measured", [True, False], ids=["simulated", "moto"])
def test_as_stored(rig, tmp_path, source, measured):
    dataset = rig.dataset(source=write_files(tmp_path, SOURCES[source]), measured=measured)
    assert fields_of(dataset) == FIELDS and "fields" not in next(iter(dataset.loader()))


@pytest.mark.parametrize("format", [*FOR_ANY_SAMPLE, "objects"])
@pytest.mark.parametrize("source", SOURCES)
def test_repacked(rig, tmp_path, source, format):
    folder = write_files(tmp_path, SOURCES[source])
    size = None if format == "objects" else 9000
    for access in ("sequential", "random"):
        dataset = rig.dataset(source=folder, format=format, shard_size=size, access=access)
        assert len(dataset.keys) > 1 and fields_of(dataset) == FIELDS
    if format in ("tar", "objects"):
        assert rig.meter().run(dataset.loader(4, fields=True)).read_amplification == 1


def test_a_damaged_field_is_named(rig, tmp_path):
    dataset = rig.dataset(source=write_files(tmp_path, SOURCES["tar"]))
    assert len(dataset) == 6
    write_files(tmp_path, {"a.tar": SOURCES["tar"]["a.tar"].replace(b"caption 3", b"caption 9")})
    with pytest.raises(DataError, match=r"a\.tar: sample s3 is not as it was"):
        fields_of(dataset)


@pytest.fixture
def pack(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def pack(files, *flags):
        source = write_files(tmp_path / "source", files)
        arguments = [source, tmp_path / "out", f"--s3-data-dir={tmp_path / 'data'}", "--keep-order"]
        return main(["pack", *map(str, arguments), *flags]), "".join(capsys.readouterr())

    return pack


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_reads_what_pack_kept(pack, tmp_path):
    code, output = pack(FILES | {"cat.0.jpg": MASK, "cat.1.jpg": MASK, "a.csv": b"", "README": b""})
    assert code == 0 and "packed 8 samples" in output and "a.csv" in output and "README" in output
    samples = webdataset.WebDataset(str(tmp_path / "out/shard-000000.tar"), shardshuffle=False)
    found = {
        s["__key__"]: {k: v for k, v in s.items() if k[0] != "_" and k != "jpg"} for s in samples
    }
    assert found == FIELDS | {"cat_0": {}, "cat_1": {}}


ROW = {"caption": "a cat", "box": [1, 2], "score": 0.1, "views": [MASK, MASK]}


def test_a_tables_columns_become_files(pack, tmp_path):
    pack({"a.parquet": parquet(key=["k"], image=[MASK], **{k: [v] for k, v in ROW.items()})})
    with tarfile.open(tmp_path / "out/shard-000000.tar") as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == {
            **dict.fromkeys(("k.png", "k.views_0.png", "k.views_1.png"), MASK),
            "k.caption.txt": b"a cat",
            "k.box.json": b"[1, 2]",
            "k.score.json": b"0.1",
        }


def test_columns_stay_columns_even_if_they_come_late(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROW_GROUP_SIZE", 1)
    lines = b'{"text": "a", "n": 1}\n{"text": "b", "n": 1.5, "tags": ["x"]}\n'
    assert pack({"a.jsonl": lines}, "--format=parquet")[0] == 0
    table = pq.read_table(tmp_path / "out/shard-000000.parquet").drop_columns(["key", "label"])
    assert table.to_pydict() == {"text": ["a", "b"], "n": [1, 1.5], "tags": [None, ["x"]]}


def test_jsonl_is_resharded_line_for_line(pack, tmp_path):
    lines = b"".join(b'{"text":  "%s"}\n' % (b"x" * 400) for _ in range(5))
    assert "3 shards" in pack({"a.jsonl": lines}, "--format=jsonl", "--shard-size=1KB")[1]
    assert b"".join(p.read_bytes() for p in sorted(tmp_path.glob("out/*.jsonl"))) == lines


def test_features_of_a_sequence_example(rig, tmp_path):
    record = example({"frames": ([MASK] * 3, "byte")}, id=(b"k", "byte"), box=([1, -2], "int"))
    folder = write_files(tmp_path, {"a.tfrecord": records(record)})
    expected = {"box": [1, -2]}
    expected = {"k": expected | {"frames": [MASK, MASK]}}
    assert fields_of(rig.dataset(source=folder)) == expected
    assert fields_of(rig.dataset(source=folder, format="tfrecord", shard_size=10**6)) == expected


NESTED = {f"n{n}/images/a.jpg": image_bytes(n) for n in range(2)}


def test_an_index_of_the_first_release_is_made_again(rig, tmp_path):
    folder = write_files(tmp_path / "s", {"a.tar": tar_bytes(NESTED)})
    assert len(rig.configure().dataset(source=folder)) == 2
    (path,) = (tmp_path / "data/indexes").iterdir()
    shutil.copy(next(FIXTURES.glob("dataset-v1/*/*/index.npz")), path)
    (batch,) = rig.configure().dataset(source=folder).loader(shuffle=False)
    assert batch["label"].tolist() == [0, 1]


def test_a_repacked_source_follows_its_label_files(rig, tmp_path):
    for label in (b"1", b"22"):
        folder = write_files(tmp_path / "s", {"a.jpg": MASK, "a.cls": label})
        (batch,) = rig.configure().dataset(source=folder, shard_size=10**6).loader()
        assert batch["label"].tolist() == [int(label)]


@pytest.mark.parametrize(("label", "code"), [(b"1", 0), (b"0", 2)])
def test_a_pack_of_the_first_release_resumes_only_if_it_was_right(pack, tmp_path, label, code):
    from pytest_s3throughput.backends.stores import FolderStore
    from pytest_s3throughput.datasets.source import Source

    source = Source(FolderStore(write_files(tmp_path / "source", NESTED)))
    record = {"version": 1, "source": source.first_fingerprint, "format": "tar", "shard_ends": [2]}
    members = {"a.jpg": image_bytes(0), "a.cls": b"0", "b.jpg": image_bytes(1), "b.cls": label}
    old = {".s3throughput-pack.json": json.dumps(record).encode()}
    write_files(tmp_path / "out", old | {"shard-000000.tar": tar_bytes(members)})
    found, output = pack({})
    assert found == code and ("wrong labels" if code else "1 were already there") in output
