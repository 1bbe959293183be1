"""Makes, compares and changes states. They are compared by fingerprints, and never copied."""

from __future__ import annotations

import contextlib
import copy
import io
import math
import pickle
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ..hooks.torch_internals import never_free_in_children
from ..results.errors import SettingError
from ..results.units import plural

_FEWEST_TENSORS = 8
"""A distributed checkpoint shares whole tensors out among the ranks."""
_LARGEST_TENSOR = 64 * 10**6
"""Bytes. This is about one layer of a large model."""
_DIFFERENCES_NAMED = 3
"""More would bury the rest of an error's message."""


def synthetic(size: int, device: str) -> dict[str, torch.Tensor]:
    """Return random tensors, which do not compress. They are the same on every rank."""
    count = max(_FEWEST_TENSORS, math.ceil(size / _LARGEST_TENSOR))
    length, remainder = divmod(size // 4, count)
    generator = torch.Generator().manual_seed(0)
    lengths = [length + 1 if number < remainder else length for number in range(count)]
    state = {
        f"layers.{number}.weight": torch.rand(length, generator=generator).to(device)
        for number, length in enumerate(lengths)
    }
    never_free_in_children(*state.values())
    return state


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def mapped(state: Any, change: Callable[[Any], object]) -> Any:
    """Return the state as plain dicts and lists, with `change` applied to what they hold."""
    state = state.state_dict() if is_stateful(state) else state
    if isinstance(state, Mapping):
        return {key: mapped(value, change) for key, value in state.items()}
    return [mapped(item, change) for item in state] if isinstance(state, list) else change(state)


class Leaf(NamedTuple):
    """A value in a state that is no container."""

    name: str
    """The keys that lead to it, joined by dots."""
    value: Any
    holder: dict[Any, Any] | None
    """The dict, or the attributes of an object, in which the value can be replaced."""
    key: Any


def leaves(state: object) -> Iterator[Leaf]:
    """Yield each value of a state. A tensor that ranks share gives this rank's part."""

    def walk(node: Leaf, ancestors: set[int]) -> Iterator[Leaf]:
        owner = node.value
        content = owner.state_dict() if is_stateful(owner) else owner
        if content is not owner:  # The holder has the owner, which its state must never replace.
            node = node._replace(value=content, holder=None)
        if is_stateful(content) and id(owner) not in ancestors:  # A wrapper may give its model.
            yield from walk(node, ancestors | {id(owner)})
            return
        parts = _parts(content)
        if parts is None:
            yield Leaf(node.name or "the state", _plain(content), node.holder, node.key)
            return
        ancestors = ancestors | {id(owner)}
        members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        for key, part in parts:
            if id(part) not in ancestors:
                name = f"{node.name}.{key}" if node.name else str(key)
                holder = members if members.get(key) is part else None
                yield from walk(Leaf(name, part, holder, key), ancestors)

    return walk(Leaf("", state, None, None), set())


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what a container holds, by key, or None for a leaf."""
    if isinstance(value, torch.Tensor | torch.Generator):
        if hasattr(value, "local_shards"):
            return enumerate(shard.tensor for shard in value.local_shards())
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return vars(value).items() if _is_record(value) else None


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.Generator):
        return leaf.get_state()
    is_spread = isinstance(leaf, torch.Tensor) and hasattr(leaf, "to_local")
    return leaf.detach().to_local() if is_spread else leaf


def _is_record(value: object) -> bool:
    is_enum = hasattr(value, "_name_")
    is_named = is_enum or callable(value) or isinstance(value, types.ModuleType)
    return bool(getattr(value, "__dict__", None)) and not is_named


class Array(NamedTuple):
    """The fingerprint of a tensor, an array or bytes."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    digest: int


def _fingerprint(leaf: Any) -> Any:
    """Return something small that equals the fingerprint of any equal value."""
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
        return pickle.dumps(leaf)  # It would only compare by identity.
    if isinstance(leaf, float | np.floating) and np.isnan(leaf):
        return "NaN"  # A NaN differs from itself.
    return copy.copy(leaf)


class Fingerprints:
    """The fingerprint of each value in a state, as it was when they were taken."""

    def __init__(self, state: object) -> None:
        self._by_name: dict[str, Any] = {}
        places: dict[object, int] = {}
        for name, leaf, _, _ in leaves(state):
            try:
                found = _fingerprint(leaf)
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise SettingError(f"{name!r} in the state cannot be compared: {error}") from None
            self._by_name[name] = found
            if isinstance(found, Array):  # Tied weights are one tensor under two names.
                is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
                places[(leaf.data_ptr(), found) if is_dense else name] = found.size
        self.size = sum(places.values())
        """The bytes of its tensors."""

    def __len__(self) -> int:
        return len(self._by_name)

    def differences(self, loaded: Fingerprints) -> dict[str, str]:
        """Return what is wrong with each value, by name. Further values do no harm."""
        theirs = loaded._by_name
        found = {}
        for name, own in self._by_name.items():
            if name not in theirs:
                found[name] = "is missing"
            elif not _are_equal(own, theirs[name]):
                found[name] = _difference(own, theirs[name])
        return found


def _are_equal(own: Any, other: Any) -> bool:
    try:
        return isinstance(own, Array) == isinstance(other, Array) and bool(own == other)
    except (ValueError, RuntimeError):  # It compares item by item.
        return pickle.dumps(own) == pickle.dumps(other)


def _difference(own: object, other: object) -> str:
    def shown(value: object) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Array) else repr(value)[:40]

    if shown(own) == shown(other):
        return "has other values"
    return f"was {shown(own)}, and came back as {shown(other)}"


def described(differences: Mapping[str, str]) -> str:
    named = [f"{name!r} {how}" for name, how in list(differences.items())[:_DIFFERENCES_NAMED]]
    if more := len(differences) - len(named):
        named.append(f"and {plural(more, 'other')}")
    return "; ".join(named)


# The step after a save.

_STRIDE = 1 << 20
"""The bytes between changed bits. Every part of a multipart upload is larger, and has one."""
_COUNTER = re.compile(r"(?!.*per_)(.*_)?(step|epoch|iter|iteration|step_count|seen|consumed)")
"""The names of step counters. Other integers stay as they are, since the load may need them."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Change(NamedTuple):
    """The elements of one tensor that the step changes, by their index on each axis."""

    bits: torch.Tensor
    places: tuple[torch.Tensor, ...]
    before: torch.Tensor
    after: torch.Tensor


def _bits(leaf: Any) -> torch.Tensor | None:
    """Return a view of the same memory as integers, which autograd does not follow."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf = torch.from_numpy(leaf)
        if isinstance(leaf, torch.Tensor) and leaf.numel() and 0 not in leaf.stride():
            data = torch.view_as_real(leaf.data) if leaf.is_complex() else leaf.data
            is_plain = not (data.is_meta or data.is_quantized) and data.layout is torch.strided
            return data.view(_INTEGERS[data.element_size()]).unsqueeze(0) if is_plain else None
    return None


def _is_counter(leaf: Leaf) -> bool:
    """Return whether this is an integer that training would raise, and that can be replaced."""
    is_integer = isinstance(leaf.value, int) and not isinstance(leaf.value, bool)
    return is_integer and leaf.holder is not None and bool(_COUNTER.fullmatch(str(leaf.key)))


class LaterStep:
    """Stands in for the step after a save: a few bits of every tensor change, and counters go up.

    A save that goes on reading the state after it has returned stores these changes. A load that
    hands back what was in memory has them too.
    """

    def __init__(self, state: object) -> None:
        never_free_in_children(self)
        self._changes: dict[str, _Change] = {}
        self.counters: dict[str, Leaf] = {}
        for leaf in leaves(state):
            if _is_counter(leaf):
                self.counters[leaf.name] = leaf
            elif (bits := _bits(leaf.value)) is not None:
                last = bits.numel() - 1
                flat = [*range(0, last, _STRIDE // bits.element_size()), last]
                indices = np.unravel_index(flat, bits.shape)
                places = tuple(torch.tensor(axis, device=bits.device) for axis in indices)
                self._changes[leaf.name] = _Change(bits, places, bits[places], bits[places] ^ 1)

    def take(self) -> None:
        """Make the changes, from the last tensor on, which a background save reads last."""
        self._set_counters(1)
        with torch.inference_mode():
            for change in reversed(self._changes.values()):
                change.bits[change.places] = change.after

    def undo(self) -> None:
        self._set_counters(0)
        with torch.inference_mode():
            for change in self._changes.values():
                change.bits[change.places] = change.before

    def _set_counters(self, increase: int) -> None:
        for counter in self.counters.values():
            assert counter.holder is not None
            counter.holder[counter.key] = counter.value + increase

    def shows_in(self, loaded: object) -> dict[str, bool]:
        """Return the names that have the changes, and whether each is the state's own memory."""
        found = {}
        for leaf in leaves(loaded):
            counter = self.counters.get(leaf.name)
            if counter and _is_counter(leaf) and leaf.value == counter.value + 1:
                found[leaf.name] = leaf.holder is counter.holder
            change = self._changes.get(leaf.name)
            bits = _bits(leaf.value)
            if change and bits is not None and _are_alike(bits, change.bits):
                seen = bits[tuple(axis.to(bits.device) for axis in change.places)].cpu()
                is_changed = seen == change.after.cpu()
                if is_changed.any() and (is_changed | (seen == change.before.cpu())).all():
                    found[leaf.name] = bits.data_ptr() == change.bits.data_ptr()
        return found


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
