"""The return value of a traced function, as an expression of the script."""

from __future__ import annotations

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from gaia.frontend.allowlist import is_constant
from gaia.frontend.capture import Capture
from gaia.frontend.proxy import unwrap_proxy
from gaia.frontend.registry import Traced
from gaia.frontend.scalars import HostScalar
from gaia.frontend.trees import pack_container, unpack_container
from gaia.frontend.values import as_array
from gaia.runtime.transfers import to_host


def _as_scalar(array: Any) -> Any:
    return array[()] if isinstance(array, np.ndarray) else array


def _as_number(array: Any) -> Any:
    return to_host(array).item()


class ResultCollector:
    """Collects the values that the program returns. The script has them in the tuple `results`."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.script = capture.script
        self.values: list[SSAValue] = []
        # An argument that was written to comes back as itself, as from NumPy. Every other result is a new array.
        self._expressions = {
            id(external.tracer): external.name for external in capture.externals.arrays if external.is_written
        }

    def format_expression(self, value: Any) -> str:
        cls = type(value)
        if cls is HostScalar:
            return str(value.name)
        if issubclass(cls, Traced) or cls is np.ndarray:
            return self._format_array(value)
        if id(value) in self._expressions:
            return self._expressions[id(value)]
        if id(value) in self.capture.sources:
            return self.capture.sources[id(value)]
        if is_constant(value) or issubclass(cls, type):
            return self.script.bind(self.capture.get_real_class(value))
        if (opened := unpack_container(value)) is None or not is_constant(opened[0]):
            name = type(unwrap_proxy(value)).__name__
            self.capture.abort(f"the function returns a {name}, which is not a tuple, a list, a dict or a dataclass")
        items = "".join(f"{self.format_expression(item)}, " for item in opened[1])
        if cls is tuple:
            return f"({items})"
        arguments = map(self.script.bind, (self.capture.get_real_class(cls), opened[0]))
        self._expressions[id(value)] = name = f"r{id(value)}"  # One container may be in the result twice.
        return f"({name} := {self.script.call(pack_container, *arguments, f'[{items}]')})"

    def _format_array(self, value: Any) -> str:
        if id(value) not in self._expressions:
            array = as_array(value)
            expression = f"results[{len(self.values)}]"
            self.values.append(array.ssa)
            if array.is_scalar:
                expression = self.script.call(_as_number if array.is_weak else _as_scalar, expression)
            self._expressions[id(value)] = expression
        return self._expressions[id(value)]
