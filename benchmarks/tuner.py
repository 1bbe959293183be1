"""The tuner's search against the full grid, both with a target that cannot be reached."""

from __future__ import annotations

import itertools
import math
import time

from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.trainers import TrainerSpec
from pytest_s3throughput.tune.built_in import COSTLY, BuiltInLoader, describe

from .rig import dataset_on, interleave, session_resources, show_against

SPACE = {
    "workers": [1, 2, 4],
    "shard_size": [None, 16 * 10**6],
    "client": ["fsspec", "s3torchconnector"],
    "prefetch_factor": [2, 4],
    "concurrency": [32, 8, 1],
}
GRID = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]
CASE = CaseSpec(
    dataset=DatasetSpec(samples=2224),
    trainer=TrainerSpec("none"),
    thresholds={"min_samples_per_second": math.inf},
)

if __name__ == "__main__":
    loader = BuiltInLoader(CASE, batch_size=16)
    with session_resources() as resources:
        for size in SPACE["shard_size"]:  # Neither side pays for making the data.
            with dataset_on(resources, CaseSpec(shard_size=size, dataset=CASE.dataset)) as dataset:
                dataset.loader(num_workers=1)
        with loader.tuner(resources, SPACE) as tuner:

            def rate(settings):
                return tuner.measure(settings).samples_per_second

            began = time.monotonic()
            best = max(GRID, key=rate)
            grid_seconds = time.monotonic() - began
            print(f"grid: {len(GRID)} trials in {grid_seconds:.0f} s; best: {describe(best)}")

            began = time.monotonic()
            found, _ = tuner.cheapest(COSTLY, grid_seconds / 4, print)
            share = (time.monotonic() - began) / grid_seconds
            print(f"tuner: {len(tuner.trials)} trials in {share:.0%} of that; {describe(found)}")

            # Both are measured afresh, since the best of many noisy trials is partly luck.
            again = {"tuner's": lambda: rate(found), "grid's": lambda: rate(best)}
            show_against(interleave(again, 6), "tuner's")
