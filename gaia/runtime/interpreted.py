"""The reference interpreter, as a device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from gaia import interpreter
from gaia.runtime.device import Device, Launcher, Program
from gaia.runtime.plan import Interface, get_interface


class InterpreterDevice(Device):
    name = "interpreter"
    description = "NumPy, op by op: a slow reference"


def discover_devices() -> list[Device]:
    return [InterpreterDevice()]


class InterpretedProgram(Program):
    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.interface: Interface = get_interface(module)

    def make_launcher(self, kinds: Sequence[type | None], interface: Interface) -> Launcher:
        return self._run_module if interface == self.interface else partial(self._run_narrowed, interface)

    def _run_narrowed(self, narrowed: Interface, *arguments: Any) -> tuple[Any, ...]:
        pairs = zip(arguments, self.interface.arguments, strict=True)
        padded = [np.resize(array, spec.shape) if spec.is_tensor else array for array, spec in pairs]
        results = self._run_module(*padded)
        for index in narrowed.updated_indices:
            arguments[index][...] = np.resize(padded[index], arguments[index].shape)
        return tuple(np.resize(array, spec.shape) for array, spec in zip(results, narrowed.results, strict=True))

    def _run_module(self, *arguments: Any) -> tuple[Any, ...]:
        results = interpreter.run(self.module, *arguments)
        result_count = len(self.interface.results)
        for index, contents in zip(self.interface.updated_indices, results[result_count:], strict=True):
            arguments[index][...] = contents
        return tuple(results[:result_count])
