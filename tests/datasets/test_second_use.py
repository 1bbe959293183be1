"""A source gives the same samples again, from the index, dataset and cache that were kept."""

import gzip
import io
import json
import zipfile

import numpy as np
import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.datasets.formats import NAMES, TOKENS

from ..support.files import arrow, chunk, example, hdf5, npy, parquet, records
from ..support.rig import image_bytes, read_all, tar_bytes, write_files

SAMPLES = 6
KEYS = [f"s{number}" for number in range(SAMPLES)]
IMAGES = [image_bytes(number) for number in range(SAMPLES)]
LABELS = [number % 3 for number in range(SAMPLES)]
COLUMNS = {"key": KEYS, "image": IMAGES, "label": LABELS, "caption": KEYS}
ROWS = list(zip(KEYS, IMAGES, LABELS, strict=True))
FILES = {
    f"{key}.{extension}": data
    for key, image, label in ROWS
    for extension, data in {"jpg": image, "cls": b"%d" % label, "txt": key.encode()}.items()
}
LINES = b"".join(b'{"text": "line %d", "label": %d}\n' % row for row in enumerate(LABELS))
EXAMPLES = [
    example(key=(key.encode(), "byte"), image=(image, "byte"), label=(label, "int"), n=(7, "int"))
    for key, image, label in ROWS
]
MDS = {"format": "mds", "raw_data": {"basename": "a.mds"}, "samples": SAMPLES}
LITDATA = {"filename": "chunk-0-0.bin", "chunk_size": SAMPLES}
TOKEN_IDS = np.arange(100, 100 + 4 * SAMPLES, dtype=np.uint16)
SOURCES = {
    "objects": FILES,
    "tar": {"a.tar": tar_bytes(FILES)},
    "tar.gz": {"a.tar.gz": tar_bytes(FILES, mode="w:gz")},
    "jsonl": {"a.jsonl": LINES},
    "jsonl.gz": {"a.jsonl.gz": gzip.compress(LINES)},
    "parquet": {"a.parquet": parquet(**COLUMNS)},
    "arrow": {"a.arrow": arrow(**COLUMNS)},
    "hdf5": {"a.h5": hdf5(image=TOKEN_IDS.reshape(SAMPLES, 2, 2), label=LABELS, score=LABELS)},
    "tfrecord": {"a.tfrecord": records(*EXAMPLES)},
    "mds": {"a.mds": chunk(*IMAGES), "index.json": json.dumps({"shards": [MDS]}).encode()},
    "litdata": {
        "chunk-0-0.bin": chunk(*IMAGES),
        "index.json": json.dumps({"chunks": [LITDATA], "config": {}}).encode(),
    },
    "tokens.bin": {"a.bin": TOKEN_IDS.tobytes()},
    "tokens.npy": {"a.npy": npy(TOKEN_IDS.reshape(SAMPLES, 4))},
}
REPACKABLE = [name for name in SOURCES if name not in ("mds", "litdata")]


def delivered(loader):
    """Return everything that an epoch holds, as text, sample by sample."""
    samples = []
    for batch in loader:
        for values in zip(*batch.values(), strict=True):
            samples.append(repr(dict(zip(batch, values, strict=True))))
    return sorted(samples)


def check_three_uses(rig, name, source, settings, workers=0, **asked):
    """Use a source in one run, again in that run, and in the next, with a cold and a warm cache."""
    if name.startswith(TOKENS):
        asked |= {"kind": "tokens", "sequence_length": 4}
    epochs = []
    for is_new_run in (True, False, True):
        if is_new_run:
            rig.configure(**settings)
        dataset = rig.dataset(source=source, client="boto3+cache", workers=workers, **asked)
        assert len(dataset) == SAMPLES
        loader = dataset.loader(4, decode=False, fields=True)
        epochs.append(delivered(loader))
        epochs.append(delivered(loader))
    assert len(set(epochs[0])) == SAMPLES
    assert epochs == [epochs[0]] * len(epochs)


def test_every_format_is_among_the_sources():
    assert {name.partition(".")[0] for name in SOURCES} == {*NAMES, TOKENS}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SOURCES)
def test_a_folder(rig, tmp_path, name, workers):
    check_three_uses(rig, name, write_files(tmp_path / "source", SOURCES[name]), {}, workers)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SOURCES)
def test_a_prefix(rig, minio, name, workers):
    minio.put(SOURCES[name])
    check_three_uses(rig, name, f"s3://{minio.bucket}", {"endpoint_url": minio.url}, workers)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", REPACKABLE)
def test_a_repacked_copy(rig, minio, name, workers):
    minio.put({f"source/{key}": data for key, data in SOURCES[name].items()})
    settings = {"bucket": minio.bucket, "endpoint_url": minio.url}
    check_three_uses(rig, name, f"s3://{minio.bucket}/source", settings, workers, shard_size=3000)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_a_folder_that_is_copied_to_a_bucket(rig, minio, tmp_path, name):
    folder = write_files(tmp_path / "source", SOURCES[name])
    check_three_uses(rig, name, folder, {"bucket": minio.bucket, "endpoint_url": minio.url})


@pytest.mark.parametrize("layout", [{}, {"shard_size": 3000}], ids=["copied", "repacked"])
def test_a_kept_copy_still_warns_of_too_few_samples(rig, minio, tmp_path, layout):
    folder = write_files(tmp_path / "source", SOURCES["tar"])
    for _ in range(2):
        dataset = rig.on(minio).dataset(source=folder, samples=100, client="boto3", **layout)
        result = rig.meter(rounds=1).run(dataset.loader(4))
        assert any("has only 6 of the 100 samples" in warning for warning in result.warnings)


def test_a_copy_whose_index_holds_a_stray_member_is_used(rig, minio, tmp_path):
    """An earlier release stored such an index when it copied a source that it had indexed."""
    folder = write_files(tmp_path / "source", SOURCES["tar"])
    first = rig.on(minio).dataset(source=folder, client="boto3")
    (key,) = [key for key in minio.stored() if key.endswith("index.npz")]
    stored = io.BytesIO(minio.s3.get_object(Bucket=minio.bucket, Key=key)["Body"].read())
    with zipfile.ZipFile(stored, "a") as archive:
        archive.writestr("about.json.npy", npy(b'{"version": 2}'))
    minio.put({key: stored.getvalue()})
    second = rig.on(minio).dataset(source=folder, client="boto3")
    assert second.uri == first.uri
    assert read_all(second) == read_all(first)


@pytest.mark.slow
def test_pytest_run_twice(run, pytester):
    write_files(pytester.path / "rows", SOURCES["jsonl"])
    source = """
        @pytest.mark.parametrize("workers", [0, 1])
        @pytest.mark.s3_dataset(source="rows")
        @pytest.mark.throughput(rounds=1)
        def test_it(s3_dataset, throughput_meter, workers):
            throughput_meter.run(s3_dataset.loader(4, decode=False, num_workers=workers))
    """
    for _ in range(2):
        run(source, "--s3-latency=none", "--throughput-json=r.json").assert_outcomes(passed=2)
        assert [result.samples for result in load_results(pytester.path / "r.json")] == [6, 6]
