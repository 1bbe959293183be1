"""The audit, with samplers that pad or drop to give every rank as much."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from pytest_s3throughput.meter.audit import Delivery, audit
from pytest_s3throughput.meter.counting import Tally
from pytest_s3throughput.meter.loaders import facts_of
from pytest_s3throughput.results.errors import AuditError


def share(samples, ranks, rank, drops=(False, False), change=list, with_keys=True, seed=0):
    sampler = DistributedSampler(range(samples), ranks, rank, seed=seed, drop_last=drops[0])
    loader = DataLoader(range(samples), 4, sampler=sampler, drop_last=drops[1], collate_fn=list)
    keys = change([key for batch in loader for key in batch])
    facts = facts_of(loader)
    counts = Counter(keys) if with_keys else None
    return Delivery(Tally(len(keys)), True, 0, 4, counts, facts.drop_last, shard=facts.shard)


@given(
    st.integers(40, 70), st.integers(2, 4), st.tuples(st.booleans(), st.booleans()), st.booleans()
)
def test_padding_and_dropping_pass_and_a_loss_does_not(samples, ranks, drops, with_keys):
    shares = [share(samples, ranks, rank, drops, with_keys=with_keys) for rank in range(ranks)]
    assert audit(shares, samples, None).reading is not None
    assert audit(shares[-1:], samples, None).reading is not None
    lossy = share(samples, ranks, 0, drops, lambda keys: keys[1:], with_keys)
    for together in ([lossy], [lossy, *shares[1:]]):
        with pytest.raises(AuditError, match="DistributedSampler gives"):
            audit(together, samples, None)


def test_real_duplicates_still_fail():
    twice = share(65, 2, 0, change=lambda keys: [keys[0], keys[2], *keys[2:]])
    for shares, message in [
        ([twice, share(65, 2, 1)], "64 distinct keys"),
        ([twice], "32 distinct keys"),
        ([share(65, 2, rank, seed=rank) for rank in (0, 1)], "same seed"),
        ([share(64, 2, 0, with_keys=False)] * 2, "2 ranks gave their DistributedSampler rank=0"),
        ([share(64, 1, 0)] * 2, "Each of the 2 ranks reads the whole dataset"),
    ]:
        with pytest.raises(AuditError, match=message):
            audit(shares, shares[0].shard.dataset, None)


def test_one_ranks_share_may_be_measured_alone(rig):
    keys = rig.dataset().keys
    loader = DataLoader(keys, 4, sampler=DistributedSampler(keys, 5, 4))
    for options in ({}, {"key": list}, {"expect": 10}):
        assert rig.meter().run(loader, cache="warm", **options).samples == 10
    with pytest.raises(AuditError, match="10 of 48"):
        rig.meter().run(DataLoader(keys[:20], 4, sampler=DistributedSampler(keys[:20], 2, 0)))
