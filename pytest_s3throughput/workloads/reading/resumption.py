"""Whether two parts of an epoch make a whole one, and what it took to begin the second."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from ...model.errors import AuditError
from ...model.labels import Code
from ...model.result import Finding
from ...model.units import format_seconds, format_size, plural

_REPLAYED = 0.5
"""Of what the first part took."""
_SHORTEST_REPLAY = 0.2


@dataclass
class Pass:
    """Its bytes are None where nothing counts them."""

    keys: Counter[Hashable] = field(default_factory=Counter)
    batches: int = 0
    first_seconds: float = 0.0
    first_bytes: int | None = None
    """Both until the first batch."""
    seconds: float = 0.0
    bytes: int | None = None


def audit(
    after: int, whole: Counter[Hashable], first: Counter[Hashable], second: Counter[Hashable]
) -> None:
    """By numbers, since a loader that drops or pads may choose other samples each time."""
    both, problems = first + second, []
    lost, extra = len(whole) - len(both), both.total() - len(both) - (whole.total() - len(whole))
    if extra > 0:
        again = [key for key, times in both.items() if times > max(1, whole[key])]
        problems.append(f"{plural(extra, 'sample')} came again{_such_as(again)}")
    if lost > 0:
        missing = [key for key in whole if key not in both]
        problems.append(f"{plural(lost, 'sample')} never came{_such_as(missing)}")
    if not problems and both.total() == whole.total():
        return
    if second.total() == whole.total():
        cause = " It began the epoch anew, so its state does not hold its place."
    elif extra > 0 and lost > 0:
        cause = " It has another order, so its state lacks the seed or the shuffle buffer."
    elif lost > 0:
        cause = " Its state counts samples that it had only read ahead, or is kept only in memory."
    else:
        cause = ""
    raise AuditError(
        f"resuming after batch {after:,} does not give each sample once: {first.total():,} before "
        f"and {second.total():,} after, of {whole.total():,}"
        f"{''.join(f'; {text}' for text in problems)}.{cause}"
    )


def _such_as(keys: list[Hashable]) -> str:
    return f", such as {keys[0]!r}" if keys else ""


def replay(whole: Pass, first: Pass, second: Pass) -> Finding | None:
    """Against a loader that starts anew, since workers read ahead before any first batch."""
    done = first.keys.total() / whole.keys.total()
    late = second.first_seconds - first.first_seconds
    is_late = late > max(_SHORTEST_REPLAY, _REPLAYED * (first.seconds - first.first_seconds))
    costs = [f"after {format_seconds(one.first_seconds)}" for one in (second, first)]
    if whole.bytes and second.bytes is not None:
        # However far it reads ahead, the rest of an epoch takes only the rest of its bytes.
        is_late |= second.bytes > (1 - (1 - _REPLAYED) * done) * whole.bytes * 1.1 and (
            (second.first_bytes or 0)
            > (first.first_bytes or 0) + _REPLAYED * done * whole.bytes / 2
        )
        sizes = (format_size(one.first_bytes or 0) for one in (second, first))
        costs = [f"{cost} and {size}" for cost, size in zip(costs, sizes, strict=True)]
    if not is_late:
        return None
    return Finding.of(
        Code.RESUME_REPLAYS,
        f"resumed at {done:.0%} of the epoch, the first batch came {costs[0]}, and at the epoch's "
        f"start {costs[1]}, so the loader goes through its data again to find its place",
        "keep the shard and the offset in the dataset's own state_dict(), or use smaller shards",
    )
