"""What it takes to feed a number of GPUs, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from .labels import Label
from .units import format_number, format_size, plural


class Limit(Label):
    """What caps a pipeline's rate, however many workers and cores it has."""

    MAIN_PROCESS = "the main process"
    PREFIX = "S3's requests for one prefix"
    LINK = "the link"


_WAYS_ROUND = {
    Limit.MAIN_PROCESS: "hand over fewer and larger tensors, and do no work around the loader",
    Limit.PREFIX: "spread the objects over more prefixes, or pack them into shards",
    Limit.LINK: "use more hosts or a faster link, or store smaller samples",
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The resources for `gpus` GPUs that each take `rate` samples a second, summed over them all.

    Attributes:
        cores: Those of the loaders alone. The training steps need theirs besides.
        memory: In bytes. It is None if the loader had no workers to measure.
        requests_per_second, bytes_per_second: What the store must serve, or None if its requests
            were not seen.
        cost_per_million: The dollars that S3 charges for reading a million samples.
        limits: The total samples a second at which each limit is reached.
        assumptions: What the plan takes for granted, each as a clause.

    Example:
        plan = throughput_meter.run(loader, gpu_trainer).plan
        assert plan.is_feasible and plan.cores <= 12, plan
    """

    rate: float
    gpus: int
    workers: int
    cores: int
    memory: int | None = None
    requests_per_second: float | None = None
    bytes_per_second: float | None = None
    cost_per_million: float | None = None
    limits: dict[str, float] = field(default_factory=dict, hash=False)
    assumptions: list[str] = field(default_factory=list, hash=False)

    @property
    def first_limit(self) -> str | None:
        return min(self.limits, key=self.limits.__getitem__, default=None)

    @property
    def is_feasible(self) -> bool:
        return all(most >= self.rate * self.gpus for most in self.limits.values())

    def __str__(self) -> str:
        each = f" ({self.workers // self.gpus} for each GPU)" if self.gpus > 1 else ""
        machines = f"{plural(self.workers, 'worker')}{each} and {plural(self.cores, 'core')}"
        if self.memory:
            machines += f", with {format_size(self.memory)} of memory"
        rows = {"needs": machines, "store": self._store(), "limit": self._limit()}
        rows["assumes"] = f"\n{'':10}".join(self.assumptions)
        heading = (
            f"To feed {plural(self.gpus, 'GPU')} at {round(self.rate, 1):,.10g} samples/s each:"
        )
        return "\n".join([heading, *(f"  {name:<8}{text}" for name, text in rows.items() if text)])

    def _store(self) -> str:
        if self.requests_per_second is None:
            return "no requests to S3 were seen"
        text = f"{format_number(self.requests_per_second)} requests/s"
        text += f" and {format_size(self.bytes_per_second or 0)}/s"
        dollars = self.cost_per_million or 0
        price = f"{dollars:,.2f}" if dollars >= 0.1 else f"{dollars:.2g}"
        return f"{text}; a million samples cost ${price}"

    def _limit(self) -> str:
        if self.first_limit is None:
            return ""
        most = f"{format_number(self.limits[self.first_limit])} samples/s in all"
        if self.is_feasible:
            return f"none is reached; the first would be {self.first_limit}, at {most}"
        remedy = _WAYS_ROUND[Limit(self.first_limit)]
        return f"no number of workers will do: {self.first_limit} will allow only {most}; {remedy}"
