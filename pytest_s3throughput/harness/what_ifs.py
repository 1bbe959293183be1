"""Rounds that show what a change would bring, for --throughput-headroom."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..meter.counting.loaders import attribute, is_a
from ..meter.torch_internals import with_workers
from ..model.errors import SettingError
from ..model.labels import Bottleneck
from ..model.result import Result
from ..model.setup import LoaderSettings
from ..verdict.diagnosis import NO_LATENCY, more_workers
from ..workloads.reading.context import KnownDataset
from ..workloads.reading.options import Loader, ReadingOptions, is_factory

ALONE = "no step"


class WhatIf(NamedTuple):
    name: str
    loader: Loader
    options: ReadingOptions
    conditions: contextlib.AbstractContextManager[None] = contextlib.nullcontext()


def what_ifs(
    result: Result, loader: Loader, options: ReadingOptions, dataset: KnownDataset | None
) -> Iterator[WhatIf]:
    if result.bottleneck == Bottleneck.ACCELERATOR:
        yield WhatIf(ALONE, loader, replace(options, step=None, has_step=False))
        return
    # The step of a watched loop is not ours to call, so these are the loader's own rates.
    options = replace(options, has_step=options.step is not None)
    if dataset is not None and (quick := dataset.without_latency()):
        yield WhatIf(NO_LATENCY, loader, options, quick)
    workers, make = LoaderSettings.of(result).workers, loader
    if workers and is_factory(loader):
        yield WhatIf(more_workers(result), lambda: _with(make(), 2 * workers), options)  # type: ignore[operator]
    elif workers and attribute(loader, "num_workers") == workers:
        yield WhatIf(more_workers(result), lambda: _with(loader, 2 * workers), options)


def _with(loader: Any, workers: int) -> Any:
    if is_a(loader, "S3Loader"):
        return loader.remake(num_workers=workers)
    if not is_a(loader, "DataLoader"):
        raise SettingError("only a DataLoader can be given more workers")
    return with_workers(loader, workers)
