"""The table of scalar operators: the types, NumPy semantics, C template and cost of each.

A keyword of kind letters (b, i, u, f, c) gives the implementation for those kinds: a C template, valid in both CUDA
and OpenCL, or a function that expands the operator into others. In a template, {0}, {1} and {2} are the operands, {T}
is the result type, {U} an unsigned type at least as wide as int, and {W} the width in bits. Each printer substitutes
its own syntax for any other name in capitals, such as {BITCAST}.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gaia.dialects.elements import (
    BF16,
    BOOL,
    C64,
    C128,
    F16,
    F32,
    F64,
    I32,
    U8,
    U16,
    U32,
    DType,
    get_real_dtype,
    kind,
)
from gaia.dialects.scalars import complex as complex_
from gaia.dialects.scalars import complex_functions, real
from gaia.dialects.scalars.registry import OPERATORS, Implementation, Operator, TypeRule
from gaia.dialects.scalars.symbolic import Complex

__all__ = ["OPERATORS", "Operator"]


def _keep_dtype(dtype: DType) -> DType:
    return dtype


def _make_fixed_rule(result: DType) -> TypeRule:
    return lambda _: result


def _define_operator(
    name: str,
    arity: int,
    numpy: Callable[..., Any],
    cost: int = 1,
    result: TypeRule | None = _keep_dtype,
    operand_dtypes: tuple[DType, ...] = (),
    **implementations: Implementation,
) -> None:
    by_kind = {letter: implementation for letters, implementation in implementations.items() for letter in letters}
    OPERATORS[name] = Operator(name, arity, numpy, by_kind, cost, result, operand_dtypes)


def _define_math_function(
    name: str, numpy: np.ufunc | Callable[..., Any], cost: int, c_name: str = "", **implementations: Implementation
) -> None:
    """Defines a float function of C's math library, named `c_name` there if that differs from `name`."""
    arity = numpy.nin if isinstance(numpy, np.ufunc) else 1
    arguments = ", ".join(f"{{{index}}}" for index in range(arity))
    _define_operator(name, arity, numpy, cost, _keep_dtype, (), f=f"{c_name or name}({arguments})", **implementations)


def _format_wrapping(symbol: str) -> str:
    """Signed overflow is undefined in C, and wraps in NumPy."""
    return f"({{T}})(({{U}}){{0}} {symbol} ({{U}}){{1}})"


def _wrap_scipy(name: str) -> Callable[..., Any]:
    def call_special(*operands: Any) -> Any:
        from scipy import special

        return getattr(special, name)(*operands)

    return call_special


def _numpy_cast(x: Any, to: DType) -> Any:
    return (x.real if kind(x.dtype) == "c" and kind(to) not in "bc" else x).astype(to)


def _numpy_complex(real: Any, imag: Any) -> Any:
    pairs = np.stack(np.broadcast_arrays(real, imag), axis=-1)
    return pairs.view(C64 if pairs.dtype == F32 else C128)[..., 0]


def _numpy_fma(x: Any, y: Any, z: Any) -> Any:
    return x.astype(F64) * y + z if x.dtype == F32 else x * y + z


def _numpy_ldexp(x: Any, exponent: Any) -> Any:
    return np.ldexp(x, np.clip(exponent, -(1 << 14), 1 << 14).astype(I32))


_BOOL_RESULT = _make_fixed_rule(BOOL)

# Conversions. A kernel holds no 16-bit floats: it has their bits, or their value in f32.
_define_operator("cast", 1, _numpy_cast, result=None, biuf=real.cast, c=complex_.cast)
_define_operator("convert", 1, _numpy_cast, result=None, biuf="({T}){0}")
_define_operator("bitcast", 1, np.ndarray.view, 0, result=None, iuf="{BITCAST}")
_define_operator("to_f16", 1, lambda x: x.astype(F16).view(U16), 1, _make_fixed_rule(U16), (F32,), f="{TO_F16}")
_define_operator("from_f16", 1, lambda bits: bits.view(F16), 1, _make_fixed_rule(F32), (U16,), u="{FROM_F16}")
_define_operator("to_bf16", 1, lambda x: x.astype(BF16).view(U16), 1, _make_fixed_rule(U16), (F32,), f=real.to_bf16)
_define_operator("from_bf16", 1, lambda bits: bits.view(BF16), 1, _make_fixed_rule(F32), (U16,), u=real.from_bf16)
_define_operator("complex", 2, _numpy_complex, 0, lambda part: C64 if part == F32 else C128, (F32, F64), f=Complex)
_define_operator("real", 1, np.real, 0, get_real_dtype, c=lambda z: z.real)
_define_operator("imag", 1, np.imag, 0, get_real_dtype, c=lambda z: z.imag)
_define_operator("conj", 1, np.conj, c=lambda z: Complex(z.real, -z.imag))

# Arithmetic
_define_operator("neg", 1, np.negative, iu="({T})(0 - ({U}){0})", f="-{0}", c=complex_.make_componentwise("neg"))
_define_operator(
    "add", 2, np.add, b="{0} | {1}", iu=_format_wrapping("+"), f="{0} + {1}", c=complex_.make_componentwise("add")
)
_define_operator("sub", 2, np.subtract, iu=_format_wrapping("-"), f="{0} - {1}", c=complex_.make_componentwise("sub"))
_define_operator("mul", 2, np.multiply, b="{0} & {1}", iu=_format_wrapping("*"), f="{0} * {1}", c=complex_.mul)
_define_operator("div", 2, np.divide, 8, f="{0} / {1}", c=complex_.div)
_define_operator("fma", 3, _numpy_fma, f="fma({0}, {1}, {2})", biuc=lambda x, y, z: x * y + z)
_define_operator(
    "recip", 1, np.reciprocal, 8, iu=lambda x: (1 / x.cast(F32)).cast(x.dtype), f=lambda x: 1 / x, c=complex_.recip
)
_define_operator("floordiv", 2, np.floor_divide, 30, iu=real.integer_floordiv, f=real.float_floordiv)
_define_operator("mod", 2, np.mod, 30, iu=real.integer_mod, f=real.float_mod)
_define_math_function("fmod", np.fmod, 30, iu=real.integer_fmod)
_define_math_function("pow", np.power, 60, iu=real.integer_pow, c=complex_functions.power)
_define_operator("gcd", 2, np.gcd, 800, iu=real.gcd)
_define_operator("lcm", 2, np.lcm, 830, iu=real.lcm)
_define_operator(
    "abs",
    1,
    np.abs,
    1,
    get_real_dtype,
    bu=real.identity,
    i=lambda x: (x < 0).select(-x, x),
    f="fabs({0})",
    c=lambda z: z.real.apply("hypot", z.imag),
)
_define_operator("sign", 1, np.sign, 3, iuf=real.sign, c=complex_.sign)
_define_operator("heaviside", 2, np.heaviside, 4, f=real.heaviside)

# Integer add, multiply, and truncating divide and remainder that assume no overflow and no division by zero.
_define_operator("plus", 2, np.add, iu="{0} + {1}")
_define_operator("times", 2, np.multiply, iu="{0} * {1}")
_define_operator("quotient", 2, lambda x, y: (x - np.fmod(x, y)) // y, 20, iu="{0} / {1}")
_define_operator("remainder", 2, np.fmod, 20, iu="{0} % {1}")

# Comparisons. max and min propagate NaN; fmax and fmin ignore it.
for _name, _numpy, _symbol in (
    ("lt", np.less, "<"),
    ("le", np.less_equal, "<="),
    ("gt", np.greater, ">"),
    ("ge", np.greater_equal, ">="),
):
    _define_operator(
        _name, 2, _numpy, 1, _BOOL_RESULT, biuf=f"{{0}} {_symbol} {{1}}", c=complex_.make_comparison(_name)
    )
_define_operator("eq", 2, np.equal, 1, _BOOL_RESULT, biuf="{0} == {1}", c=complex_.eq)
_define_operator("ne", 2, np.not_equal, 1, _BOOL_RESULT, biuf="{0} != {1}", c=lambda z, w: ~z.eq(w))
_define_operator("select", 3, np.where, biuf="{0} ? {1} : {2}", c=complex_.select)
_define_operator(
    "max",
    2,
    np.maximum,
    biu="{0} > {1} ? {0} : {1}",
    f="({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    c=lambda z, w: ((z >= w) | z.ne(z)).select(z, w),
)
_define_operator(
    "min",
    2,
    np.minimum,
    biu="{0} < {1} ? {0} : {1}",
    f="({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    c=lambda z, w: ((z <= w) | z.ne(z)).select(z, w),
)
_define_operator("fmax", 2, np.fmax, 3, biufc=lambda x, y: ((x >= y) | y.ne(y)).select(x, y))
_define_operator(
    "fmin",
    2,
    np.fmin,
    2,
    f="({0} <= {1}) | ({1} != {1}) ? {0} : {1}",
    biuc=lambda x, y: ((x <= y) | y.ne(y)).select(x, y),
)
_define_operator("relu", 1, lambda x: np.maximum(x, x.dtype.type(0)), iuf=lambda x: x.apply("max", 0))

# Bitwise operators. A shift by the width or more, or by a negative count, shifts everything out.
_define_operator("not", 1, np.invert, b="!{0}", iu="~{0}")
_define_operator("and", 2, np.bitwise_and, biu="{0} & {1}")
_define_operator("or", 2, np.bitwise_or, biu="{0} | {1}")
_define_operator("xor", 2, np.bitwise_xor, biu="{0} ^ {1}")
_define_operator("and_or", 3, lambda x, mask, y: x & mask | y, operand_dtypes=(U32,), u=lambda x, mask, y: x & mask | y)
_define_operator("shl", 2, np.left_shift, iu="({U}){1} < {W} ? ({T})(({U}){0} << {1}) : 0")
_define_operator(
    "shr", 2, np.right_shift, u="({U}){1} < {W} ? {0} >> {1} : 0", i="{0} >> (({U}){1} < {W} ? {1} : {W} - 1)"
)
_define_operator("popcount", 1, np.bitwise_count, 1, _make_fixed_rule(U8), u="{POPCOUNT}", i=real.signed_popcount)

# The parts of a float. The exponent of ldexp is a whole number, in the type of the first operand.
_define_operator(
    "isnan", 1, np.isnan, 1, _BOOL_RESULT, biu=real.emit_false, f="{0} != {0}", c=complex_.make_any_component("isnan")
)
_define_operator(
    "isinf",
    1,
    np.isinf,
    1,
    _BOOL_RESULT,
    biu=real.emit_false,
    f=lambda x: abs(x).eq(np.inf),
    c=complex_.make_any_component("isinf"),
)
_define_operator(
    "isfinite", 1, np.isfinite, 1, _BOOL_RESULT, biu=real.emit_true, fc=lambda x: ~(x.apply("isnan") | x.apply("isinf"))
)
_define_operator("signbit", 1, np.signbit, 1, _BOOL_RESULT, f=lambda x: x.as_scalar(1).apply("copysign", x) < 0)
_define_math_function("copysign", np.copysign, 1)
_define_math_function("nextafter", np.nextafter, 10)
_define_operator("spacing", 1, np.spacing, 12, f=real.spacing)
_define_operator("ldexp", 2, _numpy_ldexp, 20, f=real.ldexp)
_define_operator("mantissa", 1, lambda x: np.frexp(x)[0], 10, f=real.mantissa)
_define_operator("exponent", 1, lambda x: np.frexp(x)[1], 10, _make_fixed_rule(I32), f=real.exponent)
_define_math_function("ceil", np.ceil, 1, biu=real.identity)
_define_math_function("floor", np.floor, 1, biu=real.identity)
_define_math_function("trunc", np.trunc, 1, biu=real.identity)
_define_math_function("round", np.round, 1, "rint", iu=real.identity, c=complex_.make_componentwise("round"))

# Elementary functions
_define_math_function("sqrt", np.sqrt, 8, c=complex_functions.sqrt)
_define_math_function("rsqrt", lambda x: 1 / np.sqrt(x), 4, c=lambda z: 1 / complex_functions.sqrt(z))
_define_math_function("cbrt", np.cbrt, 20)
_define_operator("hypot", 2, np.hypot, 25, f=real.hypot)
_define_math_function("plain_hypot", np.hypot, 25, "hypot")
_define_math_function("exp", np.exp, 8, c=complex_functions.exp)
_define_math_function("exp2", np.exp2, 4, c=complex_functions.exp2)
_define_math_function("expm1", np.expm1, 20, c=complex_functions.expm1)
_define_math_function("log", np.log, 20, c=complex_functions.log)
_define_math_function("log2", np.log2, 20, c=complex_functions.make_logarithm(2))
_define_math_function("log10", np.log10, 20, c=complex_functions.make_logarithm(10))
_define_math_function("log1p", np.log1p, 25, c=complex_functions.log1p)
_define_math_function("sin", np.sin, 25, c=complex_functions.make_rotated_function(complex_functions.sinh))
_define_math_function("cos", np.cos, 25, c=complex_functions.cos)
_define_math_function("tan", np.tan, 30, c=complex_functions.make_rotated_function(complex_functions.tanh))
_define_math_function("sinpi", lambda x: _wrap_scipy("sindg")(180 * np.fmod(x, 2).astype(F64)), 15)
_define_math_function("cospi", lambda x: _wrap_scipy("cosdg")(180 * np.fmod(x, 2).astype(F64)), 15)
_define_math_function("asin", np.arcsin, 25, c=complex_functions.asin)
_define_math_function("acos", np.arccos, 25, c=complex_functions.acos)
_define_math_function("atan", np.arctan, 25, c=complex_functions.make_rotated_function(complex_functions.atanh))
_define_math_function("atan2", np.arctan2, 40)
_define_math_function("sinh", np.sinh, 25, c=complex_functions.sinh)
_define_math_function("cosh", np.cosh, 15, c=complex_functions.cosh)
_define_math_function("tanh", np.tanh, 15, c=complex_functions.tanh)
_define_math_function("asinh", np.arcsinh, 40, c=complex_functions.make_rotated_function(complex_functions.asin))
_define_math_function("acosh", np.arccosh, 40, c=complex_functions.acosh)
_define_math_function("atanh", np.arctanh, 40, c=complex_functions.atanh)
_define_math_function("erf", _wrap_scipy("erf"), 25)
_define_operator("logaddexp", 2, np.logaddexp, 40, f=real.logaddexp)
_define_operator("logaddexp2", 2, np.logaddexp2, 40, f=real.logaddexp2)
_define_operator("sigmoid", 1, _wrap_scipy("expit"), 20, f=real.sigmoid)
_define_operator("silu", 1, lambda x: x * _wrap_scipy("expit")(x), 20, f=real.silu)
_define_operator(
    "gelu", 1, lambda x: x * _wrap_scipy("expit")(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)), 25, f=real.gelu
)
_define_operator("gelu_erf", 1, lambda x: x * _wrap_scipy("ndtr")(x), 25, f=real.gelu_erf)

# Approximate (fast-math) intrinsics, within a few f32 ULPs, for results that are rounded to 16-bit floats.
_define_operator("coarse_exp", 1, np.exp, 4, operand_dtypes=(F32,), f=lambda x: x.apply("exp"))
# A target's coarse_exp2 and coarse_recip may flush subnormals, and its coarse_tanh may have an error of 2^-11.
_define_operator("coarse_exp2", 1, np.exp2, 2, operand_dtypes=(F32,), f=lambda x: x.apply("exp2"))
_define_operator("coarse_recip", 1, np.reciprocal, 1, operand_dtypes=(F32,), f=lambda x: 1 / x)
_define_operator("coarse_tanh", 1, np.tanh, 2, operand_dtypes=(F32,), f=lambda x: x.apply("tanh"))
_define_operator("coarse_div", 2, np.divide, 2, operand_dtypes=(F32,), f=lambda x, y: x / y)
