"""`tune --loader`: the user's own function in place of the built-in loader."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..model.errors import SettingError
from ..model.units import parse_count
from ..workloads.datasets.spec import DatasetSpec
from ..workloads.trainers import TrainerSpec
from . import shared

if TYPE_CHECKING:
    from ..harness.dataset import S3Dataset


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loader",
        metavar="MODULE:FUNCTION",
        help="tune the loader that this function makes, such as data.s3:make_loader",
    )
    parser.add_argument(
        "--vary",
        action="append",
        metavar="NAME[=A,B]",
        help="an argument of it, and the values to try (default: workers, prefetch and batch size)",
    )
    parser.add_argument(
        "--expect", type=shared.checked(parse_count), help="its samples in an epoch, if not all"
    )


def _values(text: str) -> list[object] | None:
    def value(word: str) -> object:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(word)
        return word

    return [value(word.strip()) for word in text.split(",")] if text else None


def _function(spelt: str) -> Callable[..., Any]:
    where, _, name = spelt.rpartition(":")
    if not (where and name):
        raise SettingError(f"--loader: write MODULE:FUNCTION or FILE.py:FUNCTION, not {spelt!r}")
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        folder, where = os.path.split(os.path.abspath(where.removesuffix(".py")))
        sys.path.insert(0, folder)
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(where))  # type: ignore[arg-type, return-value]
    except (ImportError, AttributeError) as error:
        raise SettingError(f"--loader: cannot import {spelt}: {error}") from None


def _with_place(function: Callable[..., Any], dataset: S3Dataset, varied: set[str]) -> Any:
    """Fills the arguments that say where the data lie."""
    from ..harness.tuning.knobs import USUAL_NAMES

    known = {"bucket": dataset.bucket, "prefix": dataset.prefix, "keys": dataset.keys}
    known["urls"] = [f"s3://{dataset.bucket}/{key}" for key in dataset.keys]
    needed = [
        name
        for name, one in inspect.signature(function).parameters.items()
        if one.default is one.empty and one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
        if name not in varied | USUAL_NAMES
    ]
    given = {name: known[name] for name in needed if name in known}
    return functools.partial(function, **given or dict.fromkeys(needed[:1], dataset.uri))


def run(arguments: argparse.Namespace) -> int:
    from ..harness.access import DatasetAccess
    from ..harness.dataset import S3Dataset
    from ..harness.settings import CaseSpec
    from ..harness.trainer import make_trainer
    from ..harness.tuning.own import Tuner
    from ..report import formatting

    pairs = (text.partition("=") for text in arguments.vary or ())
    vary = {name: _values(values) for name, _, values in pairs}
    with shared.resources(arguments) as resources, contextlib.ExitStack() as stack:
        goal = {"min_samples_per_second": arguments.rate} if arguments.rate else {}
        spec = DatasetSpec(resources.settings.samples, source=arguments.source)
        case = CaseSpec(dataset=spec, thresholds=goal, profile=False)
        session = stack.enter_context(contextlib.closing(resources.meter(case, arguments.loader)))
        access = arguments.source and stack.enter_context(DatasetAccess(resources, case).in_use())
        function = _function(arguments.loader)  # only now, since it may make its client at import
        if access:
            session.use_dataset(access, access.sources())
            function = _with_place(function, S3Dataset(access), set(vary))
        step = make_trainer(TrainerSpec(arguments.trainer)) if arguments.trainer else None
        tuner = Tuner(session, function, step, vary, {"expect": arguments.expect})
        tuning = tuner.run(arguments.budget, functools.partial(print, flush=True))
        result = session.result()
    print(f"\n{formatting.sources(result)}\n{tuning}")
    if tuning.has_missed:
        print(f"The target was not reached.\nbottleneck: {result.bottleneck}; {result.advice}")
    return int(tuning.has_missed)
