"""What can be told of a script's loader from outside."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ...meter.counting.loaders import attribute, facts_of, is_a, length_of
from ...workloads.profiling.sources import SourceFiles
from ..construction import Site
from .records import Description, Origin

_EVALUATION = re.compile(r"(^|_)(eval|val$|val_|valid|predict|test$)")
_USUAL: dict[str, int | None] = {"drop_last": False, "prefetch_factor": 2, "pin_memory": False}
_USUAL |= {"persistent_workers": False}
_USUAL |= dict.fromkeys(("sampler", "collate_fn", "worker_init_fn", "multiprocessing_context"))
_IMPLIED = ("function", "RandomSampler", "SequentialSampler", "_InfiniteConstantSampler")


def describe(loader: object) -> Description:
    dataset, facts = attribute(loader, "dataset"), facts_of(loader)
    batches = attribute(loader, "batch_sampler")
    samplers = (
        attribute(one, "sampler") for one in (loader, batches, attribute(batches, "batch_sampler"))
    )
    return Description(
        kind=type(loader).__name__,
        dataset=type(dataset).__name__,
        length=None if is_a(dataset, "IterableDataset") else length_of(dataset),
        batch_size=facts.size or facts.likely_size,
        workers=attribute(loader, "num_workers") or 0,
        is_shuffled=any(
            "Random" in type(it).__name__ or attribute(it, "shuffle") is True for it in samplers
        ),
        has_gradients=sys.modules["torch"].is_grad_enabled(),
        arguments=tuple(_other_arguments(loader)),
    )


def _other_arguments(loader: object) -> Iterator[str]:
    for name, usual in _USUAL.items():
        value = attribute(loader, name)
        is_torchs = str(attribute(value, "__module__")).startswith("torch.utils.data")
        if isinstance(value, int):
            yield from [f"{name}={value}"] * (value != usual)
        elif value is not None and not (is_torchs and type(value).__name__ in _IMPLIED):
            yield f"{name}=..."


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def is_in_evaluation() -> bool:
    callers = (frame for frame in _frames() if frame.f_globals is not globals())
    return any(_EVALUATION.search(frame.f_code.co_name) for frame in callers)


def origin_of(site: Site, files: SourceFiles) -> Origin:
    """Called from the loader's loop. A function that is still running does more than make it."""
    code, name = site.code, site.module
    place = f"{files.name(code.co_filename)}:{site.line}"
    function = attribute(sys.modules.get(name), code.co_name)
    if attribute(function, "__code__") is not code or any(it.f_code is code for it in _frames()):
        return Origin(place)
    if name in ("__main__", "__mp_main__"):
        if (
            not os.path.isfile(path := code.co_filename)
            or b"__main__" not in Path(path).read_bytes()
        ):
            return Origin(place)  # importing it would start the training
        name = files.name(path).removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in name.split(".")):
        return Origin(place)
    parameters = inspect.signature(function).parameters.values()
    needs = any(it.default is it.empty and it.kind < it.VAR_POSITIONAL for it in parameters)
    return Origin(place, name, code.co_name, needs)
