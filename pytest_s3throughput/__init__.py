"""Performance tests for ML data pipelines that read from Amazon S3.

@pytest.mark.s3_workers(4, 16)
@pytest.mark.throughput(min_gpu_utilization=0.9)
def test_gpu_stays_fed(s3_dataset, gpu_trainer, throughput_meter):
    throughput_meter.run(s3_dataset.loader(), gpu_trainer)

PYTEST_DONT_REWRITE: a Python that a test starts imports this before its own pytest could.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Meter, ThroughputMeter
    from .clients.base import Client
    from .results.errors import ThroughputError
    from .results.plan import Plan
    from .results.result import Comparison, Result
    from .results.runs import load_results
    from .staging.s3_dataset import S3Dataset

__all__ = [
    "Client",
    "Comparison",
    "Meter",
    "Plan",
    "Result",
    "S3Dataset",
    "ThroughputError",
    "ThroughputMeter",
    "load_results",
]

# Loaded on first use, because pytest imports this package in every run.
_HOMES = {
    "Client": "clients.base",
    "Comparison": "results.result",
    "Meter": "api",
    "Plan": "results.plan",
    "Result": "results.result",
    "S3Dataset": "staging.s3_dataset",
    "ThroughputError": "results.errors",
    "ThroughputMeter": "api",
    "load_results": "results.runs",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
