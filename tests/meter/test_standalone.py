"""`Meter` in a plain script."""

import logging
import subprocess
import sys
import threading

import pytest

from pytest_s3throughput import Meter, ThroughputError

SCRIPT = """
import faulthandler, os, signal, sys

def state():
    with open("/proc/self/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt")).split()[1]
    return int(caught, 16) & (2**31 - 1), dict(os.environ)

before = state()
from pytest_s3throughput import Meter

meter = Meter()
for batch in meter.watch([[0] * 8] * 20):
    assert state() == before
meter.run([[0]] * 8, len)
assert not {"pytest", "boto3", "botocore", "torch", "numpy"} & sys.modules.keys()
for batch in Meter(timeout="1min").watch([[0]]):
    assert state() != before
assert state() == before
print(meter.results["1"])
held = meter.watch([[0]] * 3)
next(held)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_imports_nothing_heavy_and_leaves_signals_alone(tmp_path):
    done = subprocess.run(
        [sys.executable, "-Werror", "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("160 samples in ") and "samples/s" in done.stdout


@pytest.mark.slow
def test_a_snapshot_at_any_time_and_from_any_thread():
    meter, seen, done = Meter(), [], threading.Event()
    assert meter.snapshot().samples == 0 and "no batch" in str(meter.snapshot())

    def look():
        while not done.is_set():
            seen.append(meter.snapshot().samples)

    thread = threading.Thread(target=look)
    thread.start()
    meter.run([[0] * 2] * 70_000)
    done.set()
    thread.join()
    assert seen == sorted(seen) and any(0 < samples < 140_000 for samples in seen)
    assert meter.snapshot() == meter.result


def test_a_notebook_shows_names_as_text():
    page = Meter().run([[0]] * 8, name="<img src=x>", epochs=2)._repr_html_()
    assert "&lt;img src=x&gt;: 16 samples" in page and "epoch 2" in page and "<img" not in page


def test_rounds_that_cannot_be_run_are_refused():
    assert len(Meter().run([[0]], rounds=3).rounds) == 3
    with pytest.raises(ThroughputError, match="rounds= needs run"):
        Meter().watch([[0]], rounds=3)


def test_debug_logging_shows_the_run(caplog):
    with caplog.at_level(logging.DEBUG, "pytest_s3throughput"):
        Meter().run([[0]] * 8, name="train", epochs=2)
    assert "train, round 1, epoch 2: begins" in caplog.text and "samples=8" in caplog.text
