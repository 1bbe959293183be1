"""Skips or fails a test that cannot run here."""

from __future__ import annotations

from collections.abc import Collection

import pytest

from ..harness.settings import CaseSpec
from ..harness.trainer import has_cuda
from ..model.errors import MissingPartError
from ..model.labels import BackendKind
from .ranks import Peers
from .session import Session


def admit(
    item: pytest.Item,
    case: CaseSpec,
    fixtures: Collection[str],
    session: Session,
    peers: Peers | None,
) -> None:
    settings = session.settings
    backend = case.backend_with(fixtures, settings) or settings.backend
    needs_machine = backend != BackendKind.MOTO or settings.against
    if session.is_xdist_worker and case.measured and needs_machine:
        pytest.fail(
            "measurements do not run under xdist, where tests compete for the machine; "
            "pass -n 0, or deselect them with -m 'not throughput'",
            pytrace=False,
        )
    if peers:
        peers.require_size(item, case)
    if "s3" in case.requires and not (backend == BackendKind.S3 or settings.bucket):
        raise MissingPartError("this test requires real S3; pass --s3-bucket")
    if "cuda" in case.requires and not has_cuda():
        raise MissingPartError("this test requires a CUDA device, and torch finds none")
    if case.faults and backend != BackendKind.SIMULATED:
        raise MissingPartError("s3_faults needs s3_dataset or s3_checkpoint on the simulator")
