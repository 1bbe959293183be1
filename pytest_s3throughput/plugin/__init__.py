"""The pytest11 entry point. Every pytest run imports this, so the work is loaded only on demand."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from . import hookspecs, options
from .fixtures import (
    USED,
    _s3_matrix,
    _s3_timer,
    gpu_trainer,
    s3_checkpoint,
    s3_dataset,
    throughput_meter,
)

if TYPE_CHECKING:
    from _pytest.nodes import Node

    from .runner import Runner
    from .session import Session

__all__ = [
    "_s3_matrix",
    "_s3_timer",
    "gpu_trainer",
    "s3_checkpoint",
    "s3_dataset",
    "throughput_meter",
]

MARKERS = {
    "throughput": "(min_samples_per_second=, min_gpu_utilization=, ...): measure, and assert",
    "s3_clients": "(*names): run once with each S3 client",
    "s3_workers": "(*counts): run once with each number of DataLoader workers",
    "s3_shard_sizes": "(*sizes): run once with each shard size; None is one object per sample",
    "s3_ranks": "(*counts): run once with each number of data-parallel ranks",
    "s3_dataset": "(samples=, sample_size=, seed=, source=, format=, access=): what to read",
    "s3_faults": "(slow_down=, errors=, resets=, ...): make the simulator misbehave",
    "gpu_trainer": "(model=, samples_per_second=): what consumes the batches",
}
_IS_IN_USE = pytest.StashKey[bool]()
"""Whether the run was given one of our options, or has a test with one of our fixtures."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.declare(parser, pluginmanager)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, description in MARKERS.items():
        config.addinivalue_line("markers", name + description)
    config.stash[_IS_IN_USE] = bool(options.given(config)) or options.is_base()
    if config.stash[_IS_IN_USE] or options.selects_throughput(config):
        _session(config)


def _session(config: pytest.Config) -> Session:
    from .session import session_of

    return session_of(config)


def _runner(config: pytest.Config) -> Runner:
    from .runner import runner_of

    return runner_of(config)


def _is_ours(item: pytest.Item) -> bool:
    """Return whether the test uses one of our fixtures or markers.

    Names prove nothing: a suite that knows nothing of us may have its own `s3_dataset` fixture or
    `throughput` marker.
    """
    if "_s3_matrix" in getattr(item, "fixturenames", ()) or USED in item.stash:
        return True
    # Every test of every suite comes here four times, and `iter_markers` costs far more than this.
    node: Node | None = item
    while node:
        for marker in node.own_markers:
            if marker.name in MARKERS and (node.config.stash[_IS_IN_USE] or _is_a_demand(marker)):
                return True
        node = node.parent
    return False


def _is_a_demand(marker: pytest.Mark) -> bool:
    """Return whether a test that ignored this marker would pass without having been checked."""
    if marker.name != "throughput":
        return marker.name == "s3_ranks"
    from ..results.metrics import THRESHOLDS, TOLERANCES

    return not marker.kwargs.keys().isdisjoint({*THRESHOLDS, *TOLERANCES, "forbid", "requires"})


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_s3_matrix" in metafunc.fixturenames:
        metafunc.config.stash[_IS_IN_USE] = True
        _session(metafunc.config).parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if ours := [item for item in items if _is_ours(item)]:
        _session(config).adopt(ours, items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if ours := [item for item in session.items if _is_ours(item)]:
        _session(session.config).adopt(ours, [])  # again, for what other hooks have marked
        if selected := _session(session.config).selected(ours):
            _runner(session.config).begin(selected)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Here, and not in the runner, since a test may become ours only while it runs."""
    if _is_ours(item):
        _runner(item.config).begin_call(item)
    try:
        yield
    except BaseException:
        if not _is_ours(item):
            raise
        with _runner(item.config).judging(item):
            raise
    if _is_ours(item):
        with _runner(item.config).judging(item):
            pass


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: object) -> None:
    """The controller collects nothing, and must still report what its workers measured."""
    _session(node.config)  # type: ignore[attr-defined]
