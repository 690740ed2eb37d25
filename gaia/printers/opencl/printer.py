"""The OpenCL C 1.2 printer. That version has no subgroups, so each thread is a subgroup of size 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, cast

from xdsl.dialects import gpu
from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType, dtype_of
from gaia.dialects.kernel import matrix, memory, values
from gaia.dialects.kernel.memory import get_storage_dtype
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import get_bool, get_int, get_ints
from gaia.dialects.scalars import OPERATORS
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.printers.c import CPrinter, Lanes
from gaia.printers.opencl.math_wrappers import WRAPPER_CALLS, WRAPPER_DEFINITIONS

LINEAR_THREAD_ID = "(get_local_id(2) * get_local_size(1) + get_local_id(1)) * get_local_size(0) + get_local_id(0)"
_WIDENING = {F16: "from_f16({0})", BF16: "as_float((uint){0} << 16)", BOOL: "{0} != 0"}
_UPPER_HALF = {F16: "from_f16({0} >> 16)", BF16: "as_float({0} & 0xffff0000u)"}
_NARROWING = {F16: "to_f16({0})", BF16: "to_bf16({0})", BOOL: "(uchar){0}"}

AMPERE_MACRO = "NVIDIA_AMPERE"
"""Defined for NVIDIA's GPUs from sm_80 on, whose driver takes PTX."""

# Intel's loop vectorizer reassociates float reductions and inductions, although no build option permits it.
_IN_ORDER = "IN_ORDER"
_IN_ORDER_DEFINITION = f"""#ifdef cl_intel_vec_len_hint
#define {_IN_ORDER} _Pragma("clang loop vectorize(disable)")
#else
#define {_IN_ORDER}
#endif"""
_REASSOCIABLE_OPERATORS = ("add", "sub", "mul", "div", "fma")


def _is_float_arithmetic(op: Operation) -> bool:
    is_arithmetic = isinstance(op, values.ApplyOp) and op.operator.data in _REASSOCIABLE_OPERATORS
    return is_arithmetic and dtype_of(op.results[0]) in (F32, F64)


def _format_min_max_helper(name: str) -> str:
    plain = cast(str, OPERATORS[name].implementations["f"]).format("x", "y")
    instruction = f'float z; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z;'
    body = f"#ifdef {AMPERE_MACRO}\n  {instruction}\n#else\n  return {plain};\n#endif"
    return f"float {name}_nan(float x, float y) {{\n{body}\n}}"


class OpenCLPrinter(CPrinter):
    LANGUAGE = "OpenCL"
    PRELUDE = """#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif"""
    TYPES: ClassVar = {
        BOOL: "uchar", I8: "char", I16: "short", I32: "int", I64: "long", U8: "uchar", U16: "ushort", U32: "uint",
        U64: "ulong", F16: "ushort", BF16: "ushort", F32: "float", F64: "double",
    }  # fmt: skip
    LITERAL_SUFFIXES: ClassVar = {I64: "L", U32: "u", U64: "UL", F32: "f"}
    SYNTAX: ClassVar = {
        "TO_F16": "to_f16({0})",
        "FROM_F16": "from_f16({0})",
        "POPCOUNT": "popcount({0})",
        "global": "__global ",
        memory.SharedOp.name: "__local ",
        memory.ConstantOp.name: "__constant ",
        "restrict": "restrict ",
        "arena": "__local uchar arena[{0}] __attribute__((aligned(128)));",
        "table": "__constant {0} {1}[{2}] __attribute__((aligned(128))) = {{{3}}};",
    }
    OPERATORS: ClassVar = {
        ("max", F32): "max_nan({0}, {1})",
        ("min", F32): "min_nan({0}, {1})",
        **{(name, dtype): form for (name, dtype, lane_count), form in WRAPPER_CALLS.items() if lane_count == 1},
    }
    HELPERS: ClassVar = {
        _IN_ORDER: _IN_ORDER_DEFINITION,
        **WRAPPER_DEFINITIONS,
        **{f"{name}_nan": _format_min_max_helper(name) for name in ("max", "min")},
        "atom_": "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
        "#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable",
        "to_f16": "ushort to_f16(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }",
        "from_f16": "float from_f16(ushort bits) { return vload_half(0, (const half *)&bits); }",
        "to_bf16": "ushort to_bf16(float x) { "
        "uint bits = as_uint(x); return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }",
    }

    def define_variables(self, type_: str, expressions: Sequence[str]) -> Lanes:
        """Omit `const` on a conditional, since Clang takes exponential time on chains of constant conditionals."""
        has_conditional = any("?" in text for text in expressions)
        return super().define_variables(type_.removeprefix("const ") if has_conditional else type_, expressions)

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        sizes = ", ".join(map(str, get_ints(kernel.known_block_size)))
        return f"__kernel __attribute__((reqd_work_group_size({sizes})))\nvoid {kernel.sym_name.data}({parameters})"

    def get_loop_prefix(self, loop: Operation) -> str:
        return f"{_IN_ORDER} " if any(map(_is_float_arithmetic, loop.walk())) else ""

    def format_bitcast(self, text: str, source: DType, result: DType) -> str:
        return f"as_{self.TYPES[result]}({text})"

    def print_load(self, op: memory.LoadOp, pointer: str, predicate: str | None) -> Lanes:
        dtype = get_storage_dtype(op.buffer)
        lane_count = get_lane_count(op.result)
        unit, count = (U32, lane_count // 2) if _is_packed_access(op) else (dtype, lane_count)
        type_ = f"{self.TYPES[unit]}{count if count > 1 else ''}"
        if lane_count == 1:
            read = f"*({pointer})"
        elif _is_unaligned(op):
            read = f"vload{lane_count}(0, {pointer})"
        else:
            read = f"*({self.get_address_space(op.buffer)}const {type_} *)({pointer})"
        (name,) = self.define_variables(type_, ["0" if predicate else read])
        if predicate:
            self.print_line(f"if ({predicate}) {name} = {read};")
        components = [name] if lane_count == 1 else [f"{name}.s{lane:x}" for lane in range(count)]
        if dtype not in _WIDENING:
            return components
        templates = [_WIDENING[dtype], _UPPER_HALF[dtype]] if count < lane_count else [_WIDENING[dtype]]
        widened = [template.format(component) for component in components for template in templates]
        return self.define_variables(f"const {self.get_type_name(dtype_of(op.result))}", widened)

    def print_store(self, op: memory.StoreOp, pointer: str, lanes: Lanes) -> None:
        dtype = get_storage_dtype(op.buffer)
        parts = [_NARROWING.get(dtype, "{0}").format(lane) for lane in lanes]
        if _is_packed_access(op):
            dtype = U32
            parts = [f"{low} | (uint){high} << 16" for low, high in zip(parts[::2], parts[1::2], strict=True)]
        type_ = f"{self.TYPES[dtype]}{len(parts)}"
        components = ", ".join(parts)
        if len(lanes) == 1:
            self.print_line(f"*({pointer}) = {components};")
        elif _is_unaligned(op):
            self.print_line(f"vstore{len(lanes)}(({type_})({components}), 0, {pointer});")
        else:
            self.print_line(f"*({self.get_address_space(op.buffer)}{type_} *)({pointer}) = ({type_})({components});")

    def format_atomic(self, name: str, buffer: SSAValue, pointer: str, *operands: SSAValue) -> str:
        dtype = dtype_of(operands[0])
        address = f"(volatile {self.get_address_space(buffer)}{self.TYPES[dtype]} *)({pointer})"
        prefix = "atom" if dtype.itemsize == 8 else "atomic"
        return f"{prefix}_{name}({address}, {', '.join(map(self.get_scalar, operands))})"

    def print_target_op(self, op: Operation) -> Sequence[Lanes] | None:
        match op:
            case values.IdOp():
                text = {
                    "thread": f"get_local_id({get_int(op.dimension)})",
                    "group": f"get_group_id({get_int(op.dimension)})",
                    "subgroup": LINEAR_THREAD_ID,
                    "lane": "0",
                }[op.level.data]
                return [self.define_variables("const int", [text])]
            case values.ShuffleOp() | values.SubgroupReduceOp():
                return [self.value_lanes[op.value]]
            case values.BallotOp():
                return [self.define_variables("const uint", self.value_lanes[op.condition])]
            case memory.BarrierOp() if not (op.threads or op.cluster):
                self.print_line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            case memory.AtomicOp() if dtype_of(op.value) not in (F32, F64):
                name = op.combiner.data.replace("sum", "add")
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                with self.print_guard(op.predicate):
                    self.print_line(f"{self.format_atomic(name, op.buffer, pointer, op.value)};")
            case memory.PollOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                return [self.define_variables("const ulong", [f"atom_add((volatile __global ulong *)({pointer}), 0)"])]
            case memory.TicketOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                return [self.define_variables("const int", [f"atomic_inc({pointer})"])]
            case memory.CompareExchangeOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                text = self.format_atomic("cmpxchg", op.buffer, pointer, op.expected, op.desired)
                return [self.define_variables(f"const {self.TYPES[dtype_of(op.result)]}", [text])]
            case memory.AsyncCopyOp():
                source = self.format_pointer(op.source, op.source_offset)
                destination = self.format_pointer(op.destination, op.destination_offset)
                for lane in range(get_int(op.elements)):
                    read = f"({source})[{lane}]"
                    if op.predicate:
                        read = f"{self.get_scalar(op.predicate)} ? {read} : 0"
                    self.print_line(f"({destination})[{lane}] = {read};")
            case memory.AsyncWaitOp() | memory.PrefetchOp():
                pass
            case matrix.OrderOp() if op.what.data in ("copy_commit", "subgroup"):
                pass
            case _:
                return None
        return []


def _get_access_lanes(op: memory.LoadOp | memory.StoreOp) -> int:
    return get_lane_count(op.result if isinstance(op, memory.LoadOp) else op.value)


def _is_unaligned(op: memory.LoadOp | memory.StoreOp) -> bool:
    """Whether only the elements are known to be aligned. A buffer's own alignment covers vectors up to its size."""
    return get_bool(op.unaligned) or _get_access_lanes(op) * get_storage_dtype(op.buffer).itemsize > BUFFER_ALIGNMENT


def _is_packed_access(op: memory.LoadOp | memory.StoreOp) -> bool:
    """Whether 16-bit floats move as a vector of pairs, which a GPU takes in one instruction."""
    return get_storage_dtype(op.buffer) in _UPPER_HALF and _get_access_lanes(op) >= 4 and not _is_unaligned(op)
