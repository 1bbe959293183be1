"""Find the cheapest settings that keep an accelerator fed, for our loader or for your own."""

from __future__ import annotations

import argparse
import json
import re
from typing import TYPE_CHECKING

from ..harness.parsing import parse_source
from ..model.errors import DataError, SettingError
from ..model.metrics import RATE
from ..model.units import parse_count, parse_duration, parse_rate, size_label
from ..report import formatting
from ..storage.location import is_s3_uri
from ..workloads.datasets.spec import DatasetSpec
from ..workloads.trainers import PRESETS, TrainerSpec
from . import shared, tune_own

if TYPE_CHECKING:
    from ..harness.resources import SessionResources
    from ..harness.tuning.built_in import Space, TrialConfig

_SAMPLES = 8192


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", type=shared.checked(parse_source), help="a folder or s3:// prefix"
    )
    tune_own.declare(parser)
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
    from ..storage.clients import client_class, parse_client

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
    from ..harness.tuning.built_in import Search, Trials
    from ..harness.tuning.trial import FED
    from ..meter import limits

    if arguments.loader:
        return tune_own.run(arguments)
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
