"""A sample whose data never came fails the audit, and an honest loader does not."""

import contextlib
import functools
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import obstore
import pytest
import s3fs
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from s3torchconnector import S3ClientConfig, S3MapDataset
from torch.utils.data import DataLoader, IterableDataset

from pytest_s3throughput import Meter, ThroughputError
from pytest_s3throughput.gate.outcome import failures
from pytest_s3throughput.hooks import tap
from pytest_s3throughput.meter import reads
from pytest_s3throughput.results.labels import BackendKind
from pytest_s3throughput.simulator.conditions import Faults

from ..support.rig import tar_bytes, write_files

SAMPLES = 24
ONCE = Config(retries={"total_max_attempts": 1})


def made_up(pattern=""):
    return pytest.raises(ThroughputError, match=f"samples were made up.*{pattern}")


def with_boto3(dataset, **options):
    client = boto3.client("s3", config=ONCE, **options)
    return lambda key: client.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()


def with_raw_stream(dataset):
    client = boto3.client("s3", config=ONCE)

    def read(key):
        with client.get_object(Bucket=dataset.bucket, Key=key)["Body"] as stream:
            return stream.read()

    return read


def with_s3fs(dataset):
    files = s3fs.S3FileSystem(
        skip_instance_cache=True, config_kwargs={"retries": {"total_max_attempts": 1}}
    )
    files.retries = 1
    return lambda key: files.cat_file(f"{dataset.bucket}/{key}")


def obstore_of(dataset):
    return obstore.store.S3Store(
        dataset.bucket,
        endpoint=dataset.endpoint_url,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


def with_obstore(dataset):
    store = obstore_of(dataset)
    return lambda key: bytes(obstore.get(store, key).bytes())


def elsewhere(read, key):
    return read(f"v2/{key}")


def before_sending(read, key):
    raise TypeError("a mistake in the loader")


def with_another_ending(read, key):
    return read(f"{key}.gz")


def as_path(read, key):
    """botocore refuses this before it sends anything."""
    return read(Path(key))


class Forgiving:
    """Delivers zeros for what it cannot read. `mishap` strikes the samples in `broken`."""

    def __init__(self, dataset, broken=(), mishap=elsewhere, client=with_boto3):
        self.keys = dataset.keys
        self.broken = broken
        self.mishap = mishap
        self.connect = functools.cache(lambda: client(dataset))

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, number):
        key = self.keys[number]
        try:
            data = self.mishap(self.connect(), key) if number in self.broken else self.read(key)
        except Exception:
            return self.instead(number)
        return {"id": key, "size": len(data)}

    def read(self, key):
        return self.connect()(key)

    def instead(self, number):
        return {"id": self.keys[number], "size": 0}


class Substituting(Forgiving):
    def instead(self, number):
        return self[number - 1]


class Caching(Forgiving):
    def __init__(self, dataset, **options):
        super().__init__(dataset, **options)
        self.read = functools.cache(self.read)

    def filled(self):
        for number in range(len(self)):
            self[number]
        return self


class WithSideFiles(Caching):
    def __getitem__(self, number):
        for key in (self.keys[number] + ".json", "_SUCCESS"):
            with contextlib.suppress(ClientError):
                self.connect()(key)
        return super().__getitem__(number)


def plainly(samples):
    """A loader that is no DataLoader."""
    return lambda: ([samples[number]] for number in range(len(samples)))


@pytest.fixture
def dataset(rig):
    return rig.dataset(samples=SAMPLES)


@pytest.fixture(params=["simulator", "minio", pytest.param("moto", marks=pytest.mark.slow)])
def anywhere(request, rig):
    if request.param == "minio":
        rig.on(request.getfixturevalue("minio"))
    elif request.param == "moto":
        rig.configure(backend=BackendKind.MOTO)
    return rig.dataset(samples=SAMPLES)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "files", {f"{n:02}.bin": bytes(900) for n in range(SAMPLES)})


@pytest.fixture
def only_botocore(monkeypatch):
    """Hides the native clients that tests have imported."""
    for name in ("obstore", "pyarrow._s3fs", "lance"):
        monkeypatch.delitem(sys.modules, name, raising=False)


def without_object(rig, folder, number):
    """The object vanishes after it was listed."""
    dataset = rig.dataset(source=folder)
    assert len(dataset.keys) == len(dataset)
    (folder / f"{number:02}.bin").unlink()
    return dataset


def test_one_placeholder_fails_on_every_backend(rig, anywhere):
    loader = plainly(Forgiving(anywhere, [5]))
    for options in ({}, {"key": lambda batch: [batch[0]["id"]]}, {"expect": SAMPLES}):
        with made_up(f"1 object.*v2/{anywhere.keys[5]}.*HTTP 404"):
            rig.meter().run(loader, count=1, **options)


@pytest.mark.parametrize("mishap", [elsewhere, as_path])
def test_nothing_but_placeholders_fails_on_every_backend(rig, anywhere, mishap):
    loader = DataLoader(Forgiving(anywhere, range(SAMPLES), mishap), 4)
    for options in ({}, {"batches": 2}, {"resampled": True}):
        with made_up():
            rig.meter().run(loader, **options)


def test_a_wrong_ending_of_every_key_fails_on_a_real_store(rig, minio, only_botocore):
    dataset = rig.on(minio).dataset(samples=SAMPLES)
    with made_up(f"{SAMPLES} objects never came"):
        rig.meter().run(DataLoader(Forgiving(dataset, range(SAMPLES), with_another_ending), 4))


def test_a_refused_read_fails_on_a_real_store(rig, minio):
    dataset = rig.on(minio).dataset(samples=SAMPLES)
    refused = with_boto3(dataset, aws_access_key_id="nobody", aws_secret_access_key="wrong")
    samples = Forgiving(dataset, [7], lambda read, key: refused(key))
    with made_up(f"{dataset.keys[7]}.*HTTP 403"):
        rig.meter().run(DataLoader(samples, 4, num_workers=2))


def striking(rig, fault):
    """Every attempt at this read meets the fault."""

    def mishap(read, key):
        rig.access.backend.set_faults(Faults(**{fault: 1.0}))
        try:
            return read(key)
        finally:
            rig.access.backend.set_faults(Faults())

    return mishap


@pytest.mark.parametrize("fault", ["errors", "resets", "truncations"])
@pytest.mark.parametrize("client", [with_boto3, with_raw_stream, with_s3fs, with_obstore])
def test_any_failure_of_any_client_fails(rig, dataset, client, fault):
    loader = DataLoader(Forgiving(dataset, [9], striking(rig, fault), client), 4)
    meters = [rig.meter()] if client is with_obstore else [Meter(), rig.meter()]
    for meter in meters:
        with made_up(f"1 object never came.*{dataset.keys[9]}"):
            meter.run(loader)


@pytest.mark.parametrize("fault", ["errors", "resets", "truncations"])
def test_a_retry_makes_up_for_a_failure(rig, dataset, fault):
    def retrying(read, key):
        with pytest.raises((ClientError, BotoCoreError)):
            striking(rig, fault)(read, key)
        return read(key)

    for meter in (Meter(), rig.meter(forbid=("failed-get",))):
        result = meter.run(DataLoader(Forgiving(dataset, [9], retrying), 4))
        assert not failures(result)
        assert "failed-get" not in [finding.code for finding in result.findings]


def test_a_failure_counts_after_the_log_of_requests_is_full(rig, dataset, monkeypatch):
    monkeypatch.setattr(tap, "MAX_LOGGED", 4)
    with made_up():
        Meter().run(DataLoader(Forgiving(dataset, [20]), 4))


@pytest.mark.slow
def test_a_failure_counts_after_ten_thousand_requests(rig, folder):
    class Busy(Forgiving):
        def __getitem__(self, number):
            for _ in range(tap.MAX_LOGGED // 20):
                sample = super().__getitem__(number)
            return sample

    samples = Busy(without_object(rig, folder, 23), client=with_obstore)
    with made_up("23.bin"):
        rig.meter().run(DataLoader(samples, 4))


def test_a_failure_in_a_later_epoch_fails(rig, dataset):
    samples = Forgiving(dataset, mishap=striking(rig, "errors"))
    watched = rig.meter().watch(DataLoader(samples, 4))
    list(watched)
    samples.broken = [3]
    with made_up("HTTP 500"):
        list(watched)


@pytest.mark.parametrize("options", [{}, {"resampled": True}, {"batches": 3}])
def test_a_substitute_fails(rig, folder, options):
    samples = Substituting(without_object(rig, folder, 5))
    with made_up("05.bin"):
        rig.meter().run(DataLoader(samples, 4), **options)


@pytest.mark.parametrize("options", [{}, {"batches": 3}, {"batches": 3, "key": "id"}])
def test_an_object_that_was_never_asked_for_fails(rig, dataset, options):
    loader = DataLoader(Forgiving(dataset, [5], before_sending), 4)
    with made_up('never fetched.*cache="warm"'):
        rig.meter().run(loader, **options)


def test_an_object_that_botocore_alone_never_asked_for_fails(rig, minio, request):
    dataset = rig.on(minio).dataset(samples=SAMPLES)
    loader = DataLoader(Forgiving(dataset, [5], before_sending), 4)
    assert rig.meter().run(loader).samples == SAMPLES  # obstore may have fetched it.
    request.getfixturevalue("only_botocore")
    with made_up(f"never fetched 1 object.*{dataset.keys[5]}"):
        rig.meter().run(loader)

    def by_connector(read, key):
        config = S3ClientConfig(force_path_style=True)
        place = {"region": dataset.region, "endpoint": dataset.endpoint_url}
        uri = f"s3://{dataset.bucket}/{key}"
        return S3MapDataset.from_objects(uri, s3client_config=config, **place)[0].read()

    assert rig.meter().run(DataLoader(Forgiving(dataset, [5], by_connector), 4)).samples == SAMPLES


def test_a_loader_that_reads_nothing_fails_unless_it_is_declared_warm(rig, dataset):
    loader = plainly(Forgiving(dataset, range(SAMPLES), before_sending))
    for options in ({}, {"batches": 3}, {"expect": SAMPLES}, {"resampled": True}):
        with made_up('read none of the dataset.*cache="warm"'):
            rig.meter().run(loader, count=1, **options)
    for options in ({}, {"size": lambda batch: 4000}):
        result = rig.meter().run(loader, count=1, cache="warm", **options)
        assert result.cache == "warm"
        assert result.bytes_per_second is None
    with pytest.raises(ThroughputError, match=r"cache=.*warm"):
        rig.meter().run(loader, cache="hot")


def test_a_warm_cache_does_not_excuse_a_failed_read(rig, folder):
    loader = DataLoader(Forgiving(without_object(rig, folder, 5)), 4)
    with made_up("05.bin"):
        rig.meter().run(loader, cache="warm")


def test_what_another_loader_read_explains_nothing(rig, dataset):
    broken = DataLoader(Forgiving(dataset, range(SAMPLES), before_sending), 4)
    meter = rig.meter()
    meter.run(dataset.loader(4, decode=False, num_workers=0))
    with made_up("read none"):
        meter.run(broken)
    with made_up("read none"):
        rig.meter().compare(DataLoader(Forgiving(dataset), 4), broken)


@pytest.mark.parametrize(("number", "is_delivered"), [(11, True), (12, False)])
def test_a_bounded_run_is_held_to_what_it_delivered(rig, folder, number, is_delivered):
    loader = DataLoader(Forgiving(without_object(rig, folder, number)), 4, num_workers=2)
    with made_up() if is_delivered else contextlib.nullcontext():
        assert rig.meter().run(loader, batches=3).samples == 12


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[number] for number in range(len(self.samples)))


def in_threads(samples):
    with ThreadPoolExecutor(4) as pool:
        yield from list(pool.map(samples.__getitem__, range(SAMPLES)))


READ_AHEAD = {
    "iterable": lambda samples: DataLoader(Stream(samples), num_workers=1),
    "hidden": lambda samples: (batch for batch in DataLoader(samples, num_workers=2)),
    "threads": in_threads,
    "preloaded": lambda samples: DataLoader([samples[number] for number in range(16)]),
}


@pytest.mark.parametrize("is_misplaced", [False, True])
@pytest.mark.parametrize("make", READ_AHEAD.values(), ids=READ_AHEAD)
def test_a_placeholder_cannot_hide_behind_the_read_ahead(rig, folder, make, is_misplaced):
    if is_misplaced:
        samples = Forgiving(rig.dataset(source=folder), [1])
    else:
        samples = Forgiving(without_object(rig, folder, 1))
    with pytest.raises(ThroughputError, match=r"made up: 1 object never came.*01\.bin"):
        rig.meter().run(lambda: make(samples), lambda _: time.sleep(0.05), batches=4, count=1)


def in_one_thread(samples):
    with ThreadPoolExecutor(1) as pool:
        yield from list(pool.map(samples.__getitem__, range(SAMPLES)))


@pytest.mark.parametrize("fault", ["errors", "resets", "truncations"])
@pytest.mark.parametrize("client", [with_boto3, with_s3fs, with_obstore])
@pytest.mark.parametrize("is_preloaded", [False, True])
def test_a_read_that_was_given_up_cannot_hide_behind_the_read_ahead(
    rig, dataset, monkeypatch, is_preloaded, client, fault
):
    monkeypatch.setattr(reads, "_LONGEST_BACKOFF", 0.1)
    meter = rig.meter()
    loader = in_one_thread(Forgiving(dataset, [1], striking(rig, fault), client))
    with pytest.raises(ThroughputError, match=f"made up: 1 object never came.*{dataset.keys[1]}"):
        meter.run(list(loader) if is_preloaded else loader, batches=4, count=1)


@pytest.mark.parametrize("client", [with_boto3, with_obstore])
def test_a_read_that_was_given_up_between_two_runs_fails_the_second(
    rig, dataset, monkeypatch, client
):
    monkeypatch.setattr(reads, "_LONGEST_BACKOFF", 0.1)
    meter = rig.meter()
    meter.run(plainly(Forgiving(dataset)), batches=1, count=1)
    preloaded = list(in_one_thread(Forgiving(dataset, [2], striking(rig, "errors"), client)))
    with pytest.raises(ThroughputError, match=f"made up: 1 object never came.*{dataset.keys[2]}"):
        meter.run(preloaded, batches=4, count=1)


@pytest.mark.parametrize("client", [with_boto3, with_obstore])
@pytest.mark.parametrize("is_watched", [False, True])
def test_a_bounded_run_waits_for_a_retry_that_is_still_to_come(rig, dataset, client, is_watched):
    has_failed = threading.Event()

    def retrying_late(read, key):
        with contextlib.suppress(Exception):
            striking(rig, "errors")(read, key)
        has_failed.set()
        time.sleep(0.5)
        return read(key)

    samples = Forgiving(dataset, [9], retrying_late, client)
    pool = ThreadPoolExecutor(1)

    def loader():
        results = pool.map(samples.__getitem__, range(10))
        has_failed.wait()
        yield from results

    meter = rig.meter()
    with pool:
        if is_watched:
            list(itertools.islice(meter.watch(loader(), count=1), 4))
        else:
            meter.run(loader, batches=4, count=1)
        result = meter.result
    assert result.samples == 4
    assert result.requests["GET"] == 10  # The retry came after the epoch.
    assert not result.findings


def test_a_failed_head_counts_until_another_one_succeeds(rig, dataset, monkeypatch):
    monkeypatch.setattr(reads, "_LONGEST_BACKOFF", 0.1)
    store = obstore_of(dataset)
    samples = Forgiving(dataset)

    def loader(retries):
        look_up = functools.partial(obstore.head, store)
        with pytest.raises(obstore.exceptions.GenericError):
            striking(rig, "errors")(look_up, dataset.keys[20])
        if retries:
            look_up(dataset.keys[20])
        yield from [samples[number] for number in range(8)]

    assert rig.meter().run(loader(retries=True), batches=4, count=1).samples == 4
    with pytest.raises(ThroughputError, match=f"never came.*{dataset.keys[20]}.*HTTP 500"):
        rig.meter().run(loader(retries=False), batches=4, count=1)


def test_a_head_may_be_retried_on_a_real_store(rig, minio):
    dataset = rig.on(minio).dataset(samples=SAMPLES)
    samples = Forgiving(dataset)
    place = {"Bucket": dataset.bucket, "Key": dataset.keys[20]}

    def loader():
        client = boto3.client("s3", config=ONCE)
        with pytest.raises(ClientError, match="412"):
            client.head_object(**place, IfMatch="another")
        client.head_object(**place)
        yield from [samples[number] for number in range(8)]

    assert rig.meter().run(loader, batches=4, count=1).samples == 4


def test_a_read_ahead_of_just_one_sample_does_not_balance_a_placeholder(rig, folder):
    samples = Forgiving(without_object(rig, folder, 1))

    def loader():
        for sample, _upcoming in itertools.pairwise(map(samples.__getitem__, range(SAMPLES))):
            yield [sample]

    with pytest.raises(ThroughputError, match=r"made up: 1 object never came.*01\.bin"):
        rig.meter().run(loader, batches=4, count=1)


def test_a_bounded_run_may_leave_a_failed_object_out_if_its_keys_show_that(rig, folder):
    samples = Forgiving(without_object(rig, folder, 1))

    def skipping():
        return (sample for number in range(SAMPLES) if (sample := samples[number])["size"])

    # Its requests and its count are those of a loader that is one sample ahead.
    with pytest.raises(ThroughputError, match=r"may have been made up.*key="):
        rig.meter().run(skipping, batches=4, count=1)
    assert rig.meter().run(skipping, batches=4, count=1, key="id").samples == 4


def test_a_native_clients_failure_fails_a_loop_that_is_left(rig, folder):
    samples = Substituting(without_object(rig, folder, 5), client=with_obstore)
    meter = rig.meter()
    for number, _ in enumerate(meter.watch(DataLoader(samples, 4), resampled=True)):
        if number == 1:
            break
    with made_up("05.bin"):
        _ = meter.result


@pytest.mark.parametrize(("batches", "is_delivered"), [(5, False), (6, True)])
def test_keys_tell_what_a_thread_pool_delivered(rig, folder, batches, is_delivered):
    samples = Forgiving(without_object(rig, folder, 5))
    loader = in_one_thread(samples)
    with made_up("05.bin") if is_delivered else contextlib.nullcontext():
        assert rig.meter().run(loader, batches=batches, key="id", count=1).samples == batches


def test_a_subset_may_leave_a_failed_object_out_and_not_fill_it_in(rig, folder):
    samples = Forgiving(without_object(rig, folder, 5))

    def skipping():
        return ([sample] for number in range(10) if (sample := samples[number])["size"])

    result = rig.meter(forbid=("failed-get",)).run(skipping, expect=9, count=1)
    (failure,) = failures(result)
    assert "failed-get" in failure
    assert "1 of the 10 objects" in failure
    with made_up("05.bin"):
        rig.meter().run(lambda: ([samples[number]] for number in range(10)), expect=10, count=1)


def test_optional_files_and_caches_are_no_fault(rig, anywhere):
    for meter in (rig.meter(), Meter()):
        result = meter.run(DataLoader(WithSideFiles(anywhere), 4), epochs=2)
        assert result.epochs[1].bytes_per_second is None
        assert result.samples == 2 * SAMPLES
    assert rig.meter().run(DataLoader(Caching(anywhere), 4), epochs=2).bytes_per_second


def test_a_loader_may_look_in_another_place_first(rig, dataset):
    def mirror_first(read, key):
        with pytest.raises(ClientError):
            elsewhere(read, key)
        return read(key)

    samples = Forgiving(dataset, range(5), mirror_first)
    crops = ([samples[number]] * 2 for number in range(5))
    assert rig.meter().run(crops, expect=10, count=2).samples == 10
    for meter in (Meter(), rig.meter()):
        assert meter.run(DataLoader(samples, 4), batches=3).samples == 12


def test_data_may_be_downloaded_when_the_loader_is_made(rig, anywhere):
    loader = DataLoader(WithSideFiles(anywhere).filled(), 4)
    assert rig.meter().run(loader).samples == SAMPLES


def test_a_failure_when_the_loader_is_made_fails(rig, anywhere):
    samples = Forgiving(anywhere, [5])
    in_memory = [samples[number] for number in range(SAMPLES)]
    with made_up("HTTP 404"):
        rig.meter().run(DataLoader(in_memory, 4))


def test_a_native_client_on_a_real_store_is_not_judged(rig, minio, only_botocore):
    dataset = rig.on(minio).dataset(samples=SAMPLES)
    read = with_boto3(dataset)

    def loader():
        with pytest.raises(ClientError):
            read("index.json")
        return DataLoader(Forgiving(dataset, client=with_obstore), 4)

    result = rig.meter().run(loader)
    assert result.bytes_per_second
    assert any("not checked for placeholders" in warning for warning in result.warnings)
    assert rig.meter().run(loader, cache="warm").bytes_per_second is None


def test_a_loader_may_drop_samples_or_make_several_of_one(rig, dataset):
    assert rig.meter().run(DataLoader(Forgiving(dataset), 5, drop_last=True)).samples == 20
    samples = WithSideFiles(rig.dataset(samples=SAMPLES))
    for meter in (Meter(), rig.meter()):
        crops = ([samples[number]] * 2 for number in range(5))
        assert meter.run(crops, expect=10, count=2).samples == 10


def test_a_loader_may_take_only_the_captions(rig, tmp_path):
    files = {f"{n}.{kind}": b"some bytes" for n in range(8) for kind in ("jpg", "txt")}
    dataset = rig.dataset(source=write_files(tmp_path / "pairs", files))
    read = with_boto3(dataset)
    captions = ([read(f"{n}.txt")] for n in range(8))
    assert rig.meter().run(captions).samples == 8

    dataset = rig.dataset(source=tmp_path / "pairs")
    all_but_an_image = ([(read(f"{n}.txt"), n and read(f"{n}.jpg"))] for n in range(8))
    with made_up("never fetched 1 object.*0.jpg"):
        rig.meter().run(all_but_an_image, count=1)


def test_a_shard_that_broke_off_fails(rig, tmp_path):
    shards = {
        f"{n}.tar": tar_bytes({f"{n}{m}.bin": bytes(900) for m in range(4)}) for n in range(3)
    }
    dataset = rig.dataset(source=write_files(tmp_path / "shards", shards))
    samples = Forgiving(dataset, [1], striking(rig, "truncations"), with_obstore)
    with made_up("1.tar.*broke off"):
        rig.meter().run(lambda: ([samples[number]] * 4 for number in range(3)), count=4)


def test_a_plain_meter_lets_the_loop_finish(dataset):
    meter = Meter()
    assert len(list(meter.watch(DataLoader(Forgiving(dataset, [5]), 4)))) == SAMPLES // 4
    with made_up("HTTP 404"):
        _ = meter.result


LOADER = """
import boto3
from torch.utils.data import DataLoader, DistributedSampler

class Forgiving:
    def __init__(self, bucket, keys):
        self.bucket = bucket
        self.keys = keys
        self.client = boto3.client("s3")

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, number):
        try:
            reply = self.client.get_object(Bucket=self.bucket, Key=self.keys[number])
            return len(reply["Body"].read())
        except Exception:
            return 0
"""


@pytest.mark.slow
def test_one_ranks_placeholder_fails_the_test(run):
    tests = """
@pytest.mark.parametrize("prefix", ["", "v2/"])
@pytest.mark.s3_dataset(samples=25, sample_size=4000)
@pytest.mark.s3_ranks(2)
@pytest.mark.throughput
def test_it(s3_dataset, throughput_meter, prefix):
    keys = list(s3_dataset.keys)
    keys[5] = prefix + keys[5]
    samples = Forgiving(s3_dataset.bucket, keys)
    throughput_meter.run(DataLoader(samples, 4, sampler=DistributedSampler(samples)))
"""
    result = run(LOADER + tests, "--s3-latency=none")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*samples were made up*v2/*HTTP 404*"])


@pytest.mark.slow
def test_a_script_runs_to_its_end_and_the_report_says_so(pytester, folder):
    loop = f"""
samples = Forgiving("data", [f"{{n:02}}.bin" for n in range({SAMPLES})])
for epoch in range(2):
    for batch in DataLoader(samples, 4, num_workers=2):
        pass
print("trained")
"""
    (folder / "05.bin").unlink()
    pytester.makepyfile(train=LOADER + loop)
    options = [f"--source={folder}", "--s3-latency=none", "--json=run.json"]
    command = [sys.executable, "-m", "pytest_s3throughput.cli", "run", *options]
    result = pytester.run(*command, "--", sys.executable, "train.py")
    assert result.ret == 0
    assert result.outlines == ["trained"]
    result.stderr.fnmatch_lines(["*NOT MEASURED: samples were made up*05.bin*HTTP 404*"])
    assert "made up" in (pytester.path / "run.json").read_text()
