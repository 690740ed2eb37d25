"""Programs from IR whose argument types have `?` dimensions. Calls with similar sizes share a compiled program."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.dynamic_dimensions import find_dynamic_dimensions, substitute_sizes
from gaia.dialects.errors import GaiaError
from gaia.dialects.parsing import parse_module
from gaia.dynamic_shapes import Call, DynamicProgramCache, Policy
from gaia.runtime.arrays import get_array_layout, get_signature, is_array
from gaia.runtime.checks import check_values
from gaia.runtime.device import Launcher
from gaia.runtime.discovery import get_device
from gaia.runtime.eviction import insert_with_eviction
from gaia.runtime.plan import Interface, ValueSpec, get_interface

_MAX_LAUNCHERS = 512


class DynamicIrProgram:
    """The result of `gaia.compile` for IR with dynamic dimensions. `buckets` is as for `gaia.jit`."""

    def __init__(self, text: str, name: str, device: str | None, buckets: Sequence[int] = (), **options: Any) -> None:
        if device is not None:
            get_device(device)
        self._text = text
        self._name = name
        self._dynamic_dimensions = find_dynamic_dimensions(text)
        self._program_cache = DynamicProgramCache(Policy.of(True, buckets), device, options)
        self._launchers: dict[Hashable, tuple[Interface, Launcher]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        family = self._program_cache
        arguments = self._text, self._name, family.device, family.policy.buckets
        return partial(DynamicIrProgram, **family.options), arguments

    def module(self, sizes: Mapping[str, int] = {}) -> ModuleOp:
        """The IR with `sizes` substituted for its dynamic dimensions."""
        return parse_module(substitute_sizes(self._text, sizes), self._name)

    def get_input_specs(self, sizes: Mapping[str, int] = {}) -> Sequence[ValueSpec]:
        return get_interface(self.module(sizes)).arguments

    def __call__(self, *arguments: Any) -> Any:
        interface, launch = self._get_or_build_launcher(arguments)
        check_values(interface, arguments)
        results = launch(*arguments)
        return results[0] if len(results) == 1 else results or None

    def infer_interface(self, *arguments: Any) -> Interface:
        return self._get_or_build_launcher(arguments)[0]

    def _get_or_build_launcher(self, arguments: Sequence[Any]) -> tuple[Interface, Launcher]:
        key: Any = tuple(get_signature(value) if is_array(value) else type(value) for value in arguments)
        if (entry := self._launchers.get(key)) is None:
            shapes = [get_array_layout(value).shape if is_array(value) else () for value in arguments]
            for name, (index, axis) in self._dynamic_dimensions.items():
                if index >= len(shapes) or axis >= len(shapes[index]):
                    raise GaiaError(f"{self._name}: argument {index} must be an array that has the size {name}")
            sizes = {name: shapes[index][axis] for name, (index, axis) in self._dynamic_dimensions.items()}
            with self._lock:
                call = Call(self.module(sizes), sizes, self.module, list(sizes), arguments)
                entry = get_interface(call.module), self._program_cache.compile(call).launcher(*arguments)
                insert_with_eviction(self._launchers, key, entry, max_entries=_MAX_LAUNCHERS)
        return entry
