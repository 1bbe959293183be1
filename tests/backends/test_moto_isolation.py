"""On moto, nothing that one test writes reaches the next."""

import pytest

TESTS = """
    import boto3

    pytestmark = pytest.mark.s3_dataset(samples=3, sample_size=2000)
    first = {}

    def contents(dataset):
        s3 = boto3.client("s3")
        return [s3.get_object(Bucket=dataset.bucket, Key=k)["Body"].read() for k in dataset.keys]

    @pytest.fixture
    def writes_late():
        places = []
        yield places
        for s3, bucket in places:
            s3.put_object(Bucket=bucket, Key="late", Body=b"")

    @pytest.mark.parametrize(
        "deed",
        ["put", "bucket", "overwrite", "delete", "versioning", "upload", "checkpoint", "late", ""],
    )
    def test_it(writes_late, s3_dataset, request, deed):
        s3 = boto3.client("s3")
        bucket = {"Bucket": s3_dataset.bucket}
        assert [item["Name"] for item in s3.list_buckets()["Buckets"]] == [s3_dataset.bucket]
        keys = [item["Key"] for item in s3.list_objects_v2(**bucket)["Contents"]]
        assert all(key.startswith("datasets/") for key in keys)
        assert "Status" not in s3.get_bucket_versioning(**bucket)
        assert "Uploads" not in s3.list_multipart_uploads(**bucket)
        assert contents(s3_dataset) == first.setdefault("contents", contents(s3_dataset))
        if deed == "put":
            s3.put_object(**bucket, Key="mine", Body=b"")
        elif deed == "bucket":
            s3.create_bucket(Bucket="mine")
        elif deed == "overwrite":
            same_size = bytes(len(first["contents"][0]))
            s3.put_object(**bucket, Key=s3_dataset.keys[0], Body=same_size)
        elif deed == "delete":
            s3.delete_objects(**bucket, Delete={"Objects": [{"Key": key} for key in keys]})
            s3.delete_bucket(**bucket)
        elif deed == "versioning":
            s3.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
        elif deed == "upload":
            s3.create_multipart_upload(**bucket, Key="mine")
        elif deed == "checkpoint":
            request.getfixturevalue("s3_checkpoint")
        elif deed == "late":
            writes_late.append((s3, s3_dataset.bucket))

    @pytest.mark.parametrize("turn", range(2))
    def test_readers_share_one_build(s3_dataset, turn):
        assert s3_dataset.uri == first.setdefault("uri", s3_dataset.uri)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-n2", "-ktest_it[")], ids=["alone", "xdist"])
def test_each_test_finds_only_its_dataset(run, flags):
    run(TESTS, *flags).assert_outcomes(passed=9 if flags else 11)
