"""Nothing hangs, and nothing is left behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pytest_s3throughput.meter.monitor import Activity, Monitor
from pytest_s3throughput.results.errors import PipelineError

from ..support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_each_new_phase_inside_a_loop_is_a_sign_of_life():
    monitor = Monitor(timeout=1.0)
    monitor.begin(loop := Activity("a loop", lambda: None))
    try:
        for _ in range(6):
            monitor.begin(phase := Activity("a phase of a checkpoint", lambda: None))
            try:
                time.sleep(0.4)
            finally:
                monitor.end(phase)
        assert not monitor.watchdog.report
    finally:
        monitor.end(loop)


def test_a_stall_prints_our_workers_stacks(rig):
    def stuck_in_decoding(data):
        time.sleep(600)

    with pytest.raises(
        PipelineError, match=r"(?s)no batch for 6 s.*Worker \(pid.*stuck_in_decoding"
    ):
        rig.meter(timeout=6).run(rig.dataset(workers=2).loader(4, decode=stuck_in_decoding))
    assert not multiprocessing.active_children()


def test_our_killed_worker_is_named(rig):
    loader = rig.dataset(workers=2).loader(4, decode=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(
        PipelineError, match=r"worker \(pid \d+\) was killed by SIGKILL.*out-of-memory"
    ):
        rig.meter().run(loader)


def test_the_tests_after_a_users_stalled_or_killed_loader_still_run(run):
    outcome = run(
        """
        import multiprocessing, os
        from torch.utils.data import DataLoader

        pytestmark = pytest.mark.throughput(timeout=2)

        def loader(collate):
            forked = {"num_workers": 2, "multiprocessing_context": "fork"}
            return DataLoader(range(64), 4, collate_fn=collate, **forked)

        def waits_for_ever(batch):
            time.sleep(600)

        def test_stalled(throughput_meter):
            for batch in throughput_meter.watch(loader(waits_for_ever)):
                pass

        def test_killed(throughput_meter):
            throughput_meter.run(loader(lambda batch: os.kill(os.getpid(), 9)))

        def test_stalled_step(throughput_meter):
            for batch in throughput_meter.watch(loader(list)):
                waits_for_ever(batch)

        def test_afterwards(throughput_meter):
            assert not multiprocessing.active_children()
            assert throughput_meter.run(loader(list)).samples == 64
        """
    )
    outcome.assert_outcomes(failed=3, passed=1)
    outcome.stdout.fnmatch_lines(
        [
            "*no batch for 2 s*",
            "Worker (pid *",
            "*in waits_for_ever",
            "*worker (pid *) was killed by SIGKILL*",
        ]
    )


def test_a_full_dev_shm_is_named(pytester):
    small = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m shm /dev/shm && exec "$@"',
        "-",
    ]
    if sys.platform != "linux" or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.s3_workers(1)
        @pytest.mark.s3_dataset(samples=128, sample_size="2KB")
        @pytest.mark.throughput(timeout=20)
        def test_it(s3_dataset, throughput_meter):
            throughput_meter.run(s3_dataset.loader(concurrency=16))
        """
    )
    outcome = pytester.run(*small, sys.executable, "-m", "pytest", timeout=120)
    outcome.stdout.fnmatch_lines(["*/dev/shm is too small*of 8.39 MB*--shm-size*"])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_or_mount_outlives_pytest(pytester, mount_s3, name):
    pytester.makepyfile(
        """
        import pathlib, time, pytest

        @pytest.mark.s3_clients("mountpoint")
        @pytest.mark.s3_workers(2)
        @pytest.mark.s3_dataset(samples=64, sample_size="2KB")
        @pytest.mark.throughput
        def test_it(s3_dataset, throughput_meter):
            for batch in throughput_meter.watch(s3_dataset.loader(2)):
                pathlib.Path("running").touch()
                time.sleep(60)
        """
    )
    mounts = psutil.disk_partitions(all=True)
    with psutil.Popen(
        [sys.executable, "-m", "pytest"],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until((pytester.path / "running").exists)
        children = process.children(recursive=True)
        assert len(children) >= 6  # simulator, guard, daemon, fork server and two workers
        process.send_signal(signal.Signals[name])

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, children)), 20)
    assert psutil.disk_partitions(all=True) == mounts


STARTS_THREADS_AMID_GARBAGE = """
import gc, threading, time
from pytest_s3throughput import Meter

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.001)  # This lets go of the GIL, in whichever thread collects it.

def nested(depth):
    if depth:
        return nested(depth - 1)
    Garbage()
    time.sleep(0.002)
    threading.Thread(target=int).start()

def batches():
    for _ in range(800):
        nested(5)
        yield [0]

gc.set_threshold(1)
print(Meter(profile=True).run(batches).samples)
"""


def test_sampling_stacks_never_deadlocks_with_a_starting_thread():
    command = [sys.executable, "-c", STARTS_THREADS_AMID_GARBAGE]
    assert subprocess.check_output(command, timeout=120) == b"800\n"


RETURNS_AMID_GARBAGE = """
import gc, time
from torch.utils.data import DataLoader
from pytest_s3throughput import Meter

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.005)  # Meanwhile the thread whose stack is being read returns.

def nested(depth):
    if depth:
        return nested(depth - 1)
    Garbage()
    time.sleep(0.004)

def collate(numbers):
    gc.set_threshold(400)
    nested(800)
    time.sleep(0.006)
    return numbers

loader = DataLoader(range(60), num_workers=1, collate_fn=collate, multiprocessing_context="fork")
print(Meter(profile=True).run(loader).hotspots[0].kind)
"""


def test_sampling_stacks_never_crashes_a_worker_that_returns_meanwhile():
    command = [sys.executable, "-c", RETURNS_AMID_GARBAGE]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0 and ran.stdout.strip(), ran.stderr
