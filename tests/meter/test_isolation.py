"""A test on a local backend reaches no other store. The 'real store' is a recording stand-in."""

import contextlib
import http.server
import json
import os
import threading
import urllib.request
from pathlib import Path

import boto3
import fsspec
import pytest
import s3fs
from botocore.awsrequest import AWSResponse
from s3torchconnector import S3ClientConfig, S3MapDataset

from pytest_s3throughput.backends.environment import refusals_raised
from pytest_s3throughput.hooks import guard
from pytest_s3throughput.results.errors import StoreError

from ..support.rig import read_all

pytestmark = pytest.mark.slow


@pytest.fixture
def stand_in():
    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def stopped(cause):
    with pytest.raises(StoreError, match=cause), refusals_raised(), contextlib.suppress(Exception):
        yield


def get(client):
    return client.get_object(Bucket="real", Key="a")


def test_other_frameworks_variables(rig, stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("S3_ENDPOINT_URL", stand_in.url)
    monkeypatch.setenv("S3_ENDPOINT", stand_in.url.removeprefix("http://"))
    monkeypatch.setenv("S3_SECRET_KEY", "real")
    monkeypatch.setenv("MSC_CONFIG", "real.yaml")
    before = dict(os.environ)
    backend = rig.resources.backends.simulator(tmp_path)
    with backend.environment():
        url = backend.location.endpoint_url
        assert os.environ["S3_ENDPOINT_URL"] == f"http://{os.environ['S3_ENDPOINT']}" == url
        assert "MSC_CONFIG" not in os.environ and os.environ["S3_SECRET_KEY"] != "real"
    (tmp_path / ".msc_config.yaml").touch()
    with backend.environment():
        assert json.loads(Path(os.environ["MSC_CONFIG"]).read_text()) == {"profiles": {}}
    assert os.environ == before


def test_fsspecs_configuration_loses_its_endpoint_and_keeps_its_tuning(rig, stand_in, monkeypatch):
    options = {"client_kwargs": {"endpoint_url": stand_in.url}, "default_block_size": 2**23}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    dataset, files = rig.dataset(), fsspec.filesystem("s3")
    assert files.cat_file(f"{dataset.bucket}/{dataset.keys[0]}") and not stand_in.paths
    assert files.default_block_size == 2**23


def test_clients_from_before_the_test_are_stopped(rig, stand_in, monkeypatch):
    client, session = boto3.client("s3", endpoint_url=stand_in.url), boto3.Session()
    connected, lazy = (
        s3fs.S3FileSystem(endpoint_url=stand_in.url, skip_instance_cache=True) for _ in range(2)
    )
    connected.connect()
    dataset = rig.dataset()
    for request in (
        lambda: get(client),
        lambda: get(session.client("s3", endpoint_url=stand_in.url)),
        lambda: connected.cat_file("real/a"),
        lambda: lazy.cat_file("real/a"),
    ):
        with stopped("made at import"):
            request()
    assert session.client("s3").head_object(Bucket=dataset.bucket, Key=dataset.keys[0])
    assert not stand_in.paths
    with monkeypatch.context() as patch:
        patch.setenv("S3THROUGHPUT_ALLOW_ENDPOINTS", f"example.invalid, {stand_in.url}")
        get(client)
    assert stand_in.paths == ["/real/a"]


def test_a_client_that_the_test_gives_another_endpoint_is_stopped(rig, stand_in):
    rig.dataset()
    with stopped("was given that endpoint"):
        get(boto3.client("s3", endpoint_url=stand_in.url))
    assert not stand_in.paths


def test_a_listed_name_covers_its_subdomains(rig, monkeypatch):
    rig.dataset()
    with stopped("bucket.store.invalid:443"):  # The guard is only asked; nothing is sent.
        guard.current().check("GET", "https://bucket.store.invalid/a")
    with monkeypatch.context() as patch, refusals_raised():
        patch.setenv("S3THROUGHPUT_ALLOW_ENDPOINTS", "store.invalid")
        guard.current().check("GET", "https://bucket.store.invalid/a")


def test_a_mock_and_other_traffic_need_no_setting(rig, stand_in):
    mocked = boto3.client("s3", endpoint_url=stand_in.url)
    mocked.meta.events.register("before-send", lambda **_: AWSResponse("", 200, {}, None))
    rig.dataset()
    with refusals_raised():
        get(mocked)
        urllib.request.urlopen(f"{stand_in.url}/weights?X-Amz-Signature=0").close()
    assert stand_in.paths == ["/weights?X-Amz-Signature=0"]


PIPELINE = """
import contextlib, os, boto3

AT_IMPORT = boto3.client("s3", endpoint_url=os.environ["STAND_IN"])

def swallow(_=None):
    with contextlib.suppress(Exception):
        AT_IMPORT.get_object(Bucket="real", Key="leaked")

def where(_=None):
    return [boto3.client("s3").meta.endpoint_url, os.environ["AWS_ACCESS_KEY_ID"]]
"""
WORKERS = """
import multiprocessing, os, pipeline
from torch.utils.data import DataLoader

def in_worker(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function)

AMBIENT = pipeline.where()
PERSISTENT = DataLoader([0], num_workers=1, collate_fn=pipeline.where, persistent_workers=True)
pytestmark = pytest.mark.s3_dataset(samples=2, sample_size="4KB")

def test_persistent_workers_begin_outside():
    assert list(PERSISTENT) == [AMBIENT]

def test_the_fork_server_begins_on_moto(s3_dataset):
    here = [s3_dataset.endpoint_url, "testing"]
    assert [in_worker("forkserver", pipeline.where)] == list(PERSISTENT) == [here]

@pytest.mark.throughput
def test_then_the_simulator(s3_dataset):
    here = [s3_dataset.endpoint_url, "testing"]
    assert [in_worker("forkserver", pipeline.where)] == list(PERSISTENT) == [here]

@pytest.mark.parametrize("method", ["here", "fork", "forkserver", "spawn"])
def test_swallowed(s3_dataset, method):
    pipeline.swallow() if method == "here" else in_worker(method, pipeline.swallow)

def test_afterwards():
    assert in_worker("forkserver", pipeline.where) == AMBIENT
    pipeline.AT_IMPORT.get_object(Bucket="real", Key="afterwards")
"""


def test_workers_and_swallowed_errors(run, pytester, stand_in, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", stand_in.url)
    monkeypatch.setenv("STAND_IN", stand_in.url)
    pytester.makepyfile(pipeline=PIPELINE)
    outcome = run(WORKERS)
    outcome.assert_outcomes(passed=4, failed=4)
    outcome.stdout.fnmatch_lines(
        ["*_ test_swallowed*", "stopped an S3 request (GET) to *made at import*"] * 4
    )
    assert stand_in.paths == ["/real/afterwards"]


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_gets_the_other_traffic_only(rig, stand_in, monkeypatch, name):
    monkeypatch.setenv(name, stand_in.url)
    dataset = rig.dataset(samples=4)
    own = S3MapDataset.from_prefix(
        dataset.uri, region=dataset.region, s3client_config=S3ClientConfig(max_attempts=1)
    )
    assert own[0].read()
    for client in ("s3torchconnector", "fsspec", "boto3", "obstore"):
        assert len(read_all(dataset, client=client)) == 4
    assert not stand_in.paths and stand_in.url in urllib.request.getproxies().values()
    if name != "ALL_PROXY":  # which urllib does not use
        urllib.request.build_opener().open("http://127.0.0.2:1/other").close()
        assert stand_in.paths == ["http://127.0.0.2:1/other"]


def test_a_proxy_that_the_test_sets(rig, stand_in):
    dataset = rig.dataset(samples=4)
    os.environ["HTTP_PROXY"] = stand_in.url  # the backend restores it
    assert len(read_all(dataset)) == 4 and not stand_in.paths


def test_no_proxy_holds_for_a_store_of_the_users(rig, minio, stand_in, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", stand_in.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert len(read_all(rig.on(minio).dataset(samples=4))) == 4 and not stand_in.paths
