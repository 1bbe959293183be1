"""Profiles, findings and what-ifs in the terminal, a failure's text and Markdown."""

from dataclasses import replace

import pytest

from pytest_s3throughput.report import formatting as hotspots
from pytest_s3throughput.report import markdown, terminal
from pytest_s3throughput.results.result import Check
from pytest_s3throughput.results.runs import Run

from ..support.profiles import HEAD, HOSTILE_NAMES, SEED, change, hostile, matrix, profiled

TITLE = "where the time went, in ms a sample"


def summary(*results):
    return "\n".join(text for text, _ in terminal.summary(results))


def failure(result):
    return terminal.explain_failure(result)


def comment(*results):
    return markdown.render(Run(list(results)))


def names(result):
    return [row.function for row in hotspots.breakdown(result).rows]


everywhere = pytest.mark.parametrize("show", [summary, failure, comment])


@pytest.mark.parametrize("show", [summary, failure])
def test_a_regression_reads_from_the_verdict_to_its_cause(show):
    result = profiled(findings=[HEAD, SEED], what_ifs={"no latency": 410.2, "8 workers": 190})
    text = show(result)
    assert text.startswith(f"""\
FAILED  the loader is 55% slower than main: 212 -> 96 samples/s
  cause   data/aug.py:31: 21.8 ms more a sample, computing in PIL.Image.filter
  fix     make that line cheaper, or run it once when the data is prepared
  new     {HEAD.message}

""")
    table = """
  where the time went, in ms a sample  before   now
    augment      data/aug.py:31           2.1  23.9  computing, in PIL.Image.filter
    __getitem__  data/s3.py:18           16.4  16.9  waiting on S3
"""
    assert text.index(table) < text.index(SEED.message)
    assert "measured with no latency: 410 samples/s; with 8 workers: 190" in show(result)


def test_markdown_has_the_same_table():
    text = comment(profiled(findings=[HEAD], what_ifs={"no latency": 41.5}))
    assert "  | augment | data/aug.py:31 | 2.1 | 23.9 | computing, in PIL.Image.filter |" in text
    assert text.index("**New:** head-before-get") < text.index(TITLE)
    assert "measured with no latency: 41.5 samples/s" in text


def test_without_changes_there_is_one_column():
    table = hotspots.breakdown(profiled(verdict=None))
    assert [row.times for row in table.rows] == [["23.9"], ["16.9"]] and table.columns == ["now"]
    assert hotspots.breakdown(profiled(verdict=None, hotspots=[])) is None
    assert hotspots.breakdown(profiled([change("idle", 0, 0)])) is None


def test_fast_functions_keep_their_digits():
    assert hotspots.breakdown(profiled([change("f", 0, 0.042)])).rows[0].times == ["0.000", "0.042"]


def test_five_rows_include_what_vanished():
    changes = [change(f"f{n}", 10, 17 - n) for n in range(7)] + [change("gone", 20, 0)]
    assert names(profiled(changes)) == ["f0", "f1", "f2", "f3", "gone"]
    assert names(profiled([change(f"f{n}", 1, 1) for n in range(40)])) == ["f0"]


@everywhere
def test_a_regression_that_no_function_explains_says_so(show):
    steady = [change("large", 50, 54), change("small", 0.1, 1)]
    assert "no function takes notably longer" in show(profiled(steady))
    assert "no function takes notably longer" not in show(profiled(steady, "unchanged"))
    assert "no function takes notably longer" not in show(profiled())


@everywhere
def test_only_a_long_wait_for_a_core_is_mentioned(show):
    assert "9 ms a sample went on waiting for a free" in show(profiled(core_wait_per_sample=0.009))
    assert "free core" not in show(profiled(core_wait_per_sample=0.008))


@everywhere
@pytest.mark.parametrize("forbidden", [[], [HEAD, SEED]])
@pytest.mark.parametrize("more", [{}, {"hotspots": [], "comparison": None}])
def test_a_finding_is_shown_once(show, forbidden, more):
    checks = [Check("forbid", 0, 1, "failed", f"forbidden {item.message}") for item in forbidden]
    result = profiled(findings=[HEAD, SEED], checks=checks, evidence=SEED.message, **more)
    text = show(replace(result, warnings=[*result.warnings, "a short run"]))
    assert [text.count(part) for part in (HEAD.message, SEED.message, "a short run")] == [1, 1, 1]
    assert sum(map(text.count, ["new: ", "  new  ", "**New:**", "(new)"])) == 1


@pytest.mark.parametrize("show", [summary, comment])
def test_a_large_matrix_has_tables_only_for_failures(show):
    assert show(*matrix(4)).count(TITLE) == 4
    assert show(*matrix(5, failed=[3])).count(TITLE) == 1


def test_a_matrix_names_each_table_and_shares_its_findings():
    text = summary(*matrix(2, findings=[SEED]))
    assert f"c1:\n  {TITLE}" in text and text.count(SEED.message) == 1


def test_a_comment_stays_short_when_everything_fails():
    assert comment(*matrix(200, failed=range(200))).count(TITLE) == 10


@everywhere
@pytest.mark.parametrize("name", HOSTILE_NAMES, ids=range(len(HOSTILE_NAMES)))
def test_names_stay_text(show, name):
    text = show(hostile(name))
    lines = text.split("\n")
    assert all(map(str.isprintable, lines)) and len(lines) == show(hostile("f")).count("\n") + 1
    assert "deadbeef" not in text and "AKIA" not in text
    assert max(map(len, hotspots.breakdown(hostile(name)).lines())) < 170
    if show is comment:
        bare = text.replace(r"\|", "").replace(r"\`", "")
        assert not any(markup in bare for markup in ("<", "`", "@everyone"))
        assert {row.count("|") for row in bare.splitlines() if row.startswith("  |")} == {6}
