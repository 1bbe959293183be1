"""The tuner's search against the full grid, both with a target that cannot be reached."""

from __future__ import annotations

import functools
import itertools
import math
import time

from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.runtime import limits
from pytest_s3throughput.settings import CaseSpec
from pytest_s3throughput.trainers import TrainerSpec
from pytest_s3throughput.tune.built_in import Search, TrialConfig, Trials

from .rig import dataset_on, interleave, session_resources, show_against

SPACE = {
    "client": ("fsspec", "s3torchconnector"),
    "workers": (1, 2, 4),
    "concurrency": (1, 8, 32),
    "prefetch": (2, 4),
    "shard_size": (None, 16 * 10**6),
}
DATASET = DatasetSpec(samples=2224)

if __name__ == "__main__":
    with session_resources() as resources:
        for size in SPACE["shard_size"]:  # neither side pays for making the data
            with dataset_on(resources, CaseSpec(shard_size=size, dataset=DATASET)) as dataset:
                dataset.loader(num_workers=1)
        trials = functools.partial(Trials, resources, DATASET, TrainerSpec("none"), 16)
        began, score = time.monotonic(), trials().score
        grid = {
            config: score(config)
            for config in itertools.starmap(TrialConfig, itertools.product(*SPACE.values()))
        }
        grid_seconds, best = time.monotonic() - began, max(grid, key=grid.__getitem__)
        began = time.monotonic()
        search = Search(SPACE, trials().score, math.inf, grid_seconds / 4, limits.cores())
        found, _ = search.run()
        share = (time.monotonic() - began) / grid_seconds
        print(f"grid: {len(grid)} trials in {grid_seconds:.0f} s; best: {best}")
        print(f"tuner: {len(search.scores)} trials in {share:.0%} of that time; best: {found}")
        # Measured afresh: the best of many noisy trials is partly luck.
        again = {"tuner's": lambda: score(found), "grid's": lambda: score(best)}
        show_against(interleave(again, 6), "tuner's")
