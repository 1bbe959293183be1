"""Batches as people make them, through a DataLoader and through a generator that hides it."""

import collections
import dataclasses
import types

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
from pytest_s3throughput.meter import counting as counter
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
    nodes, edges = torch.zeros(len(owner), 4), torch.zeros(2, 300)
    return types.SimpleNamespace(x=nodes, edge_index=edges, batch=owner)


def detection(ids):
    rows = [(torch.zeros(3, 8, 8 + n % 3), {"boxes": torch.zeros(n % 4, 4)}) for n in ids]
    return tuple(zip(*rows, strict=True))


PLAIN = {
    "tensor": images,
    "bytes": lambda ids: [b"x"] * len(ids),
    "records": lambda ids: [{"image": np.zeros((5, 5)), "label": n} for n in ids],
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


def tally_of(loader):
    count = BatchCounter(facts_of(loader))
    return count.tally(sum(map(count, loader)))


def hidden(loader):
    return iter(list(loader))


def on_device(loader):
    yield from loader


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(range(self.samples))


@pytest.mark.parametrize("name", PLAIN | AMBIGUOUS)
def test_a_dataloaders_batches_are_counted_at_any_size(name):
    for size in (1, 2, 3, 4, 8, 16):
        for samples in (range(4 * size), range(4 * size + 1), Stream(5 * size - 1)):
            tally = tally_of(DataLoader(samples, size, collate_fn=(PLAIN | AMBIGUOUS)[name]))
            assert (tally.samples, tally.rivals) == (len(list(samples)), {}), size


@pytest.mark.parametrize("name", PLAIN)
def test_ordinary_batches_need_no_loader(name):
    for samples in (64, 65, 67):
        tally = tally_of(hidden(DataLoader(range(samples), 8, collate_fn=PLAIN[name])))
        assert (tally.samples, tally.rivals) == (samples, {})


@given(st.sampled_from(list(PLAIN | AMBIGUOUS)), st.integers(2, 20), st.integers(0, 19))
def test_no_batch_is_miscounted_in_silence(name, size, rest):
    samples = 12 * size + rest
    loader = DataLoader(range(samples), size, collate_fn=(PLAIN | AMBIGUOUS)[name])
    tally = tally_of(hidden(loader))
    if name != "bare-time-major" or size < 4:  # or else every batch is padded to one length
        assert samples in (tally.samples, *tally.rivals.values())


def test_a_short_last_batch_shows_which_axis_is_the_batchs():
    batches = [AMBIGUOUS["bare-token-lists"](range(size)) for size in (8, 8, 8, 5)]
    assert (
        tally_of(batches[:3]).describe() == "120 (len(batch['ids'])) or 24 (len(batch['ids'][0]))"
    )
    assert (tally_of(batches).samples, tally_of(batches).rivals) == (29, {})


def test_a_wrapper_lends_the_batch_size_of_its_loader():
    loader = DataLoader([(torch.zeros(32), torch.zeros(32))] * 64, 8)
    assert tally_of(hidden(loader)).rivals == {"len(batch)": 16}
    assert (tally_of(on_device(loader)).samples, tally_of(on_device(loader)).rivals) == (64, {})


def test_batches_that_the_dataset_or_a_sampler_makes():
    columns = DataLoader([(list("abcdefgh"), [b"payload"] * 8)] * 8, batch_size=None)
    whole = DataLoader(torch.zeros(30, 5), None, sampler=BatchSampler(range(30), 8, False))
    listed = DataLoader(
        range(9), batch_sampler=[[0, 1], [2, 3, 4, 5], [6, 7, 8]], collate_fn=AMBIGUOUS["views"]
    )
    tallies = [tally_of(loader) for loader in (columns, whole, listed)]
    assert [(tally.samples, tally.rivals) for tally in tallies] == [(64, {}), (30, {}), (9, {})]


def test_a_dataset_that_makes_the_batches_lends_its_batch_size():
    class Batches(list):
        batch_size = 8

    tally = tally_of(DataLoader(Batches([(tokens(range(8)),) * 2] * 5), batch_size=None))
    assert (tally.samples, tally.rivals) == (40, {})


@pytest.mark.parametrize("name", ["tuple", "detection", "bytes", "time-major"])
def test_samples_that_a_collate_function_filters_out_do_not_count(name):
    def collate(ids):
        kept = [n for n in ids if n % 5 and not 16 <= n < 24]
        return PLAIN[name](kept) if kept else None

    tally = tally_of(DataLoader(range(64), 8, collate_fn=collate))
    assert (tally.samples, tally.rivals) == (44, {})


def test_flattened_items_may_be_samples_or_their_parts():
    crops = DataLoader(range(30), 8, collate_fn=lambda ids: PLAIN["tuple"](ids * 5))
    assert (tally_of(crops).samples, tally_of(crops).fewest) == (150, 30)
    labelled = DataLoader(range(30), 8, collate_fn=lambda ids: (images(ids * 5), ids))
    assert (tally_of(labelled).samples, tally_of(labelled).rivals) == (30, {})
    joined = DataLoader(range(30), 8, collate_fn=lambda ids: torch.cat(sequences(ids)))
    assert tally_of(joined).samples == 30


def test_a_short_last_batch_of_crops_does_not_end_the_doubt():
    loader = DataLoader(Stream(20), 8, collate_fn=lambda ids: PLAIN["tuple"](ids * 2))
    assert tally_of(loader).fewest <= 20


def test_channels_are_not_taken_for_the_batch_size():
    filtered = DataLoader(range(30), 3, collate_fn=lambda ids: images(ids[1:]))
    unwrapped = DataLoader([(torch.zeros(8, 1, 9, 9), torch.zeros(8, 1))] * 5, collate_fn=min)
    tallies = [tally_of(loader) for loader in (filtered, unwrapped)]
    assert [(tally.samples, tally.rivals) for tally in tallies] == [(20, {}), (40, {})]


@pytest.mark.parametrize(
    "batch",
    [
        (images([0]), torch.zeros(7, 6)),
        {"boxes": torch.zeros(7, 4), "img": images([0])},
        {"input_ids": tokens([0]), "pixel_values": images(range(5))},
        (torch.tensor([0]), torch.arange(40), torch.tensor([0])),
    ],
    ids=["boxes", "boxes-first", "tiles", "bag"],
)
def test_the_parts_of_a_lone_sample_are_not_its_count(batch):
    assert tally_of([batch] * 5).fewest == 5


def test_rows_that_the_dataset_has_packed_are_the_samples():
    rows = {"input_ids": tokens(range(4)), "cu_seqlens": torch.arange(0, 65, 4)}
    assert (tally_of([rows] * 5).samples, tally_of([rows] * 5).rivals) == (20, {})
    loader = DataLoader(range(5), collate_fn=lambda _: flattened(range(4)))
    assert tally_of(loader).samples == tally_of(on_device(loader)).samples == 5


def test_a_loader_that_does_not_batch():
    assert tally_of([(torch.zeros(3, 8, 8), 1)] * 10).samples == 10
    assert tally_of([{"image": np.zeros((9, 9, 3), "uint8"), "key": "a"}] * 10).samples == 10
    assert tally_of([{"tokens": torch.zeros(50), "label": 1}] * 10).fewest == 10


def test_the_structure_may_change():
    batches = [PLAIN[name](list(range(6))) for name in ("tuple", "detection", "metadata", "tuple")]
    assert tally_of(batches).samples == 24


def test_the_structure_is_worked_out_once(monkeypatch):
    calls, choose = [], counter.choose
    monkeypatch.setattr(counter, "choose", lambda *given: calls.append(1) or choose(*given))
    assert tally_of(hidden(DataLoader(range(99), 8, collate_fn=detection))).samples == 99
    assert len(calls) == 1


def test_no_sampler_is_iterated_and_no_random_number_drawn():
    loader, state = DataLoader(range(20), 8, shuffle=True), torch.get_rng_state()
    assert [facts_of(loader).size_of(number) for number in range(3)] == [8, 8, 4]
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
        BatchCounter()(object())
