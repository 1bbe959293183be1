"""A result that cannot be saved is one line and a failing exit code, and leaves no broken file."""

import sys

import pytest

from ..runtime.test_scratch import in_own_mounts

pytestmark = pytest.mark.slow
TEST = """
import pytest

@pytest.mark.throughput(rounds=1)
def test_it(throughput_meter):
    throughput_meter.run([[0]] * 4)
"""
# The disk vanishes with its namespace, so what is left on it is printed from inside.
THEN_LIST = '"$@"; code=$?; find full -type f -printf "left: %p %s\\n"; exit $code'


@pytest.mark.parametrize(
    ("flags", "free_pages", "unwritten"),
    [
        (["--benchmark-autosave"], 0, ["full/saved"]),
        (["--benchmark-save=base", "--no-summary"], 1, ["full/saved"]),
        (
            ["--benchmark-json=full/earlier.json", "--throughput-json=full/ours.json"],
            0,
            ["full/earlier.json", "full/ours.json"],
        ),
    ],
    ids=["empty", "partial", "json"],
)
def test_saving(pytester, flags, free_pages, unwritten):
    pytester.makepyfile(test_it=TEST)
    pytester.mkdir("full")
    ended = in_own_mounts(
        f"mount -t tmpfs -o nr_blocks={1 + free_pages} x full && echo '{{}}' > full/earlier.json",
        *("sh", "-c", THEN_LIST, "-"),
        *(sys.executable, "-m", "pytest", "--benchmark-storage=full/saved", *flags),
    )
    output = (ended.stdout + ended.stderr).replace(f"{pytester.path}/", "")
    lines = output.splitlines()
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR, output
    assert "1 passed" in output
    assert "Traceback" not in output
    assert [line for line in lines if line.startswith("ERROR")] == [
        f"ERROR: cannot write {name}: No space left on device" for name in unwritten
    ]
    assert [line for line in lines if line.startswith("left:")] == ["left: full/earlier.json 3"]
