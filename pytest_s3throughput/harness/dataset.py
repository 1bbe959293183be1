"""What the `s3_dataset` fixture gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..model.errors import SettingError
from ..model.units import parse_choice, parse_count, parse_size
from ..storage.clients import parse_client
from ..workloads.datasets.formats import OBJECTS
from ..workloads.datasets.spec import DEFAULT_BATCH_SIZE
from .access import DatasetAccess
from .parsing import parse_workers

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

MAX_CONCURRENCY = 1024


class S3Dataset:
    """A dataset in a bucket, and a reference loader for it. `len()` gives its samples.

    Attributes:
        uri, bucket, prefix, region, endpoint_url: Where it lies.
        client, workers: The test's place in its matrix.

    Example:
        def test_listing(s3_dataset):
            assert my_listing(s3_dataset.uri) == s3_dataset.keys
    """

    def __init__(self, access: DatasetAccess) -> None:
        self._access, location = access, access.staged.location
        self.uri, self.bucket, self.prefix = location.uri, location.bucket, location.prefix
        self.region, self.endpoint_url = location.region, location.endpoint_url
        self.client, self.workers = access.case.client, access.case.workers

    def __repr__(self) -> str:
        return f"<S3Dataset {self.uri} on {self._access.backend.label}>"

    def __len__(self) -> int:
        return len(self._access.outline())

    @functools.cached_property
    def keys(self) -> list[str]:
        """The full keys of the data objects."""
        return [self.prefix + name for name in self._access.staged.names()]

    def loader(
        self,
        batch_size: int = DEFAULT_BATCH_SIZE,
        concurrency: int = 1,
        decode: bool | str | Callable[[bytes], Any] = True,
        *,
        client: str | None = None,
        client_options: Mapping[str, Any] | None = None,
        shuffle: bool | None = None,
        shuffle_buffer: int = 0,
        seed: int = 0,
        streaming: bool = False,
        cache_size: int | str | None = None,
        fields: bool = False,
        **dataloader_arguments: Any,
    ) -> DataLoader[Any]:
        """Return a DataLoader of dicts with `image`, `label` and `key`, or `input_ids` and `key`.

        Args:
            concurrency: Requests in flight for each worker.
            decode: True or "turbo", "pillow", False for bytes, or a function of bytes.
            client, client_options: Another client than the test's, and its own settings.
            shuffle, seed: A new order of samples, or of shards, in each epoch.
            shuffle_buffer: Samples to mix across shards.
            streaming: Read shards in ranges, so that memory does not grow with their size.
            cache_size: The bound on a caching client's disk cache.
            fields: Add `fields`: for each sample, a dict of its captions, masks and the like.
            dataloader_arguments: For DataLoader, such as `prefetch_factor` or `drop_last`.

        Example:
            throughput_meter.run(s3_dataset.loader(64, concurrency=8), gpu_trainer)
        """
        from ..workloads.loading.decode import DECODERS
        from ..workloads.loading.loader import LoaderConfig

        access = self._access
        name = parse_client(client, access.resources.clients) if client else self.client
        if shuffle is None:  # objects read 'sequentially' come in the order of their keys
            shuffle = access.order == "random" or access.staged.format != OBJECTS
        if isinstance(decode, str):
            decode = parse_choice(decode, DECODERS, "decoder")
        workers = dataloader_arguments.pop("num_workers", self.workers)
        ranks = access.resources.ranks
        config = LoaderConfig(
            client_name=name,
            format=access.staged.format,
            access=access.order,
            concurrency=_named("concurrency", parse_count, concurrency, 1, MAX_CONCURRENCY),
            streaming=streaming,
            decode="turbo" if decode is True else decode or None,
            seed=_named("seed", parse_count, seed, 0) if shuffle else None,
            shuffle_buffer=_named("shuffle_buffer", parse_count, shuffle_buffer, 0),
            rank=ranks.rank if ranks else 0,
            ranks=ranks.size if ranks else 1,
            fields=bool(fields),
            passed_on={
                "batch_size": _named("batch_size", parse_count, batch_size),
                "num_workers": _named("num_workers", parse_workers, workers),
                "pin_memory": access.pin_memory,
                **dataloader_arguments,
            },
        )
        size = _named("cache_size", parse_size, cache_size) if cache_size else None
        loader = access.loader(access.client(name, client_options or {}, size), config)
        same: dict[str, Any] = {"client": client, "client_options": client_options}
        same |= {"shuffle": shuffle, "shuffle_buffer": shuffle_buffer, "seed": seed}
        same |= {"streaming": streaming, "cache_size": cache_size, "fields": fields}
        same |= dataloader_arguments
        loader.remake = functools.partial(self.loader, batch_size, concurrency, decode, **same)
        return loader


def _named(name: str, parse: Callable[..., int], *arguments: object) -> int:
    try:
        return parse(*arguments)
    except SettingError as error:
        raise SettingError(f"loader({name}=...): {error}") from None
