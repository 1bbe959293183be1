"""The simulator and moto count the same requests in the same way."""

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from pytest_s3throughput.results.errors import StoreError
from pytest_s3throughput.results.labels import BackendKind


@pytest.mark.parametrize("kind", [BackendKind.SIMULATED, BackendKind.MOTO])
def test_a_scratch_bucket_has_its_own_counts_and_can_be_cut_off(rig, kind):
    rig.dataset(measured=kind is BackendKind.SIMULATED)
    place = rig.checkpoint()
    area = rig.checkpoints.area
    backend = rig.checkpoints.backend
    assert backend.label is kind
    before = backend.traffic()
    backend.server.take_reads()

    s3 = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
    key = place.prefix + "k"
    s3.put_object(Bucket=place.bucket, Key=key, Body=b"0123456789")
    s3.head_object(Bucket=place.bucket, Key=key)
    s3.get_object(Bucket=place.bucket, Key=key, Range="bytes=2-5")["Body"].read()
    with pytest.raises(ClientError, match="NoSuchKey"):
        s3.get_object(Bucket=place.bucket, Key="absent")
    s3.list_objects_v2(Bucket=place.bucket)
    assert list(area.objects()) == ["k"]  # The plugin's own requests are not counted.
    assert area.cut_after(0) == 1
    with pytest.raises(ClientError, match="cut off"):
        s3.delete_objects(Bucket=place.bucket, Delete={"Objects": [{"Key": key}]})

    assert [(sent.operation, sent.offset, sent.size, sent.status) for sent in area.log(0)] == [
        ("PUT", None, 10, 200),
        ("HEAD", None, 0, 200),
        ("GET", 2, 4, 206),
        ("GET", None, 0, 404),
        ("LIST", None, 0, 200),
        ("DELETE", None, 0, 403),
    ]
    traffic = area.traffic()
    assert traffic.requests == {"PUT": 1, "HEAD": 1, "GET": 2, "LIST": 1, "DELETE": 1}
    assert (traffic.bytes_written, traffic.bytes_fetched) == (10, 4)
    reads = backend.server.take_reads()
    assert (reads.spans, list(reads.failures)) == ({key: [2, 6]}, [("absent", 0)])
    assert backend.traffic() == before


def test_the_simulator_keeps_a_bucket_only_in_a_scratch_folder(rig, tmp_path):
    rig.checkpoint()
    folder = tmp_path / "mine"
    folder.mkdir()
    with pytest.raises(StoreError):
        rig.checkpoints.backend.open_scratch("bucket", folder)
    assert not list(folder.iterdir())
