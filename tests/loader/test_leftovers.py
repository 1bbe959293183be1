"""What a killed run leaves, `clean` finds and the next run sweeps up."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile

import pytest

from pytest_s3throughput.backends.stores import FolderStore
from pytest_s3throughput.datasets.cache import DatasetCache
from pytest_s3throughput.datasets.index import check_version
from pytest_s3throughput.datasets.pack import RECORD
from pytest_s3throughput.results.errors import DataError

from ..backends.test_real_store import build
from ..cli.test_cli import FILES
from ..runtime.test_scratch import abandon
from ..support.rig import read_all, tar_bytes, write_files
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow

SHARDS = {f"{n}.tar": tar_bytes({f"{n}.bin": b"sample"}) for n in range(2)}
RUN = """
import sys, time
from pathlib import Path
from pytest_s3throughput.staging.s3_dataset import DatasetAccess
from pytest_s3throughput.staging.resources import SessionResources
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.settings import SessionSettings
from pytest_s3throughput.staging.case import CaseSpec

resources = SessionResources(SessionSettings(data_dir=Path(sys.argv[1]), cache_dir=sys.argv[2]))
with DatasetAccess(resources, CaseSpec(dataset=DatasetSpec(4, 2000))).in_use() as data:
    client = data.client("boto3+cache", {}, None)
    client.start(), client.connect(1)
    client.read(data.staged.location.prefix + data.staged.names()[0], 0, 1000)
    print(flush=True)
    time.sleep(120)
"""


@pytest.fixture(autouse=True)
def own_tmpdir(tmp_path, monkeypatch, resources):
    resources.stager.folders.open()  # the session's own stay where they are
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def clean(command, tmp_path):
    return lambda *arguments: command("clean", f"--s3-data-dir={tmp_path}/data", *arguments)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "sweeper"),
    [("SIGKILL", "clean"), pytest.param("SIGHUP", "the next run", marks=pytest.mark.slow)],
)
def test_a_killed_runs_folders_are_found_wherever_they_lie(rig, clean, tmp_path, name, sweeper):
    other = tmp_path / "other"
    caches = tmp_path / "caches"
    other.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", RUN, tmp_path / "data", caches],
        env=os.environ | {"TMPDIR": str(other)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline()
            live = files_in(other) | files_in(caches)
            assert clean("--delete", "--unfinished", f"--s3-cache-dir={caches}")[0] == 0
            assert any(caches.glob("*/blocks/*")) and files_in(other) | files_in(caches) == live
        finally:
            process.send_signal(signal.Signals[name])
    wait_until(lambda: f"{caches}/s3throughput-cache-" in clean()[1])
    clean("--delete", "--older-than=1h")
    assert files_in(other) | files_in(caches) == live
    if sweeper == "clean":
        assert "temporary folders" in clean("--delete")[1]
        assert not files_in(tmp_path / "data")
    else:
        rig.configure().dataset()
    assert not [*other.iterdir(), *caches.iterdir()]


def test_a_run_sweeps_up_after_the_ranks_that_it_killed(rig, own_tmpdir, tmp_path):
    rig.configure(cache_dir=str(tmp_path / "caches")).dataset()
    abandon(own_tmpdir), abandon(tmp_path / "caches")
    rig.resources.close()
    assert not [*own_tmpdir.iterdir(), *(tmp_path / "caches").iterdir()]


def test_clean_deletes_our_indexes_and_locks_and_nothing_beside_them(rig, clean, tmp_path):
    len(rig.configure().dataset(source=write_files(tmp_path / "shards", SHARDS)))
    rig.resources.close()
    data = tmp_path / "data"
    mine = {"indexes/mine.npz": b"", "datasets/.mine.lock": b""}
    write_files(data, mine | {f"datasets/.{'a' * 20}.lock": b""})
    assert "1 index file" in clean()[1] and "index file" not in clean("--delete", "--unfinished")[1]
    assert "deleted 1 index file" in clean("--delete")[1]
    assert set(files_in(data)) == {data / name for name in mine}
    (data / "indexes/mine.npz").unlink()
    assert clean("--delete")[0] == 0 and not (data / "indexes").exists()


def test_clean_spares_a_build_that_is_running(clean, tmp_path):
    def interrupted_by_clean(store):
        index = build(store)
        assert "in use by a running build" in clean("--delete")[1]
        return index

    cache = DatasetCache(FolderStore(tmp_path / "data/datasets"))
    assert cache.is_intact(cache.get({}, interrupted_by_clean))


@pytest.mark.parametrize("name", ["manifest.json", "owner.json"])
def test_a_dataset_of_a_later_version_is_refused_and_kept(clean, tmp_path, name):
    cache = DatasetCache(FolderStore(tmp_path / "data/datasets"))
    cache.get({"seed": 0}, build)
    cache.delete_stale_locks()
    (path,) = cache.store.root.rglob(name)
    path.write_text(json.dumps({"owner": "pytest-s3throughput", "version": 99}))
    before = files_in(cache.store.root)
    message = f"{path} has format version 99"
    with pytest.raises(DataError, match=f"{message}.*upgrade"):
        cache.get({"seed": 0}, build)
    cache.get({"seed": 1}, build)
    code, output = clean("--delete")
    assert code == 1 and message in output and "deleted 1 dataset" in output
    assert files_in(cache.store.root) == before


def test_a_kept_index_is_read_by_its_version(rig, clean, tmp_path):
    source = write_files(tmp_path / "shards", SHARDS)
    expected = read_all(rig.configure().dataset(source=source))
    (path,) = (tmp_path / "data/indexes").iterdir()
    for stored in (b"damaged", released := rig.access.index().to_bytes()):
        path.write_bytes(stored)
        assert read_all(rig.configure().dataset(source=source)) == expected
    assert check_version(path, "") == 2  # the first release's may hold wrong labels
    path.write_bytes(released)
    with contextlib.closing(zipfile.ZipFile(path, "a")) as archive:
        archive.writestr("about.json", '{"version": 99}')
    with pytest.raises(DataError, match=f"{path} has format version 99"):
        len(rig.configure().dataset(source=source))
    assert "upgrade" in clean("--delete")[1] and path.exists()


def test_a_pack_of_a_later_version_is_refused_and_kept(command, tmp_path):
    later = {RECORD: b'{"version": 99}', "shard-000000.tar.01234567.partial": b"theirs"}
    shards = write_files(tmp_path / "shards", later)
    code, output = command("pack", write_files(tmp_path / "loose", FILES), shards)
    assert code == 1 and f"{RECORD} has format version 99" in output
    assert files_in(shards) == {shards / name: data for name, data in later.items()}
