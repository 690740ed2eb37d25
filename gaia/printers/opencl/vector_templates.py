"""OpenCL C templates for operators on vectors, and workarounds for CPU drivers' bugs and slow paths."""

from collections.abc import Iterator

from gaia.dialects.elements import BF16, BOOL, F16, F32, F64, I64, U64
from gaia.dialects.kernel.memory import VECTOR_LANES
from gaia.printers.opencl.printer import OpenCLPrinter

# {T} is the result's type and {N} its size; {U} and {S} are the unsigned and signed types as wide as the operands.
_COMMON_TEMPLATES = {
    "select": "convert_{S}({0}) ? {1} : {2}",
    "convert": "convert_{T}({0})",
    "bitcast": "as_{T}({0})",
    "to_f16": "to_f16x{N}({0})",
    "from_f16": "from_f16x{N}({0})",
    "popcount": "convert_{T}(popcount({0}))",
    "shl": "as_{U}({1}) < ({U})({W}) ? {0} << {1} : ({T})(0)",
}
_WRAPPING_TEMPLATES = {
    "neg": "as_{T}(-as_{U}({0}))",
    "add": "as_{T}(as_{U}({0}) + as_{U}({1}))",
    "sub": "as_{T}(as_{U}({0}) - as_{U}({1}))",
    "mul": "as_{T}(as_{U}({0}) * as_{U}({1}))",
}
_MASK_TEMPLATES = {
    "convert": "convert_{T}(-{0})",
    "not": "~{0}",
    "max": "{0} | {1}",
    "min": "{0} & {1}",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
    "gt": "{0} & ~{1}",
    "ge": "{0} | ~{1}",
}
VECTOR_TEMPLATES = {
    "f": _COMMON_TEMPLATES,
    "b": _COMMON_TEMPLATES | _MASK_TEMPLATES,
    "u": _COMMON_TEMPLATES | _WRAPPING_TEMPLATES | {"shr": "{1} < ({U})({W}) ? {0} >> {1} : ({T})(0)"},
    "i": _COMMON_TEMPLATES | _WRAPPING_TEMPLATES | {"shr": "{0} >> (as_{U}({1}) < ({U})({W}) ? {1} : ({T})({W} - 1))"},
}
"""By the kind of the operands, for the operators whose template in the operator table is valid only for scalars."""
WIDENING = {
    F16: "from_f16x{N}({0})",
    BF16: "as_float{N}(convert_uint{N}({0}) << 16)",
    BOOL: "convert_int{N}({0} != (uchar)0)",
}
NARROWING = {F16: "to_f16x{N}({0})", BF16: "to_bf16x{N}({0})", BOOL: "convert_uchar{N}(-{0})"}
_HELPERS = {
    "to_f16x{N}(": "ushort{N} to_f16x{N}(float{N} x) {{ "
    "ushort{N} bits; vstore_half{N}_rte(x, 0, (half *)&bits); return bits; }}",
    "from_f16x{N}(": "float{N} from_f16x{N}(ushort{N} bits) {{ return vload_half{N}(0, (const half *)&bits); }}",
    "to_bf16x{N}(": "ushort{N} to_bf16x{N}(float{N} x) {{ uint{N} bits = as_uint{N}(x); "
    "return convert_ushort{N}(x != x ? (uint{N})(0x7fc0) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16); }}",
}

_SCALARIZED_TEMPLATE = """{T}{N} {NAME}_{T}{N}({T}{N} x, {T}{N} y) {{
{FAST_PATH}
  {T} xs[{N}], ys[{N}];
  vstore{N}(x, 0, xs);
  vstore{N}(y, 0, ys);
  for (int lane = 0; lane < {N}; lane++) xs[lane] = {NAME}(xs[lane], ys[lane]);
  return vload{N}(0, xs);
}}"""
# With a small quotient, one fma gives the remainder exactly.
_SMALL_QUOTIENT = """  {T}{N} a = fabs(x), b = fabs(y), q = trunc(a / b), r = fma(-q, b, a);
  q = r < 0 ? q - 1 : r >= b ? q + 1 : q;
  if (all((q < %s) & (b < INFINITY))) return copysign(fma(-q, b, a), x);"""
# On vectors of doubles, PoCL 3.1's fmod can loop for ever, and its pow lets a special value corrupt other lanes.
FAST_PATHS = {
    ("fmod", F32): _SMALL_QUOTIENT % "0x1p21f",
    ("fmod", F64): _SMALL_QUOTIENT % "0x1p50",
    ("pow", F64): "#ifndef POCL_DEVICE_ADDRESS_BITS\n  return pow(x, y);\n#endif",
}
# With AVX-512, Intel's compiler can give wrong lanes 8 and 9 where it sees that such a vector was shuffled, and then
# narrows it.
OPAQUE_VECTOR_TYPES = ((I64, 16), (U64, 16))
_OPAQUE_TEMPLATE = """{T} opaque_{T}({T} x) {{
#ifdef cl_intel_vec_len_hint
  volatile {T} kept = x;
  x = kept;
#endif
  return x;
}}"""


def _iter_helpers(size: int) -> Iterator[tuple[str, str]]:
    yield from ((name.format(N=size), text.format(N=size)) for name, text in _HELPERS.items())
    for vector in (f"{OpenCLPrinter.TYPES[dtype]}{size}" for dtype, lanes in OPAQUE_VECTOR_TYPES if lanes == size):
        yield f"opaque_{vector}(", _OPAQUE_TEMPLATE.format(T=vector)
    for (name, dtype), fast_path in FAST_PATHS.items():
        fields = {"T": OpenCLPrinter.TYPES[dtype], "N": size, "NAME": name}
        definition = _SCALARIZED_TEMPLATE.format(FAST_PATH=fast_path.format(**fields), **fields)
        yield "{NAME}_{T}{N}(".format(**fields), definition


# PoCL scalarizes vloadn, vstoren and shuffle2. OpenCL's prefetch is a call, or nothing at all.
_MACROS = {
    # Without this, it may compute in halves of its widest registers.
    "WIDE ": """#ifdef POCL_DEVICE_ADDRESS_BITS
#define WIDE __attribute__((min_vector_width(512)))
#else
#define WIDE
#endif""",
    "LOAD(": """#ifdef POCL_DEVICE_ADDRESS_BITS
#define LOAD(SPACE, T, N, p) ((SPACE const struct __attribute__((packed, may_alias)) { T##N lanes; } *)(p))->lanes
#else
#define LOAD(SPACE, T, N, p) vload##N(0, p)
#endif""",
    "STORE(": """#ifdef POCL_DEVICE_ADDRESS_BITS
#define STORE(SPACE, T, N, x, p) ((SPACE struct __attribute__((packed, may_alias)) { T##N lanes; } *)(p))->lanes = x
#else
#define STORE(SPACE, T, N, x, p) vstore##N(x, 0, p)
#endif""",
    # It needs an aligned address. Other cores see it after the atomic add by which a worker reports completion.
    "STREAMING_STORE(": """#if defined(POCL_DEVICE_ADDRESS_BITS) || defined(cl_intel_vec_len_hint)
#define STREAMING_STORE(SPACE, T, N, x, p) do { if ((ulong)(p) % sizeof(T##N)) STORE(SPACE, T, N, x, p); \\
  else __builtin_nontemporal_store(x, (SPACE T##N *)(p)); } while (0)
#else
#define STREAMING_STORE STORE
#endif""",
    "PICK(": """#ifdef POCL_DEVICE_ADDRESS_BITS
#define LISTED(...) __VA_ARGS__
#define PICK(T, x, y, MASK, lanes) as_##T(__builtin_shufflevector(x, y, LISTED lanes))
#else
#define PICK(T, x, y, MASK, lanes) shuffle2(x, y, (MASK)lanes)
#endif""",
    "FETCH(": """#if defined(POCL_DEVICE_ADDRESS_BITS) || defined(cl_intel_vec_len_hint)
#define FETCH(p) __builtin_prefetch((const void *)(ulong)(p))
#else
#define FETCH(p) prefetch(p, 1)
#endif""",
}

HELPERS = _MACROS | dict(pair for size in VECTOR_LANES[1:] for pair in _iter_helpers(size))
