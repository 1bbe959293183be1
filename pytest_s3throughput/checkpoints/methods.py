"""How a state is saved and loaded: by the user's functions, or by the test's client."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from ..backends import aws
from ..backends.location import Location, split_uri
from ..clients import client_class
from ..clients.base import LocalPaths
from ..hooks import boto
from ..meter.measurement import CheckpointPlace
from ..results.errors import MissingClientError, MissingPartError, SettingError
from ..results.result import LoaderSettings
from .calls import Load, Save
from .state import mapped


class Files:
    """Reads and writes whole files through one client, in the way that its documentation shows."""

    def __init__(self, location: Location, paths: LocalPaths) -> None:
        self._location = location

    def renew(self) -> None:
        """Make a new client, which has cached nothing. This comes before each timed phase."""
        raise NotImplementedError

    def open(self, uri: str, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        raise NotImplementedError

    def dcp(self, uri: str) -> tuple[Any, Any]:
        """Return the writer and the reader of a distributed checkpoint."""
        raise MissingPartError("Mountpoint cannot rename, which a distributed checkpoint needs")

    def settings(self) -> dict[str, object]:
        return {}

    def close(self) -> None:
        pass


class ConnectorFiles(Files):
    def renew(self) -> None:
        from s3torchconnector import S3Checkpoint

        from ..clients.connector import ConnectorClient

        self._access = ConnectorClient(self._location).access()
        self._checkpoint = S3Checkpoint(**self._access)

    def open(self, uri: str, mode: str) -> Any:
        return self._checkpoint.writer(uri) if mode == "wb" else self._checkpoint.reader(uri)

    def dcp(self, uri: str) -> tuple[Any, Any]:
        try:
            from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
        except ImportError as error:
            raise MissingPartError(
                f"the connector's distributed checkpoints need the 'dcp' extra "
                f"(pip install tenacity): {error}"
            ) from None
        # These classes take no endpoint, and find it in AWS_ENDPOINT_URL.
        access = {name: self._access[name] for name in ("region", "s3client_config")}
        return S3StorageWriter(path=uri, **access), S3StorageReader(path=uri, **access)


class FsspecFiles(Files):
    def renew(self) -> None:
        import s3fs

        from ..clients.s3fs import FsspecClient

        self._files = s3fs.S3FileSystem(**FsspecClient(self._location).storage_options())
        self._files.connect()

    def open(self, uri: str, mode: str) -> Any:
        return self._files.open(uri, mode)

    def dcp(self, uri: str) -> tuple[Any, Any]:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

        writer: Any = FsspecWriter(uri, sync_files=False)
        reader: Any = FsspecReader(uri)
        # Before torch 2.7 they take no storage options.
        writer.fs.fs = self._files
        reader.fs.fs = self._files
        # S3 has no folders. To make one, s3fs looks for the bucket, and tries to create it if the
        # role may not look.
        writer.fs.mkdir = lambda path: None
        return writer, reader


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """Stay open, since a distributed checkpoint closes its stream before it is uploaded."""


class BotoFiles(Files):
    """Each file passes through memory, since boto3 transfers only whole ones."""

    def renew(self) -> None:
        self._s3 = aws.connect(self._location)
        self._s3.meta.events.unregister("before-call.s3", boto.exempt)  # Now it is counted.

    @contextlib.contextmanager
    def open(self, uri: str, mode: str) -> Iterator[IO[bytes]]:
        buffer = _Buffer()
        if mode == "rb":
            self._s3.download_fileobj(*split_uri(uri), buffer)
            buffer.seek(0)
        yield buffer
        if mode == "wb":
            buffer.seek(0)
            self._s3.upload_fileobj(buffer, *split_uri(uri))

    def dcp(self, uri: str) -> tuple[Any, Any]:
        from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

        writer: Any = FileSystemWriter(uri, sync_files=False)
        reader: Any = FileSystemReader(uri)
        for storage in (writer, reader):
            storage.fs = self
            storage.path = uri
        return writer, reader

    # What a distributed checkpoint asks of a file system.

    create_stream = open
    concat_path = staticmethod(os.path.join)

    def init_path(self, uri: str) -> str:
        return uri

    def mkdir(self, uri: str) -> None:
        pass

    def exists(self, uri: str) -> bool:
        bucket, key = split_uri(uri)
        try:
            return bool(self._s3.head_object(Bucket=bucket, Key=key))
        except self._s3.exceptions.ClientError as error:
            if aws.error_code(error) != "404":
                raise
            return False

    def rename(self, old: str, new: str) -> None:
        bucket, key = split_uri(old)
        source = {"Bucket": bucket, "Key": key}
        self._s3.copy_object(Bucket=bucket, Key=split_uri(new)[1], CopySource=source)
        self.rm_file(old)

    def rm_file(self, uri: str) -> None:
        bucket, key = split_uri(uri)
        self._s3.delete_object(Bucket=bucket, Key=key)


class MountpointFiles(Files):
    def __init__(self, location: Location, paths: LocalPaths) -> None:
        from ..clients.mountpoint import WritableMountpointClient

        self._mount = WritableMountpointClient(location)
        self._mount.paths = paths

    def renew(self) -> None:
        self._mount.stop()
        self._mount.start()

    def open(self, uri: str, mode: str) -> Any:
        path = self._mount.path(split_uri(uri)[1])
        if mode == "wb":
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, mode)

    def settings(self) -> dict[str, object]:
        return self._mount.settings()

    def close(self) -> None:
        self._mount.stop()


_BY_CLIENT: dict[str, type[Files]] = {
    "s3torchconnector": ConnectorFiles,
    "s3torchconnector-stock": ConnectorFiles,
    "fsspec": FsspecFiles,
    "fsspec-stock": FsspecFiles,
    "boto3": BotoFiles,
    "mountpoint": MountpointFiles,
}


METHODS = ("torch", "dcp", "async-dcp")


@dataclass
class Method:
    """A save and the load that belongs to it."""

    save: Save
    load: Load
    renew: Callable[[], None] = lambda: None
    """Replaces the client with a new one, which has cached nothing."""
    settings: LoaderSettings = field(default_factory=LoaderSettings)


@contextlib.contextmanager
def built_in(name: str, place: CheckpointPlace, state: object, rank: int) -> Iterator[Method]:
    """Yield a method of the test's client. Its imports are done now, so that no round pays."""
    if place.client not in _BY_CLIENT:
        raise MissingPartError(
            f"{place.client} has no built-in way to save; pass save= and load=, or choose "
            "s3torchconnector, fsspec, boto3 or mountpoint"
        )
    if reason := client_class(place.client, {}).missing():
        raise MissingClientError(reason)
    with contextlib.closing(_BY_CLIENT[place.client](place.area.location, place.paths)) as files:
        files.renew()
        if name == "torch":
            save, load = _torch(files, rank)
        elif isinstance(mapped(state, lambda _: None), dict):
            save, load = _distributed(files, state, is_async=name == "async-dcp")
        else:
            raise SettingError(f"method={name!r} takes a dict, or an object with state_dict()")
        settings = LoaderSettings(client=place.client, client_options=files.settings())
        yield Method(save, load, files.renew, settings)


def _torch(files: Files, rank: int) -> tuple[Save, Load]:
    def save(state: object, uri: str) -> None:
        with files.open(f"{uri}/rank-{rank}.pt", "wb") as file:
            torch.save(mapped(state, lambda leaf: leaf), file)

    def load(uri: str) -> object:
        with files.open(f"{uri}/rank-{rank}.pt", "rb") as file:
            return torch.load(file, weights_only=False)  # We have just written this file.

    return save, load


def _distributed(files: Files, state: object, is_async: bool) -> tuple[Save, Load]:
    dcp: Any = None
    with contextlib.suppress(ImportError):
        import torch.distributed.checkpoint as dcp
    if dcp is None or torch.__version__ < "2.4":
        raise MissingPartError("distributed checkpoints need torch 2.4 or later")
    files.dcp("s3://bucket/key")  # This raises if the client cannot do it.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")

    # Before 2.7, async_save does not copy tensors on the CPU, so later steps would leak into it.
    must_copy = is_async and torch.__version__ < "2.7"

    def staged(leaf: Any) -> object:
        is_shared = must_copy and torch.is_tensor(leaf) and leaf.device.type == "cpu"
        return leaf.detach().clone() if is_shared else leaf

    def save(state: object, uri: str) -> object:
        writer, _ = files.dcp(uri)
        function = dcp.async_save if is_async else dcp.save
        return function(mapped(state, staged), storage_writer=writer)

    def load(uri: str) -> object:
        blank = mapped(state, _blank)
        _, reader = files.dcp(uri)
        dcp.load(blank, storage_reader=reader)
        return blank

    return save, load


def _blank(leaf: Any) -> torch.Tensor | None:
    return torch.empty_like(leaf) if torch.is_tensor(leaf) else None
