"""Made-up results with a profile, a request log and findings."""

from dataclasses import replace

from pytest_s3throughput.results.result import Change, Comparison, Finding, Hotspot, Stack
from pytest_s3throughput.results.traffic import Request

from .results import result

SEED = Finding("same-seed-in-workers", "same-seed-in-workers: 4 workers draw alike; seed each")
HEAD = Finding("head-before-get", "head-before-get: 2 requests a sample; drop one", is_new=True)
HOSTILE_NAMES = [
    "</svg></div><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "a|b",
    "`code` ``` @everyone",
    "two\n\n# lines\r",
    "\x1b[2J\x00\x07\u202e\udc80",
    "x" * 500,
    "https://b.example/k?X-Amz-Signature=deadbeef",
    "y" * 8 + " AKIAIOSFODNN7EXAMPLE " + "z" * 300,
]


def change(function, before, now, file="data/aug.py", line=31, **more):
    """Its times are in ms."""
    times = {"before": before / 1000, "seconds_per_sample": now / 1000}
    return Change(function=function, file=file, line=line, **times, **more)


def stacks(augment):
    top = "__getitem__ (data/s3.py)"
    return [
        Stack([top, "augment (data/aug.py)", "filter (PIL/Image.py)"], "computing", augment / 1000),
        Stack([top, "get_object (botocore/client.py)"], "waiting on S3", 0.015),
        Stack([top], "waiting", 0.0019),
    ]


def requests(count=120, connections=8):
    return [
        Request(
            "GET" if n % 3 else "HEAD",
            f"train/{n}.jpg",
            start := 1.2 + n // 8 * 0.03 + n % 8 * 0.002,
            start + 0.015 + n % 5 * 0.003,
            n % connections if connections else None,
            offset=1000 if n == 1 else None,
            size=500 if n % 3 else 0,
            status={10: 503, 20: 0}.get(n, 200),
        )
        for n in range(count)
    ]


def profiled(changes=None, verdict="regressed", findings=(), **more):
    changes = changes or [
        change("augment", 2.1, 23.9, call="PIL.Image.filter"),
        change("__getitem__", 16.4, 16.9, "data/s3.py", 18, kind="waiting on S3"),
        change("collate", 0.2, 0.3),
    ]
    hotspots = [
        Hotspot(**{name: value for name, value in vars(entry).items() if name != "before"})
        for entry in sorted(changes, key=lambda entry: -entry.seconds_per_sample)
    ]
    seen = Comparison(verdict, "212 -> 96", baseline="main", changes=changes, stacks=stacks(2.1))
    seen = replace(seen, values=[212, 96], rate_unit="samples")
    made = result(
        hotspots=hotspots,
        stacks=stacks(23.9),
        request_log=requests(),
        comparison=seen if verdict else None,
        findings=list(findings),
        warnings=[finding.message for finding in findings],
        outcome="failed" if verdict == "regressed" else "passed",
    )
    return replace(made, **more)


def hostile(name):
    return profiled(
        [change(name, 1, 9, name, call=name)],
        findings=[Finding("a", f"a: {name}", is_new=True), Finding("b", f"b: {name}")],
        stacks=[Stack([f"{name} ({name})"], name, 0.01)],
        request_log=[Request(name, name, 0, 1)],
        what_ifs={name: 1},
    )


def matrix(count, failed=(), **more):
    return [
        profiled(verdict="regressed" if n in failed else None, test=f"t.py::test_it[c{n}]", **more)
        for n in range(count)
    ]
