"""Applies --throughput-scale to the experiments, and checks the published findings."""

from __future__ import annotations

import pytest

from pytest_s3throughput import Result
from pytest_s3throughput.plugin.session import session_of

from .claims import check_claims
from .scales import SCALES, Scale


def _scale(config: pytest.Config) -> Scale:
    return SCALES[session_of(config).settings.scale]


@pytest.fixture
def scale(pytestconfig: pytest.Config) -> Scale:
    return _scale(pytestconfig)


def _shrink(node: pytest.Item) -> None:
    experiment = int(node.name.split("_")[1])
    for marker in _scale(node.config).markers.get(experiment, ()):
        node.add_marker(marker, append=False)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    _shrink(metafunc.definition)


def pytest_itemcollected(item: pytest.Item) -> None:
    _shrink(item)


def pytest_s3throughput_claims(results: list[Result]) -> list[dict[str, str]]:
    return check_claims(results)
