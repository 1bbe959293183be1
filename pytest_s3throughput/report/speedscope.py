"""Profiles in the file format of https://www.speedscope.app."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from ..results.errors import DataError
from ..results.result import Stack
from ..results.runs import Run
from .drawings import Frame
from .formatting import printable

SUFFIX = "speedscope.json"
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def render(run: Run) -> str:
    """Return the file's text. Raise if there is no profile, since speedscope would refuse it."""
    frames: dict[str, int] = {}
    profiles = [_profile(name, stacks, frames) for name, stacks in _sides(run)]
    if not profiles:
        raise DataError("no result has a profile; run the tests with --throughput-profile")
    content = {
        "$schema": _SCHEMA,
        "exporter": "pytest-s3throughput",
        "name": "Throughput, in ms a sample",
        "shared": {"frames": [_frame(text) for text in frames]},
        "profiles": profiles,
    }
    return json.dumps(content, separators=(",", ":")) + "\n"


def _sides(run: Run) -> Iterator[tuple[str, Sequence[Stack]]]:
    for result in run.results:
        if result.stacks:
            yield result.test, result.stacks
        comparison = result.comparison
        if comparison and comparison.stacks:
            yield f"{result.test}, baseline {comparison.baseline or ''}", comparison.stacks


def _profile(name: str, stacks: Sequence[Stack], frames: dict[str, int]) -> dict[str, object]:
    """Return one profile, and add its frames to `frames`, which all profiles share."""
    stacks = sorted(stacks, key=lambda stack: (stack.frames, stack.kind))
    weights = [stack.seconds_per_sample * 1000 for stack in stacks]
    return {
        "type": "sampled",
        "name": printable(name),
        "unit": "milliseconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [
            [frames.setdefault(text, len(frames)) for text in (*stack.frames, stack.kind)]
            for stack in stacks
        ],
        "weights": weights,
    }


def _frame(text: str) -> dict[str, object]:
    frame = Frame.parse(printable(text))
    place = {"file": frame.file, "line": frame.line}
    return {"name": frame.function} | {key: value for key, value in place.items() if value}
