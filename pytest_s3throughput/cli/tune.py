"""Find the cheapest settings that keep an accelerator fed, for our loader or for your own."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..backends.location import is_s3_uri
from ..datasets.spec import DatasetSpec
from ..options import parse_source
from ..report import formatting
from ..results.errors import DataError, SettingError
from ..results.metrics import RATE
from ..results.units import parse_count, parse_duration, parse_rate, size_label
from ..trainers import PRESETS, TrainerSpec
from . import shared

if TYPE_CHECKING:
    from ..staging.resources import SessionResources
    from ..staging.s3_dataset import S3Dataset
    from ..tune.built_in import Space, TrialConfig


# `tune --loader`: the user's own function in place of the built-in loader.


def _declare_own(parser: argparse.ArgumentParser) -> None:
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
    from ..tune.knobs import USUAL_NAMES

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


def _run_own(arguments: argparse.Namespace) -> int:
    from ..report import formatting
    from ..settings import CaseSpec
    from ..staging.s3_dataset import DatasetAccess, S3Dataset
    from ..trainers.choice import make_trainer
    from ..tune.search import Tuner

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


_SAMPLES = 8192


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", type=shared.checked(parse_source), help="a folder or s3:// prefix"
    )
    _declare_own(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--rate", type=shared.checked(parse_rate), help="samples per second to reach"
    )
    target.add_argument(
        "--trainer", choices=["auto", "vit", "emulated", *PRESETS], help="the trainer to keep fed"
    )
    parser.add_argument(
        "--budget",
        type=shared.checked(parse_duration),
        default="5min",
        metavar="TIME",
        help="default: 5min",
    )
    parser.add_argument(
        "--batch-size", type=shared.checked(parse_count), default=128, help="default: 128"
    )
    parser.add_argument(
        "--no-decode", action="store_true", help="deliver bytes, for data that are no images"
    )
    shared.add_options(
        parser,
        *("--s3-clients", "--s3-workers", "--s3-shard-sizes", "--s3-samples", "--s3-bucket"),
        *("--s3-prefix", "--s3-latency", "--s3-unsigned", "--s3-max-transfer", "--s3-prices"),
        *("--s3-cache-dir", *shared.ACCESS),
    )


def _space(resources: SessionResources, source: str, cores: float) -> Space:
    from ..clients import client_class, parse_client

    settings = resources.settings
    usual = ("s3torchconnector", "obstore", "fsspec", "mountpoint")
    installed = tuple(name for name in usual if not client_class(name, {}).missing())
    can_repack = settings.bucket or not is_s3_uri(source)
    doubling = tuple(2**n for n in range(8) if 2**n <= 4 * cores)
    return {
        "client": tuple(parse_client(name, {}) for name in settings.clients or installed),
        "workers": tuple(sorted(settings.workers or doubling)),
        "concurrency": (1, 4, 16, 32),
        "prefetch": (2, 4),
        "shard_size": settings.shard_sizes
        or ((None, 16 * 10**6, 64 * 10**6) if can_repack else (None,)),
    }


def run(arguments: argparse.Namespace) -> int:
    from ..runtime import limits
    from ..tune.built_in import Search, Trials
    from ..tune.search import FED

    if arguments.loader:
        return _run_own(arguments)
    if not arguments.source or not (arguments.rate or arguments.trainer):
        raise SettingError("name a source with --rate or --trainer, or your own --loader")
    if arguments.vary or arguments.expect:
        raise SettingError("--vary and --expect are for your own --loader")
    with shared.resources(arguments) as resources:
        if (
            resources.settings.shard_sizes
            and is_s3_uri(arguments.source)
            and not resources.settings.bucket
        ):
            raise SettingError("trying shard sizes on an s3:// source needs --s3-bucket")
        dataset = DatasetSpec(resources.settings.samples or _SAMPLES, source=arguments.source)
        trainer = TrainerSpec(arguments.trainer or "none")
        trials = Trials(resources, dataset, trainer, arguments.batch_size, not arguments.no_decode)

        def score(config: TrialConfig) -> float:
            try:
                value = trials.score(config)
            except (DataError, SettingError) as error:  # its advice is for those who write a test
                flag = re.sub(r"decode=False( or a function)?", "--no-decode", str(error))
                raise type(error)(flag) from None
            result = trials.results[config]
            wait = f", {result.data_wait:.0%} waiting" if arguments.trainer else ""
            print(f"{RATE.cell(result):>8} samples/s{wait}  {config}", flush=True)
            return value

        goal, cores = arguments.rate or FED, limits.cores()
        search = Search(
            _space(resources, arguments.source, cores), score, goal, arguments.budget, cores
        )
        config, fresh = search.run()
    result = trials.results[config]
    print(f"\n{formatting.sources(result)}")
    if search.out_of_time:
        print("The budget ran out before the search did; raise --budget to go on.")
    for warning in result.warnings:
        print(f"warning: {warning}")
    figures = f"{RATE.cell(result)} samples/s in a fresh run"
    if fresh < goal and not result.steady:
        needed = f" to {result.samples_needed:,} or more" if result.samples_needed else ""
        print(
            f"It is not known whether the target can be reached. The best: {config}, at {figures}."
        )
        print(f"That is only a lower bound; give it more data, and raise --s3-samples{needed}.")
        return 1
    if fresh < goal:
        print(f"The target was not reached. The closest: {config}, at {figures}.")
        print(f"bottleneck: {result.bottleneck}; {result.advice}")
        return 1
    print(f"The cheapest that reaches the target: {config}, at {figures}.\n")
    print(guard_test(config, dataset, arguments))
    return 0


def guard_test(config: TrialConfig, dataset: DatasetSpec, arguments: argparse.Namespace) -> str:
    source = json.dumps(dataset.source, ensure_ascii=False)
    markers = [
        f"s3_dataset(source={source}, samples={dataset.samples})",
        f's3_clients("{config.client}")',
        f"s3_workers({config.workers})",
    ]
    if config.shard_size:
        markers.append(f's3_shard_sizes("{size_label(config.shard_size)}")')
    if arguments.trainer:
        markers += [f'gpu_trainer(model="{arguments.trainer}")', "throughput(max_data_wait=0.05)"]
    else:
        markers.append(f"throughput(min_samples_per_second={arguments.rate:g})")
    decode = ", decode=False" * arguments.no_decode
    trainer = "gpu_trainer, " if arguments.trainer else ""
    return "\n".join(
        [
            "import pytest\n\n",
            *(f"@pytest.mark.{marker}" for marker in markers),
            f"def test_loader_keeps_up(s3_dataset, {trainer}throughput_meter):",
            f"    loader = s3_dataset.loader({arguments.batch_size}, "
            f"concurrency={config.concurrency}, prefetch_factor={config.prefetch}{decode})",
            f"    throughput_meter.run(loader{', gpu_trainer' if trainer else ''})",
        ]
    )
