"""moto as a loopback server: all of S3's API, at no particular speed."""

from __future__ import annotations

from ..results.labels import BackendKind
from ..simulator.served import HOUSEKEEPING
from . import aws
from .base import LocalBackend
from .bucket_store import BucketStore
from .control import ServerProcess
from .moto_server import RESET_PATH


class MotoBackend(LocalBackend):
    label = BackendKind.MOTO

    def __init__(self) -> None:
        super().__init__(ServerProcess(f"{__package__}.moto_server"), "s3throughput")
        with self.environment():
            self._client = aws.connect(
                self.location, max_pool_connections=32, user_agent_extra=HOUSEKEEPING
            )
            self._client.create_bucket(Bucket=self.location.bucket)
        self.location = self.location.under("datasets")
        self.store = BucketStore(self.location, self._client)

    def undo_writes(self) -> None:
        """Empty moto if a test has written to it. Datasets are then built again when needed."""
        if self.server.call(RESET_PATH):
            self._client.create_bucket(Bucket=self.location.bucket)
