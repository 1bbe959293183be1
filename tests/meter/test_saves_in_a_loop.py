"""What uploads cost a training loop: the arithmetic on made-up timelines, then real clients."""

import statistics
import time
from itertools import pairwise

import pytest

from pytest_s3throughput import Meter
from pytest_s3throughput.meter.saves import Span, cost_of
from pytest_s3throughput.meter.timeline import Timeline

from ..support import saving

LARGE = 10**8


def timeline(steps, waits=None):
    """Returns it, and the time at which each step began."""
    line = Timeline(0.0)
    now = 0.0
    starts = []
    for step, wait in zip(steps, waits or [0] * len(steps), strict=True):
        line.add(now, now + wait, 10)
        starts.append(now + wait)
        now += wait + step
    line.end(now)
    return line, starts


def test_a_save_in_the_step_counts_with_its_serialising():
    line, at = timeline([0.1] * 10 + [3.1] + [0.1] * 10 + [2.1])
    spans = [Span(at[10] + 1, at[10] + 3, LARGE), Span(at[-1] + 1, at[-1] + 2, LARGE)]
    assert cost_of(spans, line) == (pytest.approx(5), 0, None, 0)


def test_a_small_upload_does_not_answer_for_a_validation_in_its_step():
    line, at = timeline([0.1] * 10 + [9] + [0.1] * 10)
    cost = cost_of([Span(at[10] + 8, at[10] + 8.2, 500)], line)
    assert cost.blocked == pytest.approx(0.2) and "up to 8.7 s more" in cost.warnings(11)[0]


@pytest.mark.parametrize("first_request", [11, 20])
@pytest.mark.parametrize("slows", ["the loader", "the step"])
def test_a_save_in_the_background_is_a_copy_and_then_a_slowdown(slows, first_request):
    extra = [0] * 11 + [0.3] * 12 + [0] * 10
    steps = [0.1] * 10 + [1.6] + [0.1] * 22
    if slows == "the step":
        line, at = timeline([a + b for a, b in zip(steps, extra, strict=True)])
    else:
        line, at = timeline(steps, [0, *extra[:-1]])
    spans = [Span(at[first_request] + 0.01, at[22], LARGE), Span(at[21], at[23], LARGE)]
    assert cost_of(spans, line) == pytest.approx((1.5, 3.6, 0.75, 0))


def test_several_saves_that_hold_the_gil_before_they_upload():
    line, at = timeline([0.01] * 60, ([0] * 10 + [0.06, 0.15, 0, 0.2] + [0] * 6) * 3)
    cost = cost_of([Span(at[n] + 0.001, at[n] + 0.005, LARGE) for n in (15, 35, 55)], line)
    assert cost.blocked + cost.lost_beside == pytest.approx(3 * 0.41)


def test_a_loaders_waves_are_not_the_saves_doing():
    line, at = timeline([0.01] * 64, [1, 0, 0, 0] * 16)
    assert cost_of([Span(at[32] + 0.001, at[32] + 0.009, LARGE)], line) == pytest.approx(
        (0, 0, None, 0)
    )


def test_an_upload_that_slows_nothing_costs_nothing():
    line, at = timeline([0.1] * 30)
    assert cost_of([Span(at[5] + 0.05, at[20], LARGE)], line) == pytest.approx((0, 0, 0, 0))


def test_waiting_for_the_previous_save_is_standing():
    line, at = timeline([0.1] * 10 + [4.1] + [0.1] * 10)
    assert cost_of([Span(at[5] + 0.05, at[11], LARGE)], line).blocked == pytest.approx(4)


def test_without_a_step_free_of_uploads():
    line, at = timeline([1] * 5)
    assert cost_of(
        [Span(arrival + 0.2, arrival + 0.7, LARGE) for arrival in at], line
    ).blocked == pytest.approx(2.5)
    assert cost_of([Span(0.5, 5, LARGE)], line) == (0, 0, None, 5)


def _connector(state, uri):
    import torch
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    with S3Checkpoint("us-east-1", s3client_config=config).writer(uri) as file:
        torch.save(state, file)


def _fsspec(state, uri):
    import fsspec

    with fsspec.open(uri, "wb") as file:
        file.write(saving.dumps(state))


@pytest.mark.parametrize("save", [saving.save, _connector, _fsspec])
@pytest.mark.parametrize("has_fixture", [True, False])
def test_the_diagnosis_names_the_checkpoints(rig, save, has_fixture):
    place = rig.checkpoint()
    meter = rig.meter() if has_fixture else Meter()
    state = place.state("2MB")
    starts = []
    for number, _ in enumerate(meter.watch([[0]] * 12)):
        starts.append(time.perf_counter())
        time.sleep(0.01)
        # A slow step just before a save passes for its serialising, unless it is the first step.
        # So only a save in the second step costs the same on a busy machine as on an idle one.
        if number == 1:
            time.sleep(0.2)
            save(state, place.uri + "model.pt")
    result = meter.result
    assert result.bottleneck == "checkpoint" and "in the background" in result.advice
    usual_step = statistics.median_high(end - start for start, end in pairwise(starts[2:]))
    assert 0.2 - usual_step < result.checkpoint_blocked_seconds < result.seconds
    assert result.checkpoint_seconds == result.checkpoint_blocked_seconds
    assert "checkpoints took" in result.evidence and not result.requests


def test_a_loops_saves_are_not_its_loaders_requests(minio, rig):
    dataset = rig.on(minio).dataset(samples=8)
    place = rig.checkpoint()
    meter = rig.meter()
    s3 = minio.s3
    loader = (
        [s3.get_object(Bucket=dataset.bucket, Key=key)["Body"].read()] for key in dataset.keys
    )
    for _ in meter.watch(loader):
        saving.save(1, place.uri + "model.pt")
    assert meter.result.requests == {"GET": 8} and meter.result.checkpoint_seconds > 0
