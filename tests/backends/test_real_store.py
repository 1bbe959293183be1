"""Access checks, and the datasets that we keep in a bucket. On MinIO, with authentication on."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.stub import Stubber

from pytest_s3throughput.backends.aws import BucketStore
from pytest_s3throughput.backends.location import Location
from pytest_s3throughput.backends.stores import FolderStore
from pytest_s3throughput.datasets import layout
from pytest_s3throughput.datasets.cache import DatasetCache
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.results.errors import SettingError, StoreError
from pytest_s3throughput.runtime.progress import Progress

from ..support.minio import ACCESS_KEY, SECRET_KEY, Minio, free_port
from ..support.rig import read_all

pytestmark = pytest.mark.slow

PLAN = layout.plan_synthetic(DatasetSpec(samples=20, sample_size=2000, format="objects"))


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"bucket": "absent"}, {}, "the bucket does not exist"),
        ({}, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "the secret key is wrong"),
        ({}, {"AWS_ACCESS_KEY_ID": "stranger"}, "does not know this access key"),
        ({}, {"AWS_SESSION_TOKEN": "stale"}, "session token is not valid"),
        ({}, {"AWS_ACCESS_KEY_ID": ""}, "no AWS credentials found"),
        ({"profile": "absent"}, {}, r"profile \(absent\) could not be found"),
        ({"region": "eu-west-1"}, {}, "region"),
        ({"endpoint_url": "closed"}, {}, "Could not connect"),
    ],
)
def test_a_wrong_setting_is_one_clear_line(rig, minio, monkeypatch, settings, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "endpoint_url" in settings:
        settings = {"endpoint_url": f"http://127.0.0.1:{free_port()}"}
    rig.configure(**{"bucket": minio.bucket, "endpoint_url": minio.url} | settings)
    with pytest.raises(StoreError, match=message) as raised:
        rig.dataset()
    assert "\n" not in str(raised.value) and not minio.stored()


def test_denied_access(rig, minio):
    with pytest.raises(StoreError, match="access denied"):
        rig.configure(endpoint_url=minio.url, unsigned=True).dataset(source=f"s3://{minio.bucket}")


def test_expired_credentials(rig):
    class Expired(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(400)
            self.end_headers()
            self.wfile.write(b"<Error><Code>ExpiredToken</Code></Error>" * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Expired) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with pytest.raises(StoreError, match="credentials have expired"):
                rig.configure(
                    bucket="any", endpoint_url=f"http://127.0.0.1:{server.server_port}"
                ).dataset()
        finally:
            server.shutdown()


def test_a_missing_key_that_s3_calls_denied_is_still_missing():
    s3 = boto3.client("s3", endpoint_url="http://127.0.0.1:1")
    store = BucketStore(Location("data"), s3)
    with Stubber(s3) as stub:
        for listed in ([], [{"Key": "a", "Size": 1}]):
            stub.add_client_error("get_object", "AccessDenied", http_status_code=403)
            stub.add_response("list_objects_v2", {"Contents": listed})
        assert store.read("a") is None
        with pytest.raises(StoreError, match="access denied"):
            store.read("a")


def test_the_region_is_discovered_and_a_difference_is_warned_of(rig, program, tmp_path):
    with contextlib.closing(
        Minio(program("minio"), tmp_path / "minio", region="eu-west-1")
    ) as server:
        dataset = rig.on(server.with_bucket("far")).dataset()
        result = rig.meter().run(dataset.loader(4))
    assert dataset.region == "eu-west-1"
    assert "is in eu-west-1, but the configured region is us-east-1" in result.warnings[0]


def test_a_profile_reaches_every_client(rig, minio, monkeypatch, tmp_path):
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    (tmp_path / "config").write_text(f"[profile team]\nendpoint_url = {minio.url}\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    dataset = rig.configure(bucket=minio.bucket, profile="team").dataset(workers=1)
    for client in ("s3torchconnector", "fsspec", "boto3", "obstore"):
        assert len(read_all(dataset, client=client)) == 48


def test_requests_are_counted_where_the_client_lets_us(rig, minio):
    dataset = rig.on(minio).dataset(workers=2)
    counted = {
        client: rig.meter().run(dataset.loader(8, client=client))
        for client in ("boto3", "fsspec", "s3torchconnector")
    }
    assert [result.requests for result in counted.values()] == [{"GET": 48}, {"GET": 48}, None]
    assert [result.read_amplification for result in counted.values()] == [1, 1, None]


def test_an_upload_is_announced_capped_confined_and_reused(rig, minio, minio_server):
    said = []
    with pytest.raises(SettingError, match="192 KB, above the cap of 100 KB"):
        rig.on(minio, max_transfer=100_000).dataset()
    assert not minio.stored()
    for _ in range(2):
        rig.configure(bucket=f"s3://{minio.bucket}/team/", endpoint_url=minio.url)
        rig.resources.progress.say = said.append
        rig.dataset()
        rig.resources.close()
    assert (
        len(said) == 1 and "192 KB in 48 objects" in said[0] and "51 requests, $0.0003" in said[0]
    )
    assert len(minio.stored()) == 51
    assert all(key.startswith("team/s3throughput/") for key in minio.stored())


def test_a_bucket_for_each_client(rig, minio):
    own = minio.with_bucket(f"{minio.bucket}-boto3-objects")
    rig.configure(bucket=f"{minio.bucket}-{{client}}-{{dataset}}", endpoint_url=minio.url)
    assert rig.dataset(client="boto3").bucket == own.bucket


@pytest.fixture(params=["bucket", "folder"])
def cache(request, tmp_path):
    if request.param == "folder":
        return DatasetCache(FolderStore(tmp_path))
    minio = request.getfixturevalue("minio")
    return DatasetCache(BucketStore(Location(minio.bucket, "ours/", endpoint_url=minio.url)))


def build(store):
    return layout.write(PLAN, store, Progress())


def test_two_runs_that_build_at_once_both_end_with_a_whole_dataset(cache):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: cache.get({"seed": 0}, build), range(2)))
    assert [(len(build.index), cache.is_intact(build)) for build in found] == [(20, True)] * 2


def test_an_interrupted_build_leaves_nothing(cache):
    def interrupted(store):
        build(store)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get({}, interrupted)
    assert [item for item in cache.store.list() if not item.name.endswith(".lock")] == []


def test_a_dataset_that_lost_an_object_is_built_again(cache):
    first = cache.get({}, build)
    cache.store.delete([first.folder + first.index.name(3)])
    second = cache.get({}, build)
    assert second.folder != first.folder and cache.is_intact(second)
