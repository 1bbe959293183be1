"""Batches as people make them, through a DataLoader and through a generator that hides it."""

import collections
import dataclasses
import itertools
import re
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from pytest_s3throughput import Meter
from pytest_s3throughput.meter import counting
from pytest_s3throughput.meter.counting import BatchCounter
from pytest_s3throughput.meter.loaders import facts_of
from pytest_s3throughput.results.errors import SettingError

Pair = collections.namedtuple("Pair", "inputs labels")


@dataclasses.dataclass(slots=True)
class Batch:
    step: int
    inputs: object
    labels: object


def images(ids, side=8):
    return torch.zeros(len(ids), 3, side, side)


def tokens(ids, width=16):
    return torch.ones(len(ids), width, dtype=torch.long)


def sequences(ids):
    return [torch.ones(17 + n * 7 % 11, dtype=torch.long) for n in ids]


def lengths(ids):
    return torch.tensor([len(sequence) for sequence in sequences(ids)])


def flattened(ids):
    positions = torch.cat([torch.arange(length) for length in lengths(ids)])[None]
    return {"input_ids": positions + 5, "labels": positions + 6, "position_ids": positions}


def graph(ids):
    owner = torch.repeat_interleave(lengths(ids))
    nodes = torch.zeros(len(owner), 4)
    edges = torch.zeros(2, 300)
    return types.SimpleNamespace(x=nodes, edge_index=edges, batch=owner)


def detection(ids):
    rows = [(torch.zeros(3, 8, 8 + n % 3), {"boxes": torch.zeros(n % 4, 4)}) for n in ids]
    return tuple(zip(*rows, strict=True))


PLAIN = {
    "tensor": images,
    "ids": list,
    "segmentation": lambda ids: (images(ids), torch.zeros(len(ids), 8, 8, dtype=torch.long)),
    "two-languages": lambda ids: (tokens(ids, 20).T, tokens(ids, 23).T),
    "bytes": lambda ids: [b"x"] * len(ids),
    "records": lambda ids: [{"image": np.zeros((5, 5)), "label": n} for n in ids],
    "captioned": lambda ids: [{"image": np.zeros((9, 9, 3)), "alt": "a cat"} for _ in ids],
    "texts": lambda ids: ["a cat sat"] * len(ids),
    "paths": lambda ids: [f"cats/{n}.jpg" for n in ids],
    "features": lambda ids: (torch.zeros(len(ids), 80), torch.tensor(ids)),
    "classified-tokens": lambda ids: (tokens(ids, 40), torch.tensor(ids)),
    "rows": lambda ids: [(np.zeros(3), n) for n in ids],
    "images": lambda ids: list(images(ids)),
    "ragged": sequences,
    "grey-and-colour": lambda ids: [np.zeros((9 + n, 9, 3)[: 3 - n % 2]) for n in ids],
    "tuple-of-rows": lambda ids: tuple((np.zeros(5), n) for n in ids),
    "tuple": lambda ids: (images(ids), torch.tensor(ids)),
    "list": lambda ids: [images(ids), tuple(map(str, ids))],
    "like-columns": lambda ids: (torch.zeros(len(ids), 32), torch.zeros(len(ids), 32)),
    "detection": detection,
    "detection-list": lambda ids: list(detection(ids)),
    "boxes": lambda ids: {"image": images(ids), "boxes": torch.zeros(37, 4)},
    "token-lists": lambda ids: default_collate([{"ids": list(range(40)), "label": n} for n in ids]),
    "multi-crop": lambda ids: ([images(ids)] * 2 + [images(ids, 6)] * 6, torch.tensor(ids)),
    "views-first": lambda ids: (torch.stack([images(ids)] * 2), torch.tensor(ids)),
    "time-major": lambda ids: (pad_sequence(sequences(ids)), torch.tensor(ids)),
    "packed": lambda ids: pack_sequence(sequences(ids), enforce_sorted=False),
    "joined": lambda ids: [torch.cat(sequences(ids)), lengths(ids)],
    "bounds": lambda ids: {
        "tokens": torch.cat(sequences(ids)),
        "cu_seqlens": torch.cat([torch.zeros(1), lengths(ids).cumsum(0)]),
    },
    "flattened": flattened,
    "graph": graph,
    "graphs": lambda ids: types.SimpleNamespace(num_graphs=len(ids), x=torch.zeros(99, 4)),
    "columns": lambda ids: (list(map(str, ids)), [b"payload"] * len(ids)),
    "dataclass": lambda ids: Batch(7, images(ids), ids),
    "namedtuple": lambda ids: Pair(images(ids), ids),
    "encoding": lambda ids: collections.UserDict(input_ids=[[0] * 40 for _ in ids]),
    "metadata": lambda ids: {"step": 7, "mean": np.zeros(3), "in": images(ids), "label": ids},
    "causal-mask": lambda ids: (tokens(ids), tokens(ids), torch.zeros(16, 16)),
    "positions": lambda ids: {"input_ids": tokens(ids), "position_ids": torch.arange(16)},
    "feature-names": lambda ids: {"x": torch.zeros(len(ids), 4), "columns": list("abcd")},
    "class-weights": lambda ids: {"x": torch.zeros(len(ids), 8), "class_weights": torch.ones(8)},
    "token-arrays": lambda ids: [np.arange(16) for _ in ids],
    "clips": lambda ids: [np.zeros((5, 9, 9, 3)) for _ in ids],
    "mono": lambda ids: [torch.zeros(1, 50 + n) for n in ids],
    "bags": lambda ids: (torch.tensor(ids), torch.cat(sequences(ids)), lengths(ids).cumsum(0)),
    "arrow": lambda ids: pa.RecordBatch.from_pydict({"a": ids, "b": ids, "c": ids}),
    "arrow-column": pa.array,
    "pandas": lambda ids: pd.DataFrame({"a": ids, "b": ids}),
}
AMBIGUOUS = {
    "inputs-and-labels": lambda ids: [torch.zeros(len(ids), 32), torch.zeros(len(ids), 32)],
    "views": lambda ids: [images(ids)] * 4,
    "bare-time-major": lambda ids: pad_sequence(sequences(ids)),
    "bare-token-lists": lambda ids: default_collate([{"ids": list(range(40))} for _ in ids]),
    "python-floats": lambda ids: default_collate([(0.5,) * 5 for _ in ids]),
    "passages": lambda ids: {"query": tokens(ids), "passages": tokens(ids * 4, 30)},
    "vectors": lambda ids: [np.zeros((20, 20))] * len(ids),
}
UNCONFIRMED = {
    *("tensor", "images", "ragged", "grey-and-colour", "like-columns", "boxes", "encoding"),
    *("causal-mask", "positions", "feature-names", "class-weights", "token-arrays", "clips"),
    *("mono", "two-languages", "bags"),
}
"""Those of PLAIN that hold no fact, so that only a loader can confirm their count."""
DOCUMENTED = {
    "arrays in tuples": [
        *("tuple", "list", "dataclass", "namedtuple", "like-columns", "time-major", "metadata"),
        *("two-languages", "causal-mask", "positions", "class-weights", "feature-names"),
    ],
    "a list of samples": ["bytes", "records", "rows", "images", "ragged", "detection", "clips"],
    "several views": ["multi-crop", "views-first", "token-lists"],
    "a `PackedSequence`": ["packed", "bounds", "joined", "flattened"],
    "graphs": ["graph", "graphs"],
    "an Arrow or pandas table": ["arrow", "arrow-column", "pandas"],
    "from a collate function that filters": ["tuple", "detection", "bytes", "time-major", "tensor"],
}
"""For each row of the table in the docs, its first words and its batches."""


def tally_of(loader):
    counter = BatchCounter(facts_of(loader))
    return counter.tally(sum(map(counter.count, loader)))


def confirmed(loader):
    """Return the samples of an epoch, or None if no fact confirms them."""
    tally = tally_of(loader)
    return None if tally.doubt else tally.samples


def hidden(loader):
    return iter(list(loader))


def on_device(loader):
    yield from loader


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(range(self.samples))


class Buckets:
    """A batch sampler that states neither a size nor a length."""

    def __iter__(self):
        return (list(range(size)) for size in (4, 8, 1, 3, 16, 2))


def test_each_row_of_the_documented_table_has_its_batches_here():
    page = (Path(__file__).parents[2] / "docs/own-pipeline.md").read_text()
    table = re.search(r"\| Batch \| Its count \|\n.*\n((\|.*\n)+)", page)[1]
    for row, words in zip(table.splitlines(), DOCUMENTED, strict=True):
        assert row.startswith(f"| {words}")
        assert set(DOCUMENTED[words]) <= set(PLAIN)


@pytest.mark.parametrize("name", PLAIN | AMBIGUOUS)
def test_a_dataloaders_indices_confirm_any_batch(name):
    collate = (PLAIN | AMBIGUOUS)[name]
    for size in (2, 3, 4, 8, 16):
        for samples in (4 * size, 4 * size + 1):
            assert confirmed(DataLoader(range(samples), size, collate_fn=collate)) == samples, size
    assert tally_of(DataLoader(range(4), 1, collate_fn=collate)).samples == 4
    assert confirmed(DataLoader(range(16), batch_sampler=Buckets(), collate_fn=collate)) == 34


@pytest.mark.parametrize("name", PLAIN | AMBIGUOUS)
def test_a_stream_may_end_in_a_short_batch(name):
    for size in (2, 3, 4, 8, 16):
        loader = DataLoader(Stream(5 * size - 1), size, collate_fn=(PLAIN | AMBIGUOUS)[name])
        assert tally_of(loader).samples == 5 * size - 1, size
    assert confirmed(DataLoader(Stream(33), 7, collate_fn=(PLAIN | AMBIGUOUS)[name])) == 33


@pytest.mark.parametrize("name", PLAIN)
def test_ordinary_batches_need_no_loader(name):
    for samples in (64, 65, 67):
        tally = tally_of(hidden(DataLoader(range(samples), 8, collate_fn=PLAIN[name])))
        assert tally.samples == samples
        assert bool(tally.doubt) == (name in UNCONFIRMED)


@pytest.mark.parametrize("name", DOCUMENTED["from a collate function that filters"])
def test_samples_that_a_collate_function_filters_out_do_not_count(name):
    def collate(ids):
        kept = [n for n in ids if (n % 5 or n > 50) and not 16 <= n < 24]
        return PLAIN[name](kept) if kept else None

    assert confirmed(DataLoader(range(64), 8, collate_fn=collate)) == 46


@given(st.sampled_from(list(PLAIN | AMBIGUOUS)), st.integers(1, 20), st.integers(0, 19))
def test_no_batch_is_miscounted_in_silence(name, size, rest):
    samples = 5 * size + rest
    loader = DataLoader(range(samples), size, collate_fn=(PLAIN | AMBIGUOUS)[name])
    for way in (hidden, on_device):
        assert confirmed(way(loader)) in (samples, None)


def labelled(ids):
    return images(ids), torch.tensor(ids)


def halves(ids):
    return ids[: len(ids) // 2], ids[len(ids) // 2 :]


def across_devices(ids):
    return tuple(part.reshape(2, -1, *part.shape[1:]) for part in labelled(ids))


MISLEADING = {
    "time-major": lambda ids: torch.zeros(200, len(ids), 16),
    "time-major-pair": lambda ids: (torch.zeros(200, len(ids), 16), tokens(ids, 200).T),
    "short-time-major": lambda ids: torch.zeros(5, len(ids), 16),
    "joined-crops": lambda ids: images(ids * 10),
    "joined-crops-with-labels": lambda ids: (images(ids * 10), torch.tensor(ids)),
    "micro-batches": lambda ids: [labelled(half) for half in halves(ids)],
    "tuple-of-micro-batches": lambda ids: tuple(labelled(half) for half in halves(ids)),
    "bare-micro-batches": lambda ids: [images(half) for half in halves(ids)],
    "micro-batches-with-a-source": lambda ids: [
        {"x": images(half), "label": half, "source": "web"} for half in halves(ids)
    ],
    "unlabelled-micro-batches": lambda ids: [
        {"x": images(half), "text": "a prompt"} for half in halves(ids)
    ],
    "micro-batches-of-prompts": lambda ids: [
        {"prompts": ["a prompt"] * len(half), "source": "web"} for half in halves(ids)
    ],
    "device-axis": across_devices,
    "video-frames": lambda ids: {"frames": images(ids * 16), "text": list(map(str, ids))},
    "points": lambda ids: {"xyz": torch.zeros(50 * len(ids), 3), "owner": torch.tensor(ids * 50)},
    "passages": lambda ids: {"passages": tokens(ids * 4), "query": tokens(ids)},
    "rollout": lambda ids: {"obs": torch.zeros(128, len(ids), 4), "reward": tokens(ids, 128).T},
    "chosen-and-rejected": lambda ids: {"input_ids": tokens(ids * 2), "margin": torch.tensor(ids)},
    "tiles": lambda ids: {"pixel_values": images(ids * 5), "input_ids": tokens(ids)},
    "graph-nodes": lambda ids: types.SimpleNamespace(
        num_graphs=len(ids), x=torch.zeros(99, 4), y=torch.zeros(99)
    ),
}


@pytest.mark.parametrize("way", [iter, hidden, on_device, lambda loader: loader])
@pytest.mark.parametrize("name", MISLEADING)
def test_a_misleading_batch_is_counted_right_or_unconfirmed(name, way):
    for size in (4, 8, 32):
        loader = DataLoader(range(5 * size), size, collate_fn=MISLEADING[name])
        assert confirmed(way(loader)) in (5 * size, None), size


@pytest.mark.parametrize("name", ["time-major", "joined-crops", "joined-crops-with-labels"])
def test_the_indices_give_the_count_of_a_misleading_batch(name):
    tally = tally_of(DataLoader(range(30), 8, collate_fn=MISLEADING[name]))
    assert tally.samples == 30


def test_a_wrapper_may_regroup_the_batches_of_its_loader():
    def grouped(loader, join):
        batches = iter(loader)
        while group := list(itertools.islice(batches, 2)):
            yield join(group)

    loader = DataLoader(torch.zeros(64, 5), 8)
    assert confirmed(on_device(loader)) == 64
    for join in (list, torch.stack, torch.cat):
        assert confirmed(grouped(loader, join)) is None


@pytest.mark.parametrize(
    "batch",
    [
        labelled(list(range(8))),
        images(range(8)),
        {"x": images(range(8)), "y": torch.arange(8), "path": "0.tar"},
        [b"payload"] * 8,
        torch.arange(8),
    ],
)
def test_a_batch_size_of_one_may_wrap_whole_batches(batch):
    loader = DataLoader([batch] * 5, batch_size=1)
    assert confirmed(loader) is None
    assert confirmed(on_device(loader)) is None


def test_a_batch_size_of_one_is_confirmed_by_a_label():
    assert confirmed(DataLoader([(torch.zeros(3, 8, 8), 1)] * 5)) == 5
    assert confirmed(DataLoader([b"payload"] * 5)) == 5
    assert confirmed(DataLoader([{"input_ids": torch.arange(16)}] * 5)) == 5
    assert confirmed(DataLoader([labelled(range(8))] * 5, collate_fn=lambda items: items[0])) == 40


@pytest.mark.parametrize(
    "sample",
    [
        (torch.zeros(224, 224, 3), "a cat"),
        (torch.zeros(3, 8, 8), 1),
        {"image": np.zeros((9, 9, 3), "uint8"), "key": "a"},
    ],
)
def test_an_image_beside_a_caption_is_taken_for_one_sample(sample):
    tally = tally_of([sample] * 10)
    assert (tally.samples, tally.doubt) == (10, ("each batch, as one sample", "count=1"))


def test_three_captions_do_not_confirm_an_images_channels():
    assert tally_of([(torch.zeros(3, 8, 8), ["a cat", "a pet", "fur"])] * 10).doubt


@pytest.mark.parametrize(
    "sample",
    [
        torch.zeros(16_000),
        [101, 7, 9, 7, 102],
        list(np.array([101, 7, 9, 7, 102])),
        [0.5, 0.25, 0.125],
        ["The", "cat", "sat", "."],
        {"words": ["The", "cat", "sat", "."], "labels": [0, 1, 0, 0]},
        {"tokens": torch.zeros(50), "label": 1},
        {"input_ids": torch.arange(50), "labels": torch.arange(50)},
        (torch.zeros(3, 16, 16), torch.zeros(3, 32, 32)),
        (torch.zeros(96, 7), torch.zeros(24, 7)),
        {"image": torch.zeros(3, 32, 32), "boxes": torch.zeros(7, 4), "labels": torch.arange(7)},
        (images([0]), torch.zeros(7, 6)),
        {"boxes": torch.zeros(7, 4), "img": images([0])},
        {"input_ids": tokens([0]), "pixel_values": images(range(5))},
        (torch.tensor([0]), torch.arange(40), torch.tensor([0])),
    ],
)
def test_the_parts_of_a_lone_sample_are_never_confirmed_as_its_count(sample):
    assert confirmed([sample] * 5) in (5, None)
    assert confirmed(DataLoader([sample] * 5, batch_size=None)) in (5, None)


def test_a_fact_that_held_by_chance_is_given_up():
    assert confirmed([[5, 6, 7], [5, 6, 5, 8]]) is None
    spoken = [(torch.zeros(80, 300), torch.ones(words, dtype=torch.long)) for words in (80, 31)]
    assert confirmed(spoken) is None


def test_what_was_counted_is_named_with_the_count_to_paste():
    def doubt(batches):
        tally = tally_of(batches)
        count = eval(tally.doubt.suggestion.removeprefix("count="))
        assert sum(map(count, batches)) == tally.samples
        return tally.doubt.counted

    assert doubt([torch.zeros(200, 4, 16)] * 3) == "axis 0 of float32[200, 4, 16]"
    padded = [{"ids": np.zeros((8, width), "int32")} for width in (20, 31, 25)]
    assert doubt(padded) == "axis 0 of int32[8, *] in batch['ids']"
    assert doubt([MISLEADING["micro-batches"](list(range(8)))]) == "axis 0 of list[2, 4, 3, 8, 8]"
    crops = DataLoader(range(30), 8, collate_fn=MISLEADING["joined-crops"])
    assert doubt(crops) == "the loader's batch size"


def test_batches_that_the_dataset_or_a_sampler_makes():
    class Batches(list):
        batch_size = 8

    views = AMBIGUOUS["views"]
    loaders = [
        DataLoader([(list("abcdefgh"), [b"payload"] * 8)] * 8, batch_size=None),
        DataLoader(torch.zeros(30, 5), None, sampler=BatchSampler(range(30), 8, False)),
        DataLoader(range(9), batch_sampler=[[0, 1], [2, 3, 4, 5], [6, 7, 8]], collate_fn=views),
        DataLoader(Batches([tokens(range(8))] * 5), batch_size=None),
    ]
    assert [confirmed(loader) for loader in loaders] == [64, 30, 9, 40]


def test_the_indices_of_a_batch_sampler_are_seen_with_persistent_workers():
    loader = DataLoader(
        range(16),
        batch_sampler=Buckets(),
        collate_fn=AMBIGUOUS["bare-time-major"],
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    next(iter(loader))
    result = Meter().run(loader, epochs=2)
    assert (result.samples, result.unconfirmed_count) == (68, None)


def test_channels_are_not_taken_for_the_batch_size():
    filtered = DataLoader(range(30), 3, collate_fn=lambda ids: images(ids[1:]))
    assert tally_of(filtered).samples == 20


def test_rows_that_the_dataset_has_packed_are_the_samples():
    rows = {"input_ids": tokens(range(4)), "cu_seqlens": torch.arange(0, 65, 4)}
    assert confirmed([rows] * 5) == 20
    loader = DataLoader(range(5), collate_fn=lambda _: flattened(range(4)))
    assert confirmed(loader) == confirmed(on_device(loader)) == 5


def test_a_batch_that_has_only_a_length_is_never_iterated():
    class Opaque:
        def __len__(self):
            return 8

        def __iter__(self):
            raise AssertionError("this would use the batch up")

    assert confirmed([Opaque()] * 3) == 24
    assert tally_of([{"rows": Opaque()}] * 3).samples == 24


def test_the_structure_may_change():
    batches = [PLAIN[name](list(range(6))) for name in ("tuple", "detection", "metadata", "tuple")]
    assert confirmed(batches) == 24


def test_the_structure_is_worked_out_once(monkeypatch):
    taken_apart = []
    parts = counting.Parts
    monkeypatch.setattr(counting, "Parts", lambda *given: taken_apart.append(1) or parts(*given))
    assert confirmed(hidden(DataLoader(range(999), 8, collate_fn=PLAIN["tuple"]))) == 999
    assert len(taken_apart) == 1


def test_no_sampler_is_iterated_and_no_random_number_drawn():
    state = torch.get_rng_state()
    sizes = facts_of(DataLoader(range(20), 8, shuffle=True)).sizes()
    assert list(itertools.islice(sizes, 3)) == [8, 8, 4]
    assert torch.equal(state, torch.get_rng_state())


def test_the_loaders_of_torchdata_and_accelerate():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    collate = AMBIGUOUS["bare-time-major"]
    plain = DataLoader(range(30), 8, collate_fn=collate)
    ranks = {"num_processes": 2, "process_index": 1}
    loaders = [
        stateful(range(30), 8, collate_fn=collate),
        prepare(plain, num_processes=1, process_index=0),
        prepare(plain, **ranks),
        prepare(plain, split_batches=True, **ranks),
    ]
    assert [Meter().run(loader).samples for loader in loaders] == [30, 30, 16, 16]
    assert Meter().run(loaders[2], expect=30).samples == 16


def test_an_uncountable_batch_names_the_fix():
    with pytest.raises(SettingError, match="pass count="):
        BatchCounter().count(object())
