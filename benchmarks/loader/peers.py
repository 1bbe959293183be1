"""Other loaders, each as its documentation has it, doing the same work as ours."""

from __future__ import annotations

import functools
import io
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from s3torchconnector import S3ClientConfig, S3IterableDataset, S3MapDataset
from torch.utils.data import DataLoader

from pytest_s3throughput import S3Dataset

Decoder = Callable[[bytes], torch.Tensor]


def pillow(data: bytes) -> torch.Tensor:
    image = Image.open(io.BytesIO(data))
    image = image if image.mode == "RGB" else image.convert("RGB")
    resized = image.resize((224, 224), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _connector(kind: Any, dataset: S3Dataset, **more: Any) -> Any:
    config = S3ClientConfig(force_path_style=True)
    return kind.from_prefix(
        dataset.uri,
        region=dataset.region,
        endpoint=dataset.endpoint_url,
        s3client_config=config,
        **more,
    )


class _Samples(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: S3Dataset, unpack: Any) -> None:
        self._shards = _connector(S3IterableDataset, dataset, enable_sharding=True)
        self._unpack = unpack

    def __iter__(self) -> Iterator[Any]:
        return self._unpack(self._shards)


def _by_webdataset(shards: Any, decode: Decoder) -> Iterator[Any]:
    from webdataset.tariterators import group_by_keys, tar_file_expander

    streams = ({"url": shard.key, "stream": shard} for shard in shards)
    for sample in group_by_keys(tar_file_expander(streams)):
        yield decode(sample["jpg"]), int(sample["cls"])


def _by_tarfile(shards: Any) -> Iterator[Any]:
    for shard in shards:
        with tarfile.open(fileobj=shard, mode="r:") as tar:
            for member in tar:
                if member.name.endswith(".jpg"):
                    data = tar.extractfile(member).read()  # type: ignore[union-attr]
                    yield len(data), 0


def webdataset_loader(
    dataset: S3Dataset, workers: int, batch: int, decode: Decoder = pillow
) -> DataLoader[Any]:
    samples = _Samples(dataset, functools.partial(_by_webdataset, decode=decode))
    return DataLoader(samples, batch, num_workers=workers)


def spdl_batches(
    dataset: S3Dataset, readers: int, decoders: int, batch: int, decode: Decoder
) -> Iterator[Any]:
    """Threads of one process. Its labels are not read, which is in its favour."""
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder

    def unpack(shard: Any) -> Iterator[bytes]:
        yield from (data for name, data in iter_tarfile(shard) if name.endswith(".jpg"))

    pipeline = (
        PipelineBuilder()
        .add_source(_connector(S3IterableDataset, dataset))
        .pipe(unpack, concurrency=readers)
        .pipe(decode, concurrency=decoders)
        .aggregate(batch)
        .pipe(lambda decoded: (torch.stack(decoded), 0))
        .add_sink(4)
        .build(num_threads=readers + decoders + 1)
    )
    with pipeline.auto_stop():
        yield from pipeline


def tarfile_loader(dataset: S3Dataset, workers: int, batch: int) -> DataLoader[Any]:
    """Only each sample's length leaves the worker."""
    return DataLoader(_Samples(dataset, _by_tarfile), batch, num_workers=workers)


def _read_and_decode(reader: Any, decode: Decoder) -> Any:
    return decode(reader.read()), 0


def map_style_loader(
    dataset: S3Dataset, workers: int, batch: int, decode: Decoder = pillow
) -> DataLoader[Any]:
    transform = functools.partial(_read_and_decode, decode=decode)
    samples = _connector(S3MapDataset, dataset, transform=transform)
    len(samples)  # list once, before the workers are forked
    # Named, since a spawned process, or Python 3.14, would import torch again in each worker.
    return DataLoader(samples, batch, True, num_workers=workers, multiprocessing_context="fork")


def write_litdata(images: list[bytes], folder: Path, chunk_bytes: int) -> None:
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_bytes=chunk_bytes)
    for number, image in enumerate(images):
        cache[number] = {"image": image, "label": 0}
    cache.done()
    cache.merge()


def _decode_record(record: dict[str, Any]) -> Any:
    return pillow(record["image"]), record["label"]


def litdata_batches(uri: str, workers: int, batch: int) -> Iterator[Any]:
    import litdata

    # Its fast downloader has no public way to allow plain HTTP.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    with tempfile.TemporaryDirectory() as cache:
        samples = litdata.StreamingDataset(
            uri, cache_dir=cache, shuffle=True, transform=_decode_record
        )
        yield from litdata.StreamingDataLoader(samples, batch_size=batch, num_workers=workers)
