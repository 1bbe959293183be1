"""The pytest11 entry point. Every pytest run imports this, so the work is loaded only on demand."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from . import hookspecs, options
from .fixtures import _s3_matrix, gpu_trainer, s3_dataset, throughput_meter

if TYPE_CHECKING:
    from .session import Session

__all__ = ["_s3_matrix", "gpu_trainer", "s3_dataset", "throughput_meter"]

FIXTURES = frozenset({"s3_dataset", "gpu_trainer", "throughput_meter"})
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


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, description in MARKERS.items():
        config.addinivalue_line("markers", name + description)
    if options.given(config) or options.selects_throughput(config):
        _session(config)


def _session(config: pytest.Config) -> Session:
    from .session import session_of

    return session_of(config)


def _is_ours(node: pytest.Item) -> bool:
    return not FIXTURES.isdisjoint(getattr(node, "fixturenames", ())) or any(
        marker.name in MARKERS for marker in node.iter_markers()
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not FIXTURES.isdisjoint(metafunc.fixturenames):
        _session(metafunc.config).parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if ours := [item for item in items if _is_ours(item)]:
        _session(config).adopt(ours, items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    plugin = session.config.pluginmanager.get_plugin("s3throughput-session")
    if plugin and (selected := _session(session.config).selected(session.items)):
        from .runner import runner_of

        runner_of(session.config).begin(selected)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: object) -> None:
    """The controller collects nothing, and must still report what its workers measured."""
    _session(node.config)  # type: ignore[attr-defined]
