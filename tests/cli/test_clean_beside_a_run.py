"""`clean --delete` leaves alone what a live run is using."""

import subprocess
import sys

import pytest

from pytest_s3throughput.backends.aws import BucketStore

from ..results.test_stored_formats import FIXTURES
from ..support.rig import read_all, tar_bytes, write_files
from .test_cli import FILES

RUN = """
import sys, time
from pathlib import Path
from tests.support.rig import CaseSpec, DatasetSpec, make_resources

make_resources(Path(sys.argv[1])).stager.stage(CaseSpec(dataset=DatasetSpec(4, 2000)))
print(flush=True)
time.sleep(120)
"""


@pytest.fixture
def clean(command, tmp_path):
    def clean(*arguments):
        code, output = command("clean", f"--s3-data-dir={tmp_path}/data", *arguments)
        assert code == 0, output
        return output

    return clean


def in_bucket(minio):
    return f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}"


def leases_in(minio):
    return [key for key in minio.stored() if "/in-use/" in key]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_dataset_is_kept_until_its_last_run_has_ended(rig, clean, minio, place):
    settings = {"bucket": minio.bucket, "endpoint_url": minio.url} if place == "bucket" else {}
    flags = in_bucket(minio) if place == "bucket" else ()
    rig.configure(**settings).dataset(samples=4, client="boto3")
    builder = rig.resources
    assert "is in use" in clean("--delete", *flags)
    dataset = rig.configure(**settings).dataset(samples=4, client="boto3")
    builder.close()
    for output in (clean(*flags), clean("--delete", *flags)):
        assert "is in use" in output
        assert "0 datasets" in output
    assert len(read_all(dataset)) == 4
    rig.resources.close()
    assert "deleted 1 dataset" in clean("--delete", *flags)


def test_a_run_outlives_the_kept_index_of_its_source(rig, clean, tmp_path):
    source = write_files(tmp_path / "source", {"a.tar": tar_bytes(FILES)})
    dataset = rig.configure().dataset(source=source, client="boto3")
    expected = read_all(dataset)
    assert "deleted 1 index file" in clean("--delete")
    assert read_all(dataset) == expected


@pytest.mark.slow
def test_a_killed_run_holds_nothing_on_the_disk(clean, tmp_path, request):
    line = [sys.executable, "-c", RUN, tmp_path / "data"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, cwd=request.config.rootpath) as process:
        try:
            assert process.stdout.readline()
            assert "is in use by a live run" in clean("--delete")
        finally:
            process.kill()
    assert "deleted 1 dataset" in clean("--delete")


def test_a_lease_is_renewed_by_each_test_and_expires_without_one(rig, clean, minio):
    rig.on(minio).dataset(samples=4)
    (lease,) = leases_in(minio)
    expired = {lease: (FIXTURES / "lease-v1.json").read_bytes()}
    minio.put(expired)
    rig.dataset(samples=4)
    assert f"delete s3://{minio.bucket}/{lease}" in clean("--delete", *in_bucket(minio))
    minio.put(expired)
    assert "deleted 1 dataset" in clean("--delete", *in_bucket(minio))
    assert not minio.stored()


def test_a_run_that_starts_as_clean_begins_to_delete_keeps_its_dataset(
    rig, clean, minio, monkeypatch
):
    uri = rig.on(minio).dataset(samples=4).uri
    rig.resources.close()
    delete = BucketStore.delete

    def start_a_run_and_delete(store, names):
        monkeypatch.setattr(BucketStore, "delete", delete)
        rig.on(minio).dataset(samples=4, client="boto3")
        delete(store, names)

    monkeypatch.setattr(BucketStore, "delete", start_a_run_and_delete)
    assert "is in use" in clean("--delete", *in_bucket(minio))
    assert len(read_all(rig.last)) == 4
    assert rig.on(minio).dataset(samples=4).uri == uri
