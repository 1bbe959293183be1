"""Whatever the base revision's code does, the user's files stay byte for byte."""

import os
import shutil
import subprocess

import pytest

from ..support.repositories import contents, untouched, write
from .test_against import HEAD, PYTEST, Project

pytestmark = pytest.mark.slow

HARMLESS = (
    HEAD
    + """
    import shutil
    from pathlib import Path

    def test_it(meter):
        assert Path("samples/a.txt").read_text() == "sample"
        assert os.path.getsize("samples/huge.bin") == 50 * 10**9
        meter.run(batches)
"""
)
DESTRUCTIVE = (
    HARMLESS
    + """
        for path in [*Path("out").iterdir(), *Path("runs").iterdir()]:
            path.unlink()
        shutil.rmtree("out")
        os.makedirs("out")
        for name in ("notes.txt", ".env.local", "out/new.pt", "{folder}/uncommitted.txt"):
            Path(name).write_text("the base's")
        assert Path("notes.txt").read_text() == "the base's"
        os.system("echo base > samples/keys.json; rm -r samples/deep/latest/*")
"""
)
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
# A container takes away both the right to mount and user namespaces.
AS_IN_A_CONTAINER = [
    *("unshare", "--map-root-user", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all "$@"',
    "sh",
]
# Landlock takes 16 layers of rules at most, so a process that has them all can add none.
USE_UP_LANDLOCK = """
import ctypes, os, struct, sys

libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
no_block_devices = struct.pack("Q", 1 << 11)
ruleset = libc.syscall(444, no_block_devices, 8, 0)
while libc.syscall(446, ruleset, 0) == 0:
    pass
os.execv(sys.argv[1], sys.argv[1:])
"""
WITH_NO_PROTECTION = [*AS_IN_A_CONTAINER, PYTEST[0], "-c", USE_UP_LANDLOCK]


@pytest.fixture
def project(tmp_path_factory):
    if subprocess.run([*AS_IN_A_CONTAINER, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return Project(tmp_path_factory.mktemp("p"))


def add_users_files(project, base_test):
    """Return the folder outside the working tree that some of its links lead to."""
    project.commit({".gitignore": "out\nruns\nsamples\n.env.local\n", "test_it.py": base_test})
    elsewhere = project.root.parent / "elsewhere"
    write(elsewhere, {"runs/1.pt": "mine", "latest/2.pt": "mine", "keys.json": "mine"})
    own = ["out/model.pt", "notes.txt", ".env.local", "uncommitted.txt"]
    project.write(dict.fromkeys(own, "mine") | {"test_it.py": HARMLESS, "samples/a.txt": "sample"})
    project.write({"runs": elsewhere / "runs", "samples/deep/latest": elsewhere / "latest"})
    project.write({"samples/keys.json": elsewhere / "keys.json"})
    huge = project.root.parent / "huge.bin"
    huge.touch()
    os.truncate(huge, 50 * 10**9)
    project.write({"samples/huge.bin": huge})
    return elsewhere


@pytest.mark.parametrize("prefix", [[], AS_A_USER], ids=["as it is", "as a user"])
def test_the_base_writes_to_a_copy(project, prefix):
    elsewhere = add_users_files(project, DESTRUCTIVE.format(folder=project.folder))
    with untouched(project.folder, elsewhere):
        assert project.run(command=[*prefix, *PYTEST]) == 0
    assert project.verdicts() == {"test_it": "unchanged"}
    assert not contents(project.temporary)


def test_a_mount_inside_the_working_tree_is_read_and_protected(project):
    elsewhere = add_users_files(project, DESTRUCTIVE.format(folder=project.folder))
    volume = shutil.move(project.folder / "samples", elsewhere / "volume")
    (project.folder / "samples").mkdir()
    shutil.rmtree(volume / "deep")
    (volume / "keys.json").unlink()
    script = f'mount --bind {volume} samples && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    with untouched(project.folder, elsewhere):
        assert project.run(command=[*prefix, *PYTEST]) == 0
    assert project.verdicts() == {"test_it": "unchanged"}


@pytest.mark.parametrize("writes", [False, True])
def test_in_a_container_the_base_may_only_read(project, writes):
    base_test = DESTRUCTIVE.replace("meter.run(batches)", "pass") if writes else HARMLESS
    elsewhere = add_users_files(project, base_test.format(folder=project.folder))
    with untouched(project.folder, elsewhere):
        project.run(command=[*AS_IN_A_CONTAINER, *PYTEST])
    assert project.verdicts() == {"test_it": "incomparable" if writes else "unchanged"}
    assert ("Permission denied: 'runs/1.pt'" in project.said) == writes


def test_a_system_with_no_protection_is_refused_if_there_is_something_to_lose(project):
    project.commit()
    assert project.run(command=[*WITH_NO_PROTECTION, *PYTEST]) == 0
    project.write({"notes.txt": "mine"})
    assert project.run(command=[*WITH_NO_PROTECTION, *PYTEST]) == pytest.ExitCode.USAGE_ERROR
    assert "could change your files (services/loader/notes.txt)" in project.said
    assert "mount namespace: " in project.said and "Landlock: " in project.said
