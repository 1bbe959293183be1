"""What a release stored opens in every later one. fixtures/ keeps a sample of each format."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.backends.stores import FolderStore
from pytest_s3throughput.cli import main
from pytest_s3throughput.datasets.cache import DatasetCache
from pytest_s3throughput.datasets.source import Source
from pytest_s3throughput.results import runs
from pytest_s3throughput.results.errors import DataError
from pytest_s3throughput.results.versions import StoredFormat
from pytest_s3throughput.runtime.progress import Progress

FIXTURES = Path(__file__).parents[2] / "fixtures"


def holds(stored, loaded):
    """Whether every stored value came through. A later release may add fields."""
    if isinstance(stored, dict):
        return all(holds(value, loaded[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(stored, loaded, strict=True))
    return stored == loaded


@pytest.mark.parametrize("version", [1, 2, "2-profiled", "2-tokens", "2-checkpoint"])
def test_results(version):
    path = FIXTURES / f"results-v{version}.json"
    loaded = [result.to_dict() for result in load_results(path)]
    assert loaded and holds(json.loads(path.read_text())["results"], loaded)


@pytest.mark.parametrize("version", [1, 2])
def test_baseline(version):
    path = FIXTURES / f"baseline-v{version}.json"
    (entry,) = json.loads(path.read_text())["benchmarks"]
    (result,) = load_results(path)
    assert holds(entry["extra_info"]["s3throughput"]["result"], result.to_dict())
    assert result.method == version


@pytest.mark.parametrize("name", ["results-v1.json", "baseline-v1.json"])
def test_results_of_version_1_stay_marked_when_they_are_written_again(name, tmp_path):
    (tmp_path / "r.json").write_text(runs.dumps(runs.read_run(FIXTURES / name)))
    assert json.loads((tmp_path / "r.json").read_text())["version"] == 2
    assert {result.method for result in load_results(tmp_path / "r.json")} == {1}


def test_dataset_version_1():
    cache = DatasetCache(FolderStore(FIXTURES / "dataset-v1"))
    (build,) = cache.builds()
    found = cache.find(build.folder.split("/")[0])
    scanned = Source(cache.store.under(found.folder)).index(Progress())
    assert len(found.index) == 4
    assert all(found.index.entry(n)[:6] == scanned.entry(n)[:6] for n in range(4))


def test_dataset_version_2():
    cache = DatasetCache(FolderStore(FIXTURES / "dataset-v2"))
    (build,) = cache.builds()
    index = cache.find(build.folder.split("/")[0]).index
    (shard,) = (path.read_bytes() for path in FIXTURES.glob("dataset-v2/*/*/data/*"))
    entries = [index.entry(number, with_parts=True) for number in range(len(index))]
    captions = [(it.label, shard[p.offset :][: p.length]) for it in entries for p in it.parts]
    assert sorted(captions) == [(0, b"a cat")] * 2 + [(1, b"a dog")] * 2


@pytest.mark.parametrize(("version", "fingerprint"), [(1, "first_fingerprint"), (2, "fingerprint")])
def test_pack_record(tmp_path, capsys, version, fingerprint):
    record = json.loads((FIXTURES / f"pack-v{version}.json").read_text())
    (data,) = FIXTURES.glob("dataset-v1/*/*/data")
    source = shutil.copytree(data, tmp_path / "source")
    record["source"] = getattr(Source(FolderStore(source)), fingerprint)  # it covers the path
    FolderStore(tmp_path / "out").write(".s3throughput-pack.json", json.dumps(record).encode())
    assert (
        main(
            [
                "pack",
                str(source),
                str(tmp_path / "out"),
                "--keep-order",
                f"--s3-data-dir={tmp_path}",
            ]
        )
        == 0
    )
    assert "packed 4 samples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 99}, "upgrade"), ({"results": [{}]}, "damaged"), ({"format": "x"}, "neither")],
)
def test_what_cannot_be_read_is_named(tmp_path, change, message):
    content = json.loads((FIXTURES / "results-v1.json").read_text()) | change
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=f"r.json.*{message}"):
        load_results(tmp_path / "r.json")


def test_older_versions_are_migrated_in_turn():
    third = StoredFormat((lambda old: old | {"a": 1}, lambda old: old | {"b": old["a"] + 1}))
    assert third.read({"version": 1}, "file") == {"version": 3, "a": 1, "b": 2}
    assert third.read({"version": 2, "a": 5}, "file") == {"version": 3, "a": 5, "b": 6}
    for version, message in ((4, "upgrade"), ("1", "damaged"), (None, "damaged")):
        with pytest.raises(DataError, match=message):
            third.read({"version": version}, "file")
