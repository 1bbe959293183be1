"""How a state is saved and loaded: by the user's functions, or by the test's client."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from ...model.errors import MissingPartError, SettingError
from ...model.setup import LoaderSettings
from .calls import Load, Save
from .files import Files
from .state import mapped

METHODS = ("torch", "dcp", "async-dcp")


@dataclass
class Method:
    save: Save
    load: Load
    files: Files | None = None
    settings: LoaderSettings = field(default_factory=LoaderSettings)

    def renew(self) -> None:
        if self.files:
            self.files.renew()


def built_in(name: str, client: str, files: Files, state: object, rank: int) -> Method:
    """Imports what it needs at once, so that no round pays for that."""
    files.renew()
    settings = LoaderSettings(client=client, client_options=files.settings())
    if name == "torch":
        return Method(*_torch(files, rank), files, settings)
    if not isinstance(mapped(state, lambda _: None), dict):
        raise SettingError(f"method={name!r} takes a dict, or an object with state_dict()")
    return Method(*_distributed(files, state, name == "async-dcp"), files, settings)


def _torch(files: Files, rank: int) -> tuple[Save, Load]:
    def save(state: object, uri: str) -> None:
        with files.open(f"{uri}/rank-{rank}.pt", "wb") as file:
            torch.save(mapped(state, lambda leaf: leaf), file)

    def load(uri: str) -> object:
        with files.open(f"{uri}/rank-{rank}.pt", "rb") as file:
            return torch.load(file, weights_only=False)  # what we have just written

    return save, load


def _distributed(files: Files, state: object, is_async: bool) -> tuple[Save, Load]:
    dcp: Any = None
    with contextlib.suppress(ImportError):
        import torch.distributed.checkpoint as dcp
    if dcp is None or torch.__version__ < "2.4":
        raise MissingPartError("distributed checkpoints need torch 2.4 or later")
    files.dcp("s3://bucket/key")
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")

    # That async_save does not copy what is on the CPU already, so later steps would leak into it.
    must_copy = is_async and torch.__version__ < "2.7"

    def staged(leaf: Any) -> object:
        is_shared = must_copy and torch.is_tensor(leaf) and leaf.device.type == "cpu"
        return leaf.detach().clone() if is_shared else leaf

    def save(state: object, uri: str) -> object:
        how = dcp.async_save if is_async else dcp.save
        return how(mapped(state, staged), storage_writer=files.dcp(uri)[0])

    def load(uri: str) -> object:
        blank = mapped(state, lambda one: torch.empty_like(one) if torch.is_tensor(one) else None)
        dcp.load(blank, storage_reader=files.dcp(uri)[1])
        return blank

    return save, load
