"""The first screen, flame graphs and waterfalls, in a real browser."""

from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pytest_s3throughput.report import html
from pytest_s3throughput.report.drawings import flames_of, waterfall_for
from pytest_s3throughput.report.verdict import verdict_of
from pytest_s3throughput.results.labels import Entry
from pytest_s3throughput.results.result import Comparison, Line, Stack
from pytest_s3throughput.results.runs import Run, read_run
from pytest_s3throughput.results.traffic import Request

from ..support.profiles import (
    HEAD,
    HOSTILE_NAMES,
    SEED,
    change,
    hostile,
    matrix,
    profiled,
    requests,
)
from . import test_report

pytestmark = pytest.mark.slow

browser = test_report.browser
show = test_report.show


def fits(page, width):
    return page.evaluate("document.documentElement.scrollWidth") <= width


def stack(milliseconds, kind, *frames):
    return Stack(list(frames), kind, milliseconds / 1000)


def regression():
    """Return a result whose change adds a HeadObject on line 21, and so moves the later lines.

    Both requests have the same frames beneath them, as they do in botocore.
    """
    request = "_api_call (botocore/client.py:600)"
    s3 = "waiting on S3"
    before = [
        stack(15, s3, "__getitem__ (data/s3.py:21)", request),
        stack(5, "computing", "__getitem__ (data/s3.py:22)", "augment (data/aug.py:31)", "resize"),
    ]
    now = [
        stack(15, s3, "__getitem__ (data/s3.py:21)", request),
        stack(15, s3, "__getitem__ (data/s3.py:22)", request),
        stack(5, "computing", "__getitem__ (data/s3.py:23)", "augment (data/aug.py:31)", "resize"),
        stack(0.1, "computing", "collate (data/s3.py:40)", "torch.stack"),
    ]
    lines = [Line(21, "s3.head_object", s3, 0.015), Line(22, "s3.get_object", s3, 0.015)]
    changes = [
        change("__getitem__", 15, 30, "data/s3.py", 21, kind=s3, call=lines[0].call, lines=lines),
        change("augment", 5, 5, call="resize"),
    ]
    result = profiled(changes, findings=[HEAD, SEED], stacks=now)
    account = {str(entry): [0.0003, 0.0003] for entry in Entry} | {
        "waiting for the store": [0.004, 0.009]
    }
    comparison = replace(
        result.comparison,
        baseline="main (b5cd983)",
        ratio=0.6,
        interval=(0.55, 0.65),
        values=[137, 82.2],
        decided_by="samples_per_second",
        account=account,
        stacks=before,
    )
    return replace(result, comparison=comparison, samples_per_second=82.2)


@pytest.fixture(scope="module")
def page_of_regression():
    return html.render([Run([regression()])])


def frame(page, name):
    return page.locator(".flame").first.locator(".frame", has_text=name).first


def width_of(locator):
    return locator.bounding_box()["width"]


def test_the_first_screen_has_the_verdict_and_the_account_even_without_scripts(show):
    passed = [profiled(verdict=None, test=f"t.py::test_{number}") for number in range(2)]
    page = show(html.render([Run([*passed, regression()])]), 1280, java_script_enabled=False)
    card = page.locator("#answer .card").first
    assert card.bounding_box()["y"] + card.bounding_box()["height"] < 800
    statement = verdict_of(regression())
    text = card.inner_text()
    for part in ("FAILED", "main (b5cd983)", "40%", "data/s3.py:21", statement.fix):
        assert part in text
    assert "best" not in text.lower() and page.inner_text("body").count(statement.headline) == 1
    assert card.locator(".account tbody tr").count() == len(Entry)
    grown = card.locator(".account .grown td").all_inner_texts()
    assert grown[:4] == ["▲ waiting for the store", "4.0", "9.0", "+5.0"]
    assert card.locator("tfoot td").all_inner_texts() == ["in all", "7.3", "12.3", "+5.0"]


def test_the_account_of_one_side_adds_up(show):
    account = {"computing": 12.0, "the step": 7.8, "other waiting": 0.1, "unexplained": 0.1}
    page = show(html.render([Run([profiled(verdict=None, account=account)])]))
    assert [row.split() for row in page.locator(".account tr").all_inner_texts()[1:]] == [
        ["computing", "12.0", "60%"],
        ["the", "step", "7.8", "39%"],
        ["all", "else", "0.2", "1%"],
        ["in", "all", "20.0", "100%"],
    ]


def test_what_grew_is_marked_though_lines_have_moved(show, page_of_regression):
    page = show(page_of_regression)
    assert page.locator(".frame.grown").all_inner_texts() == [
        "▲ __getitem__ (data/s3.py:21) → s3.head_object +15 ms",
        "▲ _api_call (botocore/client.py:600) +15 ms",
    ]
    now, before = page.locator(".frame", has_text="augment").all()
    assert width_of(now) == pytest.approx(width_of(before), abs=1)
    assert [page.locator(css).count() for css in (".lane", ".lane i", ".lane .lost")] == [8, 120, 2]
    body = page.inner_text("body")
    assert body.count(SEED.message) == 1 and body.count("head-before-get") == 1


@pytest.mark.parametrize(("bottleneck", "graphs"), [("start-up", 1), ("cpu", 0)])
def test_a_slow_start_up_has_its_own_flame_graph(show, bottleneck, graphs):
    stacks = [stack(900, "computing", "__iter__ (data/s3.py:9)", "read_index (data/index.py:4)")]
    result = replace(profiled([]), bottleneck=bottleneck, startup_stacks=stacks)
    page = show(html.render([Run([replace(result, comparison=None)])]))
    expect(page.locator("figure", has_text="read_index")).to_have_count(graphs)


def test_the_flame_graph_works_by_keyboard(show, page_of_regression):
    page = show(page_of_regression)
    whole = width_of(page.locator(".flame").first)
    page.get_by_text("Show data/s3.py:21 in the flame graph").press("Enter")
    expect(frame(page, "head_object")).to_be_focused()
    expect(frame(page, "head_object")).to_be_in_viewport()
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert width_of(frame(page, "augment")) == whole and frame(page, "head_object").is_hidden()
    assert page.inner_text(".selection").endswith(":31) → resize: 5 ms a sample, computing.")
    for key in ("ArrowUp", "ArrowLeft"):
        page.keyboard.press(key)
    expect(frame(page, "get_object")).to_be_focused()
    page.keyboard.press("Escape")
    assert frame(page, "head_object").is_visible()
    page.keyboard.press("Tab")
    expect(page.locator(".flame").last.locator(".frame").first).to_be_focused()

    search = page.locator(".flames").get_by_role("searchbox")
    search.fill("TORCH.stack")
    assert page.locator(".frame.match").all_inner_texts() == ["torch.stack"]
    search.press("Enter")
    assert width_of(frame(page, "torch.stack")) == whole


def test_the_flame_graph_works_by_touch(show, page_of_regression):
    page = show(page_of_regression, 375, has_touch=True)
    assert fits(page, 375) and frame(page, "augment").bounding_box()["height"] > 30
    narrow = width_of(frame(page, "augment"))
    frame(page, "augment").tap()
    assert width_of(frame(page, "augment")) > 5 * narrow
    assert "5 ms a sample" in page.inner_text(".selection")
    page.get_by_text("Zoom out", exact=True).tap()
    assert width_of(frame(page, "augment")) == narrow


def test_the_blamed_call_is_found_in_a_saved_profile_that_has_no_lines(show):
    page = show(
        html.render([read_run(Path(test_report.SAMPLE.parent, "results-v2-profiled.json"))])
    )
    page.locator(".flames").get_by_role("searchbox").fill("head_object")
    (found,) = page.locator(".blamed > .frame.grown.match").all()
    assert "Line 21 calls self.s3.head_object." in found.get_attribute("title")


def test_a_result_that_passed_has_its_findings_and_what_ifs(show):
    result = profiled(None, "unchanged", [HEAD, SEED], what_ifs={"8 workers": 190})
    page = show(html.render([Run([result])]))
    assert HEAD.message in page.inner_text("#answer")
    parts = HEAD.message, SEED.message, "with 8 workers: 190"
    assert [page.inner_text("body").count(part) for part in parts] == [1, 1, 1]


def test_names_stay_text(show, monkeypatch):
    monkeypatch.setattr("pytest_s3throughput.report.plots.plots_for", lambda *_: [])
    results = [replace(hostile(name), test=f"t{n}") for n, name in enumerate(HOSTILE_NAMES)]
    text = html.render([Run(results)])
    assert not any(part in text for part in ("deadbeef", "AKIA", "\x1b", "\x00", "\u202e"))
    page = show(text, 375)
    assert fits(page, 375) and page.locator("script, img").count() == 1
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
    drawn = html.chosen_for_close_ups(html.sections_of(results))
    assert len(drawn) == 12 and drawn[0].result is results[199]


def test_odd_stacks():
    deep = Stack([f"f{n} (a.py)" for n in range(2000)], "computing", 1)
    (flame,) = flames_of("In all", "a sample", [deep, Stack([], "waiting", 1)], [])
    unknown, *chain = flame.boxes
    while chain[-1].children:
        chain += chain[-1].children
    assert (unknown.name, len(chain), chain[-1].name) == ("(unknown)", 24, "f1999 (a.py)")
    assert not flames_of("In all", "a sample", [Stack(["f"], "computing", 0)], [])


def test_a_renamed_callee_is_no_growth_of_its_caller():
    before = [stack(10, "computing", "load (a.py:1)", "old (a.py:5)")]
    now = [stack(10, "computing", "load (a.py:1)", "new (a.py:5)")]
    (caller,) = flames_of("In all", "a sample", now, [], baseline=before)[0].boxes
    assert caller.growth == 0 and caller.children[0].growth == 0.01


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
