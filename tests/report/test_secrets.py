"""No password, signature or token is printed or stored."""

import json
from urllib.parse import quote

import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.cli import main
from pytest_s3throughput.results import redaction
from pytest_s3throughput.results.errors import StoreError
from pytest_s3throughput.results.redaction import redact

from ..support.minio import free_port

pytestmark = pytest.mark.slow

ADDRESSES = [
    "s3://me:hunter2@bucket/data",
    "s3://me:hunter2/hunter2+x@bucket/data",
    "s3://me:hunter2@hunter2@bucket",
    "s3://me:hunter2 'hunter2\\@bucket",
    "s3://bucket/a.tar?X-Amz-Signature=hunter2",
    "http://me:12/hunter2@127.0.0.1:1",
    "http://:hunter2@127.0.0.1:1",
    "https://127.0.0.1:1/a.tar?sig=hunter2&se=1",
    "https://127.0.0.1:1/hunter2/a.tar",
]


@pytest.fixture(autouse=True)
def nothing_concealed_yet(monkeypatch):
    monkeypatch.setattr(redaction, "_concealed", {})
    monkeypatch.setattr(redaction, "_variables", {})


@pytest.mark.parametrize(
    "text",
    [
        "cannot use 'https://me:hun/ter2@hunter2@host/key'",
        "GET https://host/key?hunter2 failed",
        "GET https://host/key?a=1&X-Goog-Signature=hunter2, twice",
        "{'SSECustomerKey': 'hunter2 hunter2', 'size': 1}",
        "Config(aws_secret_access_key='hunter2') password=hunter2",
        "Authorization: Bearer hunter2hunter2",
        "the key hunter2/hunter2/hunter2 is wrong",
    ],
)
def test_secrets_in_messages(text, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2/hunter2/hunter2")
    assert "ter2" not in redact(text) and redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "cannot read s3://bucket/icons/a@2x.png: the session token is not valid",
        "http://127.0.0.1:9000/bucket/a@2x.png",
        "test_text[pad_token=0-secret=False]",
        "test_text[max_token=2048] test_text[pad_token=eos]",
        "s3://bucket/shard-??.tar s3://bucket/a?versionId=3",
        "test_a.py::test_b[me@host] min_tokens_per_second=5, key='id', signature_version=s3v4",
    ],
)
def test_harmless_text_is_kept(text):
    assert redact(text) == text


@pytest.mark.parametrize("address", [*ADDRESSES, "me:hunter2@bucket/data"])
def test_the_commands_errors(address, capsys, tmp_path):
    for arguments in (
        ["serve", str(tmp_path), f"--typo={address}"],
        ["serve", str(tmp_path), "--port", address],
        ["serve", address],
        [address],
    ):
        redaction._concealed.clear()
        try:
            assert main(arguments) == 2
        except SystemExit as exit:
            assert exit.code == 2
        printed = capsys.readouterr().err
        assert "s3throughput" in printed and "hunter2" not in printed


@pytest.mark.parametrize("address", ADDRESSES)
def test_pytests_usage_errors(address, pytester):
    pytester.makepyfile(
        f"""
        import pytest
        @pytest.mark.s3_dataset(source={address!r})
        def test_it(s3_dataset): pass
        """
    )
    flags = ["--s3-source", "--s3-bucket"]
    if not address.startswith("https://"):  # those are valid endpoints
        flags.append("--s3-endpoint-url")
    for arguments in [[], *([f"{flag}={address}"] for flag in flags)]:
        redaction._concealed.clear()
        outcome = pytester.runpytest_inprocess(*arguments)
        assert outcome.ret == pytest.ExitCode.USAGE_ERROR
        assert "hunter2" not in outcome.stdout.str() + outcome.stderr.str()


def test_the_header(run):
    outcome = run(
        "@pytest.mark.throughput\ndef test_it(): pytest.skip()",
        "--s3-endpoint-url=https://127.0.0.1:1/hunter2?t=hunter2",
    )
    outcome.stdout.fnmatch_lines(["s3throughput: --s3-endpoint-url=https://127.0.0.1:1*"])
    assert "hunter2" not in outcome.stdout.str().partition("test session starts")[2]


@pytest.mark.parametrize("endpoint", ["{}/hunter2", "{}?t=hunter2", "me:hunter2/x@{}"])
def test_an_endpoint_from_the_environment(rig, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://" + endpoint.format(f"127.0.0.1:{free_port()}"))
    with pytest.raises(StoreError, match="endpoint") as raised:
        rig.configure(bucket="any").dataset()
    assert "hunter2" not in str(raised.value)


def test_options_are_recorded_by_an_allow_list():
    harmless = {
        "part_size": 8,
        "profile": None,
        "metadata_ttl": "indefinite",
        "version": "mount-s3 1.23.0",
        "stand_in": "fuse.rclone",
        "config_kwargs": {"retries": {"mode": "adaptive"}, "signature_version": "s3v4"},
    }
    assert redaction.public_options(harmless) == harmless
    recorded = redaction.public_options(
        {
            "s3_additional_kwargs": {"SSECustomerKey": "hunter2", "ServerSideEncryption": "AES256"},
            "client_kwargs": {"endpoint_url": "https://host:9000/hunter2?t=hunter2"},
            "proxy_url": "http://me:12/hunter2@host",
            "unheard_of": "hunter2",
            "pairs": [("key", "hunter2")],
            "password": 20002,
        }
    )
    assert "hunter2" not in json.dumps(recorded) and recorded["password"] == "hidden"
    assert recorded["s3_additional_kwargs"]["ServerSideEncryption"] == "AES256"
    assert recorded["client_kwargs"] == {"endpoint_url": "https://host:9000"}


def test_a_secret_option_is_neither_in_the_result_nor_in_messages(rig):
    options = {"s3_additional_kwargs": {"SSECustomerKey": "hunter2-" * 4}}
    result = rig.meter().run(rig.dataset(client="fsspec").loader(8, client_options=options))
    assert "hunter2" not in json.dumps(result.to_dict()) + redact(f"bad value {'hunter2-' * 4}")


VARIABLES = {
    "WANDB_API_KEY": "0f3a9c1d77e24b6fa1b2c3d4e5f60718293a4b5c",
    "S3_SECRET_KEY": "gone/during+the=test",
    "MINIO_ROOT_PASSWORD": "sesame",
    "SIGNING_KEY": "-----BEGIN-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END-----",
}
QUOTES_THEM = f"""
    import os
    from urllib.parse import quote

    EARLY = [os.environ[name] for name in {list(VARIABLES)}]
    pytestmark = [pytest.mark.throughput, pytest.mark.s3_dataset(samples=2, sample_size="2KB")]

    def test_raises(s3_dataset, throughput_meter, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", late := "hf_" + "setByTheTest")
        raise RuntimeError(f"rejected {{EARLY}} {{EARLY[3]}} {{quote(EARLY[1], safe='')}} {{late}}")

    def test_skips(throughput_meter):
        pytest.skip(f"no access with {{EARLY[0]}}")

    @pytest.mark.parametrize(
        "n",
        range(4),
        ids=["max_token=2048", "max_token=4096", "password=hunter2", "password=hunter3"],
    )
    def test_ids(throughput_meter, n):
        throughput_meter.run([[0]] * 8, name="a\\x1b[2Jb" if n == 0 else None)
"""


def test_reports_hold_no_variables_value_and_keep_tests_apart(run, pytester, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    kinds = ("json", "markdown", "html")
    outcome = run(QUOTES_THEM, "--tb=no", "-rN", *(f"--throughput-{kind}={kind}" for kind in kinds))
    outcome.assert_outcomes(passed=4, failed=1, skipped=1)
    reports = [(pytester.path / kind).read_text() for kind in kinds]
    for report in [outcome.stdout.str(), *reports]:
        for secret in ("0f3a9c1d", "gone", "sesame", "MIIEvQ", "setByTheTest", "hunter", "\x1b"):
            assert secret not in report
        assert "WANDB" in report
    assert [result.test.partition("::")[2] for result in load_results(pytester.path / "json")] == [
        "test_ids[max_token=2048] #a\\x1b[2Jb",
        "test_ids[max_token=4096]",
        "test_ids[2-password=REDACTED]",
        "test_ids[3-password=REDACTED]",
    ]


@pytest.mark.parametrize(
    "show",
    [
        json.dumps,
        quote,
        lambda value: repr(value.encode()),
        lambda value: f"{value[:12]}...{value[-13:]}",
    ],
    ids=["JSON", "URL", "bytes", "shortened"],
)
def test_a_variables_value_is_hidden_however_it_is_shown(monkeypatch, show):
    monkeypatch.setenv("DB_PASSWORD", value := 'zq7Xk2Lp9Rt4/ "zqé" /zq3Vb8Nm1Hs6Wd')
    assert "zq" not in redact(f"rejected {show(value)}")


def test_the_password_in_a_variables_url_is_hidden_outside_a_url_too(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url := "postgres://me:hunter2@db/x")
    assert redact(quote(url)) == "postgres%3A//me%3AREDACTED_DATABASE_URL%40db/x"
