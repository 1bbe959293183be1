"""Hotspots of real workers. A thread's CPU time and a sleep's least length hold under any load."""

import contextlib
import queue
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import boto3
import psutil
import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter, Result, load_results
from pytest_s3throughput.findings.bottleneck import fix_for
from pytest_s3throughput.hooks.channel import Channel, Slot
from pytest_s3throughput.hooks.sources import SourceFiles
from pytest_s3throughput.loader import workers
from pytest_s3throughput.profiler import sampler
from pytest_s3throughput.profiler.hotspots import changes, tally
from pytest_s3throughput.profiler.kernel import Clocks, Threads, shares
from pytest_s3throughput.profiler.sampler import Frame, Row, Tick
from pytest_s3throughput.results.result import Hotspot, Line
from pytest_s3throughput.runtime.threads import current_stacks

from ..support import team
from ..support.waiting import wait_until


def profiled(loader, step=None, **options):
    return Meter(profile=True).run(loader, step, ordered=True, **options)


def named(result):
    return {hotspot.function: hotspot for hotspot in result.hotspots}


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
    ids=["none", "fork", "persistent", "forkserver", "spawn"],
)
@pytest.mark.slow
def test_the_slow_function_comes_first_in_any_kind_of_worker(how):
    workers.warm_up()  # or the fork server would lack our imports, and slow every later test
    interval = sys.getswitchinterval()
    result = profiled(DataLoader(team.Numbers(160, team.augment, team.tidy), 8, **how))
    first = result.hotspots[0]
    assert (first.function, first.file, first.kind) == (
        "burn",
        "tests/support/team.py",
        "computing",
    )
    assert first.seconds_per_sample == pytest.approx(0.004, rel=0.25)
    assert named(result)["tidy"].call == "time.sleep" and named(result)["tidy"].kind == "waiting"
    line = team.augment.__code__.co_firstlineno + 1
    assert any(f"augment (tests/support/team.py:{line})" in each.frames for each in result.stacks)
    assert len(result.rounds) == 1 and sys.getswitchinterval() == interval
    assert Result.from_dict(result.to_dict()) == result and "in burn (" in str(result)


@pytest.mark.parametrize(
    "work, kind",
    [
        (team.holds_the_gil, "computing"),
        (team.frees_the_gil, "computing"),
        (team.waits_with_the_gil, "waiting"),
    ],
)
def test_native_code_is_charged_to_its_caller(work, kind):
    first = profiled(DataLoader(team.Numbers(64, work, team.tidy), 8)).hotspots[0]
    assert (first.function, first.kind) == (work.__name__, kind)


def test_neither_the_step_nor_the_wait_for_it_is_charged():
    def prefetched():
        ready = queue.Queue(1)

        def fill():
            for number in range(40):
                team.nap(number)
                ready.put([number])
            ready.put(None)

        threading.Thread(target=fill).start()
        yield from iter(ready.get, None)

    def heartbeat():
        while not done:
            time.sleep(0.3)

    done = []
    threading.Thread(target=heartbeat).start()
    for loader in (prefetched, DataLoader(team.Numbers(40, team.nap), num_workers=2)):
        result = profiled(loader, lambda batch: time.sleep(0.015))
        assert result.hotspots[0].function == "nap"
        waits = [entry for entry in result.hotspots[1:] if entry.kind == "waiting" and entry.is_own]
        assert sum(entry.seconds_per_sample for entry in waits) < 0.002
    done.append(True)


def test_a_pool_of_threads_is_charged_and_the_wait_for_it_is_not():
    def loader():
        with ThreadPoolExecutor(4) as pool:
            for _ in range(40):
                yield list(pool.map(team.nap, range(4)))

    result = profiled(loader, count=4)
    assert result.hotspots[0].function == "nap" and result.hotspots[0].seconds_per_sample > 0.003
    assert result.bottleneck == "waiting" or result.cpu_taken_by_others > 0.1
    assert "in nap (tests/support/team.py:" in fix_for(result, "other waiting")


def test_threads_that_wait_for_the_gil_are_computing():
    def loader():
        with ThreadPoolExecutor(4) as pool:
            for _ in range(30):
                yield list(pool.map(team.augment, range(4)))

    first = profiled(loader, count=4).hotspots[0]
    assert (first.function, first.kind) == ("burn", "computing")
    assert first.seconds_per_sample == pytest.approx(0.004, rel=0.5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
@pytest.mark.slow
@pytest.mark.parametrize("threads", [4, 12])
def test_native_code_that_holds_the_gil_in_a_pool_is_charged_to_its_caller(threads):
    """A look that comes after the thread's next turn would give the time to `frees_the_gil`."""
    spent = defaultdict(list)

    def load(sample):
        time.sleep(0.002)
        for work in (team.holds_the_gil, team.frees_the_gil):
            began = time.thread_time()
            work(sample)
            spent[work.__name__].append(time.thread_time() - began)

    def loader():
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(16):
                yield list(pool.map(load, range(24)))

    # One profile has about 100 ticks, whose luck alone would often use up the tolerance.
    found = defaultdict(list)
    for _ in range(6):
        meter = Meter(profile=True)
        for _ in meter.watch(loader(), count=24, ordered=True):
            pass
        for function in spent:
            hotspot = named(meter.result)[function]
            assert hotspot.kind == "computing"
            computing = [line for line in hotspot.lines if line.kind == "computing"]
            found[function].append(sum(line.seconds_per_sample for line in computing))
    tolerance = 0.15 * sum(map(fmean, spent.values()))
    for function, seconds in spent.items():
        assert fmean(found[function]) == pytest.approx(fmean(seconds), abs=tolerance)


@contextlib.contextmanager
def two_busy_threads():
    done = threading.Event()

    def work():
        while not done.is_set():
            team.burn(0.001)

    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(work)
            pool.submit(work)
            yield
        finally:
            done.set()


def lookouts():
    return [thread for thread in threading.enumerate() if thread.name == "s3throughput-stacks"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_a_profile_leaves_no_thread_file_or_switch_interval_behind():
    process = psutil.Process()
    channel = Channel()
    interval = sys.getswitchinterval()
    files = process.num_fds()
    for number in range(1, 4):
        with two_busy_threads():
            sampler.begin(channel, number)
            wait_until(lambda: len(lookouts()) > 8, 20)
            sampler.end(channel)
        wait_until(lambda: not lookouts(), 20)
    assert process.num_fds() <= files
    assert sys.getswitchinterval() == interval


def test_a_look_keeps_none_of_the_loaders_locals_alive():
    class Batch:
        pass

    def work():
        batch = Batch()
        references.append(weakref.ref(batch))
        ready.set()
        done.wait()

    references = []
    ready = threading.Event()
    done = threading.Event()
    thread = threading.Thread(target=work)
    thread.start()
    ready.wait()
    stacks = current_stacks()
    done.set()
    thread.join()
    assert "work" in [place.code.co_name for place in stacks[thread.ident]]
    assert references[0]() is None


MOVES_ON_IN_AN_AUDIT_HOOK = """
import gc, sys, threading, time
from pytest_s3throughput.runtime.threads import current_stacks

def work():
    ready.set()
    go_on.acquire()
    return "moved on"

def audit(event, arguments):
    if event == "object.__getattr__" and go_on.locked() and thread.is_alive():
        print("collecting", gc.isenabled())
        go_on.release()
        thread.join()

ready = threading.Event()
go_on = threading.Lock()
go_on.acquire()
thread = threading.Thread(target=work)
thread.start()
ready.wait()
time.sleep(0.2)
sys.addaudithook(audit)
(place,) = [place for place in current_stacks()[thread.ident] if place.code is work.__code__]
print("line", place.line - work.__code__.co_firstlineno)
"""


def test_an_audit_hook_lets_no_thread_move_on_while_the_stacks_are_read():
    command = [sys.executable, "-c", MOVES_ON_IN_AN_AUDIT_HOOK]
    printed = subprocess.check_output(command, text=True, timeout=60)
    assert printed.splitlines() == ["collecting True", "line 2"]


def test_a_loop_that_cannot_be_repeated_is_profiled_as_it_runs():
    meter = Meter(profile=True)
    for _ in meter.watch([team.nap(number)] for number in range(60)):
        team.burn(0.005)
    assert meter.result.hotspots[0].function == "nap" and "burn" not in named(meter.result)
    assert any("profiled while it was measured" in text for text in meter.result.warnings)
    in_its_own_round = profiled(lambda: ([team.nap(0)] for _ in range(9)), count=1)
    assert not any("profiled while" in text for text in in_its_own_round.warnings)
    assert Meter().run(lambda: ([team.tidy(0)] for _ in range(9)), count=1).hotspots == []


def test_waiting_on_s3_is_told_from_other_waits(rig):
    """The waits must outweigh the loader's computing on a machine that is many times slower."""
    dataset = rig.configure(latency="100ms").dataset(samples=16)
    boto3.client("s3")  # Forked workers inherit the service's model, which is slow to load.
    loader = DataLoader(team.Objects(dataset), 4, shuffle=True, num_workers=2)
    first = rig.meter(profile=True).run(loader).hotspots[0]
    assert (first.function, first.kind) == ("__getitem__", "waiting on S3")
    assert first.call == "self.s3.get_object" and first.seconds_per_sample > 0.075
    own = rig.meter(profile=True).run(dataset.loader(4, num_workers=2)).hotspots[0]
    assert own.kind == "waiting on S3" and not own.is_own


def tallied(folder, functions, rows_of_ticks, seconds=0.01):
    """Tally ticks whose stacks are numbers of `functions`, which stand on lines 1, 2 and so on.

    Each function has a module of the same name.
    """
    frames = {
        number: Frame(name, str(folder / "m.py"), name, name, number + 1, number + 1, (None, None))
        for number, name in enumerate(functions)
    }
    ticks = [Tick(1, 1, 1, True, seconds, frames, rows) for rows in rows_of_ticks]
    return tally(ticks, lambda *_: True, [], 10, SourceFiles(folder))


def by_function(found):
    return {sample.frames[-1].function: time for sample, time in found.seconds.items()}


def test_sampling_only_shares_out_what_the_kernel_counted(tmp_path):
    """A sampler without a core saw 20 ticks of computing, where 60 were, and 20 in the queue."""
    working = [Row(7, (0,), True, True, 0.03, 0.01)]
    waiting = [Row(7, (1,), True, False, 0, 0)]
    found = tallied(tmp_path, ["work", "wait"], [working] * 20 + [waiting] * 180)
    assert by_function(found) == pytest.approx({"work": 0.6, "wait": 1.2})
    assert found.core_wait == pytest.approx(0.2)


def test_a_thread_that_only_waits_its_turn_takes_no_cpu_time(tmp_path):
    """Two threads take turns. Each computes in `work`, and then waits for the GIL in `read`."""
    ticks = []
    for holder, waiter in [(7, 8), (8, 7)] * 10:
        working = Row(holder, (0,), False, True, 0.01, 0, collecting=0.002)
        ticks.append([working, Row(waiter, (1,), False, True, 0, 0, share=0)])
    found = by_function(tallied(tmp_path, ["work", "read"], ticks))
    assert found == pytest.approx({"work": 0.16, "garbage collection": 0.04, "read": 0})


def test_a_thread_of_a_pool_that_is_never_seen_with_the_turn_works_like_the_others(tmp_path):
    seen_working = Row(7, (0,), False, True, 0.005, 0, share=0.99)
    seen_waiting = Row(8, (1,), False, True, 0.005, 0, share=0.01)
    found = by_function(tallied(tmp_path, ["work", "read"], [[seen_working, seen_waiting]] * 10))
    assert found == pytest.approx({"work": 0.099, "read": 0.001})


def test_a_collection_is_charged_apart_even_if_its_thread_now_waits(tmp_path):
    working = [Row(7, (0,), False, True, 0.15, 0)]
    asleep = [Row(7, (1,), False, False, 0.14, 0, collecting=0.14)]
    found = by_function(tallied(tmp_path, ["work", "wait"], [working] * 10 + [asleep], 0.15))
    assert found == pytest.approx({"work": 1.5, "garbage collection": 0.14, "wait": 0.01})


def test_a_sleep_that_has_ended_and_lacks_a_core_takes_no_cpu_time(tmp_path):
    (tmp_path / "m.py").write_text("work()\ntime.sleep(0.001)\n")
    working = [Row(7, (0,), True, True, 0.01, 0)]
    woken = [Row(7, (1,), True, True, 0, 0.005)]
    found = tallied(tmp_path, ["work", "nap"], [working] * 10 + [woken] * 10)
    assert by_function(found) == pytest.approx({"work": 0.1, "nap": 0.05})
    assert [sample.is_running for sample in found.seconds] == [True, False]


def test_the_stack_tells_whether_a_thread_that_ran_late_had_slept_or_lacked_a_core(tmp_path):
    rows = [
        Row(7, (0,), False, True, 0.01, 0),
        Row(8, (0,), False, True, 0, 0, share=0, may_have_slept=True),
        Row(9, (1,), False, True, 0, 0, share=0, may_have_slept=True),
    ]
    found = tallied(tmp_path, ["work", "socket"], [rows] * 10)
    assert by_function(found) == pytest.approx({"work": 0.1, "socket": 0.1})


def test_looks_that_overtake_each_other_keep_their_stacks(tmp_path):
    frame = Frame("m", "m.py", "work", "work", 1, 1, (None, None))
    rows = [Row(7, (0,), True, None, 0, 0)]
    ticks = [Tick(1, 1, 1, True, 0.01, frames, rows) for frames in ({}, {0: frame})]
    found = tally(ticks, lambda *_: True, [], 10, SourceFiles(tmp_path))
    assert by_function(found) == pytest.approx({"work": 0.02})


@pytest.mark.parametrize(
    "milliseconds, expected",
    [
        pytest.param([4, 0, 0], [1, 0, 0], id="one had the turn"),
        pytest.param([3, 1, 0], [0.75, 0.25, 0], id="two took turns"),
        pytest.param([4, 4, 0], [1, 1, 0], id="native code ran beside the other"),
        pytest.param([1, 1, 0], [0.5, 0.5, 0], id="a neighbour had the core"),
        pytest.param([0, 0, 0], [0, 0, 0], id="none had a core"),
    ],
)
def test_threads_share_a_look_by_their_cpu_time_in_the_last_lap(milliseconds, expected):
    last_lap = Clocks(1.0, dict.fromkeys(range(3), 5.0))
    now = Clocks(1.004, {thread: 5.0 + used / 1000 for thread, used in enumerate(milliseconds)})
    assert list(shares(range(3), last_lap, now).values()) == pytest.approx(expected)


def test_the_end_of_a_profile_does_not_wait_for_the_next_tick():
    channel = Channel()
    channel.slots[Slot.SPARSENESS] = 100_000
    earlier = set(threading.enumerate())
    sampler.begin(channel, 1)
    time.sleep(0.1)
    threads = set(threading.enumerate()) - earlier
    assert threads and sys.getswitchinterval() > 0.001
    sampler.end(channel)
    wait_until(lambda: not any(thread.is_alive() for thread in threads), 20)


def test_a_switch_interval_that_the_loader_sets_outlasts_the_profile():
    def batches():
        for number in range(40):
            if number == 10:
                sys.setswitchinterval(0.002)
            time.sleep(0.01)
            yield [number]

    usual = sys.getswitchinterval()
    try:
        profiled(batches, count=len)
        assert sys.getswitchinterval() == pytest.approx(0.002)
    finally:
        sys.setswitchinterval(usual)


def test_sparse_ticks_charge_native_code_that_holds_the_gil_to_its_caller():
    def native():
        sum(range(6_000_000))

    def afterwards():
        for _ in range(20_000):
            pass

    channel = Channel()
    channel.slots[Slot.SPARSENESS] = 6
    done = threading.Event()

    def work():
        while not done.is_set():
            native()
            afterwards()

    thread = threading.Thread(target=work)
    thread.start()
    sampler.begin(channel, 1)
    time.sleep(2)
    sampler.end(channel)
    done.set()
    thread.join()
    frames = {}
    seen = []
    for tick in channel.take():
        frames |= tick.frames
        rows = [row for row in map(Row._make, tick.rows) if row.thread == thread.native_id]
        seen += [frames[row.stack[0]].function for row in rows]
    assert seen.count("native") > 0.8 * len(seen)


def test_a_profile_that_goes_on_in_a_later_epoch_stays_sparse():
    channel = Channel()
    channel.slots[Slot.PROFILED_BEFORE] = 25
    ticks = []

    def has_three_ticks():
        ticks.extend(note for note in channel.take() if isinstance(note, Tick))
        return len(ticks) >= 3

    sampler.begin(channel, 1)
    try:
        wait_until(has_three_ticks, 20)
    finally:
        sampler.end(channel)
    assert min(tick.seconds for tick in ticks) > 0.099


def test_a_call_is_named_by_where_it_ends(tmp_path):
    source = """\
        def load(path):
            try:
                import numpy as np
            finally:
                from PIL import Image
            return np.array(Image.open(
                path
            ).resize(size(path)))
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(source))

    def callee(line, end):
        return SourceFiles(tmp_path).callee(str(tmp_path / "a.py"), line, end)

    assert callee(6, (8, 5)) == "PIL.Image.open"
    assert callee(6, (8, 25)) == "numpy.array"
    assert callee(6, (6, 13)) is None
    # Python 3.10 tells only a call's place on its line.
    places = [callee(6, (6, place)) for place in (-1, -2, -3, -4)]
    assert places == ["PIL.Image.open", "resize", "numpy.array", None]


def test_a_thread_that_is_found_late_brings_no_earlier_cpu_time():
    assert Clocks(1.5, {7: 30.0, 8: 0.25}).since(Clocks(1.0, {})) == {7: 0.5, 8: 0.25}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_a_thread_that_has_just_begun_to_wait_is_not_running():
    computed = threading.Event()
    done = threading.Event()
    thread = threading.Thread(target=lambda: (team.burn(0.02), computed.set(), done.wait()))
    before = Clocks.read([])
    thread.start()
    computed.wait()
    time.sleep(0.1)
    with contextlib.closing(Threads(before)) as threads:
        (state,) = threads.states(before, before, Clocks.read([thread.native_id]), 0).values()
    done.set()
    assert state.cpu >= 0.02 and state.is_running is False


def test_changes_follow_a_function_that_has_moved_and_name_what_grew():
    def hotspot(name, file, *lines):
        lines = [Line(*line) for line in lines]
        seconds = sum(line.seconds_per_sample for line in lines)
        about = {"function": name, "qualname": name, "file": file, "lines": lines}
        return Hotspot(**about, line=lines[0].line, seconds_per_sample=seconds)

    get = (5, "s3.get", "waiting on S3", 0.03)
    head = (4, "s3.head", "waiting on S3", 0.02)
    before = [hotspot("read", "a.py", get), hotspot("old", "a.py", (9, None, "computing", 0.001))]
    after = [
        hotspot("read", "b/c.py", get, head),
        hotspot("new", "a.py", (1, None, "waiting", 0.01)),
    ]
    found = [(entry.function, entry.before, entry.call) for entry in changes(before, after)]
    assert found == [("read", 0.03, "s3.head"), ("new", 0, None), ("old", 0.001, None)]
    assert changes([], after) == []
    many = [hotspot(f"f{n}", "a.py", (1, None, "computing", 1e-5)) for n in range(40)]
    assert changes(after, [*many, *before])[-1].function == "read"  # a large fall is never cut


def test_a_package_that_pip_copied_from_a_folder_is_the_users_own(tmp_path):
    site = tmp_path / "site-packages"
    for name, origin in {"ours": tmp_path, "theirs": "/no/such/build"}.items():
        (about := site / f"{name}-1.dist-info").mkdir(parents=True)
        (about / "direct_url.json").write_text(f'{{"url": "file://{origin}", "dir_info": {{}}}}')
        (about / "RECORD").write_text(f"{name}/data.py,,\n")
    files = SourceFiles(tmp_path)
    assert files.is_own("ours.data", f"{site}/ours/data.py")
    assert not files.is_own("theirs.data", f"{site}/theirs/data.py")
    assert not files.is_own("queue", queue.__file__) and files.name(queue.__file__) == "queue.py"


FAILING = """
    import collections, time, pytest
    CALLS = collections.Counter()

    def decode(password="hunter2-in-a-local"):
        time.sleep(0.004)

    def batches(name):
        CALLS[name] += 1
        for _ in range(50):
            decode()
            yield [0] * 4

    slow = pytest.mark.throughput(min_samples_per_second=5000)

    @slow
    def test_run(throughput_meter):
        throughput_meter.run(lambda: batches("run"))

    @slow
    def test_generator(throughput_meter):
        throughput_meter.run(batches("generator"))

    @slow
    def test_watch(throughput_meter):
        list(throughput_meter.watch(batches("watch")))

    @slow
    def test_skips_when_called_again(throughput_meter):
        if CALLS["skips"]:
            pytest.skip("only once")
        list(throughput_meter.watch(batches("skips")))

    @pytest.mark.throughput(min_samples_per_second=5000, profile=False)
    def test_never(throughput_meter):
        throughput_meter.run(lambda: batches("never"))

    @pytest.mark.throughput(min_samples_per_second=1)
    def test_passes(throughput_meter):
        throughput_meter.run(lambda: batches("passes"))

    def test_calls():
        assert CALLS == dict(run=2, generator=2, watch=2, skips=1, never=1, passes=1)
"""


@pytest.mark.slow
def test_a_failure_is_profiled_in_a_round_of_its_own(run, pytester):
    ran = run(FAILING, "--throughput-json=r.json")
    ran.assert_outcomes(failed=5, passed=2)
    ran.stdout.fnmatch_lines(["*decode*test_it.py:8*waiting, in time.sleep*"])
    results = {r.test.partition("::test_")[2]: r for r in load_results(pytester.path / "r.json")}
    assert {name for name, entry in results.items() if entry.hotspots} == {
        "run",
        "generator",
        "watch",
    }
    assert all(len(entry.rounds) == 1 for entry in results.values())
    assert "there is no profile" in " ".join(results["skips_when_called_again"].warnings)
    assert "hunter2" not in (pytester.path / "r.json").read_text()


@pytest.mark.slow
def test_a_regression_names_what_grew_since_the_saved_baseline(run, monkeypatch):
    source = """
        import os, time, pytest

        def read():
            time.sleep(0.002)

        def augment():
            time.sleep(float(os.environ["COST"]))

        @pytest.mark.throughput(max_regression=0.1, rounds=3)
        def test_it(throughput_meter):
            throughput_meter.run(lambda: ([read(), augment()] for _ in range(40)), count=1)
    """
    for cost, flag in (("0.001", "--benchmark-autosave"), ("0.012", "--benchmark-compare")):
        monkeypatch.setenv("COST", cost)
        ran = run(source, flag)
    ran.stdout.fnmatch_lines(
        ["*where the time went*before*now", "*augment*test_it.py:10*"], consecutive=True
    )


@pytest.mark.slow
def test_what_ifs_are_measured(rig):
    dataset = rig.configure(latency="40ms", headroom=True).dataset(samples=48)
    for loader in (
        DataLoader(team.Objects(dataset), 2, True, num_workers=1),
        dataset.loader(2, num_workers=1),
    ):
        result = rig.meter().run(loader)
        assert list(result.what_ifs) == ["no latency", "2 workers"] and loader.num_workers == 1
        assert min(result.what_ifs.values()) > result.samples_per_second
        assert "2 workers (measured: " in result.advice
    assert rig.meter().run(loader).samples_per_second < 25.5  # the latency is back


def test_the_first_line_of_a_block_is_not_taken_for_its_last_call():
    def frames():
        for _ in map(time.sleep, [0.004] * 64):
            team.Crop()

    first = profiled(DataLoader(team.Numbers(4, lambda _: frames()))).hotspots[0]
    assert (first.function, first.call) == ("frames", "map")
