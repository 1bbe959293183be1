"""CPU time is conserved: it counts once, however and whenever its process ends."""

import os
import subprocess
import sys
import time

import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter
from pytest_s3throughput.meter.monitor import Monitor

from ..support import team

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the times of ended children")

BURN = """
import os, sys, time

def burn(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass
"""
WORKER = f"""{BURN}
import pathlib, subprocess
burn(0.2)
subprocess.run([sys.executable, "-Sc", {BURN + "burn(0.2)"!r}])
pathlib.Path(report).write_text(str(sum(os.times()[:4])))
"""
PARENT_OF_A_WORKER = f"""{BURN}
if os.fork():
    sys.stdin.readline()
else:
    burn(0.5)
    print(flush=True)
    os.read(int(sys.argv[1]), 1)
"""
STARTS_A_WORKER = f"""
import multiprocessing, sys, time
from pytest_s3throughput.meter.monitor import Monitor

method, is_seen_alive, report = sys.argv[1:]
context = multiprocessing.get_context(method)
first = context.Process(target=int)  # This starts the fork server and the resource tracker.
first.start()
first.join()
monitor = Monitor()
own = time.process_time()  # The monitor also reads this as its reading begins.
before = monitor.cpu_seconds() - own
worker = context.Process(target=exec, args=({WORKER!r}, dict(report=report)))
worker.start()
while is_seen_alive == "True" and worker.is_alive():
    monitor.cpu_seconds()
    time.sleep(0.02)
worker.join()
own = time.process_time()
print(monitor.cpu_seconds() - own - before)
"""
TICKS = 0.08
"""The kernel rounds each of a process's four times down to 10 ms."""


@pytest.fixture
def parent_of_a_worker():
    """Return a process whose child has used 0.5 s. The child outlives it, until the test ends."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-Sc", PARENT_OF_A_WORKER, str(read_end)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[read_end]
    ) as parent:
        parent.stdout.readline()
        yield parent
    os.close(read_end)
    os.close(write_end)


def end(process):
    process.stdin.close()
    process.wait()


def descendants_seconds(monitor):
    own = time.process_time()  # The monitor also reads this as its reading begins.
    return monitor.cpu_seconds() - own


@pytest.mark.parametrize("is_seen_alive", [True, False])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_and_their_subprocesses_count_once(tmp_path, method, is_seen_alive):
    """This runs in a process of its own, since later tests would inherit its fork server."""
    report = tmp_path / "seconds"
    command = [sys.executable, "-c", STARTS_A_WORKER, method, str(is_seen_alive), report]
    counted = float(subprocess.check_output(command))
    reported = float(report.read_text())
    # The worker still has to exit after its report, which takes less than counting it twice.
    assert reported - TICKS < counted < reported + 0.3


def test_a_server_and_its_workers_do_not_count_even_when_they_end():
    code = f"report = {os.devnull!r}\n{WORKER}\nprint(flush=True)\nsys.stdin.read()"
    command = [sys.executable, "-Sc", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        monitor = Monitor(servers=lambda: [server.pid])
        before = descendants_seconds(monitor)
        server.stdout.readline()
        assert descendants_seconds(monitor) - before == pytest.approx(0, abs=TICKS)
    assert descendants_seconds(monitor) - before == pytest.approx(0, abs=TICKS)


def test_a_process_that_leaves_takes_nothing_from_the_loaders_time(parent_of_a_worker):
    def batches():
        end(parent_of_a_worker)
        for number in range(60):
            team.burn(0.01)
            yield [number]

    result = Meter().run(batches)
    assert result.worker_cpu_seconds_per_sample == pytest.approx(0.01, rel=0.4)


def test_a_slow_reading_gives_the_cpu_time_of_the_moment_that_it_began():
    def no_servers():
        team.burn(0.2)  # A loader that holds the GIL computes on between a reading's system calls.
        return []

    before = Monitor().cpu_seconds()
    assert Monitor(servers=no_servers).cpu_seconds() - before < 0.15


def test_a_process_that_turns_out_to_be_a_server_takes_nothing_back(parent_of_a_worker):
    servers = []
    monitor = Monitor(servers=lambda: servers)
    before = monitor.cpu_seconds()
    servers.append(parent_of_a_worker.pid)
    team.burn(0.2)
    assert monitor.cpu_seconds() - before == pytest.approx(0.2, abs=TICKS)


def test_workers_that_end_with_the_epoch_keep_their_time():
    def slow_batch(samples):
        team.burn(0.02)
        return samples

    loader = DataLoader(
        range(20), num_workers=1, collate_fn=slow_batch, multiprocessing_context="fork"
    )
    monitor = Monitor()
    before = descendants_seconds(monitor)
    for _ in loader:
        monitor.cpu_seconds()
    assert 0.4 - TICKS < descendants_seconds(monitor) - before < 0.8
