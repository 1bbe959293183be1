"""Find the cheapest settings that keep an accelerator fed, for our loader or for your own."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from ..datasets.spec import DatasetSpec
from ..harness import Harness
from ..report import formatting
from ..results.errors import DataError, SettingError
from ..results.metrics import RATE
from ..results.result import Result
from ..results.units import parse_count, parse_duration, parse_rate
from ..settings import parse_source
from ..staging.case import CaseSpec
from ..staging.resources import SessionResources
from ..staging.s3_dataset import DatasetAccess, S3Dataset
from ..trainers import PRESETS, TrainerSpec
from ..trainers.choice import make_trainer
from ..tune import built_in
from ..tune.knobs import USUAL_NAMES
from ..tune.search import Tuner
from . import shared

_SAMPLES = 8192
"""These are 64 batches of the usual size: enough for a steady rate, and quick to repack."""

_say = functools.partial(print, flush=True)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", type=parse_source, help="a folder or s3:// prefix")
    parser.add_argument(
        "--loader",
        metavar="MODULE:FUNCTION",
        help="tune the loader that this function makes, such as data.s3:make_loader",
    )
    parser.add_argument(
        "--vary",
        action="append",
        metavar="NAME[=A,B]",
        help="an argument of that function, with values (default: workers, prefetch, batch size)",
    )
    parser.add_argument(
        "--expect",
        type=parse_count,
        help="the samples in your loader's epoch, if not the whole dataset",
    )
    shared.add_count_option(parser)
    parser.add_argument("--rate", type=parse_rate, help="samples per second to reach")
    parser.add_argument(
        "--trainer",
        choices=["auto", "vit", "emulated", *PRESETS],
        help="the trainer to keep fed, in place of --rate",
    )
    parser.add_argument(
        "--budget", type=parse_duration, default="5min", metavar="TIME", help="default: 5min"
    )
    parser.add_argument("--batch-size", type=parse_count, default=128, help="default: 128")
    parser.add_argument(
        "--no-decode", action="store_true", help="deliver bytes, for data that are no images"
    )
    shared.add_options(
        parser,
        *("--s3-clients", "--s3-workers", "--s3-shard-sizes", "--s3-samples", "--s3-bucket"),
        *("--s3-prefix", "--s3-latency", "--s3-unsigned", "--s3-max-transfer", "--s3-prices"),
        *("--s3-cache-dir", *shared.ACCESS),
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.rate and arguments.trainer:
        raise SettingError("--rate and --trainer each set the target; drop one")
    if not arguments.loader:
        if not arguments.source or not (arguments.rate or arguments.trainer):
            raise SettingError("name a source with --rate or --trainer, or your own --loader")
        if arguments.vary or arguments.expect or arguments.count:
            raise SettingError("--vary, --expect and --count are for your own --loader")
    with shared.resources(arguments) as resources:
        if arguments.loader:
            return _tune_own_loader(arguments, resources)
        return _tune_built_in_loader(arguments, resources)


def _case(arguments: argparse.Namespace, samples: int | None) -> CaseSpec:
    return CaseSpec(
        dataset=DatasetSpec(samples, source=arguments.source),
        trainer=TrainerSpec(arguments.trainer or "none"),
        thresholds={"min_samples_per_second": arguments.rate} if arguments.rate else {},
        profile=False,
    )


def _say_bottleneck(result: Result) -> None:
    _say(f"bottleneck: {result.bottleneck}; {result.advice}")


def _tune_built_in_loader(arguments: argparse.Namespace, resources: SessionResources) -> int:
    space = built_in.usual_space(resources.settings, arguments.source)
    case = _case(arguments, resources.settings.samples or _SAMPLES)
    loader = built_in.BuiltInLoader(case, arguments.batch_size, decode=not arguments.no_decode)
    try:
        with loader.tuner(resources, space) as tuner:
            settings, result = tuner.cheapest(built_in.COSTLY, arguments.budget, _say)
    except (DataError, SettingError) as error:  # Its advice is for those who write a test.
        message = re.sub(r"decode=False( or a function)?", "--no-decode", str(error))
        raise type(error)(message) from None

    _say(f"\n{formatting.sources(result)}")
    if tuner.has_run_out_of_time:
        _say("The budget ran out before the search did; raise --budget to go on.")
    for warning in result.warnings:
        _say(f"warning: {warning}")
    choice = f"{built_in.describe(settings)}, at {RATE.cell(result)} samples/s in a fresh run"
    if tuner.reaches_target(result):
        _say(f"The cheapest that reaches the target: {choice}.\n")
        _say(loader.guard_test(settings))
        return 0
    if result.steady:
        _say(f"The target was not reached. The closest: {choice}.")
        _say_bottleneck(result)
    else:
        needed = f" to {result.samples_needed:,} or more" if result.samples_needed else ""
        _say(f"It is not known whether the target can be reached. The best: {choice}.")
        _say(f"That is only a lower bound; give it more data, and raise --s3-samples{needed}.")
    return 1


def _tune_own_loader(arguments: argparse.Namespace, resources: SessionResources) -> int:
    vary = dict(map(_parse_vary, arguments.vary or ()))
    case = _case(arguments, resources.settings.samples)
    harness = Harness(resources)
    with harness.open_meter(case, arguments.loader) as session, contextlib.ExitStack() as stack:
        dataset = None
        if arguments.source:
            dataset = stack.enter_context(harness.open_dataset(DatasetAccess(resources, case)))
        function = _import_function(arguments.loader)  # Not sooner: it may make a client at import.
        if dataset is not None:
            function = _with_location(function, dataset, vary)
        step = make_trainer(case.trainer) if arguments.trainer else None
        options = {"expect": arguments.expect, "count": arguments.count}
        tuner = Tuner(session, function, step, vary, options)
        tuning = tuner.run(arguments.budget, _say)
        result = session.result()
    _say(f"\n{formatting.sources(result)}\n{tuning}")
    if not tuning.has_missed:
        return 0
    _say("The target was not reached.")
    _say_bottleneck(result)
    return 1


def _parse_vary(text: str) -> tuple[str, list[object] | None]:
    name, _, values = text.partition("=")
    if not values:
        return name, None
    return name, [_literal_or_text(word.strip()) for word in values.split(",")]


def _literal_or_text(word: str) -> object:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word


def _import_function(reference: str) -> Callable[..., Any]:
    module, _, name = reference.rpartition(":")
    if not (module and name):
        raise SettingError(
            f"--loader: write MODULE:FUNCTION or FILE.py:FUNCTION, not {reference!r}"
        )
    sys.path.insert(0, os.getcwd())
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
        sys.path.insert(0, folder)
    try:
        function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise SettingError(f"--loader: cannot import {reference}: {error}") from None
    return function  # type: ignore[no-any-return]


def _with_location(
    function: Callable[..., Any], dataset: S3Dataset, varied: Collection[str]
) -> Callable[..., Any]:
    """Fill in the required arguments that say where the data lie."""

    required = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name not in (*varied, *USUAL_NAMES)
    ]
    known = {
        "bucket": dataset.bucket,
        "prefix": dataset.prefix,
        "keys": dataset.keys,
        "urls": [f"s3://{dataset.bucket}/{key}" for key in dataset.keys],
    }
    location = {name: known[name] for name in required if name in known}
    if required and not location:
        location = {required[0]: dataset.uri}
    return functools.partial(function, **location)
