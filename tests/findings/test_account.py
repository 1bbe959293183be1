"""The account of time, and the bottleneck, advice and plan that are read from it."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter, Plan, Result
from pytest_s3throughput.findings.bottleneck import diagnose
from pytest_s3throughput.findings.plan import SampleCost, plan_for
from pytest_s3throughput.loader import workers
from pytest_s3throughput.results.labels import Entry
from pytest_s3throughput.results.result import Comparison, Hotspot, Line, Rank

from ..support import reports, team
from ..support.results import result
from ..support.rig import Clock


def test_an_account_adds_up_to_the_wall_clock(rig):
    clock = Clock()

    def build():
        clock.sleep(2)
        return batches()

    def batches():
        clock.sleep(3)
        for _ in range(100):
            clock.sleep(0.01)
            yield [0] * 8

    measured = rig.meter(clock=clock).run(build, lambda _: clock.sleep(0.04))
    account = measured.account
    assert sum(account.values()) == pytest.approx(measured.seconds) == pytest.approx(10)
    assert account["building the loader"] == pytest.approx(2)
    assert account["the first batch"] == pytest.approx(3)
    assert account["the step"] == pytest.approx(4)


@pytest.mark.parametrize("count", [0, 1])
def test_computing_is_the_kernels_figure_and_a_sleep_is_none_of_it(count):
    loader = DataLoader(team.Numbers(96, team.augment, team.nap, team.nap), 4, num_workers=count)
    measured = Meter().run(loader, ordered=True)
    assert 0.003 < measured.work_per_sample["computing"] < 0.009  # With the sleeps it takes 12 ms.
    assert ("starting workers" in measured.account) == bool(count)
    assert Result.from_dict(measured.to_dict()) == measured


def test_threads_that_compute_after_a_request_do_not_hide_the_wait_for_it(rig):
    dataset = rig.configure("40ms").dataset(samples=16)
    objects = team.Objects(dataset)

    def hash_for(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            hashlib.sha512(bytes(100_000))

    def decode(number):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(hash_for, [0.012] * 4))

    loader = DataLoader(team.Numbers(16, objects.__getitem__, decode), num_workers=1)
    work = rig.meter().run(loader, ordered=True).work_per_sample
    assert work["waiting for the store"] > 0.03


@pytest.mark.parametrize("batches", [None, 5])
@pytest.mark.parametrize(
    "pool", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_the_entries_of_each_epoch_add_up_without_being_scaled(pool, batches):
    loader = DataLoader(team.Numbers(48, team.augment, team.tidy), 4, **pool)
    measured = Meter().run(loader, team.tidy, ordered=True, epochs=2, batches=batches)
    for epoch in measured.epochs:
        assert sum(epoch.account.values()) == pytest.approx(epoch.seconds, rel=0.01)
        assert epoch.account.get("unexplained", 0) < 0.05 * epoch.seconds


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("report", reports.REPORTS, ids=lambda report: report.measure.__name__)
def test_a_reported_fault_is_named_and_its_mended_twin_is_not(report):
    workers.warm_up()
    faulty = report.measure(Meter("2min", profile=not report.finding), is_faulty=True)
    for epoch in faulty.epochs:
        assert sum(epoch.account.values()) == pytest.approx(epoch.seconds, rel=0.05)
    if report.finding:
        messages = {finding.code: finding.message for finding in faulty.findings}
        assert report.named in messages[report.finding]
        assert not {"stall", "straggler"} & messages.keys()
        mended = report.measure(Meter("2min"), is_faulty=False)
        assert report.finding not in {finding.code for finding in mended.findings}
    else:
        assert faulty.bottleneck == report.bottleneck and report.named in faulty.advice


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("count", [0, 8])
def test_slow_samples_are_named_by_their_indices(count):
    """They lie too far apart to overlap, so each one holds up all of the workers."""

    def load(number):
        time.sleep(0.7 if number in (100, 201, 302) else 0.001)

    loader = DataLoader(team.Numbers(400, load), 4, num_workers=count)
    (finding,) = Meter().run(loader, ordered=True).findings
    indices = finding.message.partition("indices are ")[2].partition(";")[0]
    assert sorted(indices.split(", ")) == ["100", "201", "302"]


@pytest.mark.slow
def test_filling_a_buffer_from_the_store_is_no_stall(rig):
    dataset = rig.configure("60ms").dataset(samples=32)
    objects = team.Objects(dataset)

    def buffered():
        yield from [[objects[number]] for number in range(32)]

    measured = rig.meter().run(buffered, count=1)
    assert measured.time_to_first_batch > 1.9 and measured.bottleneck == "start-up"
    assert "stall" not in [finding.code for finding in measured.findings]


def starved(entry=Entry.STORE, seconds=0.029, **more):
    """Return a result of one worker that gives a GPU 31 samples/s of the 138 that it takes."""
    figures = {
        "data_wait": 1 - 31 / 138,
        "cores": 8,
        "cpu_utilization": 0.02,
        "gpu_utilization": 31 / 138,
        "settings": {"workers": 1},
        "account": {entry: 7.5, Entry.STEP: 2.5},
        "work_per_sample": {Entry.COMPUTING: 0.003} | {entry: seconds},
    }
    return result([31], **figures | more)


LARGE = {"bytes_per_read": 8e6, "bytes_delivered": 2e9}
RANKS = [Rank(0, "a", 500, 15, 0.1, 0.1, None), Rank(1, "b", 500, 15, 0.1, 0.9, None)]
SPOT = {"function": "augment", "file": "data.py", "line": 7, "seconds_per_sample": 0.02}
AUGMENT = Hotspot(**SPOT, lines=[Line(7, None, "computing", 0.02)])
NEIGHBOUR = {"cpu_taken_by_others": 0.7, "cpu_taken_by_test": 0.2, "cpu_utilization": 0.23}
CLOSE = {"account": {Entry.STORE: 4.3, Entry.COMPUTING: 3.1, Entry.CORE: 1.9}}


@pytest.mark.parametrize(
    ("measured", "bottleneck", "advice"),
    [
        (starved(), "latency", "waits 29 ms a sample for the store; about 5 workers would feed"),
        (starved(**LARGE, settings={"client": "boto3"}), "bandwidth", "concurrency=4"),
        (starved(**LARGE), "bandwidth", "parallel ranged reads"),
        (starved(requests={"GET": 1000, "HEAD": 1000}), "latency", "1,000 HEAD requests beside"),
        (starved(requests={"GET": 1000, "LIST": 900}), "latency", "list once"),
        (starved(requests={"GET": 1000, "LIST": 2}), "latency", "about 5 workers"),
        (starved(read_amplification=8), "latency", "fetched 8 times the bytes"),
        (starved(workload={"format": "tar"}), "latency", "fewer and larger reads"),
        (starved(data_wait=1 - 31 / 3200), "latency", "4 workers would give about 120 samples/s"),
        (starved(ranks=RANKS, slowest_rank=1), "straggler", "the step of rank 1 on b"),
        (starved(link_bandwidth=4e6, bytes_fetched=125e6), "bandwidth", "link is full"),
        (starved(Entry.COMPUTING, 0.032), "cpu", "while cores are free; about 5 workers"),
        (starved(Entry.COMPUTING, cores=1, cpu_utilization=0.95), "cpu", "all cores are busy"),
        (starved(Entry.COMPUTING, hotspots=[AUGMENT]), "cpu", "20 ms a sample in augment (data"),
        (starved(Entry.CORE, **NEIGHBOUR), "cpu", "other processes took 70% of the cores"),
        (starved(**CLOSE, cpu_taken_by_test=0.55), "latency", "waits 29 ms a sample"),
        (starved(**CLOSE, cpu_taken_by_test=0.95), "cpu", "a sample needs 3 ms of CPU"),
        (starved(data_wait=0.01, headroom=2.5), "accelerator", "2.5 times"),
        (starved(Entry.UNEXPLAINED), "unknown", "--throughput-profile names the line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_bottleneck_is_the_largest_entry(measured, bottleneck, advice):
    found = diagnose(measured)
    assert found.bottleneck == bottleneck and advice in found.advice
    assert "concurrency=" not in found.advice or "client" in measured.settings


@pytest.mark.parametrize(
    ("computing", "entry"), [(0.0105, "waiting for a core"), (0.014, "computing")]
)
def test_a_wait_for_a_core_is_the_cause_only_if_no_work_has_grown(computing, entry):
    account = {"computing": [0.01, computing], "waiting for a core": [0.001, 0.02]}
    assert Comparison("regressed", "", account=account).grown_entry == entry


def test_a_predicted_rate_obeys_each_limit():
    cost = SampleCost(computing=0.004, in_store=0.028, waiting=0, cpu=0.004, in_loop=0, on_link=0)
    assert cost.rate(workers=1, cores=8) == pytest.approx(1 / 0.032)
    assert cost.rate(workers=8, cores=8) == pytest.approx(8 / 0.032)
    assert cost.rate(workers=200, cores=2) == pytest.approx(2 / 0.004)


def test_a_plan_counts_workers_cores_requests_and_dollars():
    measured = starved(requests={"GET": 1000}, bytes_fetched=10**8, loop_seconds_per_sample=1e-4)
    plan = plan_for(measured, rate=400, gpus=8)
    assert isinstance(plan, Plan) and plan.is_feasible
    assert (plan.workers, plan.cores) == (8 * 15, 11)
    assert (plan.requests_per_second, plan.bytes_per_second) == (3200, 3.2e8)
    assert plan.cost_per_million == pytest.approx(0.40)
    assert "the first would be S3's requests for one prefix, at 5,500" in str(plan)


@pytest.mark.parametrize(
    ("more", "limit"),
    [
        ({"loop_seconds_per_sample": 0.004}, "the main process"),
        ({}, "S3's requests for one prefix"),
    ],
)
def test_a_plan_says_which_limit_no_number_of_workers_lifts(more, limit):
    plan = plan_for(starved(requests={"GET": 2000}, **more), rate=400, gpus=8)
    assert not plan.is_feasible and f"no number of workers will do: {limit}" in str(plan)
