"""What each client does under each fault."""

from __future__ import annotations

from pytest_s3throughput import ThroughputError
from pytest_s3throughput.clients import BUILT_IN, client_class
from pytest_s3throughput.datasets.spec import DatasetSpec
from pytest_s3throughput.simulator.conditions import Faults
from pytest_s3throughput.staging.case import CaseSpec
from pytest_s3throughput.staging.resources import SessionResources

from .rig import dataset_on, meter_on, session_resources

FAULTS = {
    "503 at 5%": Faults(slow_down=0.05),
    "503 above 50 requests/s": Faults(request_limit=50),
    "500 at 5%": Faults(errors=0.05),
    "resets at 5%": Faults(resets=0.05),
    "bodies cut short at 5%": Faults(truncations=0.05),
    "1 s stalls at 5%": Faults(stalls=0.05, stall_seconds=1),
    "200 ms spike for 1 s": Faults(spike_latency=0.2, spike_start=0, spike_seconds=1),
}
LAYOUTS = {"objects": None, "shards": 20_000}


def outcome(
    resources: SessionResources, client: str, faults: Faults, shard_size: int | None
) -> str:
    samples = 600 if shard_size else 120
    dataset = DatasetSpec(samples=samples, sample_size=4000)
    with dataset_on(
        resources, CaseSpec(client=client, faults=faults, shard_size=shard_size, dataset=dataset)
    ) as data:
        try:
            result = meter_on(resources, data).run(
                data.loader(40, 1 if shard_size else 8, decode=False)
            )
        except ThroughputError as error:
            print(f"{client}: {str(error)[:300]}")
            return "fails, named"
    return f"intact ({sum((result.faults or {}).values())})"


if __name__ == "__main__":
    clients = [
        name for name in BUILT_IN if name != "mount" and not client_class(name, {}).missing()
    ]
    lines = [f"| Fault | Layout | {' | '.join(clients)} |", "|---" * (len(clients) + 2) + "|"]
    with session_resources("1ms") as resources:
        for name, faults in FAULTS.items():
            for layout, size in LAYOUTS.items():
                cells = (outcome(resources, client, faults, size) for client in clients)
                lines.append(f"| {name} | {layout} | {' | '.join(cells)} |")
    print("\n".join(lines))
