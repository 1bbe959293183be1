"""The clients by name. Importing this module imports none of them."""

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
DEFAULT = "s3torchconnector"
CACHE_SUFFIX = "+cache"


def parse_client(value: object, registered: Mapping[str, object]) -> str:
    text = str(value).strip()
    name = text.removesuffix(CACHE_SUFFIX)
    return parse_choice(name, [*BUILT_IN, *registered], "client") + text[len(name) :]


def client_class(name: str, registered: Mapping[str, type[Client]]) -> type[Client]:
    name = name.removesuffix(CACHE_SUFFIX)
    if name in registered:
        return registered[name]
    module, attribute = BUILT_IN[name].split(".")
    found: type[Client] = getattr(importlib.import_module(f".{module}", __name__), attribute)
    return found
