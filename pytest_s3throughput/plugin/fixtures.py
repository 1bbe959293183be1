"""The fixtures, each a thin layer over the session."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..api import ThroughputMeter
    from ..checkpoints.access import CheckpointPrefix
    from ..staging.s3_dataset import S3Dataset
    from ..trainers.base import Trainer
    from .runner import Runner

USED = pytest.StashKey[bool]()
"""Set on a test that has asked for one of ours, perhaps by `request.getfixturevalue`."""


def _runner(request: pytest.FixtureRequest) -> Runner:
    from .runner import runner_of

    request.node.stash[USED] = True
    return runner_of(request.config)


@pytest.fixture
def _s3_matrix() -> None:
    """Stands in for the matrix's parameter in a test that has no matrix.

    Each of our public fixtures asks for it, so it also shows which tests use them.
    """


@pytest.fixture
def _s3_timer(request: pytest.FixtureRequest) -> None:
    """Comes before `benchmark`, which reads its timer from a marker."""
    _runner(request).prepare_benchmark(request.node)


@pytest.fixture
def s3_dataset(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[S3Dataset]:
    """A dataset in a bucket: `uri`, `keys`, `len()` and a reference `loader()`."""
    yield from _runner(request).dataset(request)


@pytest.fixture
def s3_checkpoint(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[CheckpointPrefix]:
    """A prefix to write under, emptied afterwards: `uri`, `bucket`, `prefix` and `state(size)`."""
    if "s3_dataset" in request.fixturenames:  # first, since it chooses the store
        request.getfixturevalue("s3_dataset")
    yield from _runner(request).checkpoint(request)


@pytest.fixture
def gpu_trainer(request: pytest.FixtureRequest, _s3_matrix: object) -> Iterator[Trainer]:
    """A function of a batch: ViT-B/16 where a GPU can train it, and else an emulated one."""
    yield from _runner(request).trainer(request)


@pytest.fixture
def throughput_meter(
    request: pytest.FixtureRequest, _s3_timer: None, benchmark: Any, _s3_matrix: object
) -> Iterator[ThroughputMeter]:
    """Measures a loader: `run(loader, step)`, `watch(loader)`, `checkpoint(state)` and more."""
    yield from _runner(request).meter(request, benchmark)
