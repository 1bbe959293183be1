"""Temporary folders: whose they are, and when they may go."""

import copy
import os
import shutil
import subprocess
import sys

import pytest

from pytest_s3throughput.runtime import scratch
from pytest_s3throughput.runtime.scratch import Scratch

from ..support.rig import write_files

OWNER = """
import os, sys
from pytest_s3throughput.runtime.scratch import Scratch
path = Scratch("cache", sys.argv[1]).path
(path / "block").write_bytes(bytes(5000))
print(path, flush=True)
os.kill(os.getpid(), 9)
"""


def abandon(parent):
    """A folder whose owner was killed."""
    made = subprocess.run([sys.executable, "-c", OWNER, parent], capture_output=True, text=True)
    return parent / os.path.basename(made.stdout.strip())


def in_own_mounts(script, *command, **options):
    """Runs `command` after the shell's `script`, in a mount namespace of its own."""
    unshare = ["unshare", "--mount"]
    if (
        sys.platform != "linux"
        or subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    line = [*unshare, "sh", "-c", f'{script} && exec "$@"', "-", *map(str, command)]
    return subprocess.run(line, capture_output=True, text=True, timeout=120, **options)


def test_only_a_dead_owners_folder_is_swept(tmp_path):
    dead, linked = abandon(tmp_path), abandon(tmp_path / "elsewhere")
    write_files(tmp_path, {"s3throughput-cache-mine/notes": b"mine", "data/a.jpg": b"mine"})
    shutil.copytree(dead, tmp_path / "s3throughput-kept")
    (tmp_path / linked.name).symlink_to(linked)
    (dead / "link").symlink_to(tmp_path / "data")
    with Scratch("cache", tmp_path) as live:
        before = set(tmp_path.iterdir())
        assert scratch.abandoned(tmp_path) == [dead] and scratch.sweep(tmp_path)
        assert set(tmp_path.iterdir()) == before - {dead}
    assert not live.exists() and (tmp_path / "data/a.jpg").exists() and (linked / "block").exists()


def test_a_copy_of_the_object_does_not_own_the_folder(tmp_path):
    with (owner := Scratch("cache", tmp_path)) as path:
        copy.deepcopy(owner).remove()
        assert path.exists() and not scratch.abandoned(tmp_path)


def test_a_mount_is_never_entered(tmp_path):
    dead, data = abandon(tmp_path / "a b"), write_files(tmp_path / "data", {"a.jpg": b"mine"})
    (dead / "mount").mkdir()
    sweep = "import sys, pytest_s3throughput.runtime.scratch as s; print(s.sweep(sys.argv[1]))"
    bind = f"mount --bind {data} '{dead}/mount'"
    assert in_own_mounts(bind, sys.executable, "-c", sweep, dead.parent).stdout == "False\n"
    assert (data / "a.jpg").exists() and not (dead / "block").exists()
    assert scratch.sweep(dead.parent) and not dead.exists()
