"""Temporary folders: whose they are, and when they may go."""

import copy
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from pytest_s3throughput.runtime import scratch
from pytest_s3throughput.runtime.scratch import Scratch

from ..support.rig import write_files
from ..support.waiting import wait_until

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
    dead = abandon(tmp_path)
    linked = abandon(tmp_path / "elsewhere")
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
    dead = abandon(tmp_path / "a b")
    data = write_files(tmp_path / "data", {"a.jpg": b"mine"})
    (dead / "mount").mkdir()
    sweep = "import sys, pytest_s3throughput.runtime.scratch as s; print(s.sweep(sys.argv[1]))"
    bind = f"mount --bind {data} '{dead}/mount'"
    assert in_own_mounts(bind, sys.executable, "-c", sweep, dead.parent).stdout == "False\n"
    assert (data / "a.jpg").exists() and not (dead / "block").exists()
    assert scratch.sweep(dead.parent) and not dead.exists()


EMPLOYER = """
import os, sys, time
from pathlib import Path
from pytest_s3throughput.runtime.scratch import Janitor, Scratch, record_places

top = Path(sys.argv[1])
Scratch("cache", top / "elsewhere")
record_places([top / "elsewhere"], top / "records")
Scratch("run", top / "tmp")
home = Scratch("base", top / "tmp")
mount = home.path / "mount" if sys.argv[2] == "mount" else None
janitor = Janitor(home, mount, top / "records")
script = "trap '' TERM; sleep 100 & echo $!; wait"
if mount:
    script = f"mkdir {mount} && mount -t tmpfs none {mount} || exit; sleep 100 & echo $!; wait"
program = janitor.start(["sh", "-c", script], stdout=-1, start_new_session=bool(mount))
print(janitor.pid, program.pid, int(program.stdout.readline()), flush=True)
if sys.argv[2] == "close":
    janitor.stop(0.01)
    janitor.close()
else:
    os.kill(os.getpid(), 9)
"""


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["kill", "mount", "close"])
def test_a_janitor_leaves_no_program_mount_or_folder(tmp_path, ending):
    command = [sys.executable, "-c", EMPLOYER, tmp_path, ending]
    if ending == "mount":
        done = in_own_mounts("true", *command)
    else:
        done = subprocess.run(command, capture_output=True, text=True)
    pids = done.stdout.split()
    assert len(pids) == 3, done.stderr
    wait_until(lambda: all(map(has_ended, pids)), 60)
    left = [folder.name.split("-")[1] for folder in tmp_path.glob("*/*")]
    assert sorted(left) == (["cache", "record", "run"] if ending == "close" else [])
