"""Each finding on a loader that has the fault, and on its healthy twin."""

import gc
import random
import statistics
import time
import weakref

import boto3
import obstore
import pytest
import s3fs
from torch.utils.data import DataLoader, DistributedSampler

from pytest_s3throughput import Meter, ThroughputError
from pytest_s3throughput.findings import rounds
from pytest_s3throughput.gate.outcome import failures
from pytest_s3throughput.loader import workers
from pytest_s3throughput.meter.probes import ContentionProbe
from pytest_s3throughput.meter.timeline import Timeline

from ..support import team
from ..support.results import figures
from ..support.rig import Clock

TIMED = {"stall", "straggler", "slowing-epochs", "restart-each-epoch", "slow-samples"}
TIMED |= {"slowing-within-epoch", "garbage-collection", "costly-hand-over"}


def found(result, besides=TIMED):
    """Without those that a busy machine can bring about."""
    assert all(finding.message in result.warnings for finding in result.findings)
    return {
        finding.code: finding.message for finding in result.findings if finding.code not in besides
    }


def line_of(comment):
    with open(team.__file__) as source:
        return next(f"team.py:{at})" for at, line in enumerate(source, 1) if comment in line)


FAULTS = {
    None: None,
    "client": "client-per-sample",
    "head": "head-before-get",
    "twice": "repeated-get",
    "list": "slow-listing",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_requests_on_the_simulator(rig, fault):
    dataset = rig.configure(latency="15ms").dataset(samples=32)
    result = rig.meter().run(DataLoader(team.Objects(dataset, fault), 4, True, num_workers=2))
    assert list(found(result)) == ([FAULTS[fault]] if fault else [])
    assert {request.key for request in result.request_log} == set(dataset.keys)
    assert all(0 < request.start < request.end for request in result.request_log)
    assert statistics.median(request.end - request.start for request in result.request_log) > 0.013
    if fault:
        assert result.advice == result.findings[0].fix
    if fault == "client":
        assert line_of("# made here") in found(result)["client-per-sample"]


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_requests_to_a_real_store_are_counted_in_the_workers(rig, minio, context):
    workers.warm_up()  # or the fork server would lack our imports, and slow every later test
    dataset = rig.on(minio).dataset(samples=32)
    how = {"num_workers": 2, "multiprocessing_context": context}
    loader = DataLoader(team.Objects(dataset, "head"), 4, True, **how)
    result = rig.meter(thresholds={"max_requests_per_sample": 1.5}).run(loader)
    assert result.requests == {"GET": 32, "HEAD": 32} and result.checks[0].outcome == "failed"
    assert result.read_amplification == 1 and list(found(result)) == ["head-before-get"]
    assert {request.connection for request in result.request_log} == {0, 1}


def test_asking_for_optional_files_is_only_a_finding(rig):
    # The shared simulator may still be answering a request that an earlier test has stalled.
    dataset = rig.configure().dataset(samples=32)
    result = rig.meter().run(DataLoader(team.Objects(dataset, "sidecar"), 4, True))
    assert "32 of the 64 objects" in found(result)["failed-get"] and not failures(result)


def native_store(dataset):
    return obstore.store.S3Store(
        dataset.bucket, endpoint=dataset.endpoint_url, client_options={"allow_http": True}
    )


def test_only_what_botocore_fetches_is_counted_on_a_real_store(rig, minio):
    dataset = rig.on(minio).dataset(samples=16)
    files = s3fs.S3FileSystem()
    s3 = boto3.client("s3")
    store = native_store(dataset)

    def asynchronous():
        return ([files.cat_file(f"{dataset.bucket}/{key}")] for key in dataset.keys)

    def mixed():
        for key in dataset.keys[1:]:
            yield [s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()]
        yield [bytes(obstore.get(store, dataset.keys[0]).bytes())]

    def dropped():
        for key in dataset.keys:
            with s3.get_object(Bucket=dataset.bucket, Key=key)["Body"] as _:
                pass
            body = s3.get_object(Bucket=dataset.bucket, Key=key)["Body"]
            yield [body.read(100)]
            body.close()

    meter = rig.meter()
    whole = meter.run(asynchronous)
    assert whole.requests["GET"] == 16 and meter.run(mixed).requests is None
    assert meter.run(dropped).bytes_fetched == whole.bytes_fetched + 1600


def test_a_native_client_for_each_sample_shows_in_its_connections(rig):
    dataset = rig.dataset(samples=40)
    store = native_store(dataset)

    def codes(make):
        loader = ([bytes(obstore.get(make(), key).bytes())] for key in dataset.keys)
        return list(found(rig.meter().run(loader)))

    assert codes(lambda: store) == []
    assert codes(lambda: native_store(dataset)) == ["client-per-sample"]


def test_read_ahead_that_is_thrown_away(rig):
    dataset = rig.dataset(samples=16, sample_size=100_000, shard_size=2_000_000)
    files = s3fs.S3FileSystem()

    def loader(cache):
        for number in range(16):
            with files.open(f"{dataset.bucket}/{dataset.keys[0]}", cache_type=cache) as file:
                file.seek(number * 100_000)
                yield [file.read(100_000)]

    assert "read-ahead-waste" in found(rig.meter().run(loader("readahead")))
    assert "read-ahead-waste" not in found(rig.meter().run(loader("none")))


def test_a_connection_from_before_the_fork(rig):
    dataset = rig.dataset(samples=16)
    loader = DataLoader(
        team.Objects(dataset, "shared"), 4, True, num_workers=1, multiprocessing_context="fork"
    )
    assert "team.py:" in found(rig.meter().run(loader))["connection-shared-across-fork"]
    with pytest.raises(ThroughputError, match=r"missing(.|\n)*open before the fork"):
        rig.meter().run(loader, expect=17)
    alone = DataLoader(team.Objects(dataset, "shared"), 4, True)
    assert not found(rig.meter().run(alone))


@pytest.mark.parametrize(
    "how, seeder, name",
    [
        ("held", None, "self.rng (tests/support/" + line_of("# the generator")),
        ("legacy", None, "self.old ("),
        ("torch", None, "self.own ("),
        ("module", None, "MODULE_RNG (tests/support/" + line_of("MODULE_RNG =")),
        ("nested", None, "self.transforms[0].chance ("),
        ("global", team.seed_all_alike, "numpy.random (tests/support/" + line_of("def seed_all")),
        ("global", None, None),
        ("held", team.seed_each, None),
        ("reseeded", None, None),
        ("unused", team.seed_all_alike, None),
    ],
)
def test_workers_that_draw_the_same_numbers(how, seeder, name):
    start = "fork" if how == "torch" else None  # torch cannot send its generator to a worker
    loader = DataLoader(
        team.Draws(how),
        2,
        True,
        num_workers=2,
        worker_init_fn=seeder,
        multiprocessing_context=start,
    )
    message = found(Meter().run(loader)).get("same-seed-in-workers")
    assert f"2 workers draw the same numbers from {name}" in message if name else not message


class Noisy(team.Numbers):
    def __getitem__(self, number):
        return random.random()


def test_inspection_draws_no_number_of_the_loaders():
    import torch

    def epoch(wrap):
        torch.manual_seed(0)
        return [batch.tolist() for batch in wrap(DataLoader(Noisy(32), 2, True, num_workers=2))]

    assert epoch(Meter(profile=True).watch) == epoch(iter)


@pytest.mark.parametrize("key", [None, lambda batch: batch], ids=["indices", "keys"])
@pytest.mark.parametrize("count", [0, 2])
def test_orders(key, count):
    def codes(ordered=False, **how):
        loader = DataLoader(range(64), 4, num_workers=count, **how)
        return list(found(Meter().run(loader, epochs=2, key=key, ordered=ordered)))

    assert codes() == ["not-shuffled"] and codes(ordered=True) == []
    assert codes(shuffle=True, persistent_workers=bool(count)) == []
    assert codes(sampler=DistributedSampler(range(64), 1, 0)) == ["same-order-each-epoch"]


def test_an_iterable_dataset_is_shuffled_if_its_shards_are():
    def codes(shuffle):
        loader = DataLoader(team.Shards(24, shuffle=shuffle), 4, num_workers=2)
        return list(found(Meter().run(loader, key=lambda batch: batch)))

    assert codes(False) == ["not-shuffled"] and codes(True) == []


def test_a_loader_in_the_step_is_not_taken_for_the_watched_one():
    meter = Meter()
    validation = DataLoader(team.Draws("held"), 2, num_workers=2)
    for number, _ in enumerate(meter.watch(DataLoader(range(64), 4, True, num_workers=1))):
        if number == 3:
            list(validation)
    assert not found(meter.result)


def test_a_loader_goes_with_its_last_user_and_not_in_a_later_measurement():
    loader = DataLoader(range(8), num_workers=1, persistent_workers=True)
    meter = Meter()
    gc.disable()
    try:
        meter.run(loader)
        left = weakref.ref(loader)
        del loader
        assert left() is None
    finally:
        gc.enable()


def test_workers_without_a_shard():
    def run(shards):
        return Meter().run(DataLoader(team.Shards(shards, 64), 4, num_workers=2), ordered=True)

    assert "1 of 2 workers had little or no work" in found(result := run(1))["idle-workers"]
    assert result.bottleneck == "idle-workers" and not found(run(3))


def slow_on_odd(number):
    time.sleep(0.06 if number % 2 else 0.001)


def test_a_worker_that_holds_the_others_up():
    loader = DataLoader(team.Numbers(20, slow_on_odd), num_workers=2)
    result = Meter().run(loader, ordered=True)
    assert "worker 1 took" in found(result, ())["straggler"] and result.bottleneck == "straggler"


def test_memory_that_is_kept_from_epoch_to_epoch():
    kept = []

    def loader(most):
        kept[:] = [*kept, b"x" * 60_000_000][:most]
        return ([0] for _ in range(8))

    leaky = Meter().run(lambda: loader(9), epochs=3)
    assert "an epoch" in found(leaky)["memory-leak"] and leaky.memory_growth > 100e6
    kept.clear()
    assert not found(Meter().run(lambda: loader(1), epochs=3))


class Hoard:
    """Keeps 2 MB of each sample: once if it is a cache, and otherwise in every pass."""

    def __init__(self, is_cache, pause=lambda number: 0.025):
        self.kept = {}
        self.pause = pause
        self.is_cache = is_cache
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for number in range(80):
            key = number if self.is_cache else (self.passes, number)
            if key not in self.kept:
                self.kept[key] = b"x" * 2_000_000
            time.sleep(self.pause(number))
            yield [number]


@pytest.mark.slow
@pytest.mark.parametrize("is_cache", [True, False])
def test_a_second_pass_tells_a_cache_from_a_leak(is_cache):
    loader = Hoard(is_cache)
    result = Meter().run(lambda: loader, count=1)
    assert ("memory-leak" in found(result)) != is_cache
    assert not any("cache or a leak" in warning for warning in result.warnings)
    assert loader.passes == 2 and result.samples == 80 and len(result.epochs) == 1


class Keeps:
    """Keeps 2 MB of each sample, in pieces that are small enough to come from the heap."""

    def __init__(self):
        self.kept = []

    def __len__(self):
        return 80

    def __getitem__(self, number):
        self.kept += [b"x" * size for size in [50_000] * 40]
        time.sleep(0.03)
        return number


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_leak_shows_though_earlier_work_has_left_room_for_it(workers):
    pieces = [b"x" * size for size in [50_000] * 8000]
    del pieces[:-1]  # The last piece keeps the allocator from giving the others back.
    context = "fork" if workers else None
    loader = DataLoader(Keeps(), shuffle=True, num_workers=workers, multiprocessing_context=context)
    result = Meter().run(loader)
    assert "memory-leak" in found(result)
    assert result.loader_memory > 140e6


def leave_garbage():
    """Leave 400 MB in a cycle so old that only a full collection frees it."""
    pieces = [b"x" * size for size in [50_000] * 8000]
    pieces.append(pieces)
    gc.collect()


class KeepsAndCollects(Keeps):
    def __getitem__(self, number):
        if number == 20:
            gc.collect()
        return super().__getitem__(number)


@pytest.mark.slow
@pytest.mark.parametrize("is_watched", [False, True])
def test_a_leak_shows_though_earlier_garbage_is_due_to_be_collected(is_watched):
    leave_garbage()
    loader = DataLoader(KeepsAndCollects(), sampler=range(80))
    meter = Meter()
    if is_watched:
        watched = meter.watch(loader, ordered=True)
        assert len(list(watched)) == 80
        result = watched.result
    else:
        result = meter.run(loader, ordered=True)
    assert result.loader_memory > 140e6


@pytest.mark.slow
def test_an_earlier_tests_garbage_hides_no_leak_of_an_iterator(run):
    outcome = run("""
        import gc

        def test_leaves_garbage():
            pieces = [b"x" * size for size in [50_000] * 8000]
            pieces.append(pieces)
            gc.collect()

        @pytest.mark.throughput(forbid="memory-leak")
        def test_leaks(throughput_meter):
            kept = []

            def load(number):
                if number == 20:
                    gc.collect()
                kept.extend(b"x" * size for size in [50_000] * 40)
                time.sleep(0.03)
                return [number]

            throughput_meter.run(map(load, range(80)), count=1)
    """)
    outcome.assert_outcomes(passed=1, failed=1)
    assert "memory rose steadily" in outcome.stdout.str()


@pytest.mark.slow
def test_a_change_of_pace_hides_no_leak():
    loader = Hoard(is_cache=False, pause=lambda number: 0.025 if number < 56 else 0.125)
    assert "memory-leak" in found(Meter().run(lambda: loader, count=1))


@pytest.mark.slow
@pytest.mark.parametrize("forbid", [(), ("memory-leak",)])
def test_a_rise_in_the_only_watched_epoch_is_a_doubt_that_forbid_does_not_pass(rig, forbid):
    meter = rig.meter(forbid=forbid)
    assert len(list(meter.watch(Hoard(is_cache=True), count=1))) == 80
    result = meter.result
    assert any("cache or a leak" in warning for warning in result.warnings)
    assert bool(result.findings) == bool(failures(result)) == bool(forbid)


@pytest.mark.parametrize(("core_wait", "is_stall"), [(0, True), (0.5, False)])
def test_a_start_that_only_a_neighbour_slowed_is_no_stall(rig, monkeypatch, core_wait, is_stall):
    clock = Clock()

    def read(probe, now):
        probe.seen.waited.add(now, core_wait * now)

    def batches():
        clock.sleep(1.5)
        for _ in range(40):
            clock.sleep(0.01)
            yield [0] * 8

    monkeypatch.setattr(ContentionProbe, "read", read)
    result = rig.meter(clock=clock).run(batches)
    assert ("stall" in found(result, ())) == is_stall


@pytest.mark.parametrize(
    "sizes, is_leak",
    [(range(0, 160, 10), True), ([0, 50, 100, *[150] * 13], False), (range(16), False)],
)
def test_memory_that_rises_through_an_epoch(sizes, is_leak):
    assert bool(rounds.leak_within([size * 1e6 for size in sizes], 100)) == is_leak


def test_each_workers_heap_may_creep_up():
    sizes = [size * 1e6 for size in range(0, 96, 6)]
    assert rounds.leak_within(sizes, 100, workers=2) and not rounds.leak_within(sizes, 100, 8)


@pytest.mark.parametrize(
    "seconds, others, is_slowing",
    [((2, 3, 4), 0, True), ((2, 3, 4), 0.5, False), ((2, 2, 4), 0, False), ((2, 4), 0, False)],
)
def test_epochs_that_slow_down(seconds, others, is_slowing):
    epochs = [figures(seconds=taken, cpu_taken_by_others=others * (taken > 2)) for taken in seconds]
    assert bool(rounds.slowing(epochs)) == is_slowing


@pytest.mark.parametrize("long, is_stall", [({20}, True), ({0}, False), (range(0, 40, 4), False)])
def test_a_checkpoint_is_no_busy_accelerator(long, is_stall):
    line = Timeline(0.0)
    now = 0.0
    for number in range(40):
        line.add(now, now + 0.001, 8)
        line.end(now := now + 0.001 + (2 if number in long else 0.05))
    finding = rounds.long_steps(line.step_seconds(), line.seconds)
    assert ("after batch 21" in getattr(finding, "message", "")) == is_stall


def test_an_epoch_that_takes_no_time_has_no_long_steps():
    assert rounds.long_steps([0.0] * 10, 0.0) is None


def test_what_could_not_be_looked_for_is_said(rig):
    dataset = rig.dataset(samples=16)
    meter = rig.meter(forbid=("repeated-get", "same-seed-in-workers"))
    blind = meter.run(DataLoader(team.Objects(dataset), 2, True), resampled=True)
    assert sum("was not looked for" in text for text in blind.warnings) == 2
    seen = meter.run(DataLoader(team.Objects(dataset), 2, True, num_workers=2))
    assert not any("was not looked for" in text for text in seen.warnings)


def test_forbid(run):
    source = """
        import pytest
        KEYS = [[key] for key in range(32)]

        @pytest.mark.parametrize("forbid", [
            pytest.param(name, marks=pytest.mark.throughput(forbid=codes), id=name)
            for name, codes in {
                "all": "all", "one": "not-shuffled", "set": {"stall", "not-shuffled"},
                "other": ["memory-leak", "slowing-epochs"], "none": [],
            }.items()
        ])
        def test_it(throughput_meter, forbid):
            throughput_meter.run(KEYS, key=list)

        @pytest.mark.throughput(forbid="all")
        def test_meant(throughput_meter):
            throughput_meter.run(KEYS, key=list, ordered=True)

        @pytest.mark.throughput(forbid="all")
        def test_nothing_measured(throughput_meter):
            pass
    """
    ran = run(source)
    ran.assert_outcomes(failed=4, passed=3)
    ran.stdout.fnmatch_lines(
        ["FAILED  forbidden not-shuffled: *keys 0, 1, 2*", "  fix *ordered=True"]
    )
    ran.stdout.fnmatch_lines(["*slowing-epochs is forbidden, but was not looked for*epochs=3"])
    ran = run(source.replace('"memory-leak"', '"memory-leek"'))
    assert ran.ret and "Did you mean 'memory-leak'" in ran.stdout.str() + ran.stderr.str()
