"""From the records of a script's processes to a result for each of its loaders."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..meter.recording import EpochRecord, Recording, Sources, Turn, combined
from ..meter.summary import summarize
from ..meter.timeline import shares_lost_to_peers
from ..results.metrics import Figures
from ..results.result import Rank, Result
from ..results.units import plural
from ..runtime import limits
from .records import LoaderRecord, ProcessRecord

TRAIN, VALIDATION = "train", "val"
_KILLED = "the script was killed, so the figures end a little early, and findings may be missing"
_Parts = list[tuple[ProcessRecord, LoaderRecord]]


@dataclass(frozen=True)
class Measured:
    name: str
    loader: LoaderRecord
    result: Result | None


def roles(loaders: Sequence[LoaderRecord]) -> list[str]:
    """By the optimizer's steps. Without any, by autograd, names and shuffling."""
    trains = [one.trains for one in loaders]
    if not any(trains):
        trains = [one.about.has_gradients and not one.is_evaluation for one in loaders]
        shuffled = [may and one.about.is_shuffled for may, one in zip(trains, loaders, strict=True)]
        trains = shuffled if any(shuffled) else trains
    return [TRAIN if one else VALIDATION for one in trains]


def measured(script: str, records: Sequence[ProcessRecord], sources: Sources) -> list[Measured]:
    """Training first."""
    ranks = {one.rank: one for one in records if one.ranks > 1}  # a restart replaces a rank
    groups = [[one] for one in records if one.ranks == 1] + [[ranks[n] for n in sorted(ranks)]]
    found, taken = [], Counter[str]()
    for role, parts in sorted((p for one in groups for p in _loaders(one)), key=lambda p: p[0]):
        taken[role] += 1
        name = role + f"-{taken[role]}" * (taken[role] > 1)
        loader = next((one for _, one in parts if one.error), parts[0][1])
        result = None if loader.error else _result(f"{script} #{name}", role, parts, sources)
        found.append(Measured(name, loader, result))
    return found


def _loaders(processes: list[ProcessRecord]) -> Iterator[tuple[str, _Parts]]:
    """Each with its role, on all the ranks that have it."""
    together: defaultdict[tuple[str, int], _Parts] = defaultdict(list)
    for process in processes:
        loaders = [one for one in process.loaders if one.epochs or one.error]
        seen = Counter[str]()
        for role, loader in zip(roles(loaders), loaders, strict=True):
            together[role, seen[role]].append((process, loader))
            seen[role] += 1
    return ((role, parts) for (role, _), parts in together.items())


def _result(test: str, role: str, parts: _Parts, sources: Sources) -> Result | None:
    (process, first), loaders = parts[0], [loader for _, loader in parts]
    epochs = [_over_ranks(parts, same) for same in zip(*(o.epochs for o in loaders), strict=False)]
    most = max(epoch.figures.samples for epoch in epochs)
    kept = [one for one in epochs if one.figures.complete or one.figures.samples > most / 2]
    if role == VALIDATION:
        kept = [replace(one, order=None) for one in kept]
    warnings = [*sources.warnings, *(text for one in loaders for text in one.warnings)]
    if len(kept) < first.passes:
        why = "short, as a sanity check is" if len(epochs) == first.passes else "short, or skipped"
        why += " to keep the overhead low" * (len(epochs) < first.passes)
        warnings.append(f"{len(kept):,} of {first.passes:,} passes are shown; the rest were {why}")
    if len(parts) < process.ranks:
        warnings.append(f"the figures are of {len(parts)} of {plural(process.ranks, 'rank')}")
    warnings += [_KILLED] * any(not one.is_final for one, _ in parts)
    workload = replace(sources.workload, epochs=len(kept), ranks=len(parts))
    sources = replace(
        sources,
        test=test,
        workload=workload,
        warnings=tuple(warnings),
        memory_limit=limits.memory(),
    )
    return summarize([Recording(Turn(), sources, tuple(kept), is_profiled=True)])


def _over_ranks(parts: _Parts, epochs: Sequence[EpochRecord]) -> EpochRecord:
    if not epochs[1:]:
        return epochs[0]
    pooled = _with_waits_for_peers(epochs)
    # Ranks wait for each other within their steps, so the shortest is the step itself.
    step = min(1 - epoch.figures.data_wait for epoch in pooled)
    ranks = tuple(
        Rank(
            process.rank,
            process.host,
            own.figures.samples,
            own.figures.samples_per_second,
            own.figures.data_wait,
            step,
            with_peers.figures.gpu_utilization,
        )
        for (process, _), own, with_peers in zip(parts, epochs, pooled, strict=True)
    )
    return combined(pooled[0], pooled, ranks)


def _with_waits_for_peers(epochs: Sequence[EpochRecord]) -> list[EpochRecord]:
    """Count as data wait the time that each rank's steps waited for another rank's loader."""
    steps = [epoch.steps for epoch in epochs if epoch.steps]
    in_window = shares_lost_to_peers(steps, whole_epoch=False)
    in_epoch = shares_lost_to_peers(steps, whole_epoch=True)
    return [
        replace(epoch, figures=_waiting(epoch.figures, share), whole=_waiting(epoch.whole, whole))
        for epoch, share, whole in zip(epochs, in_window, in_epoch, strict=True)
    ]


def _waiting(figures: Figures, further_share: float) -> Figures:
    wait = min(1.0, figures.data_wait + further_share)
    utilization = figures.gpu_utilization
    if utilization is not None and further_share:  # A GPU that spins in an all-reduce looks busy.
        utilization = min(utilization, 1 - wait)
    return replace(figures, data_wait=wait, gpu_utilization=utilization)


# A test that would guard a script's loader.

_MARGIN = 0.7
"""A floor must bear a slower day. The gate catches the smaller losses."""
_LONGEST_EPOCH = 30


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):.12g}"


def _loader(record: LoaderRecord) -> tuple[list[str], str]:
    """The imports, and the expression."""
    origin, about = record.origin, record.about
    if origin and origin.function:
        call = f"{origin.function}({'...' * origin.needs_arguments})"
        return ["", f"from {origin.module} import {origin.function}"], call
    shuffles = about.is_shuffled and "sampler=..." not in about.arguments
    named = [f"batch_size={about.batch_size}", *["shuffle=True"] * shuffles]
    named += [f"num_workers={about.workers}", *about.arguments]
    call = f"DataLoader({about.dataset}(...), {', '.join(named)})"
    return ["from torch.utils.data import DataLoader"], call


def guard_test(record: LoaderRecord, result: Result, source: str | None, tokens: str | None) -> str:
    """For one rank, with the script's step emulated."""
    (imports, loader), ranks = _loader(record), max(len(result.ranks), 1)
    unit = "tokens" if result.tokens_per_second else "samples"
    rate = (result.tokens_per_second or result.samples_per_second) / ranks
    step = rate / max(1 - result.data_wait, 0.001) / (1 - (result.padding or 0))
    limits = [f"min_{unit}_per_second={_rounded(_MARGIN * rate)}", "max_regression=0.10"]
    limits += ['forbid="all"'] * (not result.findings)
    markers = [f"s3_dataset(source={json.dumps(source, ensure_ascii=False)})"] * bool(source)
    markers += [
        f"gpu_trainer({unit}_per_second={_rounded(step)})",
        f"throughput({', '.join(limits)})",
    ]
    options = [f"tokens={json.dumps(tokens or 'input_ids')}"] * (unit == "tokens")
    epoch = result.epochs[0]
    if not epoch.complete or epoch.seconds > _LONGEST_EPOCH:
        options.append("seconds=10")
    elif source and record.about.length is not None:
        # A number, since a dataset that loses samples would agree with its own length.
        options.append(f"expect={record.about.length}")
    place = f"  # as at {record.origin.place}" if record.origin else ""
    return "\n".join(
        [
            "import pytest",
            *imports,
            "\n",
            *(f"@pytest.mark.{marker}" for marker in markers),
            f"def test_the_loader({'s3_dataset, ' * bool(source)}gpu_trainer, throughput_meter):",
            "    # To time its making too, pass run() a function that makes it.",
            f"    loader = {loader}{place}",
            f"    throughput_meter.run({', '.join(['loader', 'gpu_trainer', *options])})",
        ]
    )
