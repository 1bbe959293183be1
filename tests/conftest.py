"""Keeps the tests on loopback. Not at the top level, where the study needs real credentials."""

import contextlib
import gc
import os
import random
import signal
import sys

import pytest

from .support.minio import ACCESS_KEY, SECRET_KEY

with contextlib.suppress(ImportError):  # pytest loads this file for the study too
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, max_examples=60, deadline=None, database=None
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def dummy_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "PYTEST_S3_", "PYTEST_XDIST_")):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "MINIO_UPDATE": "off",
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
            "GLOO_SOCKET_IFNAME": "lo",
            "COLUMNS": "200",
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def same_shuffles():
    """Gives a test the same random numbers in every run, so that a failure can be repeated."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def command(capsys):
    """Runs `s3throughput` in this process, and gives its exit code and its output."""
    from pytest_s3throughput.cli import main

    handler = signal.getsignal(signal.SIGTERM)

    def command(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, "".join(capsys.readouterr())

    yield command
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module", autouse=True)
def small_collections():
    """Keeps what earlier modules have imported out of the garbage collector's way.

    The meter collects before each measurement, and would walk torch and the frameworks every time.
    """
    gc.collect()
    gc.freeze()
