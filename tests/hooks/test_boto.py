"""The one hook into botocore sees every attempt, whatever becomes of botocore's private methods."""

import asyncio
import subprocess
import sys
import textwrap

import aiobotocore.session
import boto3
import pytest
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import EndpointConnectionError

from pytest_s3throughput.hooks import boto


@pytest.fixture
def dataset(rig):
    return rig.dataset(samples=2, sample_size=2000)


@pytest.fixture
def attempts(monkeypatch):
    monkeypatch.setattr(boto, "_listeners", list(boto._listeners))
    seen = []
    boto.after_each_attempt(seen.append)
    return seen


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(boto, "_checks", list(boto._checks))
    methods = []
    boto.before_sending(lambda method, url: methods.append(method))
    return methods


def test_each_retry_is_an_attempt(dataset, attempts, checked, monkeypatch):
    s3 = boto3.client("s3", config=Config(retries={"total_max_attempts": 2}))
    send = s3._endpoint.http_session.send
    failures = [EndpointConnectionError(endpoint_url=dataset.endpoint_url)]

    def fail_once(request):
        if failures:
            raise failures.pop()
        return send(request)

    monkeypatch.setattr(s3._endpoint.http_session, "send", fail_once)
    s3.head_object(Bucket=dataset.bucket, Key=dataset.keys[0])
    failed, succeeded = attempts
    assert (failed.response, succeeded.response.status_code) == (None, 200)
    assert checked == ["HEAD", "HEAD"]


def test_concurrent_tasks_keep_their_own_attempts(dataset, attempts, checked):
    async def read_all():
        async with aiobotocore.session.get_session().create_client("s3") as s3:
            heads = [s3.head_object(Bucket=dataset.bucket, Key=key) for key in dataset.keys]
            await asyncio.gather(*heads)

    asyncio.run(read_all())
    assert len(attempts) == len(checked) == len(dataset.keys)
    for attempt in attempts:
        assert attempt.is_async
        assert attempt.request.url.endswith(attempt.context["input_params"]["Key"])


def test_neither_a_mocked_request_nor_our_own_is_checked(dataset, attempts, checked):
    class Empty:
        def stream(self):
            return [b""]

    mocked = boto3.client("s3")
    mocked.meta.events.register("before-send", lambda **_: AWSResponse("", 200, {}, Empty()))
    own = boto3.client("s3")
    own.meta.events.register("before-call.s3", boto.exempt)
    for s3 in (mocked, own):
        s3.head_object(Bucket=dataset.bucket, Key=dataset.keys[0])
    assert (len(attempts), checked) == (1, [])


def test_an_earlier_client_is_seen_though_botocore_has_other_signatures(dataset):
    script = f"""
        import boto3
        from botocore.client import BaseClient
        from botocore.endpoint import Endpoint

        from pytest_s3throughput.hooks import agent, tap

        do_get_response = Endpoint._do_get_response
        get_response = Endpoint._get_response
        make_api_call = BaseClient._make_api_call

        def new_do_get_response(self, *, call):
            return do_get_response(self, *call)

        def new_get_response(self, *call):
            class Old:
                _event_emitter = self._event_emitter

                def _do_get_response(_, *call):
                    return self._do_get_response(call=call)

            return get_response(Old(), *call)

        def new_make_api_call(self, deadline, *, parameters, name):
            return make_api_call(self, name, parameters)

        Endpoint._do_get_response = new_do_get_response
        Endpoint._get_response = new_get_response
        BaseClient._make_api_call = new_make_api_call

        s3 = boto3.client("s3")
        channel = agent.own_channel()
        channel.slots[agent.Slot.EPOCH] = 1
        tap.install()
        for key in ({dataset.keys[0]!r}, "absent"):
            parameters = {{"Bucket": {dataset.bucket!r}, "Key": key}}
            try:
                s3._make_api_call(None, parameters=parameters, name="GetObject")
            except s3.exceptions.NoSuchKey:
                pass
        print(*(f"{{type(note).__name__}}:{{note.status}}" for note in channel.take()))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["Sent:200", "Sent:404", "Failure:404"], done.stderr
