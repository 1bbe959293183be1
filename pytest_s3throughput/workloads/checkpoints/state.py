"""What a state holds, as fingerprints by name, so that checking it takes no second copy."""

from __future__ import annotations

import copy
import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ...meter.forks import never_free_in_children
from ...model.errors import SettingError
from ...model.units import plural

_FEWEST_TENSORS, _LARGEST_TENSOR = 8, 64 * 10**6
_NAMED = 3


def synthetic(size: int, device: str) -> dict[str, torch.Tensor]:
    """Random, so that it does not compress, and the same on every rank."""
    values, count = size // 4, max(_FEWEST_TENSORS, -(-size // _LARGEST_TENSOR))
    generator = torch.Generator().manual_seed(0)
    lengths = (values // count + (number < values % count) for number in range(count))
    state = {
        f"layers.{number}.weight": torch.rand(length, generator=generator).to(device)
        for number, length in enumerate(lengths)
    }
    never_free_in_children(*state.values())
    return state


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def mapped(state: Any, change: Callable[[Any], object]) -> Any:
    """As plain dicts and lists, with `change` applied to what they hold."""
    state = state.state_dict() if is_stateful(state) else state
    if isinstance(state, Mapping):
        return {key: mapped(value, change) for key, value in state.items()}
    return [mapped(item, change) for item in state] if isinstance(state, list) else change(state)


def leaves(state: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """By dotted name. Of a tensor that is spread over ranks, this rank's part."""
    parts: Any = None
    if id(state) in above:
        return
    if is_stateful(state):
        yield from leaves(state.state_dict(), name, (*above, id(state)))
        return
    if isinstance(state, torch.Tensor):
        if hasattr(state, "local_shards"):
            parts = enumerate(shard.tensor for shard in state.local_shards())
        elif hasattr(state, "to_local"):
            state = state.detach().to_local()  # type: ignore[attr-defined]
    elif isinstance(state, torch.Generator):
        state = state.get_state()
    elif isinstance(state, Mapping):
        parts = state.items()
    elif isinstance(state, list | tuple):
        parts = enumerate(state)
    elif is_record(state):
        parts = vars(state).items()
    if parts is None:
        yield name or "the state", state
    for key, part in parts or ():
        yield from leaves(part, f"{name}.{key}" if name else str(key), (*above, id(state)))


def is_record(value: object) -> bool:
    is_named = isinstance(value, type | types.ModuleType) or hasattr(value, "_name_")  # or an enum
    return bool(getattr(value, "__dict__", None)) and not (is_named or callable(value))


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    digest: int


def _fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
        dense = leaf.int_repr() if leaf.is_quantized else leaf.detach().to_dense()
        flat = dense.cpu().resolve_conj().resolve_neg().contiguous()
        raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        dtype = str(leaf.dtype).removeprefix("torch.")
        return Array(dtype, tuple(leaf.shape), raw.size, xxhash.xxh3_64_intdigest(raw.data))
    if isinstance(leaf, torch.Tensor):
        return Array("meta", tuple(leaf.shape), 0, 0)
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        raw = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
        return Array(leaf.dtype.name, leaf.shape, raw.size, xxhash.xxh3_64_intdigest(raw.data))
    if isinstance(leaf, bytes | bytearray | io.BytesIO):
        data = leaf.getbuffer() if isinstance(leaf, io.BytesIO) else leaf
        return Array("bytes", (len(data),), len(data), xxhash.xxh3_64_intdigest(data))
    if isinstance(leaf, np.ndarray):
        return leaf.tolist()
    compare: object = type(leaf).__eq__
    if compare is object.__eq__ and leaf is not None and not callable(leaf):
        return pickle.dumps(leaf)
    return "NaN" if isinstance(leaf, float | np.floating) and np.isnan(leaf) else copy.copy(leaf)


class Fingerprints:
    def __init__(self, state: object) -> None:
        self._by_name: dict[str, Any] = {}
        places: dict[object, int] = {}
        for name, leaf in leaves(state):
            try:
                found = self._by_name[name] = _fingerprint(leaf)
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise SettingError(f"{name!r} in the state cannot be compared: {error}") from None
            if isinstance(found, Array):  # tied weights are one tensor under two names
                is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
                places[(leaf.data_ptr(), found) if is_dense else name] = found.size
        self.size = sum(places.values())
        """The bytes of its tensors."""

    def __len__(self) -> int:
        return len(self._by_name)

    def differences(self, loaded: Fingerprints) -> dict[str, str]:
        """By name. What `loaded` holds besides does no harm."""
        theirs, found = loaded._by_name, {}
        for name, own in self._by_name.items():
            if name not in theirs:
                found[name] = "is missing"
            elif not _are_equal(own, theirs[name]):
                found[name] = _difference(own, theirs[name])
        return found


def _are_equal(own: Any, other: Any) -> bool:
    try:
        return isinstance(own, Array) == isinstance(other, Array) and bool(own == other)
    except (ValueError, RuntimeError):  # it compares item by item
        return pickle.dumps(own) == pickle.dumps(other)


def _difference(own: object, other: object) -> str:
    def shown(one: object) -> str:
        return f"{one.dtype}{list(one.shape)}" if isinstance(one, Array) else repr(one)[:40]

    if shown(own) == shown(other):
        return "has other values"
    return f"was {shown(own)}, and came back as {shown(other)}"


def described(differences: Mapping[str, str]) -> str:
    named = [f"{name!r} {how}" for name, how in list(differences.items())[:_NAMED]]
    more = len(differences) - len(named)
    return "; ".join(named) + f"; and {plural(more, 'other')}" * bool(more)
