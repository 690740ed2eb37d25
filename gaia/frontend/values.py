"""Conversion of array-likes to traced arrays, and the primitives that implement the NumPy functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gaia.dialects import tensorop
from gaia.dialects.dense import MAX_DECIMAL_ELEMENTS, DenseAttr
from gaia.dialects.elements import (
    ELEMENT_TYPES,
    F64,
    HALF_DTYPES,
    I64,
    DType,
    Shape,
    element_type,
    get_compute_dtype,
    get_real_dtype,
    kind,
    tensor_type,
)
from gaia.dialects.errors import VALUE_ERROR_PREFIX, GaiaError
from gaia.dialects.operation import Op
from gaia.frontend.registry import ConstantArray, Traced, call, has_traced
from gaia.frontend.scalars import NUMBERS, HostScalar, compute_on_host
from gaia.frontend.trace import Feed, Known, get_current_trace, make_escape_error
from gaia.frontend.tracer import Storage, Tracer, is_weak
from gaia.frontend.views import Broadcast, Reshape

type Value = Any
"""An array-like, or a traced proxy for one. NumPy's own functions and operators work on both."""

_WEAK_TYPES = {"i": int, "u": int, "f": float, "c": complex}


def validate_dtype(dtype: Any) -> DType:
    resolved: DType = np.dtype(dtype)
    resolved = resolved if resolved.isnative else resolved.newbyteorder("=")
    if resolved not in ELEMENT_TYPES:
        raise GaiaError(f"Gaia has no arrays of {resolved}")
    return resolved


def as_shape(shape: Any) -> Shape:
    is_sequence = shape.ndim > 0 if hasattr(shape, "ndim") else isinstance(shape, Iterable)
    sizes = shape if is_sequence else (shape,)
    return tuple(map(operator.index, sizes))


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """`axis` as a tuple of non-negative axes. None means all axes."""
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(as_shape(axis), rank)


def emit(cls: type[Op], *operands: Tracer, shape: Shape | None = None, dtype: Any = None, **fields: Hashable) -> Value:
    """A new array from one op. `shape` and `dtype` state its type, where the op cannot infer that."""
    to = None if shape is None else tensor_type(shape, dtype)
    result = Tracer.of(get_current_trace().emit(cls, *(operand.ssa for operand in operands), to=to, **fields))
    result.storage.is_order_known = result.ndim < 2 or all(operand.is_row_major for operand in operands)
    return result


def apply(name: str, *operands: Tracer) -> Value:
    """Emit the elementwise operator `name` on `operands`, which must have one dtype."""
    return emit(tensorop.ELEMENTWISE_OPS[len(operands)], *operands, operator=name)


def cast(array: Value, dtype: DType) -> Value:
    if array.dtype == dtype:
        return array
    return emit(tensorop.UnaryOp, array, shape=array.shape, dtype=validate_dtype(dtype), operator="cast")


def reshape_view(array: Value, shape: Sequence[int]) -> Value:
    """A row-major reshape that is always a view, even where NumPy would copy."""
    return array if array.shape == tuple(shape) else array.make_view(Reshape(tuple(shape)), tuple(shape), None)


def broadcast(array: Tracer, shape: Shape) -> Value:
    if array.shape == shape:
        return array
    try:
        strides = np.broadcast_to(array.make_layout_array(), shape).strides
    except ValueError:
        raise ValueError(f"could not broadcast an array of shape {array.shape} to shape {shape}") from None
    view = array.make_view(Broadcast(shape), shape, strides)
    view.writeable = False
    return view


def full(shape: Shape, value: Any, dtype: DType) -> Value:
    literal = DenseAttr.of(value, validate_dtype(dtype))
    return emit(tensorop.ConstantOp, shape=shape, dtype=dtype, kind="full", literal=literal)


def iota(size: int, dtype: DType = I64, start: Any = 0, step: Any = 1) -> Value:
    return emit(
        tensorop.ConstantOp, shape=(size,), dtype=dtype, kind="range", literal=DenseAttr.of([start, step], dtype)
    )


def constant(values: Any, dtype: DType | None = None) -> Value:
    """A traced array with the contents of `values`. Large ones become hidden arguments, not IR literals."""
    with np.errstate(over="ignore"):
        array = np.asarray(values, dtype)
    array = np.array(array, validate_dtype(array.dtype), order="C")
    array.flags.writeable = False
    trace = get_current_trace()
    if array.size <= 1:
        result = full(array.shape, array.flat[0] if array.size else 0, array.dtype)
    elif array.size <= MAX_DECIMAL_ELEMENTS:
        literal = DenseAttr.of(array)
        result = emit(tensorop.ConstantOp, shape=array.shape, dtype=array.dtype, kind="dense", literal=literal)
    else:
        feed = Feed(trace.script.bind(array), array)
        result = Tracer.of(trace.argument(tensor_type(array.shape, array.dtype), feed, Known.NOW))
    trace.cache_contents(result.ssa, array)
    return result


def _make_converter(dtype: DType) -> Callable[[Any], Any]:
    """A function that rounds a number to `dtype`, and returns a type that a kernel can take by value."""
    storage_type = dtype.type
    compute_type = get_compute_dtype(dtype).type
    return (lambda value: compute_type(storage_type(value))) if dtype in HALF_DTYPES else storage_type


_CONVERTERS = {dtype: _make_converter(dtype) for dtype in ELEMENT_TYPES}


def _pass_by_value(scalar: HostScalar, dtype: DType) -> Value:
    if kind(dtype) == "c":
        return apply("complex", *(_pass_by_value(part, get_real_dtype(dtype)) for part in (scalar.real, scalar.imag)))
    if (type(scalar.value) is not dtype.type and (dtype, type(scalar.value)) != (F64, float)) or dtype in HALF_DTYPES:
        scalar = compute_on_host(_CONVERTERS[dtype], scalar)
    trace = get_current_trace()
    if scalar.trace is not trace:
        raise make_escape_error()
    feed = Feed(scalar.name, scalar.value, scalar.contents)
    argument = trace.argument(element_type(get_compute_dtype(dtype)), feed, Known.WITH_GUARD)
    return cast(Tracer.of(trace.emit(tensorop.SplatOp, argument)), dtype)


def _convert_sequence(items: Sequence[Any], dtype: DType | None) -> Value:
    if not has_traced(items):
        return constant(items, dtype)
    return call(np.stack, [as_array(item, dtype) for item in items])


def as_array(value: Any, dtype: DType | None = None) -> Value:
    """`value` as a traced array of `dtype`. A `Tracer` that needs no cast is returned itself."""
    if isinstance(value, Tracer):
        return value if dtype is None else cast(value, dtype)
    if isinstance(value, HostScalar):
        return _pass_by_value(value, np.result_type(value.value) if dtype is None else dtype)
    if isinstance(value, (*NUMBERS, range)):
        return constant(value, dtype)
    if isinstance(value, ConstantArray):
        return constant(value.array, dtype)
    if isinstance(value, list | tuple):
        return _convert_sequence(value, dtype)
    if isinstance(value, Traced):
        return as_array(value.materialize(), dtype)
    return as_array(get_current_trace().foreign_array(value), dtype)


def as_strong_array(value: Any) -> Value:
    """Like `as_array`, but a traced Python number loses its weak type."""
    array = as_array(value)
    return array.as_result() if array.is_weak else array


def is_run_time_int(value: Any) -> bool:
    """Whether `value` is a traced Python int, such as a loop counter, which may overflow another operand's dtype."""
    return isinstance(value, Tracer) and get_operand_type(value) is int


def get_operand_type(value: Any) -> Any:
    """The dtype of an operand, or its Python type if that is weak."""
    if isinstance(value, Tracer):
        return _WEAK_TYPES.get(value.dtype.kind, value.dtype) if value.is_weak else value.dtype
    value = value.value if isinstance(value, HostScalar) else value
    return type(value) if is_weak(value) and type(value) is not bool else np.result_type(value)


def as_operand(value: Any) -> Value:
    """Like `as_array`, but a number is left unconverted until its dtype is resolved."""
    return value if isinstance(value, (Tracer, HostScalar, *NUMBERS)) else as_array(value)


def get_common_dtype(*operands: Any) -> DType:
    types = [get_operand_type(operand) for operand in operands]
    strong = [type_ for type_ in types if isinstance(type_, np.dtype)]
    if strong and kind(np.result_type(*strong)) == "f" and all(type_ is not complex for type_ in types):
        return np.result_type(*strong)
    return np.result_type(*(type_ if isinstance(type_, np.dtype) else type_(0) for type_ in types))


def promote_arrays(*values: Any) -> list[Value]:
    """The values as arrays of their common dtype."""
    operands = [as_operand(operand) for operand in values]
    dtype = get_common_dtype(*operands)
    return [as_array(operand, dtype) for operand in operands]


def as_inexact(value: Any) -> Value:
    """An array of floats or complex numbers: integers become f64."""
    array = as_array(value)
    return array if kind(array.dtype) in "fc" else cast(array, F64)


def widen_half(array: Tracer) -> Value:
    """16-bit floats as f32, for a formula of several steps that must round only once."""
    return cast(array, get_compute_dtype(array.dtype))


def get_axis_order(array: Tracer) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest."""
    strides = array.element_strides
    if any(stride == 0 and size > 1 for stride, size in zip(strides, array.shape, strict=True)):
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))


def copy_array(array: Tracer, order: str | None = None, like: Sequence[Tracer] = ()) -> Value:
    """A copy of `array` in NumPy's memory `order`. `K` and `A` follow the layout of the arrays in `like`."""
    templates = [operand for operand in like or [array] if operand.shape == array.shape]
    axes = tuple(range(array.ndim))
    if order == "F" or (order == "A" and templates and templates[0].flags.fnc):
        axes = axes[::-1]
    elif order == "K" and templates and all(template.layout for template in templates):
        axes = orders.pop() if len(orders := set(map(get_axis_order, templates))) == 1 else axes
    layout = None
    if axes != tuple(range(array.ndim)):
        sizes = [array.shape[axis] for axis in axes]
        layout = tuple(int(np.prod(sizes[axes.index(axis) + 1 :])) for axis in range(array.ndim))
    is_order_known = order in ("C", "F") or array.ndim < 2 or all(operand.is_row_major for operand in (array, *like))
    return Tracer(Storage(array.ssa, get_current_trace().scope, is_order_known), layout)


def where(condition: Any, x: Any, y: Any) -> Value:
    return apply("select", as_array(condition, np.dtype(bool)), *promote_arrays(x, y))


def store(target: Any, value: Any, casting: Any = "unsafe", mask: Any = True) -> None:
    """Assign to all of `target`, or where `mask` holds."""
    if not isinstance(target, Tracer):
        advice = "make it inside the function, pass it as an argument, or keep it in a global"
        raise GaiaError(f"cannot write traced values into this {type(target).__name__}: {advice}")
    value = as_operand(value)
    is_itself = isinstance(value, Tracer) and (value.storage, value.steps) == (target.storage, target.steps)
    if is_itself and target.writeable:
        return
    source = get_common_dtype(target, value) if is_weak(value) else get_operand_type(value)
    if casting != "unsafe" and not can_cast(source, target.dtype, casting):
        raise TypeError(f"cannot cast from {source} to {target.dtype} with the casting rule '{casting}'")
    array = as_array(value, target.dtype)
    extra = array.ndim - target.ndim
    if extra > 0 and set(array.shape[:extra]) == {1}:
        array = reshape_view(array, array.shape[extra:])
    array = broadcast(array, target.shape)
    target.assign((array if mask is True else broadcast(where(mask, array, target), target.shape)).ssa)


def can_cast(source: DType, target: DType, casting: Any) -> bool:
    return np.can_cast(source, target, casting) or (casting == "same_kind" and kind(source) == kind(target))


def raise_where(condition: Any, index: Any, size: int, cause: str) -> Value:
    """`index`, which must be below `size`, with a run-time check that raises `ValueError(cause)` on `condition`."""
    return emit(tensorop.WrapIndexOp, where(condition, size, index), size=size, message=VALUE_ERROR_PREFIX + cause)
