"""Scalar ops and memory accesses, vectorized over iteration points. The `opnode` and `domain` tiers share these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects import indexed
from gaia.dialects.elements import I64, Array, DType, dtype_of, get_unsigned_dtype, kind
from gaia.dialects.errors import GaiaError, make_check_error, prefix_location
from gaia.dialects.index import extent_of
from gaia.dialects.operation import AccessOp, get_bool
from gaia.dialects.scalars import COMBINERS, OPERATORS, Combiner, Scalar
from gaia.dialects.scalars.ops import OperatorOp, ScalarLiteralOp


def make_unsupported_error(op: Operation) -> GaiaError:
    return GaiaError(f"the interpreter cannot run {op.name}", op.location)


class VectorizedEvaluator:
    """Each value is an array that broadcasts over the iteration points."""

    def __init__(self) -> None:
        self.values: dict[SSAValue, Array] = {}

    def evaluate_access(self, op: AccessOp) -> tuple[list[Array], Array]:
        """Return the op's indices, and the mask of the points at which its guards are true."""
        variables = {variable: self.values[symbol] for variable, symbol in op.get_bindings()}
        mask = np.asarray(True)
        for guard in op.access.data.guards:
            mask = mask & (guard.evaluate(variables) >= 0)
        return [np.asarray(index.evaluate(variables)) for index in op.access.data.indices], np.asarray(mask)

    def evaluate_op(self, op: Operation) -> Sequence[Array]:
        match op:
            case OperatorOp():
                operands = [self.values[operand] for operand in op.operands]
                return [op.scalar_operator.evaluate(operands, op.declared_dtype)]
            case ScalarLiteralOp():
                return [op.literal.array]
            case indexed.IndexValueOp():
                return [self.evaluate_access(op)[0][0].astype(dtype_of(op.result))]
            case indexed.PredicateOp():
                return [self.evaluate_access(op)[1]]
            case indexed.ClampIndexOp():
                return [_clamp_index(self.values[op.input], extent_of(op.result), get_bool(op.wrap))]
            case indexed.RuntimeCheckOp():
                if np.any(self.evaluate_access(op)[1] & ~self.values[op.condition]):
                    raise make_check_error(prefix_location(op.message.data, op.location))
                return []
        raise make_unsupported_error(op)


def _clamp_index(value: Array, extent: int, wrap: bool) -> Array:
    signed: Array = (np.minimum(value, extent) if value.dtype == np.uint64 else value).astype(I64)
    if wrap:
        signed = np.where(signed < 0, signed + extent, signed)
    return np.asarray(signed.clip(0, extent - 1))


def view_as_real(array: Array) -> Array:
    """Return a view in which a complex array has a trailing axis for the real and imaginary components."""
    return array[..., None].view(array.real.dtype) if kind(array.dtype) == "c" else array


def _check_range(op: Operation, shape: Sequence[int], indices: Sequence[Array], mask: Array) -> None:
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if np.any(out_of_bounds := mask & ((index < 0) | (index >= size))):
            value = np.broadcast_to(index, out_of_bounds.shape)[out_of_bounds][0]
            raise GaiaError(f"{op.name} reaches index {value} on axis {axis} of shape {list(shape)}", op.location)


def load_masked(op: Operation, source: Array, indices: Sequence[Array], mask: Array) -> Array:
    """Return `source[indices]` where `mask` is true, and 0 elsewhere."""
    _check_range(op, source.shape, indices, mask)
    if not mask.any():
        return np.zeros((), source.dtype)
    if mask.all():
        return np.asarray(source[tuple(indices)])
    clamped = tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, source.shape, strict=True))
    return np.where(mask, source[clamped], np.zeros((), source.dtype))


def store_masked(
    op: Operation, target: Array, indices: Sequence[Array], mask: Array, value: Array, combiner: str | None = None
) -> tuple[Array, ...]:
    """Write `value` where `mask` is true, and return the written indices, as a key for `target[None]`."""
    _check_range(op, target.shape, indices, mask)
    mask, value, *broadcast_indices = np.broadcast_arrays(mask, value, np.asarray(0), *indices)
    written = tuple(index[mask] for index in broadcast_indices)
    value = value[mask].astype(target.dtype)
    if combiner:
        cast(Any, OPERATORS[COMBINERS[combiner].operator].numpy_function).at(target[None], written, value)
        return written
    target[None][written] = value
    bits_dtype = get_unsigned_dtype(target.dtype)
    if not np.array_equal(target[None][written].view(bits_dtype), value.view(bits_dtype)):
        raise GaiaError(f"{op.name} writes different values to one element", op.location)
    return written


class ArrayScalar(Scalar):
    """A `Scalar` that evaluates eagerly on NumPy arrays."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.dtype = array.dtype

    def emit_literal(self, value: complex, dtype: DType) -> Scalar:
        return ArrayScalar(np.asarray(value, dtype))

    def emit_operator(self, operator: str, operands: Sequence[Scalar], to: DType | None) -> Scalar:
        arrays = [cast(ArrayScalar, operand).array for operand in operands]
        return ArrayScalar(OPERATORS[operator].evaluate(arrays, to))


def _combine_slices(combiner: Combiner, state: Sequence[Array], earlier: slice, later: slice) -> list[Array]:
    operands = ([ArrayScalar(array[..., part]) for array in state] for part in (earlier, later))
    return [cast(ArrayScalar, result).array for result in combiner.combine_states(*operands)]


def reduce_last_axis(combiner: Combiner, state: Sequence[Array]) -> list[Array]:
    """Reduce the last axis pairwise, to length 1."""
    while (length := state[0].shape[-1]) > 1:
        even_length = length - length % 2
        pairs = _combine_slices(combiner, state, slice(0, even_length, 2), slice(1, even_length, 2))
        state = [np.concatenate([new, old[..., even_length:]], -1) for new, old in zip(pairs, state, strict=True)]
    return list(state)


def scan_last_axis(combiner: Combiner, state: Sequence[Array]) -> list[Array]:
    """Return the inclusive scan along the last axis (Hillis-Steele)."""
    distance = 1
    while distance < state[0].shape[-1]:
        combined = _combine_slices(combiner, state, slice(0, -distance), slice(distance, None))
        state = [np.concatenate([old[..., :distance], new], -1) for new, old in zip(combined, state, strict=True)]
        distance *= 2
    return list(state)
