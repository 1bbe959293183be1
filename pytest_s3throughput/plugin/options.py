"""Declares the options to pytest, and finds what a run was given."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from ..settings import BASE_VARIABLE, OPTIONS, Given, Option


def declare(parser: pytest.Parser, plugins: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("s3throughput", "S3 data pipeline throughput")
    with _clashes_explained(parser):
        for option in OPTIONS.values():
            # The plain name may be taken by a suite's own option, such as --s3_bucket.
            dest = f"s3throughput_{option.ini_key}"
            group.addoption(option.flag, dest=dest, **option.argparse_keywords())
            if _ini_help(parser, option) is None:
                parser.addini(option.ini_key, option.help, default=None)

    # Later plugins and conftest.py files add their options as they are registered, and pytest
    # has no hook around that.
    register = plugins.register

    def register_explaining_clashes(plugin: object, name: str | None = None) -> str | None:
        if not hasattr(plugin, "pytest_addoption"):
            return register(plugin, name)
        with _clashes_explained(parser):
            return register(plugin, name)

    plugins.register = register_explaining_clashes  # type: ignore[method-assign]


@contextlib.contextmanager
def _clashes_explained(parser: pytest.Parser) -> Iterator[None]:
    try:
        yield
        if pytest.version_tuple < (9,):  # It notices a clash only when it next parses.
            parser.parse_known_args([])
    except (argparse.ArgumentError, ValueError) as error:
        flags = OPTIONS.keys() & re.findall(r"--[\w-]+", str(error))
        if not flags:
            raise
        raise pytest.UsageError(
            f"{min(flags)} is an option of pytest-s3throughput, and of a conftest.py or another "
            "plugin too. Rename that one, or turn pytest-s3throughput off with "
            "`-p no:s3throughput`, on the command line or in addopts."
        ) from None


def given(config: pytest.Config) -> dict[str, Given]:
    """Return the options that a flag, a variable or the ini file has set, by flag."""
    found = {}
    for flag, option in OPTIONS.items():
        if value := option.find(config.getoption(flag)) or _from_ini(config, option):
            found[flag] = value
    return found


def _from_ini(config: pytest.Config, option: Option) -> Given | None:
    # A suite's own `s3_bucket` key is no consent for us to use that bucket.
    if _ini_help(config._parser, option) != option.help:  # noqa: SLF001
        return None
    value = _ini_value(config, option.ini_key)
    if value in (None, ""):
        return None
    if not config.inipath:
        return Given(value, f"-o {option.ini_key}")
    if option.flag == "--s3-latency" and "." in str(value):
        # A probe's file lies beside the ini file, but pytest may be started in any folder below.
        file = config.inipath.parent / str(value)
        if os.path.isfile(file):
            value = file
    return Given(value, f"{config.inipath.name} {option.ini_key}")


def _ini_help(parser: pytest.Parser, option: Option) -> str | None:
    """Return the help text of the option's ini key, which shows who declared that key last."""
    declaration = parser._inidict.get(option.ini_key)  # noqa: SLF001
    return declaration[0] if declaration else None


def _ini_value(config: pytest.Config, key: str) -> object:
    try:
        value = config.getini(key)
    except (TypeError, pytest.UsageError):
        # [tool.pytest] keeps TOML's types, and an ini key can be declared with only one of them.
        stored = getattr(config, "_inicfg", None) or config.inicfg
        return getattr(stored[key], "value", stored[key])
    if isinstance(value, str):  # Ini files keep comments and quotes as part of the value.
        return re.sub(r"(?m)(^|\s)[#;]\s.*", "", value).strip().strip("'\"")
    return value


def for_child(
    config: pytest.Config, arguments: Sequence[str], added: Sequence[str], folder: Path
) -> list[str]:
    """Return another pytest's arguments, which keep its temporary files and cache in `folder`."""
    added = [*added, f"--basetemp={folder}/pytest"]
    if config.pluginmanager.has_plugin("cacheprovider"):
        added.append(f"-ocache_dir={folder}/cache")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *added, *arguments[end:]]


def selects_throughput(config: pytest.Config) -> bool:
    return "throughput" in config.getoption("markexpr", "").replace("not throughput", "")


def is_base() -> bool:
    """Return whether this is the pytest that --throughput-against starts for the base revision."""
    return BASE_VARIABLE in os.environ
