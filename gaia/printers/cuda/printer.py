"""The CUDA-C printer. Its output needs no headers, so that NVRTC can compile it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from xdsl.dialects import gpu
from xdsl.ir import Operation, SSAValue

from gaia.dialects import gpu_attributes
from gaia.dialects.elements import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    HALF_DTYPES,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    DType,
    dtype_of,
    get_unsigned_dtype,
    kind,
)
from gaia.dialects.kernel import TensorMapType, memory, values
from gaia.dialects.kernel.host import is_grid_dependency_wait
from gaia.dialects.kernel.memory import get_storage_dtype
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import get_bool, get_int, get_ints
from gaia.printers.c import ELEMENTARY_FUNCTIONS, CPrinter, Lanes
from gaia.printers.cuda import ptx

_VECTOR_TYPE_PREFIXES = {I32: "int", U32: "uint", F32: "float", I64: "longlong", U64: "ulonglong", F64: "double"}
_BITCAST_INTRINSICS = {
    F32: ("__float_as_uint", "__uint_as_float"),
    F64: ("__double_as_longlong", "__longlong_as_double"),
}
_LINEAR_THREAD_ID = "((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x)"

# NVRTC evaluates a function of a known argument with the host's math library, whose bits differ from the GPU's.
_OPAQUE_DEFINITIONS = """__device__ inline float opaque(float x) { asm("" : "+f"(x)); return x; }
__device__ inline double opaque(double x) { asm("" : "+d"(x)); return x; }"""


class CudaPrinter(CPrinter):
    LANGUAGE = "CUDA"
    TYPES: ClassVar = {
        BOOL: "unsigned char", I8: "signed char", I16: "short", I32: "int", I64: "long long", U8: "unsigned char",
        U16: "unsigned short", U32: "unsigned", U64: "unsigned long long", F16: "unsigned short",
        BF16: "unsigned short", F32: "float", F64: "double",
    }  # fmt: skip
    LITERAL_SUFFIXES: ClassVar = {I64: "LL", U32: "u", U64: "ULL", F32: "f"}
    SYNTAX: ClassVar = {
        "TO_F16": "(unsigned short)pair_f16({0}, 0)",
        "FROM_F16": "from_f16({0})",
        "POPCOUNT": "__popcll({0})",
        "restrict": "__restrict__ ",
        "arena": "extern __shared__ __align__(1024) unsigned char arena[];",
        "table": "__constant__ __align__(16) {0} {1}[{2}] = {{{3}}};",
    }
    OPERATORS: ClassVar = {
        ("max", F32): "max_nan({0}, {1})",
        ("min", F32): "min_nan({0}, {1})",
        ("fmin", F32): "fminf({0}, {1})",
        ("to_bf16", F32): "(unsigned short)pair_bf16({0}, 0)",
        ("coarse_exp", F32): "__expf({0})",
        ("coarse_exp2", F32): "coarse_exp2({0})",
        ("coarse_recip", F32): "coarse_recip({0})",
        ("coarse_tanh", F32): "coarse_tanh({0})",
        ("and_or", U32): "and_or({0}, {1}, {2})",
        ("coarse_div", F32): "coarse_div({0}, {1})",
    }
    HELPERS: ClassVar = {**ptx.HELPERS, "opaque(": _OPAQUE_DEFINITIONS}

    def get_operator_template(self, operator: str, source: DType, result: DType) -> str:
        text = super().get_operator_template(operator, source, result)
        return text.replace("{0}", "opaque({0})") if operator in ELEMENTARY_FUNCTIONS else text

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        bounds = [
            prod(get_ints(kernel.known_block_size)),
            gpu_attributes.get_int_attribute(kernel, gpu_attributes.OCCUPANCY_ATTRIBUTE),
        ]
        arguments = ", ".join(str(bound) for bound in bounds if bound)
        return f'extern "C" __global__ void __launch_bounds__({arguments})\n{kernel.sym_name.data}({parameters})'

    def declare_parameter(self, parameter: SSAValue, aliased: bool) -> str:
        if not isinstance(parameter.type, TensorMapType):
            # The compiler may move a load through a restricted pointer above the wait for the kernel that writes it.
            waits = any(map(is_grid_dependency_wait, parameter.owner.walk()))
            return super().declare_parameter(parameter, aliased or waits)
        (name,) = self.value_lanes[parameter] = [f"p{next(self.name_counter)}"]
        return f"const __grid_constant__ TensorMap {name}"

    def format_bitcast(self, text: str, source: DType, result: DType) -> str:
        text = f"{_BITCAST_INTRINSICS[source][0]}({text})" if source in _BITCAST_INTRINSICS else text
        if result in _BITCAST_INTRINSICS:
            return f"{_BITCAST_INTRINSICS[result][1]}({text})"
        return f"({self.TYPES[result]}){text}"

    # An access moves at most 16 bytes, and packs narrow elements into 32-bit words.

    def split_access(
        self, op: memory.LoadOp | memory.StoreOp, lane_count: int, pointer: str
    ) -> list[tuple[str, str, int]]:
        """Return the C type, the pointer, and the count of words or elements, for each instruction of an access."""
        dtype = get_storage_dtype(op.buffer)
        lanes_per_access = 1 if get_bool(op.unaligned) else min(lane_count, 16 // dtype.itemsize)
        unit = (
            dtype
            if dtype.itemsize >= 4 or lanes_per_access == 1
            else U16
            if lanes_per_access * dtype.itemsize == 2
            else U32
        )
        count = lanes_per_access * dtype.itemsize // unit.itemsize
        type_ = self.TYPES[unit] if count == 1 else f"{_VECTOR_TYPE_PREFIXES[unit]}{count}"
        return [
            (type_, f"{pointer} + {first}" if first else pointer, count)
            for first in range(0, lane_count, lanes_per_access)
        ]

    def print_load(self, op: memory.LoadOp, pointer: str, predicate: str | None) -> Lanes:
        dtype = get_storage_dtype(op.buffer)
        lane_count = get_lane_count(op.result)
        words: Lanes = []
        for type_, address, count in self.split_access(op, lane_count, pointer):
            read = f"*(const {type_} *)({address})"
            (name,) = self.define_variables(type_, ["{}" if predicate else read])
            if predicate:
                self.print_line(f"if ({predicate}) {name} = {read};")
            words += [name] if count == 1 else [f"{name}.{component}" for component in "xyzw"[:count]]
        if dtype.itemsize >= 4:
            return words
        parts = [self.format_unpack(word, part, dtype) for word in words for part in range(lane_count // len(words))]
        return self.define_variables(f"const {self.get_type_name(dtype_of(op.result))}", parts)

    def format_unpack(self, word: str, part: int, dtype: DType) -> str:
        if dtype == BF16:
            return f"__uint_as_float({word} & 0xffff0000u)" if part else f"__uint_as_float((unsigned){word} << 16)"
        shifted = f"({word} >> {8 * dtype.itemsize * part})" if part else word
        bits = f"({self.TYPES[dtype]}){shifted}"
        return f"from_f16({bits})" if dtype == F16 else bits

    def format_pack(self, lanes: Lanes, dtype: DType) -> str:
        if dtype in HALF_DTYPES:
            return f"pair_{'f16' if dtype == F16 else 'bf16'}({', '.join([*lanes, '0'][:2])})"
        if len(lanes) == 1:
            return lanes[0]
        bits = self.TYPES[get_unsigned_dtype(dtype)]
        return " | ".join(f"(unsigned)({bits}){lane} << {8 * dtype.itemsize * part}" for part, lane in enumerate(lanes))

    def print_store(self, op: memory.StoreOp, pointer: str, lanes: Lanes) -> None:
        accesses = self.split_access(op, len(lanes), pointer)
        lanes_per_word = len(lanes) // sum(count for _, _, count in accesses)
        dtype = get_storage_dtype(op.buffer)
        words = (
            self.format_pack(lanes[first : first + lanes_per_word], dtype)
            for first in range(0, len(lanes), lanes_per_word)
        )
        for type_, address, count in accesses:
            components = ", ".join(next(words) for _ in range(count))
            self.print_line(f"*({type_} *)({address}) = {components if count == 1 else f'make_{type_}({components})'};")

    def format_atomic(self, op: memory.AtomicOp) -> str:
        dtype = dtype_of(op.value)
        lanes = self.value_lanes[op.value]
        name = op.combiner.data.replace("sum", "add").title()
        # Only max and min tell signed from unsigned, and 64-bit forms of the others exist only for unsigned.
        element = dtype if kind(dtype) == "f" or name in ("Max", "Min") else get_unsigned_dtype(dtype)
        type_ = self.TYPES[element] if len(lanes) == 1 else f"float{len(lanes)}"
        value = f"({type_}){lanes[0]}" if len(lanes) == 1 else f"make_{type_}({', '.join(lanes)})"
        return f"atomic{name}(({type_} *)({self.format_pointer(op.buffer, op.offset, op.displacement)}), {value});"

    def print_target_op(self, op: Operation) -> Sequence[Lanes] | None:
        match op:
            case values.IdOp():
                axis = "xyz"[get_int(op.dimension)]
                expressions = {
                    "thread": f"threadIdx.{axis}",
                    "group": f"blockIdx.{axis}",
                    "subgroup": f"{_LINEAR_THREAD_ID} / 32",
                    "lane": f"{_LINEAR_THREAD_ID} % 32",
                }
                return [self.define_variables("const int", [expressions[op.level.data]])]
            case values.ShuffleOp():
                name = f"__shfl_{op.mode.data}_sync".replace("_index", "")
                calls = [f"{name}(~0u, {lane}, {self.get_scalar(op.lane)})" for lane in self.value_lanes[op.value]]
                return [self.define_variables(f"const {self.get_type_name(dtype_of(op.value))}", calls)]
            case values.BallotOp():
                ballot = f"__ballot_sync(~0u, {self.get_scalar(op.condition)})"
                return [self.define_variables("const unsigned", [ballot])]
            case values.SubgroupReduceOp():
                type_ = self.get_type_name(dtype_of(op.value))
                name = op.combiner.data.replace("sum", "add")
                operand = f"{'' if name in ('max', 'min') else '(unsigned)'}{self.get_scalar(op.value)}"
                return [self.define_variables(f"const {type_}", [f"__reduce_{name}_sync(~0u, {operand})"])]
            case memory.PeerOp():
                pointer = f"{self.TYPES[get_storage_dtype(op.buffer)]} *"
                mapped = f"__cluster_map_shared_rank({self.get_scalar(op.buffer)}, {self.get_scalar(op.rank)})"
                return [self.define_variables(f"{pointer}const", [f"({pointer}){mapped}"])]
            case memory.PollOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                type_ = self.TYPES[U64]
                return [self.define_variables(f"const {type_}", [f"*(volatile {type_} *)({pointer})"])]
            case memory.AtomicOp():
                with self.print_guard(op.predicate):
                    self.print_line(self.format_atomic(op))
            case memory.TicketOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                return [self.define_variables("const int", [f"atomicAdd({pointer}, 1)"])]
            case memory.CompareExchangeOp():
                type_ = self.get_type_name(dtype_of(op.result))
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                operands = f"{self.get_scalar(op.expected)}, {self.get_scalar(op.desired)}"
                call = f"atomicCAS(({type_} *)({pointer}), {operands})"
                return [self.define_variables(f"const {type_}", [call])]
            case memory.BarrierOp() if not (op.threads or op.cluster):
                self.print_line("__syncthreads();")
            case _:
                return ptx.print_instruction(self, op)
        return []
