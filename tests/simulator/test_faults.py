import pytest

from pytest_s3throughput.results.errors import PipelineError, StoreError
from pytest_s3throughput.simulator.conditions import Faults

from ..support.rig import read_all

FAULTS = {
    "slow_down": Faults(slow_down=0.04),
    "errors": Faults(errors=0.04),
    "resets": Faults(resets=0.04),
    "truncations": Faults(truncations=0.04),
    "stalls": Faults(stalls=0.04, stall_seconds=0.1),
    "spikes": Faults(spike_latency=0.05, spike_start=0, spike_seconds=5),
}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("client", ["s3torchconnector", "fsspec", "boto3", "obstore", "mountpoint"])
@pytest.mark.slow
def test_each_sample_arrives_intact_or_the_failure_is_named(rig, request, client, kind):
    if client == "mountpoint":
        request.getfixturevalue("real_mount_s3")
    expected = {key: data for key, _, data in read_all(rig.dataset(samples=96))}
    dataset = rig.dataset(samples=96, client=client, faults=FAULTS[kind])
    arrived = {}

    def step(batch):
        arrived.update(zip(batch["key"], batch["image"], strict=True))

    try:
        result = rig.meter().run(dataset.loader(96, 16, decode=False), step)
    except StoreError as error:
        assert kind == "truncations" and f"cannot read {dataset.uri}" in str(error)
    else:
        assert arrived == expected and result.faults[kind] > 0
        assert result.requests["GET"] == 96 + result.faults[kind] * (
            kind not in ("stalls", "spikes")
        )


def test_a_read_stuck_in_native_code_times_out_without_workers(rig):
    dataset = rig.dataset(faults=Faults(stalls=1, stall_seconds=20))
    with pytest.raises(PipelineError, match="no batch for 500 ms"):
        rig.meter(timeout=0.5).run(dataset.loader())
