"""moto as a loopback server: all of S3's API, at no particular speed."""

from __future__ import annotations

from ...model.labels import BackendKind
from . import aws
from .base import LocalBackend
from .bucket_store import BucketStore
from .control import ServerProcess


class MotoBackend(LocalBackend):
    label = BackendKind.MOTO

    def __init__(self) -> None:
        super().__init__(ServerProcess(f"{__package__}.moto_server"), "s3throughput")
        with self.environment():
            client = aws.connect(self.location, max_pool_connections=32)
            client.create_bucket(Bucket=self.location.bucket)
        self.location = self.location.under("datasets")
        self.store = BucketStore(self.location, client)
