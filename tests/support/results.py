from pytest_s3throughput.results.metrics import Figures
from pytest_s3throughput.results.result import Result


def figures(rate=100.0, **more):
    base = {"samples": 1000, "seconds": 10.0, "data_wait": 0.2, "time_to_first_batch": 0.5}
    return Figures(samples_per_second=rate, **base | more)


def result(rates=(100.0,), counts=None, **more):
    rounds = [figures(rate, **counts or {}) for rate in rates]
    base = {"test": "test_it.py::test_it", "backend": "simulated", "accelerator": "emulated 138/s"}
    return Result(**vars(rounds[0]) | base | more, rounds=rounds, epochs=rounds[:1])
