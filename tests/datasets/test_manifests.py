"""A manifest says which of a source's files are its samples."""

import gzip
import json

import boto3
import pytest

from pytest_s3throughput.results.errors import AuditError, DataError

from ..support.rig import tar_bytes, write_files

CLIPS = {f"clips/{number:02d}.wav": b"RIFF" + bytes([number]) * 100 for number in range(12)}
LISTED = [*CLIPS][:8]


def lines(rows):
    return "\n".join(rows).encode()


def json_lines(paths):
    return lines(json.dumps({"audio_filepath": path, "duration": 1.5}) for path in paths)


def in_folder(path):
    return path.removeprefix("clips/")


MANIFESTS = {
    "train.jsonl": json_lines(LISTED),
    "nemo.json": json_lines(f"/mnt/old/{path}" for path in LISTED) + b"\n\n",
    "cuts.jsonl.gz": gzip.compress(
        lines(json.dumps({"recording": {"sources": [{"source": path}]}}) for path in LISTED)
    ),
    "clips/metadata.csv": lines(["file_name,text", *(f'{in_folder(p)},"a, b"' for p in LISTED)]),
    "voices.tsv": lines(["path\tsentence", *(f'{in_folder(p)}\t"Well' for p in LISTED)]),
    "excel.csv": "\r\n".join(
        ["Clips", "", "id;path", *(f"1; D:\\clips\\{in_folder(p)}" for p in LISTED), ";"]
    ).encode("utf-8-sig"),
    "unicode.tsv": "\r\n".join(f"s3://old/{path}\té" for path in LISTED).encode("utf-16"),
}


def reading(dataset, paths):
    s3 = boto3.client("s3")
    for path in paths:
        s3.get_object(Bucket=dataset.bucket, Key=dataset.prefix + path)["Body"].read()
        yield [path]


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_dataset_is_what_its_manifest_lists(rig, tmp_path, name):
    dataset = rig.dataset(source=write_files(tmp_path, CLIPS | {name: MANIFESTS[name]}))
    assert dataset.keys == [dataset.prefix + path for path in LISTED] and len(dataset) == 8
    result = rig.meter().run(reading(dataset, LISTED), count=1)
    assert not [text for text in result.warnings if "left out" in text or "audited" in text]


@pytest.mark.parametrize(
    ("paths", "error"),
    [
        (LISTED * 3, None),
        ([*CLIPS][8:10], None),
        (LISTED * 3 + [*CLIPS][8:10], None),
        ([*CLIPS], None),
        ((LISTED * 3)[:-2], "delivered 22 of 24"),
    ],
    ids=["train", "dev", "both", "every file", "two lost"],
)
def test_the_audit_follows_whichever_manifest_the_loader_does(rig, tmp_path, paths, error):
    manifests = {"train.jsonl": json_lines(LISTED * 3), "dev.jsonl": json_lines([*CLIPS][8:10])}
    dataset = rig.dataset(source=write_files(tmp_path, CLIPS | manifests))
    if error:
        with pytest.raises(AuditError, match=error):
            rig.meter().run(reading(dataset, paths), count=1)
    else:
        assert rig.meter().run(reading(dataset, paths), count=1).samples == len(paths)


def test_a_clip_that_is_listed_and_absent_is_named(rig, tmp_path):
    manifest = {"train.jsonl": json_lines([*LISTED, "clips/gone.wav"])}
    dataset = rig.dataset(source=write_files(tmp_path, CLIPS | manifest))
    result = rig.meter().run(reading(dataset, LISTED), count=1)
    assert "lists 1 file that the source lacks, such as clips/gone.wav" in " ".join(result.warnings)


def test_a_damaged_manifest_does_not_shrink_the_dataset(rig, tmp_path):
    manifest = {"train.jsonl": json_lines(LISTED[:3]) + b"\n{oops\n" + json_lines(LISTED[3:])}
    with pytest.raises(DataError, match=r"train\.jsonl.*line 4 is"):
        rig.dataset(source=write_files(tmp_path, CLIPS | manifest))


def test_pack_keeps_the_files_that_no_manifest_lists(rig, tmp_path, command):
    source = write_files(tmp_path / "in", CLIPS | {"train.jsonl": MANIFESTS["train.jsonl"]})
    assert command("pack", source, tmp_path / "out")[0] == 0
    assert len(rig.dataset(source=tmp_path / "out")) == len(CLIPS)


def test_lhotses_tar_for_each_field_holds_the_same_samples(rig, tmp_path):
    files = {"cuts.000000.jsonl.gz": gzip.compress(b'{"id": "a"}\n{"id": "b"}\n')}
    for field, ending in {"recording": "flac", "features": "llc", "codes": "npy"}.items():
        members = {f"{key}.{each}": b"data" for key in "ab" for each in (ending, "json")}
        files[f"{field}.000000.tar"] = tar_bytes(members)
    dataset = rig.dataset(source=write_files(tmp_path, files))
    assert len(dataset) == 2 and dataset.keys == [dataset.prefix + "recording.000000.tar"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"text": "a"}\n'.encode("utf-16"), "UTF-16"),
        (json.dumps([{"text": "a"}], indent=1).encode(), "one JSON array"),
    ],
    ids=["utf-16", "array"],
)
def test_what_is_not_json_lines_is_refused_with_the_cause(rig, tmp_path, data, cause):
    with pytest.raises(DataError, match=cause):
        len(rig.dataset(source=write_files(tmp_path, {"rows.jsonl": data})))
