"""What one array operation gives, found by tracing it alone. The answer is cached by its operands' types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import DType, Shape, tensor_type
from gaia.frontend.errors import TraceAbort
from gaia.frontend.registry import REGISTRY, call
from gaia.frontend.runtime_checks import can_raise
from gaia.frontend.scalars import HostScalar
from gaia.frontend.script import Script
from gaia.frontend.trace import Feed, Known, Trace, active_trace
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import constant
from gaia.runtime.arrays import get_array_layout

_FUSIBLE_OPS: tuple[type, ...] = (
    *tensorop.ELEMENTWISE_OPS.values(), tensorop.BroadcastOp, tensorop.ConcatOp, tensorop.ConstantOp, tensorop.PadOp,
    tensorop.ReduceAllOp, tensorop.ReduceOp, tensorop.ReshapeOp, tensorop.RollOp, tensorop.SliceOp, tensorop.SplatOp,
    tensorop.TransposeOp,
)  # fmt: skip


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType
    layout: Shape | None = None
    """Strides in elements; None for row-major."""
    is_scalar: bool = False

    @staticmethod
    def describe(array: Any) -> ArrayType:
        layout = get_array_layout(array)
        return ArrayType(layout.shape, layout.dtype, None if layout.is_plain else layout.strides)


type OperandType = ArrayType | type
"""A class stands for a number that is a run-time argument."""

type Template = tuple[type | None, Any]
"""An argument with its operands left out: `(None, operand index)`, `(tuple, templates)` or `(type, constant)`."""


class DeferredOperation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Template, ...]
    kwargs: tuple[tuple[str, Template], ...]

    def apply(self, operands: Sequence[Any]) -> Any:
        """On traced operands, or on real ones."""
        args = [_fill_template(item, operands) for item in self.args]
        kwargs = {name: _fill_template(item, operands) for name, item in self.kwargs}
        if active_trace() is not None and self.function in REGISTRY and REGISTRY[self.function].creates:
            return call(self.function, *args, **kwargs)
        return self.function(*args, **kwargs)


def _fill_template(template: Template, operands: Sequence[Any]) -> Any:
    cls, contents = template
    if cls is None:
        return operands[contents]
    return cls([_fill_template(item, operands) for item in contents]) if cls is tuple or cls is list else contents


class InferredResult(NamedTuple):
    result_type: ArrayType | None
    """None if the result is None, or is the operand `aliased_index` itself."""
    aliased_index: int | None
    """The operand that shares memory with the result."""
    is_write: bool
    can_raise: bool
    is_fusible: bool
    """Whether it is made of elementwise operations, reductions and data movement only."""


class _InferenceTrace(Trace):
    def foreign_array(self, value: Any) -> Any:
        return constant(value)

    def make_operand(self, name: str, operand_type: OperandType) -> Any:
        if not isinstance(operand_type, ArrayType):
            return HostScalar(self, name, operand_type(1))
        shape, dtype, strides, is_scalar = operand_type
        tracer = Tracer.of(self.argument(tensor_type(shape, dtype), Feed(name, None), Known.AT_RUN_TIME), strides)
        tracer.is_scalar = is_scalar
        return tracer


@functools.lru_cache(maxsize=4096)
def infer_outcome(operation: DeferredOperation, operand_types: tuple[OperandType, ...]) -> InferredResult | None:
    """None if the operation cannot be compiled, would raise, or gives anything but one array."""
    trace = _InferenceTrace(Script(len(operand_types)))
    with trace.activate(), np.errstate(all="ignore"):
        operands = list(map(trace.make_operand, trace.script.parameters, operand_types))
        storages = {index: operand.storage for index, operand in enumerate(operands) if type(operand) is Tracer}
        try:
            result = operation.apply(operands)
        except (Exception, TraceAbort):
            return None
    is_write = any(storage.value not in trace.feeds for storage in storages.values())
    ops = list(trace.block.walk())
    properties = is_write, any(map(can_raise, ops)), all(isinstance(op, _FUSIBLE_OPS) for op in ops)
    if trace.script.guard_count:  # The outcome depends on the value of a number.
        return None
    if result is None:
        return InferredResult(None, None, *properties) if is_write else None
    if type(result) is not Tracer or result.is_weak:
        return None
    aliased_index = next((index for index, storage in storages.items() if storage is result.storage), None)
    if aliased_index is not None and result is operands[aliased_index]:
        return InferredResult(None, aliased_index, *properties)
    result_type = ArrayType(result.shape, result.dtype, result.layout, result.is_scalar)
    return InferredResult(result_type, aliased_index, *properties)
