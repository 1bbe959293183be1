"""The tests' fuzzer at length: the slowest case of each parser, and the most memory."""

from __future__ import annotations

import argparse
import resource
import tempfile
import time
from pathlib import Path

from tests.support import fuzzing

from .rig import show


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000, help="for each parser")
    cases = parser.parse_args().cases
    rows = [["parser", "refused", "other errors", "slowest, ms", "peak grew, MB"]]
    with tempfile.TemporaryDirectory() as folder:
        for name in fuzzing.SEEDS:
            refused = 0
            errors = 0
            slowest = 0.0
            before = _peak()
            for number in range(cases):
                data = fuzzing.case(name, number)
                began = time.process_time()
                try:
                    refused += not fuzzing.is_accepted(name, data, Path(folder, "shard"))
                except Exception as error:
                    errors += 1
                    print(f"case({name!r}, {number}): {error!r}")
                slowest = max(slowest, time.process_time() - began)
            grew = f"{_peak() - before:.0f}"
            rows.append([name, f"{refused:,}", str(errors), f"{slowest * 1000:.0f}", grew])
    show(rows)


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


if __name__ == "__main__":
    main()
