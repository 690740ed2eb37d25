"""Adapts a program with dynamic dimensions to the interface of one call with static shapes."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from gaia import compiler
from gaia.passes.dynamic_shapes.padding import PaddedProgram
from gaia.runtime.arrays import is_array, is_on_device
from gaia.runtime.checks import check_arguments
from gaia.runtime.device import Device, Launcher
from gaia.runtime.plan import Interface, ValueSpec
from gaia.runtime.transfers import to_device


@dataclass(frozen=True)
class NarrowedProgram:
    """An `executable` with dynamic dimensions, called through the static `interface` of one set of sizes."""

    executable: compiler.Executable
    padded: PaddedProgram
    interface: Interface

    def select_device(self, *arguments: Any) -> Device:
        values = (arguments[source] if type(source) is int else source for source in self.padded.argument_sources)
        return self.executable.select_device(*values)

    def launcher(self, *examples: Any) -> Launcher:
        check_arguments(self.interface, examples)
        on_device = any(map(is_on_device, examples))
        order: list[int] = []
        hidden_values: list[Any] = []
        specs: list[ValueSpec] = []
        for source in self.padded.argument_sources:
            if type(source) is int:
                order.append(source)
                specs.append(self.interface.arguments[source])
            else:
                order.append(len(examples) + len(hidden_values))
                specs.append(ValueSpec(source.shape, source.dtype, is_array(source)))
                needs_upload = on_device and is_array(source)
                hidden_values.append(to_device(source, self.select_device(*examples).name) if needs_upload else source)
        hidden_arguments = tuple(hidden_values)
        reorder = operator.itemgetter(*order) if order[1:] else lambda values: [values[index] for index in order]
        narrowed = Interface(tuple(specs), self.interface.results, self.executable.interface.updated_indices)
        launch = self.executable.launcher(*reorder(examples + hidden_arguments), narrowed=narrowed)
        return lambda *arguments: launch(*reorder(arguments + hidden_arguments))
