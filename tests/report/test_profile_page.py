"""Flame graphs and waterfalls, in a real browser."""

from dataclasses import replace

import pytest

from pytest_s3throughput.report import html
from pytest_s3throughput.report.html import flames_for, waterfall_for
from pytest_s3throughput.results.result import Comparison, Stack
from pytest_s3throughput.results.runs import Run
from pytest_s3throughput.results.traffic import Request

from ..support.profiles import HEAD, HOSTILE_NAMES, SEED, hostile, matrix, profiled, requests
from . import test_report

pytestmark = pytest.mark.slow

browser = test_report.browser
show = test_report.show


def fits(page, width):
    return page.evaluate("document.documentElement.scrollWidth") <= width


def test_before_and_after_share_a_scale_at_any_width(show):
    text = html.render([Run([profiled(findings=[HEAD, SEED])])])
    assert text.startswith("<!doctype html>") and "<script" not in text
    for width in (375, 1200):
        page = show(text, width)
        assert fits(page, width)
        before, now = (box.bounding_box() for box in page.locator("span[title^=augment]").all())
        assert now["width"] / before["width"] == pytest.approx(23.9 / 2.1, rel=0.02)
        assert page.locator(".hotspots").bounding_box()["width"] < width
    assert page.locator("span[title^=__getitem__]").last.get_attribute("title") == (
        "__getitem__ (data/s3.py): 40.8 ms a sample, "
        "23.9 ms computing, 1.9 ms waiting, 15 ms waiting on S3"
    )
    assert page.locator(".flame .on-s3").count() == 2
    assert [page.locator(css).count() for css in (".lane", ".lane i", ".lane .lost")] == [8, 120, 2]
    body = page.inner_text("body")
    assert [body.count(part) for part in (HEAD.message, SEED.message, "PIL.Image.filter")] == [
        1
    ] * 3


def test_a_result_that_passed_has_its_findings_and_what_ifs(show):
    result = profiled(None, "unchanged", [HEAD, SEED], what_ifs={"8 workers": 190})
    page = show(html.render([Run([result])]))
    assert f"new: {HEAD.message}" in page.inner_text(".verdicts")
    parts = HEAD.message, SEED.message, "with 8 workers: 190"
    assert [page.inner_text("body").count(part) for part in parts] == [1] * 3


def test_names_stay_text(show, monkeypatch):
    monkeypatch.setattr("pytest_s3throughput.report.plots.plots_for", lambda *_: [])
    results = [replace(hostile(name), test=f"t{n}") for n, name in enumerate(HOSTILE_NAMES)]
    text = html.render([Run(results)])
    assert not any(part in text for part in ("deadbeef", "AKIA", "\x1b", "\x00", "\u202e"))
    page = show(text, 375)
    assert fits(page, 375) and not page.locator("script, img").count()
    assert page.locator(".close-up").count() == len(results)
    assert HOSTILE_NAMES[1] in page.locator(".lane i").nth(1).get_attribute("title")


def test_a_large_run_draws_a_few_failures_and_the_best(show):
    stacks = [Stack([f"f{n}_{d} (a.py)" for d in range(12)], "computing", 1) for n in range(150)]
    results = matrix(200, failed=range(50), stacks=stacks)
    results[120] = replace(results[120], samples_per_second=500)
    text = html.render([Run(results)])
    assert len(text) < 1_000_000 and "of 196 results" in text
    assert show(text).locator(".close-up summary").all_inner_texts() == [
        *(f"Profile and requests: c{n} (failed)" for n in range(3)),
        "Profile and requests: c120 (best)",
    ]


def test_many_tests_share_the_page_and_failures_come_first():
    results = [
        replace(result, test=f"test_it.py::test_{number}")
        for number, result in enumerate(matrix(200, failed=[199]))
    ]
    drawn = html.chosen_for_close_ups(results)
    assert len(drawn) == 12 and drawn[0] is results[199]


def test_odd_stacks():
    deep = Stack([f"f{n} (a.py)" for n in range(2000)], "computing", 1)
    (flame,) = flames_for(profiled(verdict=None, stacks=[deep, Stack([], "waiting", 1)]))
    assert [box.depth for box in flame.columns] == [1, 24]
    assert flame.frames[-1].name == "f1999 (a.py)"
    assert not flames_for(profiled(stacks=[Stack(["f"], "computing", 0)]))


@pytest.mark.parametrize("connections", [None, 1, 8])
def test_requests_that_overlap_never_share_a_row(connections):
    drawn = waterfall_for(requests(connections=connections))
    assert len(drawn.lanes) <= 9 and sum(len(bars) for _, bars in drawn.lanes) == 120
    for _, bars in drawn.lanes:
        edges = [round(x, 6) for bar in bars for x in (bar.left, bar.left + bar.width)]
        assert [0, *edges, 100] == sorted([0, *edges, 100])


def test_a_request_is_described_and_placed_on_the_axis():
    drawn = waterfall_for(
        [Request("GET", "k", 1.25, 1.5, 0, 1000, 500), Request("PUT", "k", 2, 2, status=0)]
    )
    assert [bars[0].title for _, bars in drawn.lanes] == [
        "GET k, bytes 1,000-1,499, 500 B, 250 ms from 1.25 s",
        "PUT k, 0 ms from 2 s, failed with no reply",
    ]
    assert (drawn.ticks[0], drawn.ticks[-1]) == ((0, "1.2 s"), (100, "2 s"))
    assert drawn.lanes[0][1][0].left == pytest.approx(6.25)
    assert waterfall_for([Request("GET", "k", 0, 0)]) and not waterfall_for([])


def test_the_baseline_column_is_whole_at_1200_px_with_every_figure(show):
    run = test_report.run_of(2, "s3torchconnector")
    wide = {"samples_per_second": 123456, "bottleneck": "idle-workers", "outcome": "not evaluated"}
    results = [
        replace(item, comparison=Comparison("incomparable", ""), **wide) for item in run.results
    ]
    table = show(html.render([replace(run, results=results)]), 1200).locator(".scroll")
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")
