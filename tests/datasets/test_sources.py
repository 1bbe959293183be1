"""Prefixes and folders as people keep them."""

import json

import pytest

from pytest_s3throughput.results.errors import DataError, SettingError, StoreError

from ..support.rig import image_bytes, read_all, tar_bytes, write_files

NAMES = ["cat/a b", "cat/c+d", "cat/100%", "dog/e#f", "dog/naïve 犬"]
IMAGES = {f"{name}.jpg": image_bytes(number) for number, name in enumerate(NAMES)}
CLEAN = sorted((name, int(name.startswith("dog")), IMAGES[f"{name}.jpg"]) for name in NAMES)
CLUTTER = dict.fromkeys(
    [
        "_SUCCESS",
        ".DS_Store",
        "README.md",
        "LICENSE",
        "labels.csv",
        "cat/._a b.jpg",
        "cat/Thumbs.db",
    ],
    b"clutter",
)


def under(prefix, files):
    return {prefix + name: data for name, data in files.items()}


@pytest.mark.parametrize("path", ["train", "train/"])
def test_a_cluttered_prefix_gives_the_clean_samples_and_is_not_written_to(rig, minio, path):
    minio.put(under("train/", IMAGES | CLUTTER) | under("train2/", IMAGES) | {"train/empty/": b""})
    before = minio.stored()
    rig.configure(endpoint_url=minio.url)
    dataset = rig.dataset(source=f"s3://{minio.bucket}/{path}", workers=2)
    assert (dataset.uri, len(dataset)) == (f"s3://{minio.bucket}/train/", 5)
    assert read_all(dataset) == CLEAN
    assert minio.stored() == before


@pytest.mark.parametrize("measured", [True, False], ids=["simulated", "moto"])
def test_a_cluttered_folder(rig, tmp_path, measured):
    dataset = rig.dataset(source=write_files(tmp_path, IMAGES | CLUTTER), measured=measured)
    assert read_all(dataset) == CLEAN


def test_a_source_is_repacked_under_our_own_prefix(rig, minio):
    minio.put(under("train/", IMAGES))
    dataset = rig.on(minio).dataset(source=f"s3://{minio.bucket}/train", shard_size=2000)
    assert len(dataset.keys) > 1 and read_all(dataset) == CLEAN
    assert {key for key in minio.stored() if not key.startswith("s3throughput/")} == set(
        under("train/", IMAGES)
    )


def test_a_public_source_is_read_unsigned(rig, minio, monkeypatch):
    minio.put(IMAGES)
    resources = [f"arn:aws:s3:::{minio.bucket}{tail}" for tail in ("", "/*")]
    statement = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [statement | {"Resource": resources}]}
    minio.s3.put_bucket_policy(Bucket=minio.bucket, Policy=json.dumps(policy))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    dataset = rig.configure(endpoint_url=minio.url).dataset(source=f"s3://{minio.bucket}")
    for client in ("s3torchconnector", "fsspec", "boto3", "obstore"):
        assert read_all(dataset, client=client) == CLEAN


def test_more_than_a_thousand_keys_that_are_not_images(rig, tmp_path):
    served = rig.dataset(
        source=write_files(tmp_path / "a", {f"{n}.npy": b"%d" % n for n in range(1100)})
    )
    dataset = rig.configure(endpoint_url=served.endpoint_url).dataset(source=served.uri)
    assert repr(dataset).endswith("on simulated>")  # although it was named like a real store
    batches = dataset.loader(decode=int, concurrency=4)
    assert sorted(n for batch in batches for n in batch["image"].tolist()) == list(range(1100))
    with pytest.raises(DataError, match=r"\.npy: it is not an image.*decode=False"):
        list(dataset.loader())


def test_label_files_and_a_png_named_jpeg(rig, tmp_path):
    files = {"a.JPEG": image_bytes(format="PNG"), "a.cls": b"\xef\xbb\xbf7\r\n", "a.json": b"{}"}
    (batch,) = rig.dataset(source=write_files(tmp_path, files)).loader()
    assert (batch["key"], batch["label"].tolist()) == (["a"], [7])


def test_brace_patterns(rig, tmp_path):
    write_files(
        tmp_path, {f"shard-{n:03d}.tar": tar_bytes({f"{n}.jpg": image_bytes()}) for n in range(5)}
    )
    dataset = rig.dataset(source=tmp_path / "shard-{001..003}.tar")
    assert [key for key, _, _ in read_all(dataset)] == ["1", "2", "3"]
    assert len(rig.dataset(source=tmp_path / "shard-004.tar")) == 1
    assert len(rig.dataset(source=tmp_path, samples=2).keys) == 2
    with pytest.raises(DataError, match=r"shard-005\.tar does not exist, nor do 122 more"):
        rig.dataset(source=tmp_path / "shard-{000..127}.tar")


def test_a_folder_of_links_is_read_although_the_simulator_follows_none(rig, tmp_path):
    write_files(tmp_path / "blobs", IMAGES)
    (tmp_path / "links").mkdir()
    for name in ("cat", "dog"):
        (tmp_path / "links" / name).symlink_to(tmp_path / "blobs" / name)
    assert read_all(rig.dataset(source=tmp_path / "links")) == CLEAN


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no samples: found nothing at all"),
        ({"_SUCCESS": b""}, "holds no samples: found 1 object"),
        (IMAGES | {"cat/void.jpg": b""}, "cat/void.jpg is empty"),
        (
            IMAGES | {"cat/cut.jpg": image_bytes(size=(200, 200))[:900]},
            "cat/cut.jpg: the image is corrupt",
        ),
        (IMAGES | dict.fromkeys(["a.tar", "b.tar"], tar_bytes(IMAGES)), "holds both.*format="),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_bad_sources_are_named(rig, tmp_path, files, message, workers):
    with pytest.raises(DataError, match=message):
        list(rig.dataset(source=write_files(tmp_path, files), workers=workers).loader())


def test_a_missing_folder_is_named(rig):
    with pytest.raises(SettingError, match="no/such is neither a folder"):
        rig.dataset(source="no/such")


@pytest.mark.parametrize("client", ["s3torchconnector", "fsspec", "boto3", "obstore"])
def test_an_object_deleted_after_listing_is_named(rig, tmp_path, client):
    dataset = rig.dataset(source=write_files(tmp_path, IMAGES), client=client)
    (tmp_path / "dog/e#f.jpg").unlink()
    with pytest.raises(StoreError, match=r"dog/e#f\.jpg: the object does not exist"):
        read_all(dataset)


def test_shards_that_only_their_content_shows_are_in_the_order_of_their_names(rig, tmp_path):
    rows = {f"{name}.json": f'{{"text": "{name}"}}\n'.encode() * 3 for name in ("train", "test")}
    source = write_files(tmp_path / "rows", rows)
    keys = rig.dataset(source=f"{source}/{{train,test}}.json").keys
    assert [key.rpartition("/")[2] for key in keys] == ["test.json", "train.json"]
