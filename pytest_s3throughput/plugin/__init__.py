"""The entry point, with the plugin's markers, fixtures and hooks.

Every run of pytest imports this module, so the work is loaded only when a run needs it:
session.py collects our tests, runner.py runs and judges them, and reporter.py reports on them.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from . import hookspecs, options

if TYPE_CHECKING:
    from _pytest.nodes import Node

    from ..api import ThroughputMeter
    from ..checkpoints.access import CheckpointPrefix
    from ..meter.context import Trainer
    from ..staging.s3_dataset import S3Dataset
    from .runner import Runner
    from .session import Session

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
_PACKAGE = __name__.partition(".")[0]
_IS_IN_USE = pytest.StashKey[bool]()
"""Whether the run was given one of our options, or has a test with one of our fixtures."""
_HAS_OUR_FIXTURE = pytest.StashKey[bool]()
"""Set on a test that has asked for one of our fixtures, perhaps by `request.getfixturevalue`."""


class _PlainImports:
    """Keeps pytest from rewriting the asserts in our own modules.

    pytest rewrites every module of a plugin's package, and ignores the bytecode that pip has made.
    That takes over a second in each pytest that measures, on a new CI runner and in every base.
    """

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        has_tests = name.startswith(f"{_PACKAGE}.study.")
        if name.startswith(f"{_PACKAGE}.") and not has_tests:
            return PathFinder.find_spec(name, path, target)
        return None


# This goes before pytest's import hook, which is in place by the time that it loads a plugin.
sys.meta_path.insert(0, _PlainImports)


def _session(config: pytest.Config) -> Session:
    from .session import session_of

    return session_of(config)


def _runner(config: pytest.Config) -> Runner:
    from .runner import runner_of

    return runner_of(config)


def _runner_for(request: pytest.FixtureRequest) -> Runner:
    request.node.stash[_HAS_OUR_FIXTURE] = True
    return _runner(request.config)


@pytest.fixture
def _s3_matrix() -> None:
    """Stands in for the matrix's parameter in a test that has no matrix.

    Each of our public fixtures asks for it, so it also shows which tests use them.
    """


@pytest.fixture
def _s3_timer(request: pytest.FixtureRequest) -> None:
    """Gives the test our timer. It comes before `benchmark`, which reads that from a marker."""
    _session(request.config).benchmarks.prepare(request.node)


@pytest.fixture
def s3_dataset(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[S3Dataset]:
    """A dataset in a bucket: `uri`, `keys`, `len()` and a reference `loader()`."""
    yield from _runner_for(request).dataset(request)


@pytest.fixture
def s3_checkpoint(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[CheckpointPrefix]:
    """A prefix to write under, emptied afterwards: `uri`, `bucket`, `prefix` and `state(size)`."""
    if "s3_dataset" in request.fixturenames:  # It must come first, since it chooses the store.
        request.getfixturevalue("s3_dataset")
    yield from _runner_for(request).checkpoint(request)


@pytest.fixture
def gpu_trainer(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[Trainer]:
    """A function of a batch: ViT-B/16 where a GPU can train it, and else an emulated one."""
    yield from _runner_for(request).trainer(request)


@pytest.fixture
def throughput_meter(
    request: pytest.FixtureRequest, _s3_timer: None, benchmark: Any, _s3_matrix: object
) -> Iterator[ThroughputMeter]:
    """Measures a loader: `run(loader, step)`, `watch(loader)`, `checkpoint(state)` and more."""
    yield from _runner_for(request).meter(request, benchmark)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.declare(parser, pluginmanager)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, description in MARKERS.items():
        config.addinivalue_line("markers", name + description)
    if config.getoption("benchmark_compare", None) is True:
        _load_only_the_newest_run(config)
    config.stash[_IS_IN_USE] = bool(options.given(config)) or options.is_base()
    if config.stash[_IS_IN_USE] or options.selects_throughput(config):
        _session(config)


def _load_only_the_newest_run(config: pytest.Config) -> None:
    """Keep pytest-benchmark from loading every saved run in order to compare with the last one.

    They would count as the loader's memory, since Python keeps most of that memory even after
    they are dropped. This happens before collection can tell whether the suite has a test of ours.
    """
    from pytest_benchmark.storage.file import FileStorage

    def load_newest(storage: Any) -> list[object]:
        patch.undo()
        for path in reversed(storage.query("[0-9][0-9][0-9][0-9]_")):
            if loaded := list(storage.load(path)):  # It passes over a damaged file.
                return loaded
        return []

    patch = pytest.MonkeyPatch()
    patch.setattr(FileStorage, "load", load_newest)
    config.add_cleanup(patch.undo)


def _is_ours(item: pytest.Item) -> bool:
    """Return whether the test uses one of our fixtures or markers.

    Names prove nothing: a suite that knows nothing of us may have its own `s3_dataset` fixture or
    `throughput` marker.
    """
    if "_s3_matrix" in getattr(item, "fixturenames", ()) or _HAS_OUR_FIXTURE in item.stash:
        return True
    # Every test of every suite comes here four times, and `iter_markers` costs far more than this.
    node: Node | None = item
    while node:
        for marker in node.own_markers:
            if marker.name in MARKERS and (
                node.config.stash[_IS_IN_USE] or _asserts_something(marker)
            ):
                return True
        node = node.parent
    return False


def _asserts_something(marker: pytest.Mark) -> bool:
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
        from .ranks import keep_only_assigned

        _session(config).adopt(ours)
        keep_only_assigned(items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if ours := [item for item in session.items if _is_ours(item)]:
        _session(config).adopt(ours)  # Other hooks may have added markers since the first time.
        _session(config).check_selected(ours)
        if not config.option.collectonly:
            _runner(config).begin(ours)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Judge our tests. This hook is here since a test may make the runner only as it runs."""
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
def pytest_xdist_node_collection_finished(node: Any) -> None:
    """Start the reporter in xdist's controller, which collects no tests itself."""
    _session(node.config)
