"""A test that would guard a script's loader."""

from __future__ import annotations

import json

from ...model.result import Result
from .records import LoaderRecord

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
