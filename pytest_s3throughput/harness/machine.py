"""The machine and the libraries that a result was measured with."""

from __future__ import annotations

import contextlib
import platform
import re
import subprocess
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ..history.baselines import History
from ..meter import limits
from ..meter.reference import settled_reference
from ..model.setup import Machine
from ..verdict.machine import NOTICEABLE

_LIBRARIES = (
    "pytest-s3throughput torch s3torchconnector s3fs fsspec boto3 botocore aiobotocore obstore "
    "numpy pillow simplejpeg pyarrow h5py transformers webdataset litdata tensorflow"
)


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return platform.machine()


def describe_machine(environment: str | None) -> Machine:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hardware = f"{limits.cores():g} cores of {_processor()}"
    system = f"{platform.system()} {platform.machine()}"
    return Machine(environment or hardware, hardware, limits.memory(), system, versions)


def with_reference(machine: Machine, history: History | None) -> Machine:
    """Times the reference workload, once in a run that saves or compares."""
    if machine.reference_seconds or not (history and (history.saving or history.requested)):
        return machine
    saved = history.reference_seconds(machine)
    return replace(machine, reference_seconds=settled_reference(saved and saved * NOTICEABLE))
