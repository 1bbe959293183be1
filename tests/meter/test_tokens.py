"""Tokens: counting them, the emulated accelerator, the gate, and files of token IDs."""

import contextlib
import re
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from pytest_s3throughput import Meter, load_results
from pytest_s3throughput.results.errors import AuditError, DataError, SettingError
from pytest_s3throughput.trainers.base import EmulatedTokenTrainer

from ..gate.test_gate_rules import a_round, judged, result_of, verdict
from ..support.files import Files, npy
from ..support.rig import Clock, write_files

IDS = torch.ones(4, 10, dtype=torch.long)
MASK = torch.tensor([[1] * n + [0] * (10 - n) for n in (10, 8, 6, 6)])


def paced(clock, batches, cost=0.1):
    for batch in batches:
        clock.sleep(cost)
        yield batch


@pytest.mark.parametrize(
    ("batch", "tokens", "each", "padding"),
    [
        ({"input_ids": IDS}, "input_ids", 40, None),
        ({"input_ids": IDS, "attention_mask": MASK}, "input_ids", 30, 0.25),
        ({"ids": IDS.numpy(), "attention_mask": MASK.numpy() > 0}, "ids", 30, 0.25),
        ({"ids": IDS.tolist(), "attention_mask": MASK.tolist()}, "ids", 30, 0.25),
        (
            {"ids": IDS, "attention_mask": MASK[:, None, None] * torch.ones(10, 10).tril()},
            "ids",
            30,
            0.25,
        ),
        ({"ids": IDS, "attention_mask": (1 - MASK) * -1e9}, "ids", 30, 0.25),
        (MASK, lambda batch: batch.sum(1), 30, None),
        (MASK, lambda batch: [1, 2, 3, 4], 10, None),
        ({"ids": [[1], [1, 2], [1, 2, 3], []]}, "ids", 6, None),
        ([{"ids": [1] * n} for n in (1, 2, 3, 4)], "ids", 10, None),
        (pa.table({"ids": [[1], [1, 2], [3], [4]]}), "ids", 5, None),
        ((IDS, IDS), 0, 40, None),
        (IDS, lambda batch: batch, 40, None),
        (MASK, lambda batch: batch.sum(), 30, None),
        (MASK, lambda batch: 7, 7, None),
    ],
)
def test_tokens_and_padding_are_counted(rig, batch, tokens, each, padding):
    clock = Clock()
    result = rig.meter(clock=clock).run(paced(clock, [batch] * 300), tokens=tokens, count=4)
    assert (result.tokens, result.padding) == (300 * each, padding)
    assert result.tokens_per_second == pytest.approx(each / 0.1)


def test_long_samples_in_the_window_do_not_raise_the_rate(rig):
    clock = Clock()
    short = {"input_ids": IDS[:, :1]}
    batches = [short, *[{"input_ids": IDS}] * 8, short]
    result = rig.meter(clock=clock).run(paced(clock, batches), tokens="input_ids")
    assert result.tokens_per_second <= 1.001 * result.tokens / result.seconds


@pytest.mark.parametrize(
    ("tokens", "message"), [("ids", "no 'ids' .* which has text"), ("text", "IDs .* not str")]
)
def test_a_field_without_tokens_is_named(tokens, message):
    with pytest.raises(SettingError, match=message):
        Meter().run([{"text": ["a", "b"]}] * 3, tokens=tokens)


def test_the_emulated_accelerator_computes_on_padding_too(rig):
    clock = Clock()
    trainer = EmulatedTokenTrainer(400, clock=clock, sleep=clock.sleep)
    batches = paced(clock, [{"input_ids": IDS, "attention_mask": MASK}] * 50)
    result = rig.meter(clock=clock).run(batches, trainer)
    assert (result.tokens_per_second, result.gpu_utilization) == pytest.approx((150, 0.5))


def rounds(samples, tokens, work):
    known = {"samples": samples, "tokens": tokens}
    works = (work, 1.01 * work, 0.99 * work)
    return result_of([a_round(each, tokens_per_second=tokens / each, **known) for each in works])


@pytest.mark.parametrize(
    ("samples", "tokens", "work", "expected"),
    [(50, 9000, 1, "unchanged"), (50, 9000, 1.5, "regressed"), (200, 9000, 1.5, "regressed")],
)
def test_the_gate_judges_tokens_however_they_are_packed(samples, tokens, work, expected):
    assert verdict(rounds(100, 9000, 1), rounds(samples, tokens, work)) == expected


def sequences(dataset, **options):
    return sorted(
        row for batch in dataset.loader(4, **options) for row in batch["input_ids"].tolist()
    )


def test_synthetic_tokens_are_seeded(rig):
    def made(**asked):
        asked = {"kind": "tokens", "sequence_length": 64, "sample_size": 128} | asked
        return rig.dataset(samples=24, format="tokens", shard_size=1024, **asked)

    first = sequences(made())
    assert np.shape(first) == (24, 64) and len({tuple(row) for row in first}) == 24
    assert first == sequences(made(access="random")) != sequences(made(seed=1))


TOKENS = np.arange(1000, 1100)
ROWS = TOKENS[:96].reshape(-1, 16).tolist()
LLM_C = struct.pack("<3I", 20240520, 1, 100).ljust(1024, b"\0")


@pytest.mark.parametrize(
    ("name", "data", "asked"),
    [
        ("a.bin", TOKENS.astype("u2").tobytes(), {}),
        ("a.bin", TOKENS.astype("u4").tobytes(), {}),
        ("a.bin", TOKENS.astype("i8").tobytes(), {}),
        ("a.bin", TOKENS.astype("i2").tobytes(), {"dtype": "int16"}),
        ("a.bin", LLM_C + TOKENS.astype("u2").tobytes(), {}),
        ("a.npy", npy(TOKENS.astype(">i4")), {}),
        ("a.npy", npy(np.array(ROWS)), {"sequence_length": None}),
    ],
    ids=range(7),
)
def test_a_users_token_files(rig, tmp_path, name, data, asked):
    asked = {"kind": "tokens", "sequence_length": 16} | asked
    dataset = rig.dataset(source=write_files(tmp_path / "in", {name: data}), **asked)
    assert sequences(dataset) == ROWS
    result = rig.meter().run(dataset.loader(4))
    assert (result.samples, result.tokens) == (6, 96)
    assert any("tokens left out" in text for text in result.warnings) == bool(
        asked["sequence_length"]
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [(npy(TOKENS)[:-8], "truncated"), (npy(TOKENS / 2), "float64"), (b"\1\2\3", "dtype=")],
    ids=range(3),
)
def test_a_bad_token_file_is_named(rig, tmp_path, data, message):
    source = write_files(tmp_path / "in", {"a.bin": data})
    with pytest.raises(DataError, match=f"a.bin.*{message}"):
        len(rig.dataset(source=source, kind="tokens"))


@pytest.mark.parametrize(("step", "error"), [(50, None), (100, "lost"), (25, "duplicated")])
def test_a_loader_that_cuts_otherwise_is_audited_by_its_tokens(rig, tmp_path, step, error):
    files = {f"{n}.bin": np.arange(100, 2100, dtype="u2").tobytes() for n in range(2)}
    dataset = rig.dataset(
        source=write_files(tmp_path / "in", files), kind="tokens", sequence_length=64
    )

    def cut(data):
        tokens = np.frombuffer(data, "u2").astype(int)
        return [tokens[start : start + 50] for start in range(0, 1951, step)]

    def measure():
        return rig.meter().run(DataLoader(Files(dataset, cut), 8), tokens=lambda batch: batch)

    if error:
        with pytest.raises(AuditError, match=f"tokens were {error}"):
            measure()
    else:
        assert measure().tokens == 4000


@pytest.mark.parametrize(
    ("length", "files", "workers", "error"),
    [(32, [0], 0, "lost"), (128, [0, 1, 0, 1], 0, "duplicated"), (32, [0, 1], 2, None)],
)
def test_a_count_that_matches_by_chance_decides_nothing(
    rig, tmp_path, length, files, workers, error
):
    source = {f"{n}.bin": np.arange(100, 1124, dtype="u2").tobytes() for n in range(2)}
    source = write_files(tmp_path / "in", source)
    dataset = rig.dataset(source=source, kind="tokens", sequence_length=64)
    keys = [dataset.keys[number] for number in files]
    rows = Files(dataset, lambda it: np.frombuffer(it, "u2").astype(int).reshape(-1, length), keys)
    with pytest.raises(AuditError, match=error) if error else contextlib.nullcontext():
        start = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        result = rig.meter().run(DataLoader(rows, 8, **start), tokens=lambda it: it)
        assert result.tokens == 2048


def test_fewer_tokens_in_the_same_time_slow_the_whole_epoch_too():
    message = judged(rounds(100, 9000, 1), rounds(100, 4500, 1)).comparison.message
    assert re.search(r"-4\d\.\d% \([^)]*\)[^;]*whole epoch in tokens", message)


@pytest.mark.slow
def test_markers_thresholds_and_reports(run, pytester):
    outcome = run(
        """
        pytestmark = [
            pytest.mark.s3_dataset(kind="tokens", sequence_length=128, samples=64),
            pytest.mark.gpu_trainer(tokens_per_second=40_000),
        ]

        @pytest.mark.throughput(min_tokens_per_second=50_000, profile=False)
        def test_ours(s3_dataset, gpu_trainer, throughput_meter):
            assert set(next(iter(s3_dataset.loader()))) == {"input_ids", "key"}
            throughput_meter.run(s3_dataset.loader(8), gpu_trainer)

        @pytest.mark.throughput(min_tokens_per_second=1, profile=False)
        def test_without_tokens(throughput_meter):
            throughput_meter.run([[0] * 8] * 20)
        """,
        "--s3-latency=none",
        *(f"--throughput-{kind}=r.{kind}" for kind in ("json", "html", "markdown")),
        "--junitxml=r.xml",
    )
    outcome.assert_outcomes(failed=2)
    outcome.stdout.fnmatch_lines(["*tokens_per_second is*required at least 50,000*"])
    outcome.stdout.fnmatch_lines(["*tokens_per_second was not measured*"])
    ours = load_results(pytester.path / "r.json")[0]
    assert ours.tokens == 64 * 128 and ours.accelerator == "emulated 40,000 tokens/s"
    assert all(
        "tokens/s" in (pytester.path / f"r.{kind}").read_text() for kind in ("html", "markdown")
    )
    assert 'name="tokens_per_second"' in (pytester.path / "r.xml").read_text()
