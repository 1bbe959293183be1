import itertools

import boto3
import pytest
from s3torchconnector import S3ClientConfig, S3IterableDataset
from torch.utils.data import DataLoader, RandomSampler

from pytest_s3throughput.loader.loader import RankSampler
from pytest_s3throughput.loader.workers import context
from pytest_s3throughput.results.errors import AuditError


def key_of(reader):
    reader.read()
    return reader.key


def connector_loader(dataset, sharded):
    samples = S3IterableDataset.from_prefix(
        dataset.uri,
        region=dataset.region,
        endpoint=dataset.endpoint_url,
        s3client_config=S3ClientConfig(force_path_style=True, unsigned=True),
        transform=key_of,
        enable_sharding=sharded,
    )
    return DataLoader(samples, 4, num_workers=2, multiprocessing_context=context())


@pytest.mark.slow
def test_every_worker_reading_everything_is_named(rig):
    dataset = rig.dataset()
    assert rig.meter().run(connector_loader(dataset, sharded=True), key=list).samples == 48
    with pytest.raises(AuditError, match=r"96 of 48.*2 times as fast.*enable_sharding=True"):
        rig.meter().run(connector_loader(dataset, sharded=False))
    with pytest.raises(AuditError, match=r"distinct keys.*enable_sharding=True"):
        rig.meter().run(connector_loader(dataset, sharded=False), key=list, batches=6)


def test_a_duplicate_that_hides_a_loss_takes_keys_to_find(rig):
    keys = rig.dataset().keys
    batches = [[key] for key in [keys[1], *keys[1:]]]
    assert rig.meter().run(batches, cache="warm").samples == 48
    with pytest.raises(AuditError, match="47 distinct keys"):
        rig.meter().run(batches, key=list)


def test_missing_samples_void_the_result_unless_declared(rig):
    keys = rig.dataset().keys
    loader = DataLoader(keys, 10, drop_last=True)
    assert rig.meter().run(loader, cache="warm").samples == 40
    with pytest.raises(AuditError, match=r"delivered 40 of 48.*drop_last=True"):
        rig.meter().run(list(loader))
    assert rig.meter().run(list(loader), drop_last=True, cache="warm").samples == 40
    with pytest.raises(AuditError, match="expect=20"):
        rig.meter().run(list(loader)[:2], drop_last=True)
    assert rig.meter().run(list(loader)[:2], expect=20, cache="warm").read_amplification is None


def test_resampling_is_understood_or_declared(rig):
    keys = rig.dataset().keys
    loader = DataLoader(keys, 10, sampler=RandomSampler(keys, True, 100))
    assert rig.meter().run(loader, key=list, cache="warm").samples == 100
    assert rig.meter().run(list(loader), key=list, resampled=True, cache="warm").samples == 100
    endless = itertools.cycle([key] for key in keys)
    assert rig.meter().run(endless, key=list, batches=120, cache="warm").samples == 120


def test_our_loader_audits_itself_without_a_meter(rig, monkeypatch):
    monkeypatch.setattr(RankSampler, "__iter__", lambda self: iter([0, *range(47)]))
    with pytest.raises(AuditError, match="1 sample arrived more than once, first s3://"):
        list(rig.dataset().loader(8))


def test_a_wrapper_that_drops_our_batches_is_caught(rig):
    loader = rig.dataset().loader(8)
    with pytest.raises(AuditError, match="24 of 48"):
        rig.meter().run(itertools.islice(loader, 0, None, 2))
    assert rig.meter().run(batch["image"] for batch in loader).read_amplification == 1


def test_a_users_requests_are_counted_and_a_warm_round_is_not_passed_off_as_cold(rig):
    dataset = rig.dataset()
    s3 = boto3.client("s3")
    kept = {}

    def caching_loader():
        for key in dataset.keys:
            if key not in kept:
                s3.head_object(Bucket=dataset.bucket, Key=key)
                kept[key] = s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()
            yield [kept[key]]

    result = rig.meter(rounds=3).run(caching_loader)
    assert (result.requests, result.requests_per_sample) == ({"GET": 48, "HEAD": 48}, 2)
    assert result.bytes_fetched == result.bytes_delivered == sum(map(len, kept.values()))
    assert result.cost_per_epoch == pytest.approx(96 / 1000 * 0.0004)
    assert (result.cache, len(result.rounds)) == ("cold", 1)
    assert any("2 of 3 rounds were served from a warm cache" in w for w in result.warnings)


def test_lost_samples_are_named_by_key_and_shard(rig):
    dataset = rig.dataset()
    batches = [[f"s3://{dataset.bucket}/{key}"] for key in dataset.keys]
    name = dataset.keys[7].removeprefix(dataset.prefix)
    with pytest.raises(AuditError, match=rf"47 of 48.*Lost: '{name}'\.$"):
        rig.meter().run(batches[:7] + batches[8:], key=list)
    with pytest.raises(AuditError, match=r"expect=40\.$"):  # keys that say nothing of the dataset
        rig.meter().run([[number] for number in range(40)], key=list)

    rig.dataset(shard_size=50_000)
    index = rig.access.index()
    second = index.samples_of(1)
    kept = [[index.key(number)] for number in range(48) if number not in second]
    expected = rf"and {len(second) - 3} more; {len(second)} of {len(second)} in {index.name(1)}"
    with pytest.raises(AuditError, match=rf"Lost: '{index.key(second[0])}', .*{expected}"):
        rig.meter().run(kept, key=list)
