"""The one table of options."""

import pytest

from pytest_s3throughput.cli import main
from pytest_s3throughput.meter.gating import MeterConfig
from pytest_s3throughput.settings import OPTIONS, Given, SessionSettings


def test_a_row_gives_the_default_and_shows_it_in_the_help():
    settings = SessionSettings()
    assert (settings.prefix, settings.latency.name) == ("s3throughput", "standard")
    assert (settings.max_transfer, settings.strict, settings.prices) == (20 * 10**9, False, {})
    assert settings.max_rounds == MeterConfig().max_rounds
    assert OPTIONS["--s3-max-transfer"].help.endswith("(default: 20GB)")


def test_a_flag_wins_over_the_variable_and_only_a_list_adds_up(monkeypatch):
    monkeypatch.setenv("PYTEST_S3_WORKERS", "8")
    assert OPTIONS["--s3-workers"].find(None) == Given("8", "PYTEST_S3_WORKERS")
    assert OPTIONS["--s3-workers"].find(["0", "4"]) == Given("0,4", "--s3-workers")
    assert OPTIONS["--s3-samples"].find(["1", "2"]) == Given("2", "--s3-samples")


@pytest.mark.parametrize("origin", ["--s3-prefix", "PYTEST_S3_PREFIX"])
def test_the_command_names_where_a_wrong_value_came_from(monkeypatch, capsys, tmp_path, origin):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = ["clean", f"--s3-data-dir={tmp_path}"]
    if origin.startswith("--"):
        arguments.append(f"{origin}=a/../b")
    else:
        monkeypatch.setenv(origin, "a/../b")
    assert main(arguments) == 2
    assert f"{origin}: 'a/../b' is not a prefix" in capsys.readouterr().err
