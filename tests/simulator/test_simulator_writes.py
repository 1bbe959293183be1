"""The simulator's scratch bucket: its replies against MinIO's, its limits, and its faults."""

import base64
import contextlib
import hashlib
import http.client
import os
import socket
import time
import zlib
from urllib.parse import urlsplit

import boto3
import psutil
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from pytest_s3throughput.runtime.scratch import Scratch
from pytest_s3throughput.simulator.conditions import PROFILES, FaultModel, Faults, Profile

from ..support.rig import write_files
from ..support.waiting import wait_until

PART = os.urandom(5 * 2**20)
ONCE = Config(retries={"total_max_attempts": 1})


class Bucket:
    """Notes what each call gives, but for what two stores may choose freely."""

    FIELDS = ("ContentLength", "ContentRange", "ContentType", "Metadata", "KeyCount", "PartsCount")

    def __init__(self, s3, name):
        self.s3 = s3
        self.name = name
        self.seen = []

    def __getattr__(self, operation):
        def call(key=None, **arguments):
            arguments |= {"Bucket": self.name} | ({"Key": key} if key else {})
            try:
                reply = getattr(self.s3, operation)(**arguments)
            except ClientError as error:
                reply = error.response
            status = reply["ResponseMetadata"]["HTTPStatusCode"]
            body = hashlib.md5(reply["Body"].read()).hexdigest() if "Body" in reply else None
            items = [
                (item.get("Key"), item.get("PartNumber"), item.get("Size"))
                for field in ("Contents", "Parts", "Uploads", "Deleted")
                for item in reply.get(field, ())
            ]
            shown = {name: reply[name] for name in self.FIELDS if name in reply}
            self.seen.append(
                (operation, status, reply.get("Error", {}).get("Code"), body, items, shown)
            )
            return reply

        return call

    def upload(self, key, *bodies):
        upload = self.create_multipart_upload(key, ContentType="a/b")["UploadId"]
        parts = [
            {
                "PartNumber": n,
                "ETag": self.upload_part(key, UploadId=upload, PartNumber=n, Body=body)["ETag"],
            }
            for n, body in enumerate(bodies, 1)
        ]
        return upload, parts

    def complete(self, key, upload, parts, **more):
        self.complete_multipart_upload(
            key, UploadId=upload, MultipartUpload={"Parts": parts}, **more
        )

    def put(self, key, body=b"", **more):
        return self.put_object(key, Body=body, ContentType="a/b", **more)


def putting(s3):
    for key, body in {"k": b"one", "b c+%20#é": b"odd", "empty": b""}.items():
        s3.put(key, body, Metadata={"step": "3"})
        s3.get_object(key)
    s3.put("k", b"second")
    s3.get_object("k", Range="bytes=1-3")
    s3.list_objects_v2()


def deleting(s3):
    for key in "abc":
        s3.put(key)
    s3.delete_object("a"), s3.delete_object("absent"), s3.head_object("a")
    s3.delete_objects(Delete={"Objects": [{"Key": "b"}, {"Key": "gone"}]})
    s3.list_objects_v2()


def copying(s3):
    s3.put("a b", b"data", Metadata={"step": "3"})
    for source, target in [("a b", "copy"), ("absent", "other"), ("a b", "a b")]:
        s3.copy_object(target, CopySource={"Bucket": s3.name, "Key": source})
    source = {"Bucket": s3.name, "Key": "a b"}
    s3.copy_object("c", CopySource=source, MetadataDirective="REPLACE", ContentType="c/d")
    s3.copy_object("d", CopySource=source, CopySourceIfMatch='"stale"')
    s3.delete_object("a b")
    s3.get_object("copy"), s3.get_object("c")


def conditions(s3):
    etag = s3.put("k", b"one", IfNoneMatch="*")["ETag"]
    s3.put("k", b"two", IfNoneMatch="*"), s3.put("k", b"three", IfMatch='"stale"')
    s3.get_object("k")
    s3.put("k", b"four", IfMatch=etag)
    s3.complete("k", *s3.upload("k", b"five"), IfNoneMatch="*")
    s3.get_object("k")


def checksums(s3):
    wrong = {"ChecksumCRC32": "AAAAAA==", "ChecksumSHA256": base64.b64encode(bytes(32)).decode()}
    wrong |= {"ChecksumCRC32C": "AAAAAA==", "ContentMD5": base64.b64encode(bytes(16)).decode()}
    for name, value in wrong.items():
        assert s3.put("bad", b"data", **{name: value})["ResponseMetadata"]["HTTPStatusCode"] == 400
        s3.seen.pop()  # MinIO has a code of its own for these
    for algorithm in ("CRC32", "SHA1", "SHA256"):
        s3.put(algorithm, b"data", ChecksumAlgorithm=algorithm)
        s3.get_object(algorithm, ChecksumMode="ENABLED")
    s3.put("CRC32C", b"123456789", ChecksumCRC32C="4waSgw==")
    s3.list_objects_v2()


def in_parts(s3):
    upload, parts = s3.upload("big", PART, b"end")
    s3.head_object("big"), s3.list_parts("big", UploadId=upload)
    s3.list_multipart_uploads(Prefix="big")
    s3.complete("big", upload, parts)
    s3.get_object("big"), s3.get_object("big", Range=f"bytes={len(PART) - 2}-")
    s3.list_multipart_uploads(Prefix="big"), s3.list_parts("big", UploadId=upload)
    upload = s3.create_multipart_upload("c", ContentType="a/b")["UploadId"]
    source = {"CopySource": {"Bucket": s3.name, "Key": "big"}, "CopySourceRange": "bytes=5-9"}
    etag = s3.upload_part_copy("c", UploadId=upload, PartNumber=7, **source)["CopyPartResult"][
        "ETag"
    ]
    s3.complete("c", upload, [{"PartNumber": 7, "ETag": etag}])
    s3.get_object("c")


def bad_parts(s3):
    s3.complete("small", *s3.upload("small", b"tiny", b"end"))
    upload, parts = s3.upload("k", PART, b"end")
    s3.complete("k", upload, parts[::-1])
    s3.complete("k", upload, [parts[0], {"PartNumber": 3, "ETag": parts[1]["ETag"]}])
    s3.complete("k", upload, [parts[0], {"PartNumber": 2, "ETag": '"' + "0" * 32 + '"'}])
    s3.upload_part("k", UploadId=upload, PartNumber=10_001, Body=b"x")
    s3.abort_multipart_upload("k", UploadId=upload)
    s3.upload_part("k", UploadId=upload, PartNumber=1, Body=b"x")
    s3.complete("k", upload, parts)
    s3.list_objects_v2()


@pytest.mark.parametrize(
    "script", [putting, deleting, copying, conditions, checksums, in_parts, bad_parts]
)
def test_writes_as_minio_answers_them(minio, rig, script):
    theirs = Bucket(minio.s3, minio.bucket)
    script(theirs)
    # MinIO lists unfinished uploads under every bucket, where they would mislead later tests.
    for upload in minio.s3.list_multipart_uploads(Bucket=minio.bucket).get("Uploads", ()):
        where = {"Bucket": minio.bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
        minio.s3.abort_multipart_upload(**where)
    ours = bucket_of(rig.checkpoint())
    script(ours)
    assert ours.seen == theirs.seen


def bucket_of(place):
    return Bucket(boto3.client("s3", config=ONCE), place.bucket)


def put(place, key, body, headers):
    with contextlib.closing(
        http.client.HTTPConnection(urlsplit(place.endpoint_url).netloc)
    ) as http_:
        http_.request("PUT", f"/{place.bucket}/{key}", body, headers)
        reply = http_.getresponse()
        return reply.status, reply.read()


@pytest.mark.parametrize("signature", [b"", b";chunk-signature=abc"])
@pytest.mark.parametrize("is_chunked_twice", [False, True])
@pytest.mark.parametrize("ending", [b"", b"\n"], ids=["botocore", "minio-go"])
def test_a_chunked_body_is_checked_against_its_trailer(rig, signature, is_chunked_twice, ending):
    place = rig.checkpoint()
    headers = {"Content-Encoding": "aws-chunked", "X-Amz-Decoded-Content-Length": "11"}
    headers["X-Amz-Content-SHA256"] = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
    headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"

    def send(key, summed):
        crc = base64.b64encode(zlib.crc32(summed).to_bytes(4, "big"))
        body = b"6%s\r\nhello \r\n5%s\r\nworld\r\n0%s\r\n" % (signature, signature, signature)
        body += b"x-amz-checksum-crc32:%s%s\r\n\r\n" % (crc, ending)
        bytewise = (bytes([byte]) for byte in body)
        return put(place, key, bytewise if is_chunked_twice else body, headers)[0]

    assert (send("good", b"hello world"), send("bad", b"other")) == (200, 400)
    s3 = boto3.client("s3")
    assert s3.get_object(Bucket=place.bucket, Key="good")["Body"].read() == b"hello world"
    assert s3.list_objects_v2(Bucket=place.bucket)["KeyCount"] == 1


def test_parts_are_listed_in_pages_and_uploads_from_the_oldest(rig):
    place = rig.checkpoint()
    s3 = boto3.client("s3")
    named = {"Bucket": place.bucket, "Key": "k"}
    uploads = [s3.create_multipart_upload(**named)["UploadId"] for _ in range(6)]
    listed = s3.list_multipart_uploads(Bucket=place.bucket)["Uploads"]
    assert [upload["UploadId"] for upload in listed] == uploads
    for number in (10, 2, 1):
        s3.upload_part(**named, UploadId=uploads[0], PartNumber=number, Body=b"x")
    pages = s3.get_paginator("list_parts").paginate(**named, UploadId=uploads[0], MaxParts=2)
    assert [[part["PartNumber"] for part in page["Parts"]] for page in pages] == [[1, 2], [10]]


def test_a_part_above_5_gib_is_refused_before_it_is_sent(rig):
    headers = {"Content-Length": str(5 * 2**30 + 1), "Expect": "100-continue"}
    status, body = put(rig.checkpoint(), "k", None, headers)
    assert status == 400 and b"EntityTooLarge" in body


def test_an_upload_that_breaks_off_leaves_the_old_object_and_no_file(rig, tmp_path):
    place = rig.configure(cache_dir=str(tmp_path / "cache")).checkpoint()
    bucket_of(place).put("k", b"old")

    def files():
        return len(list(tmp_path.glob("cache/*/*")))

    before = files()
    address = urlsplit(place.endpoint_url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            b"PUT /%s/k HTTP/1.1\r\nContent-Length: 9\r\n\r\nnew" % place.bucket.encode()
        )
        wait_until(lambda: files() > before)
        assert bucket_of(place).head_object("k")["ETag"]
    wait_until(lambda: files() == before)
    assert boto3.client("s3").get_object(Bucket=place.bucket, Key="k")["Body"].read() == b"old"


def test_keys_never_become_paths_and_a_source_takes_no_writes(rig, tmp_path):
    source = write_files(tmp_path / "source", {"a.jpg": b"mine"})
    dataset = rig.configure(cache_dir=str(tmp_path / "cache")).dataset(source=source)
    place = rig.checkpoint()
    assert put(place, "..%2F..%2Fsource%2Fa.jpg", b"theirs", {})[0] == 200
    status, body = put(dataset, "a.jpg", b"theirs", {})
    assert status == 405 and b"s3_checkpoint" in body
    assert {file.name: file.read_bytes() for file in source.iterdir()} == {"a.jpg": b"mine"}


def test_a_scripts_writes_lie_over_its_source(rig, tmp_path):
    files = {"a": b"old", "b": b"gone", "c": b"kept"}
    source = write_files(tmp_path / "source", files)
    pool = rig.configure(simulator_processes=2).resources.backends
    backend = pool.simulator(source, is_source=True)
    with Scratch("writes", tmp_path) as folder, backend.environment():
        backend.take_writes(folder)
        writer = Bucket(boto3.client("s3", config=ONCE), "team")
        writer.put("a", b"new")
        writer.delete_object("b")
        writer.copy_object("d", CopySource={"Bucket": "team", "Key": "c"})
        writer.complete("e", *writer.upload("e", b"part"))

        def contents(bucket):
            reader = boto3.client("s3")  # Its connection goes to the next process.
            keys = [item["Key"] for item in reader.list_objects_v2(Bucket=bucket)["Contents"]]
            return {key: reader.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

        assert contents("team") == {"a": b"new", "c": b"kept", "d": b"kept", "e": b"part"}
        assert backend.written().requests["GET"] == 3
        assert contents("other") == files
        assert (source / "c").stat().st_nlink == 1
    assert {file.name: file.read_bytes() for file in source.iterdir()} == files


def test_an_upload_frees_the_parts_that_it_does_not_use(rig, tmp_path):
    s3 = bucket_of(rig.configure(cache_dir=str(tmp_path / "cache")).checkpoint())
    upload, parts = s3.upload("k", b"used", b"spare")
    s3.complete("k", upload, parts[:1])
    s3.abort_multipart_upload("k", UploadId=s3.upload("k", b"aborted")[0])
    wait_until(lambda: len(list(tmp_path.glob("cache/*/" + "[0-9a-f]" * 32))) == 1)
    assert s3.s3.get_object(Bucket=s3.name, Key="k")["Body"].read() == b"used"


def test_a_slow_link_holds_the_writer_back_and_memory_does_not_grow(rig):
    place = rig.configure(bandwidth=200 * 10**6).checkpoint()
    server = psutil.Process(rig.checkpoints.backend.pids[0])
    sizes = []
    began = time.monotonic()

    def body():
        for _ in range(25):
            sizes.append(server.memory_info().rss)
            yield PART

    assert put(place, "k", body(), {"Content-Length": str(25 * len(PART))})[0] == 200
    assert time.monotonic() - began > 25 * len(PART) / 200e6 * 0.95
    assert max(sizes) - sizes[0] < 20e6
    traffic = rig.checkpoints.area.traffic()
    assert (traffic.requests, traffic.bytes_written) == ({"PUT": 1}, 25 * len(PART))


def test_writes_have_their_own_latency_and_their_own_side_of_the_link():
    read, write = (FaultModel(PROFILES["standard"], Faults(), 0).draw(0, s)[0] for s in (0, 1))
    assert write / read == pytest.approx(200 / 28)
    link = FaultModel(Profile("test", total_bandwidth=100), Faults(), 0)
    assert [link.arrival(100, 0, 0, up=up) for up in (True, False, True)] == [1, 1, 2]


@pytest.mark.parametrize("fault", ["slow_down", "errors", "resets", "truncations"])
def test_a_write_that_meets_a_fault_stores_nothing(rig, fault):
    place = rig.checkpoint(faults=Faults(**{fault: 1.0}))
    with pytest.raises((ClientError, BotoCoreError)):
        bucket_of(place).s3.put_object(Bucket=place.bucket, Key=place.prefix + "k", Body=PART)
    assert rig.checkpoints.area.traffic().faults == {fault: 1}
    assert not rig.checkpoints.area.objects()


@pytest.mark.parametrize("is_right", [True, False])
def test_the_checksum_that_completes_an_upload_is_the_objects(rig, is_right):
    place = rig.checkpoint()
    s3 = boto3.client("s3", config=ONCE)
    where = {"Bucket": place.bucket, "Key": "large"}
    full_object = {"ChecksumAlgorithm": "CRC32", "ChecksumType": "FULL_OBJECT"}
    where["UploadId"] = s3.create_multipart_upload(**where, **full_object)["UploadId"]
    parts = [
        {"PartNumber": n, "ETag": s3.upload_part(**where, PartNumber=n, Body=body)["ETag"]}
        for n, body in enumerate([PART, b"end"], start=1)
    ]
    checksum = zlib.crc32(PART + b"end" if is_right else PART).to_bytes(4, "big")
    outcome = (
        contextlib.nullcontext() if is_right else pytest.raises(ClientError, match="BadDigest")
    )
    with outcome:
        s3.complete_multipart_upload(
            **where,
            MultipartUpload={"Parts": parts},
            ChecksumCRC32=base64.b64encode(checksum).decode(),
            ChecksumType="FULL_OBJECT",
        )
    assert s3.list_objects_v2(Bucket=place.bucket)["KeyCount"] == is_right
