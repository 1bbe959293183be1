import io
import multiprocessing
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from pytest_s3throughput.datasets.layout import Synthesizer
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.loader.batches import decode_pillow, decode_turbo
from pytest_s3throughput.loader.loader import RankSampler, Schedule, deal, through_buffer
from pytest_s3throughput.results.errors import DataError, SettingError

from ..support.rig import image_bytes, read_all

LAYOUTS = pytest.mark.parametrize("shard_size", [None, 20_000], ids=["objects", "shards"])


def keys_of(loader):
    return [key for batch in loader for key in batch["key"]]


@LAYOUTS
def test_a_batch(rig, shard_size):
    loader = rig.dataset(shard_size=shard_size).loader(32)
    batch = next(iter(loader))
    assert isinstance(loader, DataLoader) and (loader.batch_size, len(loader)) == (32, 2)
    assert isinstance(loader.dataset, IterableDataset) == bool(shard_size)
    assert list(batch) == ["image", "label", "key"]
    assert (batch["image"].shape, batch["image"].dtype) == ((32, 3, 224, 224), torch.uint8)
    assert batch["label"].tolist() == [int(key[:3]) for key in batch["key"]]


@pytest.mark.slow
def test_a_sweep_of_workers_in_one_process_delivers_the_same(rig):
    expected = read_all(rig.dataset(samples=256))
    for workers, client in ((1, "fsspec"), (16, "fsspec"), (32, "s3torchconnector")):
        assert read_all(rig.dataset(samples=256, workers=workers, client=client)) == expected
    assert not multiprocessing.active_children()


@LAYOUTS
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_is_reshuffled_from_the_seed(rig, shard_size, persistent):
    dataset = rig.dataset(shard_size=shard_size, workers=2)
    loader = dataset.loader(4, persistent_workers=persistent)
    first = keys_of(loader)
    second = keys_of(loader)
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 48
    twin = dataset.loader(4)
    assert [keys_of(twin), keys_of(twin)] == [first, second]
    assert keys_of(dataset.loader(4, seed=1)) != first


def test_a_shuffle_buffer_mixes_shards(rig):
    dataset = rig.dataset(shard_size=20_000)
    stored = keys_of(dataset.loader(shuffle=False))
    mixed = keys_of(dataset.loader(shuffle=False, shuffle_buffer=16))
    assert stored == sorted(stored) == sorted(mixed) != mixed


@LAYOUTS
def test_drop_last_is_understood(rig, shard_size):
    loader = rig.dataset(shard_size=shard_size, workers=2).loader(7, drop_last=True)
    batches = len(loader)
    assert rig.meter().run(loader).samples == 7 * batches == 42


def test_fewer_shards_than_workers_is_said(rig):
    result = rig.meter().run(rig.dataset(shard_size=100_000, workers=4).loader(4))
    expected = "2 of 4 workers have no work (2 shards for 4 workers)"
    assert any(expected in warning for warning in result.warnings)


@pytest.mark.parametrize("shard_size", [None, 4 * 10**6, 64 * 10**6])
@pytest.mark.parametrize("workers", [0, 3, 16])
def test_default_sizes_give_every_worker_equal_work(shard_size, workers):
    spec = DatasetSpec(shard_size=shard_size).sized_for(workers, measured=True)
    assert spec.samples >= 4 * 128 * workers
    assert spec.samples % (spec.samples_per_shard * max(workers, 1)) == 0


def test_arguments_pass_through_and_secrets_are_not_recorded(rig):
    offset = 5
    loader = rig.dataset(client="fsspec", workers=1).loader(
        8,
        decode=lambda data: len(data) + offset,
        prefetch_factor=5,
        collate_fn=lambda samples: [sample["image"] for sample in samples],
        client_options={"default_block_size": 2**23, "key": "k", "secret": "hunter2"},
    )
    sizes = []
    result = rig.meter().run(loader, sizes.extend)
    assert sum(sizes) == result.bytes_delivered + 48 * offset
    assert result.settings["prefetch_factor"] == 5
    expected = {"default_block_size": 2**23, "key": "hidden", "secret": "hidden"}
    assert result.settings["client_options"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"decode": "pilow"}, "Did you mean 'pillow'"),
        ({"prefetch": 2}, "prefetch"),
        ({"client_options": {"partsize": 1}}, "partsize"),
    ],
)
def test_bad_arguments_are_named(rig, options, message):
    with pytest.raises(SettingError, match=message):
        list(rig.dataset().loader(**options))


@given(st.lists(st.integers(0, 50), max_size=40), st.integers(1, 12), st.integers(0, 9))
def test_shards_are_dealt_once_and_evenly(sizes, readers, epoch):
    hands = deal(sizes, readers, 7, epoch)
    assert sorted(shard for hand in hands for shard in hand) == list(range(len(sizes)))
    loads = [sum(sizes[shard] for shard in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@given(st.integers(0, 200), st.integers(1, 9), st.integers(0, 9))
def test_samples_are_split_among_ranks_once(samples, ranks, epoch):
    samplers = [RankSampler(samples, Schedule(3, rank, ranks, epoch)) for rank in range(ranks)]
    assert sorted(number for sampler in samplers for number in sampler) == list(range(samples))
    assert sum(map(len, samplers)) == samples


@given(st.lists(st.integers()), st.integers(1, 9))
def test_the_shuffle_buffer_loses_nothing(items, size):
    assert sorted(through_buffer(items, size, random.Random(0))) == sorted(items)


def psnr(data):
    error = (decode_turbo(data).float() - decode_pillow(data).float()).square().mean()
    return float(10 * torch.log10(255**2 / error))


@pytest.mark.parametrize("size", [(449, 449), (673, 901), (1345, 1345)])
def test_scaled_decoding_agrees_with_pillow_at_awkward_sizes(photos, size):
    for path in (path for path in photos if path.stat().st_size > 70_000):
        buffer = io.BytesIO()
        Image.open(path).resize(size).save(buffer, "JPEG", quality=90)
        assert psnr(buffer.getvalue()) >= 33, path.name


def test_the_fast_decoder_agrees_with_pillow_on_photographs(photos):
    assert len(photos) > 20
    assert min(psnr(path.read_bytes()) for path in photos) >= 33


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "L"},
        {"mode": "CMYK"},
        {"progressive": True},
        {"size": (1, 1)},
        {"size": (3, 900)},
        {"size": (7000, 5000)},
        {"format": "PNG", "mode": "RGBA"},
        {"format": "PNG", "mode": "P"},
        {"format": "WEBP"},
    ],
    ids=str,
)
def test_kinds_of_image(options):
    data = image_bytes(**options)
    assert decode_turbo(data).shape == (3, 224, 224) and psnr(data) >= 33


@pytest.mark.parametrize("decode", [decode_turbo, decode_pillow])
def test_bad_images_are_refused(decode):
    whole = image_bytes(size=(400, 300))
    at = whole.index(b"\xff\xc0") + 5
    for data, cause in (
        (whole[: len(whole) // 2], "corrupt"),
        (b"text", "not an image"),
        (b"", "empty"),
        (whole[:at] + b"\xf0\x00\xf0\x00" + whole[at + 4 :], "limit"),
    ):
        with pytest.raises(DataError, match=cause):
            decode(data)


@pytest.mark.parametrize("size", [10_000, 115_000, 2_800_000])
def test_synthetic_samples_are_seeded_distinct_and_of_their_size(size):
    first, second = (Synthesizer(size, 0).sample(number).data for number in (0, 1))
    assert len(first) == pytest.approx(size, rel=0.05) and first != second
    assert Synthesizer(size, 0).sample(0).data == first != Synthesizer(size, 1).sample(0).data


def test_a_loader_is_remade_with_other_workers_and_a_client_of_its_own(rig):
    loader = rig.dataset().loader(8, decode=False, drop_last=True)
    remade = loader.remake(num_workers=1)
    assert (remade.num_workers, remade.batch_size, remade.drop_last) == (1, 8, True)
    assert remade._client is not loader._client
    assert [batch["key"] for batch in remade] == [batch["key"] for batch in loader]
