"""Reading from a real store is priced before it starts, and capped. On MinIO."""

import pytest

from pytest_s3throughput.backends.aws import BucketStore
from pytest_s3throughput.results.errors import AuditError, SettingError

from ..support.rig import image_bytes, read_all, tar_bytes

pytestmark = pytest.mark.slow

SHARDS = {
    f"in/{shard}.tar": tar_bytes({f"{shard}-{n}.bin": bytes([n]) * 4000 for n in range(4)})
    for shard in range(10)
}
SHARD = len(SHARDS["in/0.tar"])


@pytest.fixture
def fetched(monkeypatch):
    """The shards that the plugin itself downloads."""
    names = []
    local_copy = BucketStore.local_copy
    monkeypatch.setattr(
        BucketStore, "local_copy", lambda store, name: names.append(name) or local_copy(store, name)
    )
    return names


@pytest.fixture
def said():
    return []


@pytest.fixture
def shards(rig, minio, said):
    minio.put(SHARDS)

    def dataset(cap, **asked):
        rig.on(minio, max_transfer=int(cap * SHARD)).resources.progress.say = said.append
        return rig.dataset(source=f"s3://{minio.bucket}/in", **asked)

    return dataset


class OwnLoader:
    """Batches of four, of whose reads the plugin knows nothing."""

    def __init__(self, batches=10):
        self.batches = batches
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([[b"sample"] * 4] * self.batches)


def test_indexing_some_samples_reads_only_their_shards_within_the_cap(shards, fetched, said):
    with pytest.raises(SettingError, match=r"indexing 8 samples.*above the cap.*--s3-max-transfer"):
        len(shards(0.9, samples=8))
    assert not fetched
    with pytest.raises(SettingError, match=r"indexing 40 samples.*would read 184 KB"):
        len(shards(5, samples=40))
    assert fetched == ["0.tar"]
    assert len(shards(2, samples=8)) == 8 and fetched[1:] == ["0.tar", "1.tar"]
    assert "reads 20.5 KB in about 1 request" in said[-1]


def test_repacking_is_capped_and_fetches_each_shard_once(rig, shards, fetched, minio):
    with pytest.raises(SettingError, match=r"indexing and then repacking.*410 KB, above the cap"):
        shards(19, shard_size=5000)
    assert not fetched and sorted(minio.stored()) == sorted(SHARDS)
    dataset = shards(20, shard_size=5000)
    assert len(dataset.keys) == len(read_all(dataset)) == 40
    assert len(fetched) == 20 and rig.resources.transfers.read.total == 20 * SHARD


def test_pack_and_tune_are_capped(command, minio, tmp_path):
    minio.put({f"{n}.jpg": image_bytes(n) for n in range(20)})
    source = f"s3://{minio.bucket}"
    shared = [f"--s3-endpoint-url={minio.url}"]
    for arguments in (("pack", source, tmp_path / "out"), ("tune", source, "--rate=1")):
        code, output = command(
            *arguments, *shared, "--s3-max-transfer=5KB", "--s3-data-dir", tmp_path
        )
        assert code == 2 and "above the cap of 5 KB" in output
    assert not (tmp_path / "out").exists()
    assert "in about 20 requests" in command("pack", source, tmp_path / "out", *shared)[1]


def test_a_measurement_is_priced_and_refused_before_its_first_byte(rig, minio, said):
    rig.on(minio, max_transfer=10**6, prices={"GET": 10}).resources.progress.say = said.append
    rig.dataset()
    loader = OwnLoader(12)
    with pytest.raises(
        SettingError, match=r"3 rounds of 2 epochs.*above the cap of 1 MB.*batches="
    ):
        rig.meter().run(loader, rounds=3, epochs=2)
    with pytest.raises(SettingError, match="with the test's other loaders"):
        rig.meter().compare(loader, loader, rounds=3)
    assert not loader.passes


def test_the_price_has_bytes_requests_dollars_and_egress(rig, minio, said):
    rig.on(minio, prices={"GET": 10}).resources.progress.say = said.append
    minio.put({f"{n}.bin": bytes(250_000) for n in range(8)})
    rig.dataset(source=f"s3://{minio.bucket}")
    rig.meter().run(OwnLoader(2), rounds=5)
    assert said == [
        f"reading 5 rounds of s3://{minio.bucket}/: 10 MB in about 40 requests, $0.4000 at S3's "
        "prices, plus up to $0.0009 of egress from outside the bucket's region"
    ]


def test_the_cap_covers_the_whole_run_and_epochs_that_fail(rig, shards, minio):
    shards(45)
    rig.meter().run(OwnLoader())  # and its index
    with pytest.raises(AuditError):
        rig.meter().run(OwnLoader(9))
    rig.dataset(source=f"s3://{minio.bucket}/in")
    watched = rig.meter().watch(loader := OwnLoader())
    list(watched)
    with pytest.raises(
        SettingError, match=r"next epoch.*205 KB, and this run has read about 819 KB"
    ):
        list(watched)
    assert loader.passes == 1


def test_a_loader_that_delivers_the_data_many_times_is_charged_for_it(rig, shards):
    len(shards(55))
    with pytest.raises(SettingError, match=r"next epoch.*614 KB"):
        rig.meter().run(loader := OwnLoader(30), resampled=True, rounds=2)
    assert loader.passes == 1


@pytest.mark.parametrize("bound", [{"batches": 2}, {"seconds": 0.05}])
def test_a_part_of_a_huge_source_is_measured_unindexed(rig, shards, fetched, bound):
    shards(3.5)
    with pytest.raises(SettingError, match=r"1 round.*with the index for its audit"):
        rig.meter().run(OwnLoader())
    with pytest.raises(SettingError, match=r"1 round.* 205 KB, above"):
        rig.meter().run(OwnLoader(), expect=40)
    loader = OwnLoader(10**6)
    with pytest.raises(SettingError, match="next epoch"):
        rig.meter().run(loader, rounds=5, **bound)
    assert loader.passes == 3 and not fetched


def test_one_shard_tells_what_further_bounded_epochs_read(rig, shards, fetched):
    shards(20)
    rig.meter().run(loader := OwnLoader(), batches=5)
    assert not fetched
    with pytest.raises(SettingError, match=r"next epoch.*would read 102 KB"):
        rig.meter().run(loader, batches=5, rounds=10)
    assert loader.passes == 3 and len(fetched) == 1


@pytest.mark.parametrize("client", ["boto3", "obstore"], ids=["counted", "estimated"])
def test_built_in_loaders_are_charged_for_what_no_cache_serves(rig, shards, client):
    dataset = shards(35, client=f"{client}+cache")
    read = rig.resources.transfers.read
    loader = dataset.loader(4, decode=False)
    rig.meter().run(loader, epochs=5, rounds=2)
    assert read.total == 30 * SHARD
    with pytest.raises(SettingError, match="this run has read about 614 KB"):
        rig.meter().run(loader)


def test_local_backends_have_no_cap(rig, said):
    rig.configure(max_transfer=1).resources.progress.say = said.append
    assert rig.meter().run(rig.dataset().loader(4)).samples == 48 and not said


def test_ranks_share_the_runs_cap(run, minio):
    minio.put({f"{n}.bin": bytes(1000) for n in range(16)})
    outcome = run(
        """
        pytestmark = pytest.mark.throughput

        def test_before(s3_dataset, throughput_meter):
            throughput_meter.run([[b"a"] * 4] * 4)

        @pytest.mark.s3_ranks(2)
        def test_on_ranks(s3_dataset, throughput_meter):
            throughput_meter.run([[b"a"] * 4] * 2)

        def test_after(s3_dataset, throughput_meter):
            throughput_meter.run([[b"a"] * 4] * 4)
        """,
        *(f"--s3-source=s3://{minio.bucket}", f"--s3-endpoint-url={minio.url}"),
        "--s3-max-transfer=40KB",
    )
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["*on ranks: *16 KB*", "*this run has read about 32 KB*"])
