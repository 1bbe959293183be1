"""The page, in a real browser."""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from pytest_s3throughput.cli import main
from pytest_s3throughput.gate.evidence import main_figures
from pytest_s3throughput.report import html, markdown, terminal
from pytest_s3throughput.results import runs
from pytest_s3throughput.results.result import Comparison

SAMPLE = Path(__file__).parents[2] / "fixtures/results-v1.json"
HOSTILE = "<img src=x onerror=alert(1)>|$x^$</svg>"
SIGNED = "https://b.example/k?X-Amz-Signature=deadbeef&X-Amz-Credential=AKIAIOSFODNN7EXAMPLE"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    trouble = []
    pages = []

    def show(text, width=1300, **options):
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800}, **options)
        pages.append(page)
        page.on("request", lambda sent: sent.url.startswith("file:") or trouble.append(sent))
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda seen: trouble.append(seen))
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert not trouble


def run_of(count, client="client"):
    run = runs.read_run(SAMPLE)
    sample = run.results[0]
    cells = itertools.product(range(5), (1, 2, 4, 8, 16, 32, 48, 64), (4, 16, 64, 256, 512))
    results = [
        replace(
            sample,
            test=f"test_it.py::test_it[{client}{number}-w{workers}-{size}MB]",
            settings=sample.settings | {"client": f"{client}{number}", "workers": workers},
            workload=sample.workload | {"shard_size": size * 10**6, "format": "tar"},
            samples_per_second=min(138, 20 * workers) - number + size / 100,
        )
        for number, workers, size in itertools.islice(cells, count)
    ]
    return replace(run, results=results)


@pytest.mark.parametrize("count", [1, 200])
def test_the_answer_comes_first_and_fits_narrow_and_wide(show, count):
    text = html.render([run_of(count)])
    for width in (360, 1300):
        page = show(text, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        answer = page.locator("#answer")
        assert answer.bounding_box()["y"] < 300
        assert all(word in answer.inner_text() for word in ("PASSED", "0001_b", "bottleneck"))
        assert page.locator("tr.result").count() == count
    plots = page.locator("figure svg").all_text_contents()
    assert len(plots) >= 2 and all("simulated S3, emulated GPU" in plot for plot in plots)
    captions = page.locator("figcaption").all_inner_texts()
    assert ("GPU use against shard size" in captions) == (count > 1)
    assert "Requests over time" in captions and ("Where the time goes" in captions) == (count > 1)


FORMULAS = ['=HYPERLINK("x","y")', "+1+1", "@SUM(1)", "a;=1+1", "é,1"]


@pytest.fixture(scope="module")
def page_of_table():
    run = run_of(1)
    rates = [9.5, 1200, 100, 30.25, 20]
    results = [
        replace(run.results[0], test=f"t.py::test_it[{name}]", samples_per_second=rate, warnings=[])
        for name, rate in zip(FORMULAS, rates, strict=True)
    ]
    results[3] = replace(results[3], steady=False, warnings=["-2 is too short"])
    return html.render([replace(run, results=results)])


def test_a_table_sorts_filters_and_downloads(show, page_of_table):
    page = show(page_of_table)
    rates = page.locator("tr.result:visible td:nth-child(3)")
    heading = page.get_by_role("button", name="samples/s")
    heading.press("Enter")
    assert rates.all_inner_texts() == ["9.5", "20.0", ">=30.2", "100.0", "1,200"]
    heading.click()
    assert rates.all_inner_texts()[0] == "1,200"
    assert ">= marks a lower bound" in page.inner_text(".key")

    def downloaded():
        with page.expect_download() as saved:
            page.get_by_text("Download CSV").first.click()
        with open(saved.value.path(), encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    rows = downloaded()
    assert [(row["Case"], float(row["samples_per_second"])) for row in rows] == [
        ("'+1+1", 1200),
        ("'@SUM(1)", 100),
        ("a;'=1+1", 30.25),
        ("é,1", 20),
        ('\'=HYPERLINK("x","y")', 9.5),
    ]
    assert (rows[2]["Rate is a lower bound"], rows[2]["Warnings"]) == ("yes", "'-2 is too short")
    page.get_by_role("searchbox").first.fill("sum")
    assert rates.all_inner_texts() == ["100.0"] and len(downloaded()) == 1


def test_on_a_phone_a_row_keeps_its_name_and_its_mark_leads_to_its_warning(show, page_of_table):
    page = show(page_of_table, 360, has_touch=True)
    assert page.locator(".scroll").first.evaluate("box => (box.scrollLeft = 900, box.scrollLeft)")
    assert 0 <= page.locator("tr.result td").first.bounding_box()["x"] < 20
    page.locator("tr.result .warned").tap()
    assert "-2 is too short" in page.inner_text(":target")


def test_the_dark_theme_reaches_the_plots_and_not_the_printer(show, page_of_table):
    page = show(page_of_table, 640, color_scheme="dark")  # A4 is about this wide within margins.

    def style(css, name):
        return page.locator(css).first.evaluate(f"node => getComputedStyle(node).{name}")

    assert style("body", "backgroundColor") == style("svg path", "fill") == "rgb(21, 24, 28)"
    assert style("svg text", "fill") == style("body", "color")
    page.emulate_media(media="print")
    assert style("body", "backgroundColor") == "rgb(255, 255, 255)"
    assert style(".stand-in", "printColorAdjust") == "exact"
    last = page.locator("tr.result td:visible").last.bounding_box()
    assert last["x"] + last["width"] <= 640


def test_bars_whose_names_differ_only_at_the_end_are_told_apart(show):
    run = run_of(1)
    names = [f"s3torchconnector-w4-3MB-tfrecord-{access}" for access in ("sequential", "random")]
    results = [replace(run.results[0], test=f"t.py::test_it[{name}]") for name in names]
    plot = show(html.render([replace(run, results=results)])).locator("figure", has_text="Where")
    assert {"sequential", "random"} <= set(plot.locator("text").all_text_contents())


def test_names_stay_text_and_no_credential_gets_out(show):
    run = run_of(6, HOSTILE)
    unmeasured = [{"test": HOSTILE, "outcome": "failed", "reason": f"{HOSTILE} {SIGNED}"}]
    run = replace(
        run, results=[replace(r, warnings=[SIGNED]) for r in run.results], unmeasured=unmeasured
    )
    outputs = html.render([run]), markdown.render(run), runs.dumps(run)
    assert not any(secret in output for output in outputs for secret in ("deadbeef", "AKIA"))
    page = show(outputs[0])
    assert (
        HOSTILE in page.locator("tr.result").first.inner_text() and not page.locator("img").count()
    )
    assert "<img" not in outputs[1]
    assert {
        row.replace(r"\|", "").count("|") for row in outputs[1].splitlines() if row[:1] == "|"
    } == {9}


def test_every_field_of_the_markdown_is_escaped():
    run = run_of(1)
    seen = Comparison(HOSTILE, HOSTILE)
    sample = replace(run.results[0], outcome=HOSTILE, bottleneck=HOSTILE, comparison=seen)
    unmeasured = [{"test": "test", "outcome": HOSTILE, "reason": "reason"}]
    text = markdown.render(replace(run, results=[sample], unmeasured=unmeasured))
    assert text.count("&lt;img") == 6 and "<" not in text and ">|" not in text


def test_every_report_gives_both_sides_of_a_verdict(show):
    run = run_of(1)
    old = replace(run.results[0], samples_per_second=200, cpu_utilization=0.5, cores=2)
    old = replace(old, seconds=4, requests_per_sample=1, peak_memory=5e8, time_to_first_batch=0.25)
    new = replace(old, samples_per_second=100, seconds=8, requests_per_sample=2, peak_memory=None)
    new = replace(new, comparison=Comparison("unchanged", "", figures=main_figures(old, new)))
    run = replace(run, results=[new])
    expected = (
        "baseline -> now: samples/s 200.0 -> 100.0, CPU per sample 5 ms "
        "-> 10 ms, requests per sample 1 -> 2, memory 500 MB -> n/a, first batch 250 ms -> 250 ms"
    )
    assert expected in markdown.render(run)
    assert expected in terminal.explain_failure(new)
    assert (f"  {expected}", None) in terminal.summary(run.results, verbose=True)
    assert expected in show(html.render([run])).locator(".verdicts").inner_text()


@pytest.mark.parametrize(
    ("seconds", "requests", "expected"),
    [(2.0, 640, "2 s and 640 requests"), (0.5, None, "500 ms"), (0.01, 0, None)],
)
def test_work_before_the_loop_is_shown(seconds, requests, expected):
    result = replace(run_of(1).results[0], setup_seconds=seconds, setup_requests=requests)
    summary = "\n".join(text for text, _ in terminal.summary([result]))
    for text in (summary, terminal.explain_failure(result)):
        assert f"before the loop: {expected}" in text if expected else "before the loop" not in text


def test_the_command_draws_a_history(show, tmp_path):
    for day in (1, 2, 3):
        run = replace(run_of(1), created=f"2026-01-0{day}T00:00:00", commit=str(day) * 40)
        runs.write_text(tmp_path / f"runs/{day}.json", runs.dumps(run))
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "r.html")]) == 0
    history = show((tmp_path / "r.html").read_text()).locator("figure", has_text="History")
    assert all(commit in history.text_content() for commit in ("1111111", "3333333"))


def test_after_a_backfill_the_newest_commit_is_still_the_current_one(tmp_path):
    for day, commit_time, rate in ((1, 2000.0, 777), (2, 1000.0, 333)):
        run = run_of(1)
        run = replace(
            run,
            results=[replace(run.results[0], samples_per_second=rate)],
            created=f"2026-01-0{day}",
            commit=str(day) * 40,
            commit_times=[commit_time],
        )
        runs.write_text(tmp_path / f"runs/{day}.json", runs.dumps(run))
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "r.md")]) == 0
    assert "777" in (tmp_path / "r.md").read_text()


def test_results_without_an_outcome_are_counted_as_measured():
    run = run_of(2)
    run = replace(run, results=[replace(result, outcome=None) for result in run.results])
    assert markdown.render(run).startswith("### Throughput: 2 measured")


def test_the_command_shows_the_tests_of_every_file(tmp_path):
    old = replace(run_of(3), created="2026-01-01", commit="a" * 40)
    again = replace(old.results[0], samples_per_second=777)
    for name, run in {
        "a": old,
        "b": replace(old, created="2026-01-02", commit="b" * 40, results=[again]),
    }.items():
        runs.write_text(tmp_path / f"runs/{name}.json", runs.dumps(run))
    page = tmp_path / "r.md"
    assert main(["report", *map(str, tmp_path.glob("runs/*")), "-o", str(page)]) == 0
    assert page.read_text().count("| test\\_it") == 3 and "777" in page.read_text()
    assert page.read_text().count("from an earlier run, at commit aaaaaaa") == 2
    assert main(["report", str(tmp_path / "runs"), "-o", str(page)]) == 0
    assert page.read_text().count("| test\\_it") == 1


def test_without_commits_the_command_shows_each_test_whole_from_its_last_run(tmp_path):
    sample = runs.read_run(SAMPLE.with_name("results-v2-profiled.json"))
    for day, name in enumerate(("test_old", "test_new", "test_new"), start=1):
        result = replace(sample.results[0], test=f"t.py::{name}", samples_per_second=day)
        run = replace(sample, results=[result], created=f"2026-01-0{day}", commit=None)
        runs.write_text(tmp_path / f"runs/{day}.json", runs.dumps(run))
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text()
    assert page.count('class="flames"') == 2 and "2 runs on the same hardware" in page
    assert [f'data-number="{day}"' in page for day in (1, 2, 3)] == [True, False, True]


def test_a_long_name_does_not_push_the_verdict_out_of_sight(show):
    run = run_of(2, "s3torchconnector+cache-" * 4)
    results = [replace(sample, comparison=Comparison("incomparable", "")) for sample in run.results]
    table = show(html.render([replace(run, results=results)]), 1200).locator(".scroll")
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_the_terminal_has_one_table_that_fits(width):
    results = [replace(result, comparison=None) for result in run_of(4).results]
    long = f"test_other.py::test_{'long_' * 20}[{'x' * 70}]"
    results.append(replace(results[0], test=long, accelerator="none", samples_per_second=4321))
    lines = [text for text, _ in terminal.summary(results, width)]
    table = lines[: lines.index("")] if "" in lines else lines
    assert max(map(len, table)) <= width
    (header,) = [line for line in table if "samples/s" in line]
    end = header.index("samples/s") + len("samples/s")
    rates = [line[:end].split()[-1] for line in table if line.endswith(results[0].outcome)]
    assert len(rates) == 5 and rates[-1] == "4,321"
    assert "x" * 70 in "".join(table) and "accelerator: none" in " ".join(table)
    assert ("MB/s" in header) == (width == 200) != ("a wider terminal" in " ".join(table))
