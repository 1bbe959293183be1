"""Keeps a driven script from the user's trackers and bucket, and from the other side.

Its workspace protects the user's files and caches. Each Python of the script loads this module,
so it imports little.
"""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import Any

from ..hooks import boto
from ..hooks.imports import before_calls, when_imported
from ..results.errors import StoreError
from ..runtime.roles import Role
from .records import Folder

FRAME_ROLE = Role.PASSES_THROUGH

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_MLFLOW_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")
"""Without these, MLflow keeps its runs in the current folder."""


# The command's part.


def without_trackers(variables: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in variables.items() if name not in _MLFLOW_VARIABLES}
    return kept | _TRACKERS_OFF


# The script's part.


def install(has_simulator: bool) -> None:
    when_imported("wandb", _patch_wandb)
    when_imported("mlflow", _patch_mlflow)
    if not has_simulator:
        boto.before_sending(_refuse_write)


def _patch_wandb(module: Any) -> None:
    # An argument such as mode="online" would overrule the variable.
    before_calls(module, "init", lambda _, options: options.update(mode="disabled"))
    module.login = lambda *arguments, **options: True


def _patch_mlflow(module: Any) -> None:
    module.set_tracking_uri = lambda uri: None
    original = module.MlflowClient.__init__
    module.MlflowClient.__init__ = lambda self, *arguments, **options: original(self)


def _refuse_write(method: str, url: str) -> None:
    if method not in ("GET", "HEAD") and "select-type=" not in url:
        raise StoreError(
            f"stopped a {method} to S3, since a check changes nothing of yours. With a source "
            "folder, what the script writes goes to a scratch area instead"
        )


def use_own_ports(torch: Any, folder: Folder) -> None:
    """Have torch's ranks meet on this machine, on a port that the other side does not use too."""
    store = torch.distributed.TCPStore
    original = store.__init__

    def own_port(port: int) -> int:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(folder.agree(f"port-{port}", probe.getsockname()[1]))

    def init(self: Any, host_name: str, port: int, *arguments: object, **options: object) -> None:
        original(self, "127.0.0.1", port and own_port(port), *arguments, **options)
        folder.agree(f"port-{self.port}", self.port)  # A server may hand its real port on.

    store.__init__ = init
