"""Faults from public bug reports: is each named first, and does following the advice help?"""

from __future__ import annotations

import warnings

from pytest_s3throughput import Meter, Result
from pytest_s3throughput.loader import workers
from tests.support.reports import REPORTS, Report

from .rig import show


def is_named(report: Report, result: Result) -> bool:
    if report.finding:
        first = next(iter(result.findings), None)
        return bool(first and first.code == report.finding and report.named in first.message)
    return result.bottleneck == report.bottleneck and report.named in result.advice


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    workers.warm_up()
    rows = [["fault", "bottleneck", "finding", "named", "mended, its findings", "times as fast"]]
    for report in REPORTS:
        faulty = report.measure(Meter(profile=not report.finding), is_faulty=True)
        mended = report.measure(Meter(), is_faulty=False)
        rows.append(
            [
                report.measure.__name__,
                faulty.bottleneck,
                ", ".join(finding.code for finding in faulty.findings),
                "yes" if is_named(report, faulty) else "NO",
                ", ".join(finding.code for finding in mended.findings) or "none",
                f"{faulty.seconds / mended.seconds:.1f}",
            ]
        )
    show(rows)


if __name__ == "__main__":
    main()
