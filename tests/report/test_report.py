"""The page, in a real browser."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from pytest_s3throughput.cli import main
from pytest_s3throughput.gate.compare import main_figures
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
    page = browser.new_page(offline=True)
    trouble = []
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request))
    for event in ("console", "dialog"):
        page.on(event, lambda seen: trouble.append(seen))

    def show(text, width=1300):
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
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
        assert all(word in answer.inner_text() for word in ("Best", "Bottleneck", "Baseline"))
        assert page.locator("tr.result").count() == count
    plots = page.locator("figure svg").all_text_contents()
    assert len(plots) >= 3 and all("simulated S3, emulated GPU" in plot for plot in plots)
    captions = page.locator("figcaption").all_inner_texts()
    assert ("GPU use against shard size" in captions) == (count > 1)
    assert {"Requests over time", "Where the time goes"} <= set(captions)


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
