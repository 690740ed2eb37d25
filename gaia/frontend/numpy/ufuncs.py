"""Universal functions: NumPy picks the loop, and each becomes an operator from the table or a short formula."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from gaia.dialects.elements import BF16, BOOL, I64, U64, DType, get_value_range, kind
from gaia.dialects.scalars import OPERATORS
from gaia.frontend.arithmetic import COMPARISONS, UFUNCS
from gaia.frontend.numpy.checks import convert_python_int
from gaia.frontend.numpy.selection import Selection, apply_to_selections
from gaia.frontend.registry import REGISTRY, Topic, call, evaluate_now
from gaia.frontend.scalars import NUMBERS
from gaia.frontend.values import (
    Value,
    apply,
    as_array,
    as_operand,
    as_strong_array,
    broadcast,
    cast,
    copy_array,
    full,
    get_operand_type,
    is_run_time_int,
    reshape_view,
    store,
    validate_dtype,
    where,
)

implements = Topic("Ufunc methods")

_COMPARISONS = tuple(UFUNCS[comparison] for comparison in COMPARISONS)


def _make_complex_formula(name: str) -> Callable[[Value], Value]:
    return lambda x: apply(name, x) if kind(x.dtype) == "c" else x


def _make_logical_formula(name: str) -> Callable[..., Value]:
    return lambda *operands: apply(name, *(cast(operand, BOOL) for operand in operands))


def _modf(x: Value) -> tuple[Value, Value]:
    integral = np.trunc(x)
    return np.copysign(where(np.isinf(x), 0, x - integral), x), integral


def _ldexp(x: Value, exponent: Value) -> Value:
    compute_dtype = np.promote_types(x.dtype, np.float32)
    return cast(apply("ldexp", cast(x, compute_dtype), cast(np.clip(exponent, -9999, 9999), compute_dtype)), x.dtype)


FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{
        entry.numpy_function: partial(apply, name)
        for name, entry in reversed(OPERATORS.items())
        if isinstance(entry.numpy_function, np.ufunc)
    },
    np.positive: lambda x: x,
    np.conjugate: _make_complex_formula("conj"),
    np.fabs: partial(apply, "abs"),
    np.rint: partial(apply, "round"),
    np.square: lambda x: x * x,
    np.float_power: partial(apply, "pow"),
    np.deg2rad: lambda x: x * (np.pi / 180),
    np.radians: lambda x: x * (np.pi / 180),
    np.rad2deg: lambda x: x * (180 / np.pi),
    np.degrees: lambda x: x * (180 / np.pi),
    np.logical_and: _make_logical_formula("and"),
    np.logical_or: _make_logical_formula("or"),
    np.logical_xor: _make_logical_formula("xor"),
    np.logical_not: _make_logical_formula("not"),
    np.divmod: lambda x, y: (x // y, x % y),
    np.modf: _modf,
    np.frexp: lambda x: (apply("mantissa", x), apply("exponent", x)),
    np.ldexp: _ldexp,
}
"""By ufunc. The operands already have the types of the loop. Where operators share a ufunc, the first one counts."""

_SCIPY_FORMULAS: dict[str, Callable[..., Any]] = {"erf": partial(apply, "erf"), "expit": partial(apply, "sigmoid")}


def _find_formula(ufunc: np.ufunc) -> Callable[..., Any] | None:
    return FORMULAS.get(ufunc) or _SCIPY_FORMULAS.get(ufunc.__name__)


@cache
def _resolve_loop(
    ufunc: np.ufunc, types: tuple[Any, ...], dtype: DType | None, casting: Any, _: Any
) -> tuple[DType, ...]:
    """The last argument keeps `float` and f64 apart in the cache, though they compare equal."""
    if ufunc in _COMPARISONS and not any(isinstance(type_, np.dtype) for type_ in types):
        types = tuple(map(np.dtype, types))
    if any(type_ == BF16 for type_ in types):
        # NumPy's resolution knows no weak numbers for a dtype from outside, and would remember its wrong answer.
        weak = (float,) if ufunc is np.ldexp else (int, float)
        types = tuple(BF16 if any(type_ is cls for cls in weak) else type_ for type_ in types)
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    resolved = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature, casting=casting)
    return tuple(map(validate_dtype, resolved))


def resolve_loop_dtypes(
    ufunc: np.ufunc, operands: Any, dtype: Any = None, casting: str = "same_kind"
) -> tuple[DType, ...]:
    """The types of the inputs and then of the outputs."""
    types = tuple(map(get_operand_type, operands))
    return _resolve_loop(ufunc, types, None if dtype is None else np.dtype(dtype), casting, tuple(map(type, types)))


def _try_fast_power(base: Value, exponent: Any) -> Value | None:
    """NumPy's fast paths for a constant exponent, which differ from pow at infinities and signed zeros."""
    if kind(base.dtype) in "iu" and exponent < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return {-1: np.reciprocal, 0.5: np.sqrt, 2: np.square}.get(exponent, lambda _: None)(base)


def _mask_exponent(exponent: Any, mask: Any) -> Any:
    """Replace masked-out integer exponents by 0, so that a negative one does not raise."""
    if isinstance(exponent, Selection) and kind(exponent.dtype) == "i":
        return Selection(where(exponent.aligned_mask, exponent.full, 0), exponent.mask, exponent.axis)
    if mask is not True and np.ndim(exponent) and kind(as_array(exponent).dtype) == "i":
        return where(mask, exponent, 0)
    return exponent


def _compare_integers(ufunc: np.ufunc, operands: list[Value], dtypes: tuple[DType, ...]) -> Value | None:
    """NumPy compares integers by value, even where no one type holds both."""
    if any(map(is_run_time_int, operands)):
        return ufunc(*(as_strong_array(operand) if is_run_time_int(operand) else operand for operand in operands))
    if set(dtypes[:2]) == {I64, U64}:
        x, y = map(as_array, operands, dtypes)
        negative = (x if x.dtype == I64 else y) < 0
        if_negative = bool(ufunc(-1, 0) if x.dtype == I64 else ufunc(0, -1))
        return where(negative, if_negative, ufunc(cast(x, U64), cast(y, U64)))
    low, high = get_value_range(dtypes[0])
    if any(type(operand) is int and not low <= operand <= high for operand in operands):
        result = ufunc(*(np.sign(float(operand)) if type(operand) is int else 0 for operand in operands))
        return full(np.broadcast_shapes(*map(np.shape, operands)), result, BOOL)
    return None


def _cast_operand(value: Value, dtype: DType) -> Value:
    return as_array(convert_python_int(value, dtype), dtype)


def _evaluate_ufunc(ufunc: np.ufunc, operands: list[Value], dtypes: tuple[DType, ...]) -> Any:
    result = None
    formula = _find_formula(ufunc)
    assert formula is not None
    if ufunc in _COMPARISONS and kind(dtypes[0]) in "iu":
        result = _compare_integers(ufunc, operands, dtypes)
    elif ufunc is np.power and isinstance(operands[1], NUMBERS) and not np.iscomplexobj(operands[1]):
        result = _try_fast_power(as_array(operands[0], dtypes[0]), operands[1])
    return formula(*map(_cast_operand, operands, dtypes)) if result is None else result


@implements(np.ufunc.__call__, handles_out=True)
def call_ufunc(ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    outs = inputs[ufunc.nin :] or (out if isinstance(out, tuple) else (out,) * ufunc.nout)
    inputs = inputs[: ufunc.nin]
    if ufunc in REGISTRY:
        return call(ufunc, *inputs, out=outs[0], **options)
    if _find_formula(ufunc) is None:
        return evaluate_now(ufunc, *inputs, **options, **({} if outs[0] is None else {"out": outs}))
    if ufunc is np.power:
        inputs = inputs[0], _mask_exponent(inputs[1], where)
    if any(isinstance(operand, Selection) for operand in inputs) and where is True and not options:
        return apply_to_selections(ufunc, inputs, outs)
    return _call_elementwise(ufunc, [as_operand(operand) for operand in inputs], outs, where, **options)


def _call_elementwise(
    ufunc: np.ufunc,
    operands: list[Value],
    outs: Any,
    mask: Any,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
) -> Any:
    outputs = _evaluate_ufunc(ufunc, operands, resolve_loop_dtypes(ufunc, operands, dtype, casting))
    arrays = [operand for operand in operands if getattr(operand, "shape", ())]
    results = []
    for result, out in zip(outputs if ufunc.nout > 1 else (outputs,), outs, strict=True):
        if out is not None:
            store(out, result, casting, mask)
        elif mask is not True:
            result = broadcast(result, np.broadcast_shapes(result.shape, np.shape(mask)))
        results.append(copy_array(result, order, arrays).as_result() if out is None else out)
    return tuple(results) if ufunc.nout > 1 else results[0]


@implements(np.ufunc.outer, handles_out=True)
def outer(ufunc: np.ufunc, first: Any, second: Any, **options: Any) -> Value:
    x, y = as_array(first), as_array(second)
    return call_ufunc(ufunc, reshape_view(x, x.shape + (1,) * y.ndim), y, **options)
