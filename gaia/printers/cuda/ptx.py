"""Inline PTX for the ops that CUDA-C cannot express: tensor core MMA, TMA, mbarriers and asynchronous copies."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import F32, dtype_of
from gaia.dialects.kernel import host, matrix, memory
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import get_bool, get_int
from gaia.printers.c import CPrinter, Lanes


def _format_binary_helper(name: str, instruction: str, before_ampere: str = "") -> str:
    body = f'float z; asm("{instruction} %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z;'
    if before_ampere:
        body = f"\n#if __CUDA_ARCH__ >= 800\n  {body}\n#else\n  return {before_ampere};\n#endif\n"
    return f"__device__ inline float {name}(float x, float y) {{ {body} }}"


def _format_approximate_helper(name: str, instruction: str) -> str:
    body = f'float z; asm("{instruction} %0, %1;" : "=f"(z) : "f"(x)); return z;'
    return f"__device__ inline float {name}(float x) {{ {body} }}"


def _format_pack_helper(format_: str, before_ampere: str) -> str:
    return (
        f"__device__ inline unsigned pair_{format_}(float low, float high) {{\n#if __CUDA_ARCH__ >= 800\n"
        f'  unsigned z; asm("cvt.rn.{format_}x2.f32 %0, %2, %1;" : "=r"(z) : "f"(low), "f"(high)); return z;\n#else\n'
        f"  auto bits = [](float x) -> unsigned {{ {before_ampere} }};\n"
        "  return bits(low) | bits(high) << 16;\n#endif\n}"
    )


HELPERS = {
    "TensorMap": "struct __align__(64) TensorMap { unsigned long long words[16]; };",
    "max_nan": _format_binary_helper("max_nan", "max.NaN.f32", "(x > y) | (x != x) ? x : y"),
    "min_nan": _format_binary_helper("min_nan", "min.NaN.f32", "(x < y) | (x != x) ? x : y"),
    "coarse_div": _format_binary_helper("coarse_div", "div.full.f32"),
    "coarse_exp2": _format_approximate_helper("coarse_exp2", "ex2.approx.ftz.f32"),
    "coarse_recip": _format_approximate_helper("coarse_recip", "rcp.approx.ftz.f32"),
    "coarse_tanh": _format_approximate_helper("coarse_tanh", "tanh.approx.f32"),
    # Written in C with two constants, this would be two instructions.
    "and_or": "__device__ inline unsigned and_or(unsigned x, unsigned mask, unsigned y) { unsigned z; "
    'asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(z) : "r"(x), "r"(mask), "r"(y)); return z; }',
    "pair_f16": _format_pack_helper(
        "f16", 'unsigned short z; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(z) : "f"(x)); return z;'
    ),
    "pair_bf16": _format_pack_helper(
        "bf16", "unsigned u = __float_as_uint(x); return x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;"
    ),
    "from_f16": "__device__ inline float from_f16(unsigned short x) { "
    'float z; asm("cvt.f32.f16 %0, %1;" : "=f"(z) : "h"(x)); return z; }',
}

_CONSTRAINTS = {"float": "f", "double": "d", "unsigned": "r"}
_SYNC_INSTRUCTIONS = {
    "mma_commit": "wgmma.commit_group.sync.aligned",
    "copy_commit": "cp.async.commit_group",
    "copy_engine": "fence.proxy.async",
    "subgroup": "bar.warp.sync 0xffffffff",
    "started": "barrier.cluster.arrive.relaxed.aligned",
    "all_started": "barrier.cluster.wait.aligned",
    "await_earlier": "griddepcontrol.wait",
    "allow_later": "griddepcontrol.launch_dependents",
}


class AsmStatement:
    """One `asm` statement. Its methods take C expressions and return their placeholders. Add outputs first."""

    def __init__(self, printer: CPrinter) -> None:
        self.printer = printer
        self.outputs: list[str] = []
        self.inputs: list[str] = []

    def add_output(self, type_: str, initial: Lanes, reads: bool = True, in_place: bool = False) -> tuple[Lanes, str]:
        """Add output variables: new copies of `initial`, or `initial` itself if `in_place`."""
        names = initial if in_place else self.printer.define_variables(type_, initial)
        first = len(self.outputs)
        self.outputs += [f'"{"+" if reads else "="}{_CONSTRAINTS[type_]}"({name})' for name in names]
        return names, _format_placeholders(first, len(names))

    def add_input(self, constraint: str, *expressions: str) -> str:
        first = len(self.outputs) + len(self.inputs)
        self.inputs += [f'"{constraint}"({expression})' for expression in expressions]
        return _format_placeholders(first, len(expressions))

    def add_value(self, value: SSAValue) -> str:
        return self.add_input("l" if dtype_of(value).itemsize == 8 else "r", *self.printer.value_lanes[value])

    def add_shared_address(self, buffer: SSAValue, offset: SSAValue) -> str:
        return f"[{self.add_input('r', _format_shared_address(self.printer.format_pointer(buffer, offset)))}]"

    def print_statement(self, text: str) -> None:
        outputs = ", ".join(self.outputs)
        inputs = ", ".join(self.inputs)
        self.printer.print_line(f'asm volatile("{text}" : {outputs} : {inputs} : "memory");')


def _format_placeholders(first: int, count: int) -> str:
    text = ", ".join(f"%{index}" for index in range(first, first + count))
    return f"{{{text}}}" if count > 1 else text


def _format_shared_address(pointer: str) -> str:
    return f"(unsigned)__cvta_generic_to_shared({pointer})"


def _fence_registers(printer: CPrinter, values: Sequence[SSAValue]) -> list[Lanes]:
    """Copy `values` through an empty `asm`, so that no definition or use of them can move across this point."""
    asm = AsmStatement(printer)
    copies = [
        asm.add_output("float" if dtype_of(value) == F32 else "unsigned", printer.value_lanes[value])[0]
        for value in values
    ]
    asm.print_statement("")
    return copies


def print_instruction(printer: CPrinter, op: Operation) -> Sequence[Lanes] | None:
    """Print `op` as inline PTX. Returns the lanes of each result, or None if the op is unsupported."""
    asm = AsmStatement(printer)
    results = []
    match op:
        case matrix.PairOp():
            lanes = printer.value_lanes[op.values]
            pairs = zip(lanes[::2], lanes[1::2], strict=True)
            calls = [f"pair_{op.format.data}({low}, {high})" for low, high in pairs]
            return [printer.define_variables("const unsigned", calls)]
        case matrix.SharedAddressOp():
            return [printer.define_variables("const unsigned", [_format_shared_address(printer.get_scalar(op.buffer))])]
        case matrix.MmaBeginOp():
            results = _fence_registers(printer, op.registers)
            text = "wgmma.fence.sync.aligned;"
        case matrix.MmaWaitOp():
            asm.print_statement(f"wgmma.wait_group.sync.aligned {get_int(op.pending)};")
            return _fence_registers(printer, op.accumulators)
        case matrix.LoadMatrixOp():
            names, fragments = asm.add_output("unsigned", ["0"] * 4)
            opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * get_bool(op.transpose)}.shared.b16"
            results = [names]
            text = f"{opcode} {fragments}, {asm.add_shared_address(op.buffer, op.offset)};"
        case matrix.MmaOp():
            names, accumulators = asm.add_output("float", [printer.get_scalar(value) for value in op.accumulators])
            opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{op.format.data}.{op.format.data}.f32"
            results = [[name] for name in names]
            text = f"{opcode} {accumulators}, {asm.add_value(op.left)}, {asm.add_value(op.right)}, {accumulators};"
        case matrix.DoubleMmaOp():
            names, accumulators = asm.add_output("double", printer.value_lanes[op.accumulators])
            left = asm.add_input("d", *printer.value_lanes[op.left])
            right = asm.add_input("d", printer.get_scalar(op.right))
            opcode = "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
            results = [names]
            text = f"{opcode} {accumulators}, {left}, {{{right}}}, {accumulators};"
        case matrix.GroupMmaOp():
            producer = op.accumulators.owner
            is_chained = isinstance(producer, matrix.GroupMmaOp | matrix.MmaBeginOp) and producer.parent is op.parent
            in_place = is_chained and op.accumulators.has_one_use()
            accumulates = not get_bool(op.fresh)
            names, accumulators = asm.add_output("float", printer.value_lanes[op.accumulators], accumulates, in_place)
            opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * len(names)}k16.f32.{op.format.data}.{op.format.data}"
            flags = [op.transpose_left, op.transpose_right][get_lane_count(op.left) > 1 :]
            transposes = ", ".join(str(int(get_bool(flag))) for flag in flags)
            operands = f"{asm.add_value(op.left)}, {asm.add_value(op.right)}, {int(accumulates)}, 1, 1, {transposes}"
            results = [names]
            text = f"{opcode} {accumulators}, {operands};"
        case matrix.PrefetchMapOp():
            text = f"prefetch.tensormap [{asm.add_input('l', '&' + printer.get_scalar(op.map))}];"
        case matrix.MeetOp():
            text = f"bar.{'sync' if get_bool(op.wait) else 'arrive'} {asm.add_value(op.number)}, {get_int(op.threads)};"
        case matrix.OrderOp() | host.OverlapOp():
            text = f"{_SYNC_INSTRUCTIONS[op.what.data]};"
        case matrix.RegistersOp():
            text = f"setmaxnreg.{op.change.data}.sync.aligned.u32 {get_int(op.count)};"
        case matrix.MbarrierOp():
            text = _format_mbarrier_op(asm, op)
        case memory.BarrierOp() if get_bool(op.cluster):
            text = "barrier.cluster.arrive; barrier.cluster.wait;"
        case memory.BarrierOp():
            text = f"bar.sync {get_int(op.number)}, {get_int(op.threads)};"
        case memory.AsyncCopyOp():
            destination = asm.add_shared_address(op.destination, op.destination_offset)
            source = asm.add_input("l", printer.format_pointer(op.source, op.source_offset))
            size = f"{printer.get_scalar(op.predicate)} ? {op.byte_count} : 0" if op.predicate else str(op.byte_count)
            source_size = asm.add_input("r", size)
            opcode = f"cp.async.{'cg' if op.byte_count == 16 else 'ca'}.shared.global"
            text = f"{opcode} {destination}, [{source}], {op.byte_count}, {source_size};"
        case memory.PrefetchOp():
            with printer.print_guard(op.predicate):
                address = f"[{asm.add_input('l', printer.format_pointer(op.buffer, op.offset, op.displacement))}]"
                asm.print_statement(f"prefetch.global.L2 {address};")
            return []
        case memory.AsyncWaitOp():
            text = f"cp.async.wait_group {get_int(op.pending)};"
        case _:
            return None
    asm.print_statement(text)
    return results


def _format_mbarrier_op(asm: AsmStatement, op: matrix.MbarrierOp) -> str:
    mbarrier = asm.add_shared_address(op.signals, op.slot)
    match op:
        case matrix.SignalInitOp():
            return f"mbarrier.init.shared::cta.b64 {mbarrier}, {get_int(op.arrivals)};"
        case matrix.SignalArriveOp() if op.bytes:
            return f"mbarrier.arrive.expect_tx.shared::cta.b64 _, {mbarrier}, {get_int(op.bytes)};"
        case matrix.SignalArriveOp() if op.rank:
            mapping = f"mapa.shared::cluster.u32 peer, {mbarrier[1:-1]}, {asm.add_value(op.rank)};"
            return f"{{ .reg .b32 peer; {mapping} mbarrier.arrive.shared::cluster.b64 _, [peer]; }}"
        case matrix.SignalWaitOp():
            attempt = f"mbarrier.try_wait.parity.shared::cta.b64 done, {mbarrier}, {asm.add_value(op.parity)};"
            return f"{{ .reg .pred done; again: {attempt} @!done bra again; }}"
        case matrix.BulkCopyOp():
            opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            destination = asm.add_shared_address(op.destination, op.offset)
            tensor_map = asm.add_input("l", f"&{asm.printer.get_scalar(op.map)}")
            operands = f"{destination}, [{tensor_map}, {{{', '.join(map(asm.add_value, op.coordinates))}}}], {mbarrier}"
            if op.groups:
                mask = asm.add_input("h", f"(unsigned short){(1 << get_int(op.groups)) - 1}")
                opcode = f"{opcode}.multicast::cluster"
                operands = f"{operands}, {mask}"
            if not get_bool(op.once):
                return f"{opcode} {operands};"
            policy = "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
            return f"{{ .reg .b64 policy; {policy} {opcode}.L2::cache_hint {operands}, policy; }}"
    return f"mbarrier.arrive.shared::cta.b64 _, {mbarrier};"
