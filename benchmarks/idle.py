"""What the plugin costs a suite of 5,000 trivial tests that does not use it.

It counts instructions with valgrind, since a difference of 1% is lost in the noise of any clock.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = 50
TESTS_IN_A_FILE = 100
PLUGINS = {
    "no plugin": [],
    "s3throughput": ["-p", "s3throughput"],
    "s3throughput and pytest-benchmark": ["-p", "s3throughput", "-p", "benchmark"],
}


def instructions(folder, options):
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0"}
    # An installed package has its bytecode, so compiling it is no part of the cost.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables["PYTHONPYCACHEPREFIX"] = str(Path(folder, ".bytecode"))
    command = [sys.executable, "-m", "pytest", "-q", *options]
    valgrind = [
        "valgrind",
        "--tool=cachegrind",
        "--cache-sim=no",
        "--cachegrind-out-file=/dev/null",
    ]
    for words in (command, [*valgrind, *command]):  # The first run writes the bytecode.
        done = subprocess.run(
            words, cwd=folder, env=variables, capture_output=True, text=True, check=True
        )
    return int(re.findall(r"I +refs: +([\d,]+)", done.stderr)[-1].replace(",", ""))


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = "".join(f"def test_{number}(): pass\n" for number in range(TESTS_IN_A_FILE))
        for number in range(FILES):
            Path(folder, f"test_{number}.py").write_text(source)
        counts = {name: instructions(folder, options) for name, options in PLUGINS.items()}
    for name, count in counts.items():
        print(f"{name}: {count:,} instructions, {count / counts['no plugin']:.4f}")


if __name__ == "__main__":
    main()
