"""Lets a script that was written for a GPU reach its loader on a machine that has none.

The script and its libraries are told that there is a GPU, and whatever they send there stays on the
CPU. torch itself is told the truth, so it turns off pinned memory, autocast and loss scaling as it
does on any such machine. None of this is good enough to train with.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from ..runtime.roles import PACKAGE, Role
from .imports import before_calls, when_imported

FRAME_ROLE = Role.PASSES_THROUGH

NAME = "a stand-in for a GPU"
_MEMORY = 80 << 30
"""An A100 has this much, so a script that checks for enough memory goes on."""
_CAPABILITY = (8, 0)
"""This is the first compute capability with bfloat16 and TF32, which many scripts insist on."""
_DO_NOTHING = (
    "init set_device set_device_index set_device_idx set_stream synchronize empty_cache "
    "ipc_collect set_rng_state reset_peak_memory_stats reset_max_memory_allocated "
    "reset_max_memory_cached reset_accumulated_memory_stats set_per_process_memory_fraction "
    "_record_memory_history range_push range_pop mark"
)
_GIVE_ZERO = (
    "current_device current_device_index current_device_idx utilization memory_allocated "
    "max_memory_allocated memory_reserved max_memory_reserved initial_seed"
)
_GIVE_IDLE = "Stream Event stream device current_stream default_stream range"
_PARTS_OF_CUDA = ("memory", "random", "streams", "nvtx")
"""`torch.cuda` repeats most functions of these modules, and scripts call them by either name."""
_TENSOR_TYPES = "Byte Char Short Int Long Half BFloat16 Float Double Bool"

Note = Callable[[str], None]
"""This is called with the name of a stand-in whenever that stand-in is used."""

_mode: Any = None  # This is global, as the patches are.


def install(torch: Any, note: Note) -> None:
    if torch.cuda.device_count():  # Unlike `is_available`, this leaves CUDA usable after a fork.
        return
    _patch_queries(torch, note)
    _patch_moves(torch, note)
    _patch_factories(torch, note)
    _patch_compile(torch, note)
    if torch.distributed.is_available():
        _patch_distributed(torch, note)
        when_imported("torch.distributed.fsdp", functools.partial(_patch_sharding, torch, note))


class _Idle(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A stream, an event, or a block such as an NVTX range. Each of its methods does nothing."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Callable[..., float]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **options: 1.0  # This suits `query` and `elapsed_time` too.


def _giving(answer: object) -> Callable[..., object]:
    return lambda *arguments, **options: answer


def _pretend(
    module: ModuleType, replacements: Mapping[str, object], note: Callable[[], None]
) -> None:
    """Have these attributes of a module give a replacement to all code but torch's and ours."""

    def attribute(name: str) -> property:
        given = [replacements[name]]

        def read(_: object) -> object:
            reader = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if reader.partition(".")[0] in ("torch", PACKAGE):
                return vars(module)[name]
            note()
            return given[0]

        return property(read, lambda _, value: given.__setitem__(0, value))

    attributes = {name: attribute(name) for name in replacements.keys() & vars(module).keys()}
    module.__class__ = type("module", (type(module),), attributes)


def _patch_queries(torch: Any, note: Note) -> None:
    major, minor = _CAPABILITY
    properties = SimpleNamespace(
        name=NAME,
        uuid=NAME,
        major=major,
        minor=minor,
        total_memory=_MEMORY,
        multi_processor_count=1,
    )
    replacements: dict[str, object] = {
        "is_available": _giving(True),
        "device_count": _giving(_devices_expected()),
        "current_accelerator": _giving(torch.device("cuda")),
        **dict.fromkeys(_DO_NOTHING.split(), _giving(None)),
        **dict.fromkeys(_GIVE_ZERO.split(), _giving(0)),
        **dict.fromkeys(_GIVE_IDLE.split(), _Idle),
        "get_device_name": _giving(NAME),
        "get_device_capability": _giving(_CAPABILITY),
        "get_device_properties": _giving(properties),
        "get_rng_state": _giving(torch.get_rng_state()),
        "is_bf16_supported": _giving(True),
        "mem_get_info": _giving((_MEMORY, _MEMORY)),
        "memory_summary": _giving(""),
        "memory_stats": _giving(defaultdict(int)),
    }
    for kind in _TENSOR_TYPES.split():
        replacements[f"{kind}Tensor"] = getattr(torch, f"{kind}Tensor")
    modules = [torch.cuda, getattr(torch, "accelerator", None)]
    modules += [getattr(torch.cuda, name) for name in _PARTS_OF_CUDA]
    for module in filter(None, modules):
        _pretend(module, replacements, functools.partial(note, "CUDA"))


def _devices_expected() -> int:
    """Return how many GPUs to show: one for each rank, or all that CUDA_VISIBLE_DEVICES names."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
    return max(named, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _on_cpu(note: Note, device: object) -> object:
    is_named = type(device).__name__ in ("str", "device") and str(device).startswith("cuda")
    if is_named or type(device) is int:
        note("CUDA")
        return "cpu"
    return device


def _patch_moves(torch: Any, note: Note) -> None:
    original_to = torch.Tensor.to

    def to(tensor: object, *arguments: object, **options: object) -> object:
        if arguments:
            arguments = (_on_cpu(note, arguments[0]), *arguments[1:])
        if "device" in options:
            options["device"] = _on_cpu(note, options["device"])
        return original_to(tensor, *arguments, **options)

    def staying(name: str) -> Callable[..., object]:
        def stay(tensor: object, *arguments: object, **options: object) -> object:
            note(name)
            return tensor

        return stay

    def use_cpu_types(arguments: list[Any], _: object) -> None:
        for place, kind in enumerate(arguments):
            if isinstance(kind, str) and kind.startswith("torch.cuda."):
                note("CUDA")
                arguments[place] = kind.replace(".cuda.", ".")

    torch.Tensor.to = to
    before_calls(torch.Tensor, "type", use_cpu_types)
    before_calls(torch, "set_default_tensor_type", use_cpu_types)
    torch.Tensor.cuda = staying("CUDA")
    torch.UntypedStorage.cuda = staying("CUDA")
    torch.Tensor.record_stream = staying("CUDA")
    torch.Tensor.pin_memory = staying("pinned memory")
    torch.serialization.register_package(
        0, _giving(None), lambda storage, place: storage if place.startswith("cuda") else None
    )


def _patch_factories(torch: Any, note: Note) -> None:
    """Catch each `device=`. Hundreds of functions take one, and a mode sees them all."""
    global _mode
    from torch.utils._device import DeviceContext

    on_cpu = functools.partial(_on_cpu, note)

    class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: object, arguments: Any = (), options: Any = None
        ) -> Any:
            options = dict(options or {})
            if "device" in options:
                options["device"] = on_cpu(options["device"])
            if options.get("pin_memory"):
                note("pinned memory")
                options["pin_memory"] = False
            is_number = bool(arguments) and type(arguments[0]) is int
            if is_number and getattr(function, "__name__", "") in ("device", "_parse_to"):
                arguments = (f"cuda:{arguments[0]}", *arguments[1:])
            return function(*arguments, **options)

    _mode = OnCpu().__enter__()
    # `torch.set_default_device` and `with torch.device(...)` choose a device beneath our mode.
    original_init = DeviceContext.__init__
    DeviceContext.__init__ = lambda self, device: original_init(self, on_cpu(device))  # type: ignore[method-assign]
    _pretend(torch, {"Generator": _with_device_changed(torch.Generator, on_cpu)}, lambda: None)


def stop_catching_devices() -> None:
    """Spare this thread the microseconds that it costs each call of torch to catch `device=`."""
    if _mode and sys.modules["torch"].overrides._get_current_function_mode() is _mode:  # noqa: SLF001
        _mode.__exit__(None, None, None)


def catch_devices_again() -> bool:
    """Undo `stop_catching_devices`, and return whether there is anything to catch."""
    return bool(_mode and _mode.__enter__())


def _with_device_changed(original: Any, change: Callable[[object], object]) -> type:
    """Return a class that passes for `torch.Generator`, which is compiled and cannot be patched."""

    class Alias(type):
        def __call__(cls, device: object = "cpu") -> Any:
            return original(change(device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Alias(original.__name__, (), {"__module__": "torch"})


def _patch_compile(torch: Any, note: Note) -> None:
    def compile(model: object = None, **options: object) -> object:
        return compile if model is None else model

    _pretend(torch, {"compile": compile}, functools.partial(note, "torch.compile"))


def _patch_distributed(torch: Any, note: Note) -> None:
    distributed = torch.distributed
    _pretend(distributed, {"is_nccl_available": _giving(True)}, functools.partial(note, "NCCL"))
    for name, place in (("init_process_group", 0), ("new_group", 2)):
        before_calls(distributed, name, functools.partial(_use_gloo, note, place))
        setattr(distributed.distributed_c10d, name, getattr(distributed, name))
    before_calls(distributed, "barrier", lambda _, options: options.pop("device_ids", None))
    if mesh := getattr(getattr(distributed, "device_mesh", None), "DeviceMesh", None):
        original_init = mesh.__init__
        mesh.__init__ = lambda self, device_type, *arguments, **options: original_init(
            self, "cpu", *arguments, **options
        )

    def only_wrap(self: Any, module: object, *arguments: object, **options: object) -> None:
        note("DistributedDataParallel")
        torch.nn.Module.__init__(self)
        self.module = module
        self.device_ids = options.get("device_ids")
        self.require_backward_grad_sync = True

    parallel = torch.nn.parallel.DistributedDataParallel
    parallel.__init__ = only_wrap
    parallel.forward = lambda self, *arguments, **options: self.module(*arguments, **options)
    parallel.register_comm_hook = _giving(None)
    parallel._set_static_graph = _giving(None)  # noqa: SLF001


def _patch_sharding(torch: Any, note: Note, fsdp: ModuleType) -> None:
    """Replace the wrapper, which insists on a GPU. The newer `fully_shard` runs on a CPU."""

    class Unsharded(torch.nn.Module):  # type: ignore[misc]
        """Like the real wrapper, it has its model's attributes and the keys of its state."""

        def __init__(self, module: Any, *arguments: object, **options: object) -> None:
            note("FullyShardedDataParallel")
            super().__init__()
            if any(parameter.is_meta for parameter in module.parameters()):
                module.to_empty(device="cpu")  # Memory that is never touched costs nothing.
            self.module = module
            self.forward = module.__call__
            self.state_dict = module.state_dict
            self.load_state_dict = module.load_state_dict

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(super().__getattr__("module"), name)

    sharded = fsdp.FullyShardedDataParallel
    sharded.__new__ = lambda _, *arguments, **options: Unsharded(*arguments, **options)
    sharded.state_dict_type = _Idle


def _use_gloo(note: Note, place: int, arguments: list[Any], options: dict[str, Any]) -> None:
    """Change a call that makes a process group, whose argument at `place` is the backend."""
    if len(arguments) > place:
        asked = arguments[place]
        arguments[place] = "gloo"
    else:
        asked = options.get("backend")
        options["backend"] = "gloo"
    if "nccl" in str(asked).lower():
        note("NCCL")
    options.pop("device_id", None)
    options.pop("pg_options", None)
