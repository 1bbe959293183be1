import http.client
import statistics
from urllib.parse import quote, urlsplit

import boto3
import pytest
from botocore.exceptions import ClientError

from pytest_s3throughput.simulator.conditions import (
    PROFILES,
    FaultModel,
    Faults,
    Profile,
    parse_profile,
)

from ..support.rig import write_files

KEYS = ["a-1", "a/1", "a/2", "a/b/3", "a0", "b c+d%20#é", "dir/x-y-z", "dir2/<&>"]
FILES = {key: key.encode() * 100 for key in KEYS} | {"empty": b""}


@pytest.fixture(scope="module")
def pair(resources, minio_server, tmp_path_factory):
    """The same objects in the simulator and in MinIO, under the same bucket name."""
    simulator = resources.backends.simulator(write_files(tmp_path_factory.mktemp("served"), FILES))
    minio = minio_server.with_bucket(simulator.location.bucket)
    minio.put(FILES)
    return boto3.client("s3", endpoint_url=simulator.location.endpoint_url), minio.s3


def outcome(s3, operation, **arguments):
    arguments = {"Bucket": "s3throughput"} | arguments
    if arguments.get("IfMatch") == "current" or arguments.get("IfNoneMatch") == "current":
        etag = s3.head_object(Bucket="s3throughput", Key=arguments["Key"])["ETag"]
        arguments = {
            name: etag if value == "current" else value for name, value in arguments.items()
        }
    try:
        reply = getattr(s3, operation)(**arguments)
    except ClientError as error:
        details = error.response["Error"]
        return error.response["ResponseMetadata"]["HTTPStatusCode"], details["Code"]
    body = reply["Body"].read() if "Body" in reply else None
    shown = [reply.get(name) for name in ("ContentLength", "ContentRange", "AcceptRanges")]
    return reply["ResponseMetadata"]["HTTPStatusCode"], body, shown, "ETag" in reply


@pytest.mark.parametrize("operation", ["get_object", "head_object"])
@pytest.mark.parametrize(
    "arguments",
    [
        *({"Key": key} for key in ["a/1", "b c+d%20#é", "empty", "absent", "a", "a/1/under"]),
        *(
            {"Key": "a/1", "Range": f"bytes={span}"}
            for span in ["0-0", "10-19", "290-", "-7", "-999", "0-8388607", "300-400"]
        ),
        {"Key": "empty", "Range": "bytes=0-8388607"},
        {"Key": "a/1", "PartNumber": 2},
        {"Key": "a/1", "PartNumber": 1, "Range": "bytes=0-1"},
        {"Key": "a/1", "IfMatch": "current"},
        {"Key": "a/1", "IfMatch": '"stale"'},
        {"Key": "a/1", "IfNoneMatch": "current"},
        {"Key": "a/1", "Bucket": "absent"},
    ],
    ids=str,
)
def test_objects_as_minio_serves_them(pair, operation, arguments):
    ours, theirs = (outcome(s3, operation, **arguments) for s3 in pair)
    assert ours == theirs


def test_an_object_is_its_one_part(pair):
    status, body, shown, _ = outcome(pair[0], "get_object", Key="a/1", PartNumber=1)
    assert (status, body, shown[1]) == (206, FILES["a/1"], "bytes 0-299/300")


@pytest.mark.parametrize("operation", ["list_objects_v2", "list_objects"])
@pytest.mark.parametrize("page", [1, 3, 1000])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"Prefix": "a"},
        {"Prefix": "a/"},
        {"Prefix": "b c+"},
        {"Prefix": "absent/"},
        {"Delimiter": "/"},
        {"Delimiter": "/", "Prefix": "a/"},
        {"Delimiter": "/", "Prefix": "di"},
    ],
    ids=str,
)
def test_listings_as_minio_pages_them(pair, operation, page, arguments):
    def listing(s3):
        pages = s3.get_paginator(operation).paginate(
            Bucket="s3throughput", PaginationConfig={"PageSize": page}, **arguments
        )
        return [
            (
                [(item["Key"], item["Size"]) for item in reply.get("Contents", ())],
                reply.get("CommonPrefixes"),
            )
            for reply in pages
            if "Contents" in reply or "CommonPrefixes" in reply  # MinIO may end with an empty page
        ]

    assert listing(pair[0]) == listing(pair[1])


def test_single_pages_as_minio_lists_them(pair):
    for arguments in ({"MaxKeys": 0}, {"StartAfter": "a/1", "MaxKeys": 2}, {"Delimiter": "-"}):
        ours, theirs = (s3.list_objects_v2(Bucket="s3throughput", **arguments) for s3 in pair)
        assert ours["KeyCount"] == theirs["KeyCount"]
        assert [i["Key"] for i in ours.get("Contents", ())] == [
            i["Key"] for i in theirs.get("Contents", ())
        ]


def test_nothing_outside_the_folder_is_served_and_nothing_is_written(resources, tmp_path):
    write_files(tmp_path, {"secret": b"outside", "served/file": b"inside"})
    (tmp_path / "served/link").symlink_to(tmp_path / "secret")
    (tmp_path / "served/up").symlink_to(tmp_path)
    backend = resources.backends.simulator(tmp_path / "served")
    address = urlsplit(backend.location.endpoint_url)
    assert address.hostname == "127.0.0.1"
    connection = http.client.HTTPConnection(address.netloc)

    def send(method, target):
        connection.request(method, f"/s3throughput{target}")
        reply = connection.getresponse()
        return reply.status, reply.read()

    assert send("GET", "/file") == (200, b"inside")
    for key in (
        "../secret",
        "%2e%2e%2fsecret",
        quote(f"{tmp_path}/secret"),
        "link",
        "up/secret",
        "%00",
    ):
        assert send("GET", f"/{key}")[0] == 404
    for prefix in ("", "../", "up/", quote(f"{tmp_path}/")):
        assert b"secret</Key>" not in send("GET", f"?list-type=2&prefix={prefix}")[1]
    assert send("PUT", "/new")[0] == send("DELETE", "/file")[0] == 405
    connection.close()
    traffic = backend.traffic()
    assert traffic.requests == {"GET": 7, "LIST": 4, "PUT": 1, "DELETE": 1}
    assert traffic.bytes_fetched == len(b"inside")


def test_latency_has_the_profiles_median_and_tail():
    model = FaultModel(PROFILES["standard"], Faults(), 0)
    draws = [model.draw(0)[0] for _ in range(50_000)]
    assert statistics.median(draws) == pytest.approx(0.028, rel=0.01)
    assert statistics.quantiles(draws, n=100)[-1] == pytest.approx(0.1, rel=0.05)
    assert parse_profile("40ms").first_byte(0.9) == 0.04


def test_bandwidth_binds_each_connection_and_all_together():
    weather = FaultModel(
        Profile("test", connection_bandwidth=100, total_bandwidth=200), Faults(), 0
    )
    assert [weather.arrival(100, 0, 0) for _ in range(4)] == [1, 1, 1.5, 2]


def test_faults_follow_their_seed_rate_limit_and_schedule():
    def faults(times, **asked):
        weather = FaultModel(PROFILES["none"], Faults(**asked), 0)
        return [weather.draw(now)[1] for now in times]

    at_once = [0] * 5000
    assert (
        faults(at_once, errors=0.1)
        == faults(at_once, errors=0.1)
        != faults(at_once, errors=0.1, seed=1)
    )
    assert faults(at_once, errors=0.1).count("errors") == pytest.approx(500, rel=0.1)
    assert faults([0, 0, 0, 0.5, 0.5], request_limit=2) == [
        None,
        None,
        "slow_down",
        None,
        "slow_down",
    ]
    assert faults([0.5, 1.5, 3.5], spike_latency=1) == [None, "spikes", None]
