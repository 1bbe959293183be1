"""`checkpoint()`: its figures, and every way in which it must not pass."""

import asyncio
import collections
import copy
import dataclasses
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import boto3
import numpy as np
import pytest
import torch

from pytest_s3throughput import ThroughputError
from pytest_s3throughput.checkpoints.state import Fingerprints, LaterStep, leaves
from pytest_s3throughput.results.errors import MissingPartError
from pytest_s3throughput.simulator.conditions import Faults

from ..support.rig import Clock
from ..support.saving import dumps, load, save, split

CLIENTS = ["s3torchconnector", "fsspec", "boto3"]


@pytest.fixture
def state(rig):
    return rig.checkpoint().state("80KB")


class Later:
    """A future whose work is done when it is waited for."""

    def __init__(self, work):
        self.result = work


@pytest.mark.parametrize("is_view", [True, False])
def test_a_view_that_is_saved_with_its_whole_storage_is_found(rig, state, is_view):
    part = torch.rand(1_000_000)[:1000]
    result = rig.meter().checkpoint({"part": part if is_view else part.clone()}, save, load)
    assert ("oversized-checkpoint" in [finding.code for finding in result.findings]) == is_view


def test_the_three_times_and_the_counts(rig, state):
    clock = Clock()

    def in_background(state, uri):
        copied = copy.deepcopy(state)
        clock.sleep(2)
        return Later(lambda: (save(copied, uri), clock.sleep(18)))

    def slow_load(uri):
        clock.sleep(5)
        load(uri)
        return load(uri)

    result = rig.meter(clock=clock).checkpoint(state, in_background, slow_load, rounds=2)
    assert (result.blocked_seconds, result.save_seconds, result.load_seconds) == (2, 20, 5)
    assert result.bytes_stored == len(dumps(state)) and result.bytes_delivered == 80_000
    assert result.save_bytes_per_second == result.bytes_stored / 20
    assert result.load_bytes_per_second == 80_000 / 5
    assert result.requests == {"PUT": 1, "GET": 2} and result.request_count == 3
    assert result.read_amplification == 2 * result.bytes_stored / 80_000
    assert result.bottleneck == "waiting" and "fetched 2.0" in result.advice
    assert len(result.rounds) == 2 and len(rig.checkpoints.area.objects()) == 1
    assert "blocked" in str(result) and "samples/s" not in str(result) + repr(result)


def test_thresholds_hold_for_their_own_task(rig, state):
    clock = Clock()
    limits = {"max_blocked_seconds": 2, "max_load_seconds": 1, "min_samples_per_second": 1}
    meter = rig.meter(clock=clock, thresholds=limits, profile=False)
    result = meter.checkpoint(state, lambda *it: (clock.sleep(3), save(*it)), load)
    assert [(c.name, c.outcome) for c in result.checks] == [
        ("max_blocked_seconds", "failed"),
        ("max_load_seconds", "passed"),
    ]
    reading = meter.run([[0]] * 4, lambda batch: clock.sleep(0.1))
    assert [check.name for check in reading.checks] == ["min_samples_per_second"]


def _thread(state, uri):
    (thread := threading.Thread(target=save, args=(copy.deepcopy(state), uri))).start()
    return thread


def _pool(state, uri):
    return ThreadPoolExecutor().submit(save, copy.deepcopy(state), uri)


def _torch_future(state, uri):
    future = torch.futures.Future()
    _pool(state, uri).add_done_callback(future.set_result)
    return future


def _staged(state, uri):
    copied = {}
    return SimpleNamespace(
        staging_completion=Later(lambda: copied.update(copy.deepcopy(state))),
        upload_completion=Later(lambda: save(copied, uri)),
    )


@pytest.mark.parametrize("how", [_thread, _pool, _torch_future, _staged, lambda *it: [_pool(*it)]])
def test_what_a_save_may_return(rig, state, how):
    result = rig.meter().checkpoint(state, how, load)
    assert result.blocked_seconds < result.save_seconds


def test_a_coroutine_blocks_until_it_ends(rig, state):
    async def saving(state, uri):
        await asyncio.to_thread(save, state, uri)

    result = rig.meter().checkpoint(state, saving, load)
    assert result.blocked_seconds == result.save_seconds


def _flipped(state):
    state["layers.5.weight"][17] += 1e-6
    return state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_flipped, "'layers.5.weight' has other values$"),
        (lambda s: {k: v for k, v in s.items() if "2" not in k}, "'layers.2.weight' is missing"),
        (lambda s: {k: v.half() for k, v in s.items()}, r"float32.2500., .* float16.* 5 others"),
        (lambda s: {k: v.view(50, 50) for k, v in s.items()}, r"came back as float32.50, 50."),
        (lambda s: {k: v * 0 for k, v in s.items()}, "not what was saved"),
        (lambda s: None, "load returned None"),
    ],
)
def test_a_difference_names_the_tensor(rig, state, change, message):
    with pytest.raises(ThroughputError, match=message):
        rig.meter().checkpoint(state, save, lambda uri: change(load(uri)))


def test_a_later_step_that_leaks_into_the_checkpoint_is_caught(rig, state):
    def forgets_one(state, uri):
        copied = copy.deepcopy(state) | {"layers.3.weight": state["layers.3.weight"].detach()}
        return Later(lambda: save(copied, uri))

    before = copy.deepcopy(state)
    with pytest.raises(
        ThroughputError, match=r"leaked into the checkpoint: 'layers.3.weight' has [^;]*$"
    ):
        rig.meter().checkpoint(state, forgets_one, load)
    assert all(torch.equal(state[name], before[name]) for name in state)


def test_shortcuts_are_no_checkpoint(rig, state):
    meter = rig.meter()
    kept = copy.deepcopy(state)

    def finishes_late(uri):
        save(kept, uri + ".late")
        return load(uri)

    for how, back, message in [
        (lambda *_: None, load, "had stored nothing under s3://"),
        (save, lambda uri: kept, "fetched only 0 B .* local copy"),
        (save, lambda uri: (load(uri), state)[1], "did not bring the saved values back"),
        (save, finishes_late, "was written after the save had returned"),
    ]:
        with pytest.raises(ThroughputError, match=message):
            meter.checkpoint(state, how, back)


@pytest.mark.slow
def test_a_model_and_its_optimizer_are_loaded_in_place_and_left_as_they_were(rig):
    rig.checkpoint()
    model = torch.nn.Sequential(torch.nn.Linear(30, 30), torch.nn.BatchNorm1d(30))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(4, 30)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "seed": 7}
    before = Fingerprints(state)
    random = torch.get_rng_state()

    def saving(state, uri):
        save([model.state_dict(), optimizer.state_dict()], uri)

    def loading(uri):
        for part, stored in zip((model, optimizer), load(uri), strict=True):
            part.load_state_dict(stored)
        return state

    rig.meter().checkpoint(state, saving, loading, interrupt=True)
    assert not before.differences(Fingerprints(state))
    assert torch.equal(random, torch.get_rng_state())
    with pytest.raises(ThroughputError, match=r"'optimizer.state.0.step' is the state's own"):
        rig.meter().checkpoint(
            state, saving, lambda uri: model.load_state_dict(load(uri)[0]) and state
        )


@pytest.mark.slow
def test_counters_go_up_as_in_training(rig):
    rig.checkpoint()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.rand(500))], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    weights = torch.rand(500)
    meter = rig.meter()
    state = {"w": weights, "progress": {"global_step": 10, "steps_per_epoch": 5}}

    def shares_progress(state, uri):
        copied = state | {"w": weights.clone()}
        return Later(lambda: save(copied, uri))

    def numbered(state, uri):
        folder = f"{uri}/{state['progress']['global_step']}"
        save(state["w"], f"{folder}/w"), save(state["progress"], f"{folder}/progress")
        save(folder, f"{uri}/latest")

    def latest(uri):
        return {name: load(f"{load(f'{uri}/latest')}/{name}") for name in state}

    meter.checkpoint(state, numbered, latest, interrupt=True)
    with pytest.raises(ThroughputError, match=r"leaked .* 'progress.global_step' has [^;]*$"):
        meter.checkpoint(state, shares_progress, load)
    with pytest.raises(ThroughputError, match=r"NoSuchKey.* 'progress.global_step' had gone up"):
        meter.checkpoint(
            state, numbered, lambda uri: load(f"{uri}/{state['progress']['global_step']}/w")
        )
    forgetful = lambda state, uri: save(weights, uri), lambda uri: {"w": load(uri), "lr": scheduler}
    with pytest.raises(ThroughputError, match=r"did not bring .* 'lr.last_epoch' is the state's"):
        meter.checkpoint({"w": weights, "lr": scheduler}, *forgetful)
    assert (scheduler.last_epoch, state["progress"]["global_step"]) == (0, 10)


def test_an_error_in_the_saves_thread_fails_it(rig, state):
    def failing(state, uri):
        save(state, uri)
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        return thread

    with pytest.raises(ThroughputError, match="the save failed: ZeroDivisionError"):
        rig.meter().checkpoint(state, failing, load)


@dataclasses.dataclass
class Progress:
    epoch: int
    losses: np.ndarray


def odd_state():
    tied = torch.rand(6, 4)
    return {
        "tied": (tied, tied, tied.T, tied[::2, 1], tied[0, ::2][:1], tied[:1].expand(3, 4)),
        "kinds": [torch.ones(3, dtype=it) for it in (torch.bfloat16, torch.bool, torch.cdouble)],
        "sparse": torch.eye(3).to_sparse(),
        "edges": [torch.tensor(float("nan")), torch.empty(0, 2), float("nan"), None, b"raw"],
        "progress": Progress(3, np.arange(6.0).reshape(2, 3)[:, ::2]),
        "others": [np.array(["a", None]), collections.Counter("aab"), {1, 2}, torch.float32, int],
        "parameter": torch.nn.Parameter(torch.rand(3)),
    }


def test_odd_states_come_back_whole(rig):
    rig.checkpoint()
    assert rig.meter().checkpoint(odd_state(), save, load).request_count == 2


def test_the_tensors_of_a_wrapper_whose_state_is_its_model_are_seen():
    model = torch.nn.Linear(2, 2)
    wrapper = SimpleNamespace(state_dict=lambda: model, load_state_dict=lambda state: None)
    assert [leaf.name for leaf in leaves({"w": wrapper})] == ["w.weight", "w.bias"]


def test_a_counter_that_is_an_object_stays_in_the_state(rig):
    rig.checkpoint()
    step = SimpleNamespace(state_dict=lambda: 5, load_state_dict=lambda state: None)
    state = {"w": torch.rand(500), "step": step}

    def save_plain(state, uri):
        save(state | {"step": step.state_dict()}, uri)

    rig.meter().checkpoint(state, save_plain, load)
    assert state["step"] is step


def test_the_later_step_changes_every_array_and_is_undone():
    state = odd_state()
    before = Fingerprints(state)
    step = LaterStep(state)
    step.take()
    assert before.differences(Fingerprints(state)).keys() == {
        *(f"tied.{n}" for n in range(6)),
        *(f"kinds.{n}" for n in range(3)),
        *("edges.0", "progress.epoch", "progress.losses", "parameter"),
    }
    step.undo()
    assert not before.differences(Fingerprints(state)) and state["parameter"]._version == 0
    state["progress"].epoch = 4
    assert before.differences(Fingerprints(state)) == {
        "progress.epoch": "was 3, and came back as 4"
    }


@pytest.mark.slow
def test_extra_memory_is_a_brief_peak_and_not_the_state(rig):
    state = rig.checkpoint().state("40MB")

    def hungry(state, uri):
        torch.ones(60_000_000)
        save(state, uri)

    meter = rig.meter()
    assert meter.checkpoint(state, save, load, rounds=1).extra_memory < 150e6
    assert 235e6 < meter.checkpoint(state, hungry, load).extra_memory < 270e6


def test_a_failure_names_its_cause_and_its_line(rig):
    state = rig.checkpoint(faults=Faults(slow_down=1.0)).state("8KB")

    def once(state, uri):
        s3 = boto3.client("s3", config=boto3.session.Config(retries={"total_max_attempts": 1}))
        s3.put_object(**split(uri), Body=b"x")

    with pytest.raises(ThroughputError, match=r"save failed: .*SlowDown.*py:\d+.; .* 503 to PUT"):
        rig.meter().checkpoint(state, once, load)


def test_a_save_that_hangs_is_ended(rig, state):
    with pytest.raises(ThroughputError, match=r"(?s)no end of the save for 300 ms.*<lambda>"):
        rig.meter(timeout=0.3).checkpoint(state, lambda *_: time.sleep(60), load)


def test_a_profile_names_the_users_line(rig, state):
    def slow_save(state, uri):
        time.sleep(0.4)
        save(state, uri)

    result = rig.meter(profile=True).checkpoint(state, slow_save, load)
    assert (result.hotspots[0].function, result.hotspots[0].kind) == ("slow_save", "waiting")
    assert "look at slow_save (tests/checkpoints/test_checkpoints.py:" in result.advice


def _each_tensor(state, uri):
    for name, tensor in state.items():
        save(tensor, f"{uri}/{name}")


def _delete_first(state, uri):
    boto3.client("s3").delete_object(**split(uri))
    save(state, uri)


@pytest.mark.slow
def test_an_interruption_must_leave_the_previous_checkpoint(rig, state):
    meter = rig.meter()
    state = dict(list(state.items())[:3])

    def load_each(uri):
        return {name: load(f"{uri}/{name}") for name in state}

    def with_pointer(state, uri):
        _each_tensor(state, folder := f"{uri}/{time.monotonic_ns()}")
        save(folder, f"{uri}/latest")

    meter.checkpoint(state, with_pointer, lambda u: load_each(load(f"{u}/latest")), interrupt=True)
    mixed = "after 1 change, before it could write 'layers.1.weight', destroys .* neither that"
    with pytest.raises(ThroughputError, match=mixed):
        meter.checkpoint(state, _each_tensor, load_each, interrupt=True)
    with pytest.raises(ThroughputError, match=r"destroys .* load failed: NoSuchKey"):
        meter.checkpoint(state, _delete_first, load, interrupt=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"save": save}, "pass both"),
        ({"save": save, "load": load, "method": "dcp"}, "pass both"),
        ({"method": "dpc"}, "dcp"),
        ({"state": {}}, "the state is empty"),
        ({"state": torch.ones(3), "method": "dcp"}, "takes a dict"),
    ],
)
def test_wrong_arguments(rig, state, arguments, message):
    with pytest.raises(ThroughputError, match=message):
        rig.meter().checkpoint(**{"state": state} | arguments)


def test_it_needs_its_fixture_and_a_client_that_can_save(rig):
    with pytest.raises(ThroughputError, match="add the s3_checkpoint fixture"):
        rig.meter().checkpoint({"a": 1})
    rig.checkpoint(client="obstore")
    with pytest.raises(MissingPartError, match="pass save= and load="):
        rig.meter().checkpoint({"a": 1})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulator", "moto", "minio"])
@pytest.mark.parametrize("method", ["torch", "dcp", "async-dcp"])
@pytest.mark.parametrize("client", CLIENTS)
def test_each_client_and_method(rig, request, client, method, backend):
    if method != "torch":
        request.getfixturevalue("dcp")
    if backend == "minio":
        rig.on(request.getfixturevalue("minio"))
    state = rig.checkpoint(client=client, measured=backend != "moto").state("20MB")
    model = torch.nn.Linear(3, 3)
    state |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "step": 3}
    result = rig.meter().checkpoint(state, method=method)
    assert 20e6 < result.bytes_stored < 20.2e6 and result.settings["client"] == client
    assert (result.blocked_seconds < result.save_seconds) == (method == "async-dcp")
    if backend == "minio" and client == "s3torchconnector":
        assert result.requests is None and result.read_amplification is None
    else:
        assert result.requests["PUT"] and result.read_amplification >= 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulator", "minio"])
def test_mountpoint(rig, request, dcp, mount_s3, backend):
    if backend == "minio":
        rig.on(request.getfixturevalue("minio"))
    state = rig.checkpoint(client="mountpoint").state("20MB")
    assert rig.meter().checkpoint(state, rounds=2).bytes_stored > 20e6
    with pytest.raises(MissingPartError, match="cannot rename"):
        rig.meter().checkpoint(state, method="dcp")


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_the_built_in_methods_when_they_are_cut_off(rig, dcp, client):
    state = rig.checkpoint(client=client).state("1MB")
    rig.meter().checkpoint(state, interrupt=True)
    with pytest.raises(ThroughputError, match="destroys the previous checkpoint"):
        rig.meter().checkpoint(state, method="dcp", interrupt=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow_down", "errors", "resets", "truncations"])
@pytest.mark.parametrize("client", CLIENTS)
def test_under_faults_a_save_is_whole_or_names_its_cause(rig, dcp, client, fault):
    for seed in range(5):  # few requests have a body to cut, so one seed may strike none
        faults = Faults(**{fault: 0.2}, seed=seed)
        state = rig.checkpoint(client=client, faults=faults).state("60MB")
        try:
            if rig.meter().checkpoint(state, method="dcp").faults.get(fault):
                return
        except ThroughputError as error:
            assert " failed: " in str(error) and "the store gave" in str(error), error
            return
    pytest.fail(f"no seed brought {fault}")


@pytest.mark.slow
def test_a_real_bucket_is_priced_capped_and_left_as_it_was(minio, rig):
    from contextlib import ExitStack

    minio.put({"s3throughput/checkpoints/mine": b"kept"})
    said = []
    rig.on(minio, max_transfer=250_000).resources.progress.say = said.append
    with ExitStack() as rig._stack:
        place = rig.checkpoint()
        with pytest.raises(ThroughputError, match="above the cap of 250 KB"):
            place.state("1MB")
        result = rig.meter().checkpoint(place.state("100KB"), save, load, interrupt=True)
        assert len(said) == 1 and "each round saves 100 KB" in said[0] and "$" in said[0]
        assert result.requests == {"PUT": 1, "GET": 1} and "no save was cut off" in str(result)
        with pytest.raises(ThroughputError, match="together above the cap"):
            rig.meter().checkpoint(place.state("100KB"), save, load, rounds=2)
        minio.s3.create_multipart_upload(Bucket=place.bucket, Key=place.prefix + "unfinished")
    assert minio.stored() == ["s3throughput/checkpoints/mine"]
    assert "Uploads" not in minio.s3.list_multipart_uploads(Bucket=minio.bucket)


def test_a_source_is_no_place_for_checkpoints(minio, rig):
    minio.put({"data/a.bin": b"x"})
    rig.configure(endpoint_url=minio.url).dataset(source=f"s3://{minio.bucket}/data/")
    with pytest.raises(ThroughputError, match="needs --s3-bucket"):
        rig.checkpoint()


def test_clean_deletes_only_what_has_our_mark(minio, capsys):
    from pytest_s3throughput.cli import main

    from ..results.test_stored_formats import FIXTURES

    mark = (FIXTURES / "scratch-mark-v1.json").read_bytes()
    home = "s3throughput/checkpoints/"
    newer = json.dumps(json.loads(mark) | {"version": 99}).encode()
    kept = {
        f"{home}{'b' * 16}.json": b"[]",
        f"{home}{'b' * 16}/x": b"",
        f"{home}{'c' * 16}.json": newer,
    }
    minio.put(kept | {f"{home}{'a' * 16}.json": mark, f"{home}{'a' * 16}/x": b"12345"})
    minio.s3.create_multipart_upload(Bucket=minio.bucket, Key=f"{home}{'a' * 16}/y")
    command = ["clean", f"--s3-bucket={minio.bucket}", f"--s3-endpoint-url={minio.url}"]
    main(command)
    assert "1 object, 5 B, 1 abandoned multipart upload" in capsys.readouterr().out
    assert len(minio.stored()) == 5 and main([*command, "--delete"]) == 1
    assert "upgrade" in capsys.readouterr().out and sorted(minio.stored()) == sorted(kept)
    assert "Uploads" not in minio.s3.list_multipart_uploads(Bucket=minio.bucket)
