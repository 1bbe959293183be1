import gzip
import os
import random
import re
import subprocess
import sys

import boto3
import psutil
import pyarrow.feather
import pyarrow.parquet
import pytest

from pytest_s3throughput.cli import main
from pytest_s3throughput.datasets import pack
from pytest_s3throughput.runtime.disk import Disk

from ..support.rig import image_bytes, read_all, tar_bytes, write_files

FILES = {f"{kind}/{n}.jpg": image_bytes(n) for kind in ("cat", "dog") for n in range(10)}


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_pack_resumes_after_an_interruption(rig, command, tmp_path, monkeypatch, format):
    source = write_files(tmp_path / "loose", FILES)
    shards = tmp_path / "shards"
    arguments = "pack", source, shards, "--shard-size=4kb", f"--format={format}"
    write_shard = pack.write_shard

    def interrupted(plan, number, store):
        if number >= 2:
            raise KeyboardInterrupt
        return write_shard(plan, number, store)

    with monkeypatch.context() as patch:
        patch.setattr(pack, "write_shard", interrupted)
        assert command(*arguments)[0] == 130
    code, output = command(*arguments)
    assert code == 0 and "packed 20 samples" in output and "(2 were already there)" in output
    assert read_all(rig.dataset(source=shards)) == read_all(rig.dataset(source=source))


def write_one_shard(path, blobs):
    """Write the blobs in the format that the file's name says."""
    path.parent.mkdir()
    keys = [f"{number:03d}" for number in range(len(blobs))]
    table = pyarrow.table({"key": keys, "image": blobs})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path, chunksize=4)
    else:
        content = tar_bytes({f"{key}.bin": blob for key, blob in zip(keys, blobs, strict=True)})
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz", "all.parquet", "all.arrow"])
def test_packing_a_large_shard_into_many_does_not_read_it_again_for_each(
    rig, command, tmp_path, name
):
    chance = random.Random(0)
    blobs = [chance.randbytes(200_000) for _ in range(100)]
    write_one_shard(tmp_path / "one" / name, blobs)
    before = psutil.Process().io_counters().read_chars
    code, output = command("pack", tmp_path / "one", tmp_path / "many", "--shard-size=400KB")
    assert code == 0 and "50 shards" in output
    assert psutil.Process().io_counters().read_chars - before < 6 * 20_000_000
    assert read_all(rig.dataset(source=tmp_path / "many")) == read_all(
        rig.dataset(source=tmp_path / "one")
    )


def test_a_shard_that_is_larger_than_the_temporary_folder_is_packed_too(
    command, tmp_path, monkeypatch
):
    write_one_shard(tmp_path / "one/all.tar.gz", [bytes([n]) * 200_000 for n in range(100)])
    purposes = set()
    scratch = Disk.scratch
    monkeypatch.setattr(Disk, "free", lambda disk: 10**7 if disk.setting == "TMPDIR" else None)
    monkeypatch.setattr(Disk, "scratch", lambda disk, use: purposes.add(use) or scratch(disk, use))
    code, output = command("pack", tmp_path / "one", tmp_path / "many", "--shard-size=1MB")
    assert code == 0 and "20 shards" in output
    assert "shard" in purposes and "samples" not in purposes


def test_pack_overwrites_nothing(command, tmp_path):
    source = write_files(tmp_path / "loose", FILES)
    write_files(tmp_path, {"used/shard-000000.tar": b"mine"})
    assert "is not empty" in command("pack", source, tmp_path / "used")[1]
    assert "inside the source" in command("pack", source, source / "shards")[1]
    assert command("pack", source, tmp_path / "new")[0] == 0
    assert "other settings" in command("pack", source, tmp_path / "new", "--shard-size=2KB")[1]
    assert (tmp_path / "used/shard-000000.tar").read_bytes() == b"mine"


def test_pack_from_prefix_to_prefix(rig, command, minio):
    minio.put({f"loose/{name}": data for name, data in FILES.items()})
    loose, shards = (f"s3://{minio.bucket}/{name}" for name in ("loose", "shards"))
    code, output = command("pack", loose, shards, f"--s3-endpoint-url={minio.url}")
    assert code == 0 and "uploading" in output
    rig.configure(endpoint_url=minio.url)
    assert read_all(rig.dataset(source=shards)) == read_all(rig.dataset(source=loose))


def test_clean_deletes_only_what_we_made(rig, command, minio):
    dataset = rig.on(minio).dataset()
    rig.resources.close()
    lookalike = f"s3throughput/{'a' * 20}/{'b' * 8}/data/000/00000000.jpg"
    foreign = ["mine.jpg", "s3throughput/notes.txt", lookalike, f"{dataset.prefix}mine.jpg"]
    minio.put(dict.fromkeys(foreign, b"mine"))

    def uploads():  # MinIO also lists those of other buckets
        listed = minio.s3.list_multipart_uploads(Bucket=minio.bucket).get("Uploads", ())
        return {(upload["Key"], upload["UploadId"]) for upload in listed}

    others = uploads()
    for key in ("mine.tar", f"{dataset.prefix}shard-000000.tar"):
        minio.s3.create_multipart_upload(Bucket=minio.bucket, Key=key)
    arguments = "clean", f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}"
    before = minio.stored()
    listing = command(*arguments)[1]
    assert "50 objects" in listing and "1 abandoned multipart upload, keeping 1 object" in listing
    for sparing in ("--older-than=1h", "--unfinished"):
        assert "deleted 0 datasets" in command(*arguments, "--delete", sparing)[1]
    assert minio.stored() == before
    assert "deleted 1 dataset" in command(*arguments, "--delete")[1]
    assert sorted(minio.stored()) == sorted(foreign)
    assert [key for key, _ in uploads() - others] == ["mine.tar"]


def test_clean_on_the_local_disk(rig, command):
    rig.configure().dataset()
    rig.resources.close()
    folder = rig.resources.settings.data_dir
    assert "deleted 1 dataset" in command("clean", "--delete", f"--s3-data-dir={folder}")[1]
    assert not os.listdir(folder / "datasets")


def test_serve(tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "pytest_s3throughput.cli",
        "serve",
        write_files(tmp_path, FILES),
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            s3 = boto3.client(
                "s3", endpoint_url=re.search(r"http://\S+", server.stdout.readline())[0]
            )
            assert (
                s3.get_object(Bucket="data", Key="cat/1.jpg")["Body"].read() == FILES["cat/1.jpg"]
            )
        finally:
            server.terminate()
        assert "served 1 request (1 GET)" in server.stdout.read()
    assert server.returncode == 0


@pytest.mark.slow
def test_the_test_that_tune_prints_passes(command, run, tmp_path):
    source = write_files(tmp_path, FILES)
    code, output = command("tune", source, "--rate=1", "--batch-size=2", "--s3-latency=none")
    assert code == 0 and "target: s3torchconnector, workers=1, concurrency=1," in output
    run(output[output.index("import pytest") :]).assert_outcomes(passed=1)


@pytest.mark.slow
def test_tune_takes_no_lower_bound_for_a_miss_and_names_its_own_flag(command, tmp_path):
    source = write_files(tmp_path, {f"{n}.jpg": b"no image" * 200 for n in range(4)})
    flags = "--rate=1e9", "--s3-latency=none", "--budget=1ms", "--s3-workers=1"
    code, output = command("tune", source, *flags)
    assert code and "pass --no-decode" in output and "decode=False" not in output
    code, output = command("tune", source, *flags, "--no-decode")
    assert code == 1 and "only a lower bound" in output and "was not reached" not in output


def test_the_help_names_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert {"run", "pack", "clean", "serve", "report", "tune", "probe"} <= set(
        capsys.readouterr().out.split()
    )
