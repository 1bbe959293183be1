"""One test's place for checkpoints, and what the `s3_checkpoint` fixture gives."""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.base import Backend, LocalBackend, SimulatedBackend
from ..backends.location import request_cost
from ..backends.scratch_area import FOLDER, LocalScratchArea, ScratchArea
from ..clients.base import LocalPaths
from ..meter.measurement import CheckpointPlace
from ..meter.recording import Sources
from ..results.errors import MissingPartError, SettingError
from ..results.labels import BackendKind
from ..results.result import Workload
from ..results.units import format_size, parse_size
from ..runtime import limits
from ..runtime.disk import Disk
from ..simulator.conditions import Faults
from ..staging.case import CaseSpec
from ..staging.resources import SessionResources

if TYPE_CHECKING:
    import torch

_SMALLEST_STATE = 1000
"""Bytes. A smaller size has most likely lost its unit."""


class CheckpointAccess:
    """One test's scratch area for checkpoints.

    If the test has a dataset, the environment already points at its `dataset_backend`.
    """

    area: ScratchArea

    def __init__(
        self, resources: SessionResources, case: CaseSpec, dataset_backend: Backend | None = None
    ) -> None:
        self.case = case
        self._resources = resources
        self._dataset_backend = dataset_backend
        self._numbers = itertools.count(1)
        self._largest_announced = 0
        self._disk = Disk.for_caches(resources.settings.cache_dir)
        if isinstance(dataset_backend, LocalBackend):
            self.backend: Backend = dataset_backend
        elif dataset_backend and not resources.settings.bucket:
            raise SettingError(
                "a source is never written to, so s3_checkpoint beside an s3:// source needs "
                "--s3-bucket"
            )
        else:
            kind = case.backend_with(["s3_checkpoint"], resources.settings)
            if dataset_backend or not kind:
                kind = BackendKind.S3
            self.backend = resources.backends.home(kind, case.client, FOLDER)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[CheckpointAccess]:
        """Open the area. The ranks share it, and the first makes and removes it."""
        backend = self.backend
        ranks = self._resources.ranks
        is_first = ranks is None or ranks.rank == 0
        is_local = isinstance(backend, LocalBackend)
        self._resources.stager.folders.open()
        with contextlib.ExitStack() as stack:
            if not self._dataset_backend:
                stack.enter_context(backend.environment())
                if isinstance(backend, SimulatedBackend):
                    backend.set_faults(self.case.faults or Faults())
            name = uuid.uuid4().hex[:16]
            folder = Path()
            if is_first and is_local:
                folder = stack.enter_context(self._disk.scratch(FOLDER))
            if ranks:
                name, folder = ranks.gather((name, folder), patient=True)[0]
                is_shared = folder.exists() and backend.label is not BackendKind.MOTO
                if not all(ranks.gather(is_shared)):
                    raise MissingPartError(
                        "ranks share checkpoints only on the simulator of one machine, or with "
                        "--s3-bucket"
                    )
            if isinstance(backend, LocalBackend):
                self.area = LocalScratchArea(backend, name, folder)
            else:
                self.area = ScratchArea(backend.location, name)
            if is_first or is_local:
                self.area.create()
                stack.callback(self.area.remove)
            yield self

    def announce(self, size: int) -> None:
        """Refuse a state that is too large. On S3, print its price if it is the largest so far."""
        if isinstance(self.backend, SimulatedBackend):
            self._disk.require(size, "a checkpoint")
        elif self.backend.label is BackendKind.S3 and size > self._largest_announced:
            self._resources.transfers.announce_checkpoint(self.backend, size)
            self._largest_announced = size

    def _allow(self, size: int) -> None:
        if self.backend.label is BackendKind.S3:
            self.announce(size)
            self._resources.transfers.charge_checkpoint(size)

    def _new_uri(self) -> str:
        self.backend.begin_round()
        return f"{self.area.location.uri}checkpoint-{next(self._numbers)}"

    def place(self) -> CheckpointPlace:
        """Return what the meter needs to measure checkpoints in this area."""
        backend = self.backend
        settings = self._resources.settings
        faults = self.case.faults
        sources = Sources(
            Workload(store=backend.detail, faults=vars(faults) if faults else None),
            backend.label,
            backend.link_bandwidth,
            backend.warnings,
            lambda requests, size: request_cost(requests, backend.detail, settings.prices, size),
        )
        paths = LocalPaths(cache_dir=settings.cache_dir)
        return CheckpointPlace(
            self.area, sources, self.case.client, paths, self._new_uri, self._allow
        )


class CheckpointPrefix:
    """A prefix that the test may write under. It is emptied afterwards.

    Attributes:
        uri, bucket, prefix, region, endpoint_url: Where it lies. `uri` and `prefix` end in a slash.
        client: The test's place in its matrix.

    Example:
        def test_checkpoint(s3_checkpoint, throughput_meter):
            throughput_meter.checkpoint(s3_checkpoint.state("1GB"), my_save, my_load)
    """

    def __init__(self, access: CheckpointAccess) -> None:
        self._access = access
        location = access.area.location
        self.uri = location.uri
        self.bucket = location.bucket
        self.prefix = location.prefix
        self.region = location.region
        self.endpoint_url = location.endpoint_url
        self.client = access.case.client

    def __repr__(self) -> str:
        return f"<CheckpointPrefix {self.uri} on {self._access.backend.label}>"

    def state(self, size: int | str, device: str = "cpu") -> dict[str, torch.Tensor]:
        """Return a state dict of random float32 tensors, the same each time and on every rank.

        Args:
            size: Their bytes together, such as "1GB".
            device: Where they lie, such as "cuda".

        Example:
            my_save(s3_checkpoint.state("100MB"), s3_checkpoint.uri + "model.pt")
        """
        from .state import synthetic

        wanted = parse_size(size)
        memory = limits.memory()
        self._access.announce(wanted)
        if wanted < _SMALLEST_STATE:
            raise SettingError(f"a state of {size!r} is too small; write a size such as '100MB'")
        if device == "cpu" and wanted > memory:
            raise SettingError(f"a state of {size!r} does not fit in {format_size(memory)}")
        return synthetic(wanted, device)
