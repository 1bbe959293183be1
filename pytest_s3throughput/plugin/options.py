"""Each option as a flag, an ini key and, for --s3-*, an environment variable."""

from __future__ import annotations

import os
import re

import pytest

from ..harness.flags import BASE_VARIABLE, OPTIONS, SWITCHES, ini_name, variable_name


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("s3throughput", "S3 data pipeline throughput")
    for flag, text in OPTIONS.items():
        if flag in SWITCHES:
            group.addoption(flag, action="store_const", const=True, help=text)
        else:
            group.addoption(flag, action="append", metavar=flag.split("-")[-1].upper(), help=text)
        parser.addini(ini_name(flag), text, default=None)


def selects_throughput(config: pytest.Config) -> bool:
    return "throughput" in config.getoption("markexpr", "").replace("not throughput", "")


def is_base() -> bool:
    return BASE_VARIABLE in os.environ


def _from_ini(config: pytest.Config, name: str) -> object:
    try:
        value = config.getini(name)
    except (TypeError, pytest.UsageError):
        # [tool.pytest] keeps TOML's types, and an ini key can be declared with only one of them.
        stored = getattr(config, "_inicfg", None) or config.inicfg
        return getattr(stored[name], "value", stored[name])
    if isinstance(value, str):  # ini files keep comments and quotes as part of the value
        return re.sub(r"(?m)(^|\s)[#;]\s.*", "", value).strip().strip("'\"")
    return value


def given(config: pytest.Config) -> dict[str, tuple[object, str]]:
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
            beside = config.inipath and config.inipath.parent / str(value)
            if flag == "--s3-latency" and beside and os.path.isfile(beside) and "." in str(value):
                value = beside  # pytest may have been started in any folder below
            found[flag] = value, f"{config.inipath.name if config.inipath else '-o'} {name}"
    return found
