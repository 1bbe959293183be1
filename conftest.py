"""pytester, and the real parts that the tests run against."""

import contextlib
import os
import shutil
import sys
import textwrap
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

# It takes the standard finder's place, and pytester would take it away again after a test.
with contextlib.suppress(ImportError):
    import importlib_metadata  # noqa: F401

pytest_plugins = ["pytester"]
SUPPORT = Path(__file__).parent / "tests" / "support"
# Importing them would take more than half of each subprocess's start.
UNUSED_PLUGINS = [
    f"-pno:{name}" for name in ("cacheprovider", "hypothesispytest", "anyio", "huggingface_hub")
]


def pytest_ignore_collect(collection_path, config):
    """The study must run in a checkout that lacks the development extra."""
    is_study = config.getoption("markexpr") == "throughput"
    return True if is_study and collection_path.parent == SUPPORT.parent else None


def need(present, what):
    """CI installs every part, so there a missing one is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


@pytest.fixture(scope="session")
def program():
    return lambda name: need(shutil.which(name), f"{name} on PATH")


@pytest.fixture(scope="session")
def dcp():
    import torch

    need(torch.__version__ >= "2.4", "a newer torch")


@pytest.fixture(scope="session")
def photos():
    folder = Path("/usr/share/doc/opencv-doc/examples/data")
    need(folder.is_dir(), "Debian's opencv-doc, for its photographs")
    return sorted(folder.glob("*.jpg"))


@pytest.fixture(scope="session")
def minio_server(program, tmp_path_factory):
    from tests.support.minio import Minio

    with contextlib.closing(Minio(program("minio"), tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture
def minio(minio_server):
    """MinIO with a new, empty bucket."""
    return minio_server.with_bucket(f"bucket-{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="session")
def resources(tmp_path_factory):
    """Resources whose simulator adds no latency."""
    from tests.support.rig import make_resources

    with contextlib.closing(make_resources(tmp_path_factory.mktemp("data"))) as resources:
        yield resources


@pytest.fixture
def rig(resources, tmp_path, monkeypatch):
    """Makes datasets and meters as the fixtures do, without the cost of starting pytest."""
    from tests.support.rig import Rig

    # It asks for monkeypatch so that its changes to the environment are undone before that one's.
    with contextlib.ExitStack() as stack:
        stack.callback(resources.backends.end_test)
        yield Rig(resources, stack, replace(resources.settings, data_dir=tmp_path / "data"))


@pytest.fixture
def fuse(program):
    program("rclone")
    program("fusermount3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")


@pytest.fixture
def stand_in_mount_s3(fuse, tmp_path, monkeypatch):
    """Puts a mount-s3 on PATH that checks its arguments and mounts through rclone."""
    path = tmp_path / "bin" / "mount-s3"
    path.parent.mkdir()
    path.write_text(f"#!{sys.executable}\n" + (SUPPORT / "mount_s3.py").read_text())
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return path


@pytest.fixture
def real_mount_s3(fuse):
    return shutil.which("mount-s3") or pytest.skip("needs Mountpoint itself on PATH")


@pytest.fixture(params=["stand_in", "real"])
def mount_s3(request):
    return request.getfixturevalue(f"{request.param}_mount_s3")


@pytest.fixture
def run(pytester):
    """Writes a test module if one is given, and runs pytest in a process of its own."""

    def run(source=None, *arguments):
        if source:
            pytester.makepyfile(test_it="import time\nimport pytest\n" + textwrap.dedent(source))
        return pytester.runpytest_subprocess(*UNUSED_PLUGINS, *arguments, timeout=240)

    return run
