"""No S3 request of a simulated run reaches another server, whoever sends it. MinIO plays that."""

import os
import subprocess
import sys
import textwrap

import boto3
import pytest

from pytest_s3throughput.backends.environment import refusals_raised

from ..script.test_script import finish, start
from ..support.minio import ACCESS_KEY, SECRET_KEY
from ..support.repositories import untouched
from ..support.rig import write_files

pytestmark = pytest.mark.slow

WRITERS = """
    import http.client, subprocess, sys
    import boto3, obstore.store, s3fs, s3torchconnector
    from pyarrow.fs import S3FileSystem

    URL, BUCKET, ID, SECRET = {settings!r}
    KEY = "ckpt/last.pt"

    def with_boto3():
        s3 = boto3.Session(ID, SECRET).client("s3", endpoint_url=URL)
        s3.put_object(Bucket=BUCKET, Key=KEY, Body=b"boto3")

    def with_s3fs():
        files = s3fs.S3FileSystem(endpoint_url=URL, key=ID, secret=SECRET)
        files.pipe(f"{{BUCKET}}/{{KEY}}", b"s3fs")

    def with_pyarrow():
        files = S3FileSystem(endpoint_override=URL, access_key=ID, secret_key=SECRET)
        with files.open_output_stream(f"{{BUCKET}}/{{KEY}}") as stream:
            stream.write(b"pyarrow")

    def with_obstore():
        keys = {{"access_key_id": ID, "secret_access_key": SECRET}}
        obstore.store.S3Store(BUCKET, endpoint=URL, **keys).put(KEY, b"obstore")

    def with_obstore_url():
        config = {{"AWS_ENDPOINT_URL": URL, "access_key_id": ID, "secret_access_key": SECRET}}
        obstore.store.from_url(f"s3://{{BUCKET}}", config=config).put(KEY, b"obstore_url")

    def with_connector(checkpoint=None):
        checkpoint = checkpoint or s3torchconnector.S3Checkpoint("us-east-1", endpoint=URL)
        with checkpoint.writer(f"s3://{{BUCKET}}/{{KEY}}") as writer:
            writer.write(b"connector")

    AT_IMPORT = s3torchconnector.S3Checkpoint("us-east-1", endpoint=URL)

    def with_early_connector():
        with_connector(AT_IMPORT)

    def with_child():
        code = f"import boto3; boto3.client('s3', 'us-east-1', endpoint_url={{URL!r}}, "
        code += f"aws_access_key_id={{ID!r}}, aws_secret_access_key={{SECRET!r}})"
        code += f".put_object(Bucket={{BUCKET!r}}, Key={{KEY!r}}, Body=b'child')"
        subprocess.run([sys.executable, "-c", code], env={{"AWS_EC2_METADATA_DISABLED": "true"}})

    def with_own_signing():
        scope = f"AWS4-HMAC-SHA256 Credential={{ID}}/20260101/us-east-1/s3/aws4_request"
        connection = http.client.HTTPConnection(URL.removeprefix("http://"))
        connection.request("PUT", f"/{{BUCKET}}/{{KEY}}", b"signed", {{"Authorization": scope}})
"""
CLIENTS = ["boto3", "s3fs", "pyarrow", "obstore", "obstore_url", "connector", "child"]


@pytest.fixture
def writers(minio):
    """Return the source of a module that overwrites a checkpoint, which must survive the test."""
    s3 = boto3.client("s3", endpoint_url=minio.url)
    s3.put_object(Bucket=minio.bucket, Key="ckpt/last.pt", Body=b"precious")
    settings = minio.url, minio.bucket, ACCESS_KEY, SECRET_KEY
    yield textwrap.dedent(WRITERS).format(settings=settings)
    assert s3.get_object(Bucket=minio.bucket, Key="ckpt/last.pt")["Body"].read() == b"precious"


def test_in_a_test_each_client_is_stopped_and_fails_it(run, pytester, writers):
    pytester.makepyfile(writers=writers)
    outcome = run(
        f"""
        import contextlib, pyarrow.fs, writers
        pytestmark = [pytest.mark.throughput, pytest.mark.s3_dataset(samples=2, sample_size="2KB")]

        @pytest.mark.parametrize("client", {[*CLIENTS, "own_signing", "early_connector"]})
        def test_swallowed(s3_dataset, client):
            with contextlib.suppress(Exception):
                getattr(writers, "with_" + client)()

        def test_bare_pyarrow(s3_dataset):
            files = pyarrow.fs.S3FileSystem(region="us-east-1")
            assert s3_dataset.endpoint_url.endswith(files.__reduce__()[1][0]["endpoint_override"])
            assert files.open_input_file(s3_dataset.bucket + "/" + s3_dataset.keys[0]).read()
            its_own, _ = pyarrow.fs.FileSystem.from_uri(s3_dataset.uri + "?region=us-east-1")
            assert isinstance(its_own, pyarrow.fs.S3FileSystem)
        """
    )
    outcome.assert_outcomes(passed=1, failed=len(CLIENTS) + 2)
    outcome.stdout.fnmatch_lines(["stopped an S3 request*ALLOW_ENDPOINTS=*"] * (len(CLIENTS) + 2))


def test_a_script_goes_on_and_its_writes_land_in_the_simulator(tmp_path, writers):
    write_files(tmp_path, {"data/a.wav": b"a", "writers.py": writers.encode()})
    script = f"""
        import boto3, writers

        for client in {CLIENTS}:
            getattr(writers, "with_" + client)()
            reply = boto3.client("s3").get_object(Bucket=writers.BUCKET, Key=writers.KEY)
            print(reply["Body"].read().decode())
    """
    with untouched(tmp_path / "data"):
        code, out, report = finish(start(tmp_path, script, "--source=data"))
    assert (code, out.split()) == (0, CLIENTS), report
    assert report.count("the simulator answered them instead") == 1
    assert "went to a scratch area" in report


@pytest.mark.parametrize("processes", [1, 2])
def test_a_script_may_overwrite_and_delete_what_its_source_shows(tmp_path, processes):
    write_files(tmp_path, {"data/a": b"a", "data/b": b"b", "data/d/c": b"c"})
    script = """
        import boto3

        def new():  # Each connection goes to another of the simulator's processes.
            return boto3.client("s3")

        def show(bucket):
            keys = [item["Key"] for item in new().list_objects_v2(Bucket=bucket)["Contents"]]
            print({key: new().get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys})

        new().create_bucket(Bucket="team")
        new().copy_object(Bucket="team", Key="d/copy", CopySource="team/a")
        new().put_object(Bucket="team", Key="a", Body=b"new")
        new().delete_object(Bucket="team", Key="b")
        new().put_object(Bucket="team", Key="gone", Body=b"")
        new().delete_objects(Bucket="team", Delete={"Objects": [{"Key": "gone"}]})
        show("team")
        show("other")
        print(new().list_objects_v2(Bucket="team", Delimiter="/")["CommonPrefixes"])
    """
    options = "--source=data", f"--s3-simulator-processes={processes}"
    with untouched(tmp_path / "data"):
        code, out, report = finish(start(tmp_path, script, *options))
    assert code == 0, report
    assert out.splitlines() == [
        "{'a': b'new', 'd/c': b'c', 'd/copy': b'a'}",
        "{'a': b'a', 'b': b'b', 'd/c': b'c'}",
        "[{'Prefix': 'd/'}]",
    ]


def test_a_python_without_the_plugin_is_guarded_and_keeps_its_sitecustomize(rig, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    write_files(tmp_path, {"own/sitecustomize.py": b"print('own')"})
    code = (
        "import http.client; http.client.HTTPConnection('127.0.0.1:1')"
        ".request('PUT', '/', headers={'Authorization': 'a/s3/aws4_request'})"
    )
    rig.dataset()
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "own")}
    command = [tmp_path / "other/bin/python", "-c", code]
    with pytest.raises(Exception, match="stopped an S3 request"), refusals_raised():
        child = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert child.stdout == "own\n" and "stopped an S3 request" in child.stderr
