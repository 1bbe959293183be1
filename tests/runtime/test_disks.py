"""Full, read-only and awkward folders. Each either works, or is named with its flag."""

import os
import re
import sys
from pathlib import Path

import pytest

from ..support.rig import tar_bytes, write_files
from .test_scratch import in_own_mounts

pytestmark = pytest.mark.slow
# One process tries every case, since importing torch costs more than all of them.
CASES = """
import contextlib, os, subprocess, sys, tempfile
from pathlib import Path
from pytest_s3throughput.results.errors import StoreError
from pytest_s3throughput.settings import SessionSettings
from pytest_s3throughput.datasets import layout
from tests.support.rig import Rig, read_all

layout.usable_cores = lambda: 2
root, url, bucket = Path(sys.argv[1]), *sys.argv[2:]

def attempt(name, asked={}, tmpdir=None, **settings):
    tempfile.tempdir = tmpdir and str(root / tmpdir)
    with contextlib.ExitStack() as stack:
        rig = Rig(None, stack, SessionSettings(data_dir=root / "data")).configure(**settings)
        try:
            print(f"{name}: {len(read_all(rig.dataset(**{'client': 'boto3'} | asked)))} samples")
        except StoreError as error:
            print(f"{name}: {error}")

if __name__ == "__main__":
    large, cached = {"sample_size": 20_000}, {"client": "boto3+cache", "sample_size": 20_000}
    attempt("long TMPDIR", {"workers": 1})
    subprocess.run(["mount", "--bind", "-o", "ro", root / "data", root / "frozen"], check=True)
    attempt("read-only, built", data_dir=root / "frozen")
    attempt("read-only, not built", {"seed": 1}, data_dir=root / "frozen")
    attempt("read-only home", data_dir=root / "home/.cache")
    attempt("read-only home, source", {"source": root / "shards"}, data_dir=root / "home/.cache")
    attempt("read-only cache", cached, cache_dir=str(root / "home/caches"))
    attempt("full cache", cached, cache_dir=str(root / "small"))
    attempt("full data", large, data_dir=root / "small")
    attempt("filling data", {"samples": 200, "sample_size": 1000}, data_dir=root / "small")
    for format in ("tar", "parquet", "hdf5"):
        attempt(f"full TMPDIR, {format}", large | {"format": format}, "small")
    attempt("several at once", large | {"format": "hdf5", "shard_size": 220_000}, "small")
    attempt("filling TMPDIR", {"samples": 150, "sample_size": 1000, "format": "tar"}, "small")
    attempt("full TMPDIR, copy", {"source": f"s3://{bucket}"}, "small", endpoint_url=url)
    print("left:", [str(path) for path in (root / "small").rglob("*") if path.is_file()
                    and path.suffix != ".lock"])
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, minio_server):
    root = tmp_path_factory.mktemp("disks")
    minio = minio_server.with_bucket("disks")
    minio.put({"a.tar": tar_bytes({"a.bin": bytes(400_000)})})
    write_files(root, {"cases.py": CASES.encode(), "shards/a.tar": tar_bytes({"a.bin": b"a"})})
    for name in ("small", "home", "frozen", long := "x" * 150):
        (root / name).mkdir()
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    ended = in_own_mounts(
        f"mount -t tmpfs -o size=300k x {root}/small && mount -t tmpfs -o ro x {root}/home",
        *(sys.executable, root / "cases.py", root, minio.url, minio.bucket),
        env=os.environ | {"TMPDIR": str(root / long), "PYTHONPATH": path},
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    lines = ended.stdout.replace(f"{root}/", "").splitlines()
    return dict(line.split(": ", 1) for line in lines)


FULL = "cannot write in small: No space left on device.*"


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("long TMPDIR", "48 samples"),
        ("read-only, built", "48 samples"),
        ("read-only, not built", "cannot write in frozen: Read-only.*--s3-data-dir"),
        ("read-only home", "cannot write in home/.cache: Read-only.*--s3-data-dir"),
        ("read-only home, source", "1 samples"),
        ("read-only cache", "cannot write in home/caches: Read-only.*--s3-cache-dir"),
        ("full cache", f"{FULL}--s3-cache-size.*--s3-cache-dir"),
        ("full data", f"{FULL}960 KB.*--s3-data-dir"),
        ("filling data", f"{FULL}--s3-data-dir"),
        *((f"full TMPDIR, {what}", f"{FULL}TMPDIR") for what in ("tar", "parquet", "hdf5", "copy")),
        ("several at once", f"{FULL}for the shards in the making.*TMPDIR"),
        ("filling TMPDIR", "cannot write in small: No space left on device; .*TMPDIR"),
        ("left", r"\[\]"),
    ],
)
def test_it_works_or_names_the_folder_the_cause_and_the_flag(outcomes, case, expected):
    assert re.fullmatch(expected, outcomes[case])
