"""Tunes the built-in loader, and writes a test that guards the chosen settings."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..backends.location import is_s3_uri
from ..clients import client_class, parse_client
from ..harness import Harness
from ..meter.options import ReadingOptions
from ..results.errors import SettingError
from ..results.units import size_label
from ..runtime import limits
from ..settings import SessionSettings
from ..staging.case import CaseSpec
from ..staging.resources import SessionResources
from ..staging.s3_dataset import DatasetAccess
from ..trainers.choice import make_trainer, wants_pinned_memory
from .knobs import Settings, worker_counts
from .search import Tuner

Space = dict[str, list[Any]]
"""The values of each setting. The search starts at the first, and takes the settings in order."""

COSTLY = ("workers", "shard_size", "concurrency", "prefetch_factor")
"""Workers cost cores and memory, repacking costs a copy of the data, and the rest cost little."""
_USUAL_CLIENTS = ("s3torchconnector", "obstore", "fsspec", "mountpoint")
_USUAL_SHARD_SIZES = (None, 16 * 10**6, 64 * 10**6)
"""None reads the data as it is stored."""


def usual_space(settings: SessionSettings, source: str) -> Space:
    """Return the values to try, which --s3-clients, --s3-workers and --s3-shard-sizes narrow."""
    can_repack = settings.bucket or not is_s3_uri(source)
    if settings.shard_sizes and not can_repack:
        raise SettingError("trying shard sizes on an s3:// source needs --s3-bucket")
    installed = [name for name in _USUAL_CLIENTS if not client_class(name, {}).missing()]
    return {
        "workers": sorted(settings.workers or worker_counts(max(1, 4 * limits.cores()))),
        "shard_size": list(settings.shard_sizes or _USUAL_SHARD_SIZES) if can_repack else [None],
        "client": [parse_client(name, {}) for name in settings.clients or installed],
        "prefetch_factor": [2, 4],
        "concurrency": [32, 16, 4, 1],  # Start high: it costs little, and slow trials waste time.
    }


def describe(settings: Settings) -> str:
    size = settings["shard_size"]
    layout = f"{size_label(size)} shards" if size else "as stored"
    return (
        f"{settings['client']}, workers={settings['workers']}, "
        f"concurrency={settings['concurrency']}, "
        f"prefetch_factor={settings['prefetch_factor']}, {layout}"
    )


@dataclass(frozen=True)
class BuiltInLoader:
    """What stays the same in all trials. `case` has the dataset, the trainer and the threshold."""

    case: CaseSpec
    batch_size: int
    decode: bool = True

    @property
    def _has_trainer(self) -> bool:
        return self.case.trainer.model != "none"

    @contextlib.contextmanager
    def tuner(self, resources: SessionResources, space: Space) -> Iterator[Tuner]:
        harness = Harness(resources)
        latest_dataset = contextlib.ExitStack()
        pins_memory = wants_pinned_memory(self.case.trainer)

        def make_loader(
            client: str,
            workers: int,
            concurrency: int,
            prefetch_factor: int,
            shard_size: int | None,
        ) -> Any:
            """Make a loader, and stage its data first. The call must therefore not be timed."""
            latest_dataset.close()
            case = replace(
                self.case,
                client=client,
                workers=workers,
                shard_size=shard_size,
                relaid=shard_size is not None,
            )
            access = DatasetAccess(resources, case, pins_memory)
            dataset = latest_dataset.enter_context(harness.open_dataset(access))
            loader = dataset.loader(
                self.batch_size, concurrency, self.decode, prefetch_factor=prefetch_factor
            )
            access.plan_reading(ReadingOptions(), fewest_rounds=1, most_rounds=1)
            return loader

        step = make_trainer(self.case.trainer) if self._has_trainer else None
        options = {"seconds": None}  # The number of samples bounds a trial.
        with harness.open_meter(self.case, "tune") as session, latest_dataset:
            yield Tuner(
                session, make_loader, step, space, options, times_making=False, describe=describe
            )

    def guard_test(self, settings: Settings) -> str:
        """Return the source of a test that holds the loader with these settings to the target."""
        dataset = self.case.dataset
        source = json.dumps(dataset.source, ensure_ascii=False)
        markers = [
            f"s3_dataset(source={source}, samples={dataset.samples})",
            f's3_clients("{settings["client"]}")',
            f"s3_workers({settings['workers']})",
        ]
        if settings["shard_size"]:
            markers.append(f's3_shard_sizes("{size_label(settings["shard_size"])}")')
        if self._has_trainer:
            markers.append(f'gpu_trainer(model="{self.case.trainer.model}")')
            markers.append("throughput(max_data_wait=0.05)")
            fixtures = "s3_dataset, gpu_trainer, throughput_meter"
            run_arguments = "loader, gpu_trainer"
        else:
            rate = self.case.thresholds["min_samples_per_second"]
            markers.append(f"throughput(min_samples_per_second={rate:g})")
            fixtures = "s3_dataset, throughput_meter"
            run_arguments = "loader"
        loader_arguments = (
            f"{self.batch_size}, concurrency={settings['concurrency']}, "
            f"prefetch_factor={settings['prefetch_factor']}"
        )
        if not self.decode:
            loader_arguments += ", decode=False"
        lines = [
            "import pytest\n\n",
            *(f"@pytest.mark.{marker}" for marker in markers),
            f"def test_loader_keeps_up({fixtures}):",
            f"    loader = s3_dataset.loader({loader_arguments})",
            f"    throughput_meter.run({run_arguments})",
        ]
        return "\n".join(lines)
