"""SSO, Express, Requester Pays, R2 and GCS, on loopback mocks of their documented behaviour."""

import contextlib
import hashlib
import io
import json
import os
import time

import boto3
import pytest
import urllib3
from botocore.awsrequest import AWSResponse
from s3torchconnector import S3ClientConfig, S3IterableDataset

from pytest_s3throughput.backends import aws
from pytest_s3throughput.backends.base import SimulatedBackend
from pytest_s3throughput.backends.location import (
    Location,
    monthly_cost,
    region_in_name,
    request_cost,
    split_uri,
)
from pytest_s3throughput.backends.s3 import S3Backend
from pytest_s3throughput.cli import main
from pytest_s3throughput.clients.obstore import ObstoreClient
from pytest_s3throughput.results.errors import SettingError, StoreError
from pytest_s3throughput.simulator.conditions import PROFILES

from ..support import stores
from ..support.rig import read_all, tar_bytes, write_files

pytestmark = pytest.mark.slow

SHARDS = {f"in/s-{n}.tar": tar_bytes({f"{n}{k}.wav": b"sound" for k in "ab"}) for n in range(3)}
CLIENTS = "s3torchconnector s3torchconnector-stock fsspec fsspec-stock boto3 obstore mountpoint"
EXPRESS = "data--usw2-az1--x-s3"


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("behind"), SHARDS)
    backend = SimulatedBackend(folder, PROFILES["none"], is_source=True)
    yield backend.location.endpoint_url
    backend.stop()


@pytest.fixture
def front(behind):
    with contextlib.ExitStack() as stack:
        yield (
            lambda rule, to=behind: (
                stack.enter_context(contextlib.closing(stores.Front(to, rule))).url
            )
        )


@pytest.fixture(params=CLIENTS.split())
def client(request):
    if request.param == "mountpoint":
        request.getfixturevalue("real_mount_s3")
    return request.param


@pytest.fixture
def signed_in(front, tmp_path, monkeypatch):
    def sign_in(lifetime):
        start = "https://team.example/start"
        profile = f"[profile team]\nsso_start_url = {start}\nsso_region = us-east-1\n"
        profile += "sso_account_id = 111122223333\nsso_role_name = Reader\n"
        token = {"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"}
        cached = f".aws/sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json"
        write_files(tmp_path, {"config": profile.encode(), cached: json.dumps(token).encode()})
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", front(stores.portal(lifetime)))
        cache = str(tmp_path / ".aws/sso/cache")
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", cache)
        return front(stores.until_expiry)

    return sign_in


def test_sso_reaches_every_client_and_is_renewed(rig, signed_in, client):
    rig.configure(endpoint_url=signed_in(lifetime=5), profile="team")
    loader = rig.dataset(source="s3://data/in/", client=client).loader(2, decode=False)
    assert len(list(loader)) == 3
    time.sleep(5)
    assert len(list(loader)) == 3


def test_sso_and_the_endpoint_reach_a_users_own_connector(rig, signed_in, monkeypatch):
    url = signed_in(lifetime=3600)
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    dataset = rig.configure(endpoint_url=url).dataset(source="s3://data/in/")
    assert os.environ["AWS_ENDPOINT_URL"] == url
    config = S3ClientConfig(force_path_style=True)
    own = S3IterableDataset.from_prefix(dataset.uri, region=dataset.region, s3client_config=config)
    assert [reader.read() for reader in own] == [*SHARDS.values()]
    assert boto3.Session().get_credentials().method == "sso"
    assert boto3.client("sts").meta.endpoint_url.endswith("amazonaws.com")


def test_express(rig, front, client):
    rig.configure(endpoint_url=front(stores.express))
    dataset = rig.dataset(source=f"s3://{EXPRESS}/in/s-{{0..1}}.tar", client=client)
    if client == "obstore":  # it would leave loopback
        with pytest.raises(SettingError, match="would pass over the endpoint"):
            read_all(dataset)
        (direct := ObstoreClient(Location(EXPRESS, region="us-west-2"))).connect(1)
        assert direct._store.config["s3_express"] == "true"
        return
    result = rig.meter().run(dataset.loader(2, decode=False))
    assert (result.samples, dataset.region) == (4, "us-west-2")
    assert "LIST" not in (result.requests or ())


def test_express_charges_for_bytes():
    assert request_cost({"GET": 1000}, "us-west-2, express", {}, read=10**9) == pytest.approx(63e-5)
    assert request_cost({}, "us-west-2, express", {}, written=10**9) == pytest.approx(0.0032)
    assert request_cost({"GET": 1000}, "express.example", {}, read=10**9) == pytest.approx(0.0004)
    assert monthly_cost(10**9, "us-west-2, express") == 0.11


def test_requester_pays(rig, front, client):
    url = front(stores.requester_pays)
    with pytest.raises(StoreError, match="add --s3-requester-pays"):
        rig.configure(endpoint_url=url).dataset(source="s3://data/in/")
    rig.configure(endpoint_url=url, requester_pays=True)
    dataset = rig.dataset(source="s3://data/in/", client=client)
    if "connector" in client and not hasattr(S3ClientConfig, "requester_pays"):
        with pytest.raises(SettingError, match="cannot read a Requester Pays"):
            read_all(dataset)
    else:
        assert len(read_all(dataset)) == 6


@pytest.mark.parametrize("region", ["auto", None])
def test_r2(rig, front, client, region):
    rig.configure(endpoint_url=front(stores.r2), region=region)
    dataset = rig.dataset(source="s3://data/in/", client=client)
    assert len(read_all(dataset)) == 6 and not rig.access.backend.warnings


def test_gcs(rig, front, minio, capsys):
    url = front(stores.gcs, minio.url)
    assert len(read_all(rig.configure(bucket=minio.bucket, endpoint_url=url).dataset())) == 48
    rig.resources.close()
    assert (
        main(["clean", "--delete", f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={url}"]) == 0
    )
    assert not minio.stored() and "No space" not in capsys.readouterr().out


@pytest.mark.parametrize("code", ["SignatureDoesNotMatch", "AccessDenied", "Unheard"])
def test_the_stores_own_message_is_kept(rig, front, code):
    url = front(lambda _: stores.refusal(403, code, "The quota\nof team 7 is used up."))
    with pytest.raises(StoreError, match=f"{code}: The quota of team 7 is used up"):
        rig.configure(endpoint_url=url).dataset(source="s3://data/in/")


def test_a_body_that_breaks_off_while_indexing_is_read_again(rig, front):
    seen = set()

    def breaks_once(request):
        if request.path.endswith(".tar") and request.path not in seen:
            seen.add(request.path)
            status, headers, body = request.forward()
            return status, headers, body[:100]

    dataset = rig.configure(endpoint_url=front(breaks_once)).dataset(source="s3://data/in/")
    assert len(dataset) == 6 and len(seen) == 3


def test_clean_on_a_versioned_bucket_without_the_right_to_list_uploads(rig, front, minio, capsys):
    minio.s3.put_bucket_versioning(
        Bucket=minio.bucket, VersioningConfiguration={"Status": "Enabled"}
    )
    rig.on(minio).dataset()
    rig.resources.close()
    url = front(lambda it: "uploads" in it.query and stores.refusal(403, "AccessDenied"), minio.url)
    assert (
        main(["clean", "--delete", f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={url}"]) == 0
    )
    said = capsys.readouterr().out
    assert "No space was freed" in said and "uploads were not looked for" in said
    assert not minio.stored()


@pytest.mark.parametrize(("scheme", "mark"), [("s3://", "/"), ("", "/"), ("s3://", ":")])
def test_an_access_point_is_asked_at_its_own_host(scheme, mark):
    class Sent(Exception):
        pass

    def stop(request, **_):
        raise Sent(request.url)

    bucket, rest = split_uri(f"{scheme}arn:aws:s3:eu-west-1:111122223333:accesspoint{mark}ml/in/")
    s3 = aws.connect(Location(bucket, region=region_in_name(bucket)))
    s3.meta.events.register("before-send", stop)
    with pytest.raises(Sent, match=r"//ml-111122223333\.s3-accesspoint\.eu-west-1\.[a-z.]+/in/a$"):
        s3.get_object(Bucket=bucket, Key=rest + "a")


def test_a_directory_buckets_name_gives_its_region():
    names = [f"a--{zone}--x-s3" for zone in ("use1-az4", "apne1-az1", "usw2-lax1-az1")]
    assert [*map(region_in_name, [*names, "a"])] == [
        "us-east-1",
        "ap-northeast-1",
        "us-west-2",
        None,
    ]


@pytest.mark.parametrize("private", [None, "https://bucket.vpce-1.s3.eu-west-1.vpce.amazonaws.com"])
def test_on_aws_only_an_endpoint_that_was_configured_is_passed_on(monkeypatch, private):
    def answer(_, request):
        body = urllib3.HTTPResponse(io.BytesIO(b"<ListBucketResult/>"), preload_content=False)
        return AWSResponse(request.url, 200, {"x-amz-bucket-region": "eu-west-1"}, body)

    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", answer)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", private or "")
    backend = S3Backend("data")
    assert (backend.location.endpoint_url, backend.detail) == (private, "eu-west-1")
    assert backend.variables().get("AWS_ENDPOINT_URL") == private
