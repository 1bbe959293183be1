"""Each option as a flag, an ini key and, for --s3-*, an environment variable."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator

import pytest

from ..options import BASE_VARIABLE, OPTIONS, SWITCHES, ini_name, variable_name


def declare(parser: pytest.Parser, plugins: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("s3throughput", "S3 data pipeline throughput")
    with _clashes_explained(parser):
        for flag, text in OPTIONS.items():
            # The plain name may be taken by a suite's own option, such as --s3_bucket.
            dest = f"s3throughput_{ini_name(flag)}"
            if flag in SWITCHES:
                group.addoption(flag, dest=dest, action="store_const", const=True, help=text)
            else:
                metavar = flag.split("-")[-1].upper()
                group.addoption(flag, dest=dest, action="append", metavar=metavar, help=text)
            if _ini_help(parser, flag) is None:
                parser.addini(ini_name(flag), text, default=None)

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


def _ini_help(parser: pytest.Parser, flag: str) -> str | None:
    """Return the help text of the flag's ini key, which shows who declared that key last."""
    declaration = parser._inidict.get(ini_name(flag))  # noqa: SLF001
    return declaration[0] if declaration else None


def selects_throughput(config: pytest.Config) -> bool:
    return "throughput" in config.getoption("markexpr", "").replace("not throughput", "")


def is_base() -> bool:
    return BASE_VARIABLE in os.environ


def _from_ini(config: pytest.Config, flag: str) -> object:
    # A suite's own `s3_bucket` key is no consent for us to use that bucket.
    if _ini_help(config._parser, flag) != OPTIONS[flag]:  # noqa: SLF001
        return None
    name = ini_name(flag)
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
        if (value := config.getoption(flag)) is not None:
            if isinstance(value, list):  # a repeated list adds up; otherwise the last one holds
                is_list = flag in ("--s3-clients", "--s3-workers", "--s3-shard-sizes")
                value = ",".join(value) if is_list else value[-1]
            found[flag] = value, flag
        elif variable and (value := os.environ.get(variable)):
            found[flag] = value, variable
        elif (value := _from_ini(config, flag)) not in (None, ""):
            beside = config.inipath and config.inipath.parent / str(value)
            if flag == "--s3-latency" and beside and os.path.isfile(beside) and "." in str(value):
                value = beside  # pytest may have been started in any folder below
            found[flag] = value, f"{config.inipath.name if config.inipath else '-o'} {name}"
    return found
