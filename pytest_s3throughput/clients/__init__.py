"""The clients that the built-in loader can read with, by name.

Each has a module of its own, so that its library is imported only when it is used.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..results.units import parse_choice
from ..runtime.roles import Role

if TYPE_CHECKING:
    from .base import Client

FRAME_ROLE = Role.READS_S3

BUILT_IN = {
    "s3torchconnector": "connector.ConnectorClient",
    "fsspec": "s3fs.FsspecClient",
    "mountpoint": "mountpoint.MountpointClient",
    "mountpoint-cache": "mountpoint.CachingMountpointClient",
    "mount": "mountpoint.MountClient",
    "boto3": "boto.BotoClient",
    "obstore": "obstore.ObstoreClient",
    "s3torchconnector-stock": "connector.StockConnectorClient",
    "fsspec-stock": "s3fs.StockFsspecClient",
}
CACHE_SUFFIX = "+cache"


def parse_client(value: object, registered: Mapping[str, object]) -> str:
    text = str(value).strip()
    name = parse_choice(text.removesuffix(CACHE_SUFFIX), [*BUILT_IN, *registered], "client")
    return name + CACHE_SUFFIX if text.endswith(CACHE_SUFFIX) else name


def client_class(name: str, registered: Mapping[str, type[Client]]) -> type[Client]:
    name = name.removesuffix(CACHE_SUFFIX)
    if name in registered:
        return registered[name]
    module, attribute = BUILT_IN[name].split(".")
    found: type[Client] = getattr(importlib.import_module(f".{module}", __name__), attribute)
    return found
