"""Each option as a flag, an ini key and, for --s3-*, an environment variable."""

from __future__ import annotations

import os
from typing import Any

import pytest

_SWITCHES = ("--s3-unsigned", "--throughput-strict", "--throughput-headroom")
OPTIONS = {
    "--s3-bucket": "run throughput tests against this real bucket",
    "--s3-prefix": "the prefix under which the plugin may write (default: s3throughput)",
    "--s3-region": "the bucket's region (default: discovered)",
    "--s3-endpoint-url": "the endpoint of an S3-compatible store",
    "--s3-profile": "the AWS profile to use",
    "--s3-unsigned": "read an s3:// source without credentials",
    "--s3-backend": "s3, simulated or moto (default: s3 with a bucket, else simulated)",
    "--s3-source": "read this s3:// prefix or folder instead of synthetic images",
    "--s3-samples": "the number of samples in each dataset",
    "--s3-clients": "the clients to run, such as s3torchconnector,fsspec",
    "--s3-workers": "the worker counts to run, such as 0,4,16",
    "--s3-shard-sizes": "the shard sizes to run, such as none,64MB",
    "--s3-latency": "the simulator's latency: standard, express, none, or a time such as 40ms",
    "--s3-bandwidth": "the simulator's total bandwidth, such as 100MB/s",
    "--s3-mount": "the folder on which the bucket is mounted, for the mount client",
    "--s3-data-dir": "where local datasets are kept (default: ~/.cache/pytest-s3throughput)",
    "--s3-cache-dir": "where disk caches are made (default: the temporary folder)",
    "--s3-cache-size": "the bound on each disk cache",
    "--s3-max-transfer": "the most to upload to, or index from, a real bucket (default: 20GB)",
    "--s3-prices": "dollars for 1,000 requests, such as GET=0.0004,PUT=0.005",
    "--throughput-rounds": "run exactly this many rounds",
    "--throughput-max-rounds": "the most rounds that the regression gate may spend (default: 20)",
    "--throughput-max-regression": "fail a test that is slower than its baseline by more than this",
    "--throughput-environment": "a name on which baselines match, in place of the hardware",
    "--throughput-headroom": "where the accelerator is the limit, measure the loader alone too",
    "--throughput-strict": "fail on missing parts, missing baselines and inconclusive comparisons",
    "--throughput-scale": "the size of the shipped study: quick, laptop or full",
    "--throughput-json": "write the results to this file",
    "--throughput-html": "write a self-contained report to this file",
    "--throughput-markdown": "write a summary for CI to this file",
}


def ini_name(flag: str) -> str:
    return flag[2:].replace("-", "_")


def variable_name(flag: str) -> str | None:
    """Prefixed, since a stray S3_BUCKET is no consent to write to that bucket."""
    return f"PYTEST_{ini_name(flag).upper()}" if flag.startswith("--s3-") else None


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("s3throughput", "S3 data pipeline throughput")
    for flag, text in OPTIONS.items():
        if flag in _SWITCHES:
            group.addoption(flag, action="store_const", const=True, help=text)
        else:
            group.addoption(flag, action="append", metavar=flag.split("-")[-1].upper(), help=text)
        parser.addini(ini_name(flag), text, default=None)


def _from_ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except TypeError:
        # [tool.pytest] keeps TOML's types, and an ini key can be declared with only one of them.
        stored = getattr(config, "_inicfg", None) or config.inicfg
        return getattr(stored[name], "value", stored[name])


def given(config: pytest.Config) -> dict[str, tuple[Any, str]]:
    """By flag: the value, and where it came from."""
    found = {}
    for flag in OPTIONS:
        name, variable = ini_name(flag), variable_name(flag)
        if (value := config.getoption(name)) is not None:
            if isinstance(value, list):  # a repeated list adds up; otherwise the last one holds
                is_list = flag in ("--s3-clients", "--s3-workers", "--s3-shard-sizes")
                value = ",".join(value) if is_list else value[-1]
            found[flag] = value, flag
        elif variable and (value := os.environ.get(variable)):
            found[flag] = value, variable
        elif (value := _from_ini(config, name)) not in (None, ""):
            found[flag] = value, f"{name} in {config.inipath.name if config.inipath else '-o'}"
    return found
