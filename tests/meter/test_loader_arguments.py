"""What is recorded of how a DataLoader was set up."""

import functools

from torch.utils.data import DataLoader


def pad(samples, token):
    return samples


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_the_arguments_and_threads_that_differ_are_listed_by_name_alone(rig, monkeypatch):
    def old():
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        return DataLoader(range(16), 4, num_workers=1, prefetch_factor=4)

    def new():
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        collate = functools.partial(pad, token="hunter2")
        return Wrapper(DataLoader(range(16), 4, True, num_workers=1, collate_fn=collate))

    comparison = rig.meter().compare(old, new, rounds=1)
    assert comparison.settings == {
        "sampler": ["SequentialSampler", "RandomSampler"],
        "collate_fn": ["default_collate", "pad"],
        "prefetch_factor": [4, 2],
        "OMP_NUM_THREADS": [1, None],
    }
