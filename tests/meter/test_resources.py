import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import time
from types import SimpleNamespace

import boto3
import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter
from pytest_s3throughput.meter import probes as resources
from pytest_s3throughput.meter.figures import contention_in
from pytest_s3throughput.meter.monitor import Instruments
from pytest_s3throughput.meter.probes import ContentionProbe, MemoryProbe, ProcessTree, Track
from pytest_s3throughput.meter.read_ahead import PrefetchObserver
from pytest_s3throughput.runtime import limits

from ..support import team
from ..support.rig import write_files


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": b"0::/pod/job\n",
            "sys/fs/cgroup/pod/job/cpu.max": b"max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": b"50000 100000\n",
            "sys/fs/cgroup/pod/job/memory.max": b"1000000\n",
            "sys/fs/cgroup/pod/memory.max": b"max\n",
        },
        {
            "proc/self/cgroup": b"4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": b"50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": b"100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": b"1000000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    root = write_files(tmp_path, files)
    assert (limits.cores(root), limits.memory(root)) == (0.5, 1_000_000)


@pytest.mark.parametrize(
    "groups", [b"", b"\n", b"none\n", b"1:cpu\n", b"0::/\xff\n", b"0::/\0\n", b"0::/odd\n"]
)
def test_odd_cgroups_set_no_limit(tmp_path, groups):
    unlimited = (limits.cores(tmp_path), limits.memory(tmp_path))
    write_files(tmp_path, {"proc/self/cgroup": groups, "sys/fs/cgroup/odd/cpu.max": b"50000 0\n"})
    assert (limits.cores(tmp_path), limits.memory(tmp_path)) == unlimited


@pytest.mark.parametrize("has_footprint", [True, False])
def test_on_macos_memory_includes_the_workers(rig, monkeypatch, has_footprint):
    asked = set()

    def proc_pid_rusage(pid, version, usage):
        asked.add(pid)
        fields = struct.pack("16x10Q", *[1] * 7, 10**12, 1, 1)
        ctypes.memmove(usage, fields, len(fields))
        return 0 if has_footprint else -1

    def refuse(process):
        raise psutil.AccessDenied(process.pid)

    library = SimpleNamespace(proc_pid_rusage=proc_pid_rusage)
    monkeypatch.setattr(resources, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(resources, "_system_library", lambda: library)
    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        result = rig.meter().run([[0]] * 8)
    assert worker.pid in asked
    if has_footprint:
        assert result.peak_memory == pytest.approx(len(asked) * 10**12, rel=0.01)
    else:
        assert psutil.Process().memory_info().rss / 2 < result.peak_memory < 10**12


FAMILY = """
import os, sys, time
shared = bytearray(os.urandom(1000) * 200_000)
while time.process_time() < 0.6: pass
if all(os.fork() for _ in range(3)): print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")
def test_descendants_count_shared_pages_once_and_servers_not_at_all():
    servers = []
    tree = ProcessTree(lambda: servers)
    memory = MemoryProbe(tree)

    def read():
        tree.read()
        memory.read_exactly(0)
        memory.read(0)
        return tree.pipeline_seconds, memory.size.latest

    cpu_before, memory_before = read()
    with subprocess.Popen(
        [sys.executable, "-c", FAMILY], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        cpu_after, memory_after = read()
        assert cpu_after - cpu_before >= 0.55
        assert memory_after - memory_before == pytest.approx(205e6, abs=30e6)
        servers.append(child.pid)
        tree.read()
        pids = {member.pid for member in tree.members}
        assert child.pid not in pids and os.getpid() in pids


POLLS = """
import sys, time
for _ in sys.stdin:
    until = time.process_time() + 0.001
    while time.process_time() < until: pass
    print(time.process_time(), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's clock of another process")
def test_a_worker_that_only_polls_is_not_charged_a_whole_tick_at_once():
    tree = ProcessTree(tuple)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", POLLS], **pipes) as child:
        for _ in range(12):
            os.write(child.stdin.fileno(), b"\n")
            used = float(child.stdout.readline())
            while psutil.Process(child.pid).status() != psutil.STATUS_SLEEPING:
                time.sleep(0.001)
            tree.read()
            assert tree._members[child.pid].counted.own_seconds == pytest.approx(used, abs=0.004)


@pytest.mark.slow
def test_memory_growth_and_the_time_series(rig):
    leak = []

    def step(batch):
        leak.append(b"x" * 4_000_000)
        time.sleep(0.08)

    result = rig.meter().run(rig.dataset().loader(1), step)
    assert 50e6 < result.memory_growth < 250e6 < result.peak_memory
    width = result.series[1]["time"] - result.series[0]["time"]
    for name in ("samples_per_second", "requests_per_second"):
        assert sum(point[name] for point in result.series) * width == pytest.approx(48, abs=3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")
@pytest.mark.parametrize("batches", [None, 42, 45])
@pytest.mark.slow
def test_a_workers_copies_of_inherited_pages_count_in_a_short_epoch(batches):
    table = np.ones((40, 5_000_000), np.uint8)

    def overwrite(number):
        table[number : number + 1] = 0
        time.sleep(0.02)
        return [number]

    how = {"num_workers": 1, "prefetch_factor": 16, "multiprocessing_context": "fork"}
    loader = DataLoader(range(60), None, collate_fn=overwrite, **how)
    assert Meter().run(loader, batches=batches).loader_memory > 190e6


def test_a_long_track_keeps_its_peaks():
    for peak in (1, 2, 3, 5000):
        track = Track()
        for when in range(20_000):
            track.add(when, 9 if when == peak else 1)
        assert len(track.times) <= 4096 and track.within(0, peak + 0.5)[-1] == 9


@pytest.mark.parametrize("built_in", [False, True])
def test_without_workers_the_steps_cpu_is_not_the_loaders(rig, built_in):
    dataset = rig.configure("20ms").dataset(client="boto3", samples=24)
    s3 = boto3.client("s3")

    def own():
        for key in dataset.keys:
            yield [s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()]

    def step(batch):
        until = time.thread_time() + 0.04
        while time.thread_time() < until:
            pass

    result = rig.meter().run(dataset.loader(1, decode=False) if built_in else own, step)
    assert result.worker_cpu_seconds_per_sample < 0.02
    assert result.bottleneck != "cpu" or result.cpu_taken_by_others > 0.1


@pytest.mark.parametrize(
    ("options", "declared", "ahead"),
    [
        ({}, None, 0),
        ({"num_workers": 1, "prefetch_factor": 3}, None, 3),
        ({"num_workers": 1}, 5, 5),
    ],
)
def test_a_map_style_loader_is_ahead_by_its_queue(options, declared, ahead):
    iterator = iter(DataLoader(range(8), **options))
    prefetch, _ = PrefetchObserver().observe(iterator, None, declared, 0.0)
    assert prefetch.batches_ahead == ahead
    list(iterator)


def test_an_iterable_may_be_any_number_of_batches_ahead():
    for loader in (DataLoader(team.Shards(2)), map(str, range(8))):
        prefetch, _ = PrefetchObserver().observe(iter(loader), None, None, 0.0)
        assert prefetch.batches_ahead is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("busy", "stolen", "in_quota", "others"),
    [(50, 0, 0, 0), (75, 0, 0, 0), (85, 0, 0, 0.4), (65, 20, 0, 0.4), (50, 0, 1, 0.5)],
)
def test_under_a_quota_only_load_that_leaves_us_less_counts(
    tmp_path, monkeypatch, busy, stolen, in_quota, others
):
    """The quota is two cores of eight. `busy` and `stolen` are per cent of each core."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    group = {"proc/self/cgroup": b"0::/job\n", "sys/fs/cgroup/job/cpu.max": b"200000 100000\n"}
    probe = ContentionProbe(ProcessTree(tuple), 2, write_files(tmp_path, group))
    for now in (1000, 2000):
        ticks = f"{busy * now} 0 0 {(100 - busy - stolen) * now} 0 0 0 {stolen * now} 0 0"
        files = {
            "proc/stat": "".join(f"cpu{n} {ticks}\n" for n in range(9)).encode(),
            "sys/fs/cgroup/job/cpu.stat": f"usage_usec {in_quota * now * 10**6}\n".encode(),
        }
        write_files(tmp_path, files)
        probe.seen.own.add(now, 0)
        probe.read(now)
    assert contention_in(probe.seen, 2, 1000, 2000)[1:] == (pytest.approx(others, abs=0.01), None)
    assert contention_in(probe.seen, 2, 1000, 1000.1) == (None, None, None)


BURN = """
import os, sys, time
if sys.argv[1] == "stranger" and os.fork():
    sys.exit()
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(flush=True)
sys.stdin.readline()
while time.process_time() < 0.35: pass
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_children_and_servers_are_ours_and_a_stranger_holds_them_up():
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        started = {
            role: stack.enter_context(
                subprocess.Popen([sys.executable, "-Sc", BURN, role], **pipes)
            )
            for role in ("child", "server", "stranger")
        }
        started["stranger"].wait()  # Its child is now none of our descendants.
        tree = ProcessTree(lambda: [started["server"].pid])
        times = [-1]
        instruments = Instruments(tree, lambda: None, lambda: times[-1], 1)
        instruments.close()  # The test takes the readings itself.
        for now in (0, 1):  # This makes shares equal to seconds, however long it takes.
            for process in started.values():
                process.stdout.readline()
            times.append(now)
            instruments.sampler.read_all()
            for process in started.values():
                process.stdin.write(b"\n")
    seen = instruments.readings().contention
    if not seen.waited.times:
        pytest.skip("this kernel keeps no scheduler statistics")
    own = seen.own.rate(0, 1)
    assert 0.5 < own < 0.9
    assert seen.taken.rate(0, 1) - own > 0.15
    assert seen.waited.rate(0, 1) > 0.1
