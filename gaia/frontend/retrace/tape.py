"""The array operations that one call has recorded and not yet run."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from gaia.dialects.elements import ELEMENT_TYPES
from gaia.frontend.allowlist import is_constant
from gaia.frontend.error_state import traps_float_errors
from gaia.frontend.retrace.inference import (
    ArrayType,
    DeferredOperation,
    InferredResult,
    OperandType,
    Template,
    infer_outcome,
)
from gaia.frontend.retrace.lazy_values import LazyArray, LazyContainer, LazyView, StoredArray, force, is_lazy, resolve
from gaia.frontend.retrace.programs import Segment, TapeStep
from gaia.frontend.retrace.transfers import Transfers
from gaia.frontend.scalars import is_run_time_scalar
from gaia.frontend.script import MISSING
from gaia.runtime.device import DeviceArray

MIN_DEFERRED_ELEMENTS = 1 << 16
"""On smaller host arrays, NumPy finishes an operation in about the time that it takes to record one."""
MIN_FUSED_OPERATIONS = 3
"""Fewer operations on large host arrays leave a program too little to gain over NumPy."""
_MAX_STEPS = 512
_MAX_EXACT_INT = 1 << 24
"""Every float type rounds such an int as it rounds the equal Python float."""
_POWERS = (operator.pow, operator.ipow, np.power)
_FLOAT_OPERATORS = {operator.add, operator.sub, operator.mul, operator.truediv}

type SegmentRunner = Callable[[Segment, Sequence[Any], bool], tuple[Any, ...] | None]
"""From a segment, its inputs and whether they are on a device, to its outputs. None if NumPy should run it."""


class _NotDeferrable(Exception):
    pass


def is_large_array(value: Any) -> bool:
    cls = type(value)
    return (cls is np.ndarray and value.size >= MIN_DEFERRED_ELEMENTS) or cls is DeviceArray


def _get_operand_type(operand: Any) -> OperandType:
    if type(operand) is np.ndarray:
        layout = None if operand.flags.c_contiguous else tuple(stride // operand.itemsize for stride in operand.strides)
        return ArrayType(operand.shape, operand.dtype, layout)
    return operand.array_type if is_lazy(operand) else type(operand)


class Tape:
    def __init__(self, transfers: Transfers, run_compiled: SegmentRunner = lambda *_: None) -> None:
        self.steps: list[TapeStep] = []
        self.gained_element_count = 0
        """The elements of the large operations that were compiled, less those of the ones that NumPy ran after all.

        Deferring the latter costs time, because NumPy then cannot reuse their temporaries."""
        self._run_compiled = run_compiled
        self._transfers = transfers
        self._inputs: list[Any] = []
        self._input_registers: dict[int, int] = {}
        self._results: weakref.WeakKeyDictionary[StoredArray, int] = weakref.WeakKeyDictionary()
        """The register of each result that the function can still reach."""
        self._sizes: list[int] = []
        """The size of the largest operand of each recorded operation."""

    def record(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of the call, lazy if it can be. `MISSING` if the caller should leave the call to NumPy."""
        operands: list[Any] = []
        try:
            operation = self._make_operation(function, args, kwargs, operands)
        except _NotDeferrable:
            return MISSING
        if not any(is_lazy(operand) or is_large_array(operand) for operand in operands) or traps_float_errors():
            return MISSING
        types = tuple(map(_get_operand_type, operands))
        is_on_device = any(is_lazy(operand) and operand.is_on_device for operand in operands)
        outcome = infer_outcome(operation, types)
        if outcome is None or not (is_on_device or _should_run_on_host(outcome)):
            return MISSING
        aliased = None if outcome.aliased_index is None else operands[outcome.aliased_index]
        if aliased is not None and not outcome.is_write:
            if outcome.result_type is None:
                return aliased
            return (
                LazyView(outcome.result_type, operation, aliased)
                if is_lazy(aliased) and len(operands) == 1
                else MISSING
            )
        if outcome.can_raise:  # Its error must not lose the results of earlier operations.
            self.flush()
        register = self._append_step(operation, operands)
        self._sizes.append(max(prod(type_.shape) for type_ in types if isinstance(type_, ArrayType)))
        result = aliased
        if outcome.result_type is not None:
            result = StoredArray(outcome.result_type._replace(layout=None), is_on_device, self._compute_results)
            self._results[result] = register
        if outcome.is_write or outcome.can_raise or len(self.steps) >= _MAX_STEPS:
            self.flush()
        return result

    def _make_operation(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Any]
    ) -> DeferredOperation:
        """Appends the arrays and the run-time numbers among the arguments to `operands`."""
        if function in _FLOAT_OPERATORS:
            args = _convert_counter(*args)
        # NumPy has short cuts for some exponents, so a program depends on the exponent's value.
        templates = [self._make_template(x, operands, n == 1 and function in _POWERS) for n, x in enumerate(args)]
        keywords = [(name, self._make_template(value, operands)) for name, value in kwargs.items()]
        return DeferredOperation(function, tuple(templates), tuple(keywords))

    def _make_template(self, value: Any, operands: list[Any], is_static: bool = False) -> Template:
        value = self._transfers.adopt(resolve(value))
        cls, items = (value.cls, value.items) if type(value) is LazyContainer else (type(value), value)
        if cls is tuple or cls is list:
            return cls, tuple([self._make_template(item, operands) for item in items])
        is_number = is_run_time_scalar(cls) and not is_static and not issubclass(cls, np.integer)
        if is_number or issubclass(cls, LazyArray) or (cls is np.ndarray and value.dtype in ELEMENT_TYPES):
            operands.append(value)
            return None, len(operands) - 1
        if is_constant(value) or (cls is type and (value in (bool, int, float) or issubclass(value, np.generic))):
            return cls, value
        raise _NotDeferrable

    def _append_step(self, operation: DeferredOperation, operands: Sequence[Any]) -> int:
        self.steps.append(TapeStep(operation, tuple(map(self._find_register, operands))))
        return len(self.steps) - 1

    def _find_register(self, operand: Any) -> int:
        cls = type(operand)
        if cls is LazyView:
            return self._append_step(operand.operation, [operand.base])
        if cls is StoredArray and operand.flush is not None:
            return self._results[operand]
        if not (cls is StoredArray or cls is np.ndarray) or id(operand) not in self._input_registers:
            self._inputs.append(operand)
            self._input_registers[id(operand)] = -len(self._inputs)
        return self._input_registers[id(operand)]

    def _compute_results(self) -> None:
        self.flush()

    def flush(self) -> None:
        """Run the recorded operations, and store the results that are still in use."""
        if not self.steps:
            return
        results = dict(self._results)
        segment = Segment(tuple(self.steps), tuple(map(_get_operand_type, self._inputs)), tuple(results.values()))
        inputs = list(map(resolve, self._inputs))
        large_sizes = [size for size in self._sizes if size >= MIN_DEFERRED_ELEMENTS]
        for collection in (self.steps, self._inputs, self._input_registers, self._results, self._sizes):
            collection.clear()
        arrays = [operand.device_array if is_lazy(operand) else operand for operand in inputs]
        is_on_device = any(map(is_lazy, inputs))
        outputs = None
        if is_on_device or len(large_sizes) >= MIN_FUSED_OPERATIONS:
            outputs = self._run_compiled(segment, arrays, is_on_device)
        self.gained_element_count += sum(large_sizes) * (-1 if outputs is None else 1)
        if outputs is None:
            outputs = segment.evaluate(*map(force, inputs))
        for result, output in zip(results, outputs, strict=True):
            result.store(output)


def _should_run_on_host(outcome: InferredResult) -> bool:
    """NumPy itself writes to host arrays, makes results that are not row-major, and runs what would not fuse."""
    is_row_major = outcome.result_type is None or outcome.result_type.layout is None
    return (
        outcome.is_fusible
        and not (outcome.is_write or outcome.can_raise)
        and (is_row_major or outcome.aliased_index is not None)
    )


def _convert_counter(left: Any, right: Any) -> tuple[Any, Any]:
    """An int beside a float array as a float, which is a run-time argument: a counter then needs no new program."""

    def convert(value: Any, other: Any) -> Any:
        if type(value) is not int or abs(value) > _MAX_EXACT_INT:
            return value
        is_array = type(other) is np.ndarray or issubclass(type(other), LazyArray)
        return float(value) if is_array and getattr(other, "array_type", other).dtype.kind == "f" else value

    return convert(left, right), convert(right, left)
