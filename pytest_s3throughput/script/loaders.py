"""What can be told of a script's loader from outside: its arguments, its origin and its use."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ..hooks.sources import Site, SourceFiles
from ..meter.loaders import attribute, facts_of, is_a, length_of
from .records import Description, Origin

_EVALUATION = re.compile(r"(^|_)(eval|val$|val_|valid|predict|test$)")
_DEFAULTS = {
    "drop_last": False,
    "prefetch_factor": 2,
    "pin_memory": False,
    "persistent_workers": False,
    "sampler": None,
    "collate_fn": None,
    "worker_init_fn": None,
    "multiprocessing_context": None,
}
_IMPLIED_TYPES = ("function", "RandomSampler", "SequentialSampler", "_InfiniteConstantSampler")
"""torch fills in a collate function and a sampler of these types when it is given none."""


def describe(loader: object) -> Description:
    dataset = attribute(loader, "dataset")
    facts = facts_of(loader)
    return Description(
        kind=type(loader).__name__,
        dataset=type(dataset).__name__,
        length=None if is_a(dataset, "IterableDataset") else length_of(dataset),
        batch_size=facts.size or facts.likely_size,
        workers=attribute(loader, "num_workers") or 0,
        is_shuffled=_is_shuffled(loader),
        has_gradients=sys.modules["torch"].is_grad_enabled(),
        arguments=tuple(_other_arguments(loader)),
    )


def _is_shuffled(loader: object) -> bool:
    batch_sampler = attribute(loader, "batch_sampler")
    wrapped_by_accelerate = attribute(batch_sampler, "batch_sampler")
    for holder in (loader, batch_sampler, wrapped_by_accelerate):
        sampler = attribute(holder, "sampler")
        if "Random" in type(sampler).__name__ or attribute(sampler, "shuffle") is True:
            return True
    return False


def _other_arguments(loader: object) -> Iterator[str]:
    for name, default in _DEFAULTS.items():
        value = attribute(loader, name)
        is_of_torch = str(attribute(value, "__module__")).startswith("torch.utils.data")
        if isinstance(value, int):
            if value != default:
                yield f"{name}={value}"
        elif value is not None and not (is_of_torch and type(value).__name__ in _IMPLIED_TYPES):
            yield f"{name}=..."


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def is_in_evaluation() -> bool:
    """Return whether a function on the stack has a name such as `validate`."""
    return any(_EVALUATION.search(frame.f_code.co_name) for frame in _callers())


def origin_of(site: Site, files: SourceFiles) -> Origin:
    """Return where a loader was made. Call this from the loop over that loader."""
    code = site.code
    place = f"{files.name(code.co_filename)}:{site.line}"
    function = attribute(sys.modules.get(site.module), code.co_name)
    is_top_level = attribute(function, "__code__") is code
    # A function that is still running does more than make the loader.
    if not is_top_level or any(frame.f_code is code for frame in _callers()):
        return Origin(place)
    module = _importable_name(site, files)
    if module is None:
        return Origin(place)
    needs_arguments = any(
        parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
        for parameter in inspect.signature(function).parameters.values()
    )
    return Origin(place, module, code.co_name, needs_arguments)


def _importable_name(site: Site, files: SourceFiles) -> str | None:
    name = site.module
    if name in ("__main__", "__mp_main__"):
        path = site.code.co_filename
        if not os.path.isfile(path) or b"__main__" not in Path(path).read_bytes():
            return None  # Importing it would start the training.
        name = files.name(path).removesuffix(".py").replace("/", ".")
    return name if all(part.isidentifier() for part in name.split(".")) else None
