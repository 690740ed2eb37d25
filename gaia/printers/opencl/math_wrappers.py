"""Calls of OpenCL's elementary functions whose bits depend only on their arguments.

A driver may have another algorithm for each vector width, merge `sin` and `cos` of one angle into a `sincos` with
other bits, or select an algorithm for all lanes by one of them.
"""

from collections.abc import Iterator

from gaia.dialects.elements import F32, F64, DType

MIN_CALL_LANES = {F32: 16, F64: 8}
"""Each call on a CPU takes at least 512 bits. No register is wider, so longer vectors run the same code in parts."""

_TYPE_NAMES = {F32: "float", F64: "double"}

# Intel's compilers cannot merge a cosine with a sine in another function.
_SEPARATE_COSINE = """#if defined(cl_intel_vec_len_hint) || defined(cl_intel_subgroups)
__attribute__((noinline))
#endif
"""
_PLAIN_CALL = "{T} {NAME}_{T}({T} x) {{ return {NAME}(x); }}"

# If one lane is not below 2^23, PoCL 3.1 reduces all as large angles. That gives other bits, and fails for tiny ones.
_SEPARATE_LARGE_ANGLES = """{T} {NAME}_{T}({T} x) {{
#ifdef POCL_DEVICE_ADDRESS_BITS
  const int16 is_small = fabs(x) < 0x1p23f;
  const {T} result = {NAME}(is_small ? x : ({T})(0));
  return all(is_small) ? result : is_small ? result : {NAME}(x);
#else
  return {NAME}(x);
#endif
}}"""

# Intel's CPU driver runs a group's threads as lanes of a width that it selects, and its rsqrt differs between widths.
_SCALAR_RSQRT = """float rsqrt_float(float x) {
#ifdef cl_intel_vec_len_hint
  return 1 / sqrt(x);
#else
  return rsqrt(x);
#endif
}"""


def _iter_wrappers() -> Iterator[tuple[tuple[str, DType, int], str]]:
    yield ("rsqrt", F32, 1), _SCALAR_RSQRT
    for name in ("sin", "cos", "tan"):
        prefix = _SEPARATE_COSINE if name == "cos" else ""
        yield (name, F32, 16), prefix + _SEPARATE_LARGE_ANGLES.format(T="float16", NAME=name)
    for dtype, lane_count in ((F32, 1), (F64, 1), (F64, 8), (F64, 16)):
        type_name = _get_type_name(dtype, lane_count)
        yield ("cos", dtype, lane_count), _SEPARATE_COSINE + _PLAIN_CALL.format(T=type_name, NAME="cos")


def _get_type_name(dtype: DType, lane_count: int) -> str:
    return f"{_TYPE_NAMES[dtype]}{lane_count if lane_count > 1 else ''}"


def _get_wrapper_name(name: str, dtype: DType, lane_count: int) -> str:
    return f"{name}_{_get_type_name(dtype, lane_count)}"


_WRAPPERS = dict(_iter_wrappers())

WRAPPER_CALLS = {key: f"{_get_wrapper_name(*key)}({{0}})" for key in _WRAPPERS}
"""By operator, element type and lane count: the C form that replaces the operator table's."""

WRAPPER_DEFINITIONS = {f"{_get_wrapper_name(*key)}(": text for key, text in _WRAPPERS.items()}
