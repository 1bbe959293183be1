"""What a workload keeps of each epoch."""

from __future__ import annotations

import socket
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..meter.trace import Trace
from ..model import pooling
from ..model.metrics import Figures
from ..model.result import Rank
from ..model.setup import LoaderSettings

if TYPE_CHECKING:
    from ..meter.ranks import RankGroup


@dataclass(frozen=True)
class EpochRecord:
    figures: Figures
    series: list[dict[str, float | None]]
    settings: LoaderSettings
    accelerator: str
    gpu_utilization_source: str | None
    cores: float
    warnings: tuple[str, ...] = ()
    ranks: tuple[Rank, ...] = ()


def over_ranks(record: EpochRecord, trace: Trace, group: RankGroup) -> EpochRecord:
    line, figures = trace.line, record.figures
    seconds = max(line.ended - line.started, 1e-9)
    own = Rank(
        rank=group.rank,
        host=socket.gethostname(),
        samples=figures.samples,
        samples_per_second=figures.samples_per_second,
        own_wait=max(0.0, line.total_wait - trace.rank_wait) / seconds,
        own_step=1 - line.total_wait / seconds,
        gpu_utilization=figures.gpu_utilization,
    )
    ranks, parts, warnings = zip(*group.gather((own, figures, record.warnings)), strict=True)
    total = pooling.over_ranks(parts, hosts=len({rank.host for rank in ranks}))
    return replace(record, figures=total, ranks=ranks, warnings=sum(warnings, ()))
