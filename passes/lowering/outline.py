"""`outline`: moves the kernels into a `gpu.module`, and makes the host function launch them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from xdsl.context import Context
from xdsl.dialects import arith, func, gpu, memref
from xdsl.dialects.builtin import (
    ArrayAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    i32,
)
from xdsl.ir import Block, BlockArgument, Region, SSAValue
from xdsl.passes import ModulePass

from gaia.dialects import gpu_attributes, kernel
from gaia.dialects.builder import Builder
from gaia.dialects.dense import DenseAttr
from gaia.dialects.domain.host import CallOp, LaunchOp
from gaia.dialects.elements import I32, buffer_type, bytes_of, dtype_of
from gaia.dialects.errors import GaiaError, prefix_location
from gaia.dialects.operation import as_attribute, erase_op, get_bool, get_int
from gaia.dialects.program import get_host_functions
from gaia.dialects.symbols import SymbolNamer

_STATUS_TYPE = buffer_type((1,), I32)
_MAX_NAME_LENGTH = 64


def _may_alias(first: SSAValue, second: SSAValue) -> bool:
    """Return whether two buffers may overlap. Like arguments, loop-carried buffers alias nothing else that is live."""
    first_view = first.owner
    second_view = second.owner
    if not (isinstance(first_view, memref.ViewOp) and isinstance(second_view, memref.ViewOp)):
        return first is second
    starts = [getattr(view.byte_shift.owner, "value", None) for view in (first_view, second_view)]
    if not all(isinstance(start, IntegerAttr) for start in starts):
        return first_view.source is second_view.source
    start, other_start = map(get_int, starts)
    overlap = max(start, other_start) < min(start + bytes_of(first), other_start + bytes_of(second))
    return first_view.source is second_view.source and overlap


class _KernelOutliner:
    """Converts one `kernel.func` to a `gpu.func`, appending parameters for its tensor maps and the status buffer."""

    def __init__(self, function: kernel.FuncOp, name: str, trap_codes: dict[str, int]) -> None:
        self.function = function
        self.name = name
        self.output_indices = [parameter.index for parameter in function.output_parameters]
        self.aliased_indices: set[int] = set()
        ops = list(function.walk())
        self.tensor_maps = [self._hoist_tensor_map(op) for op in ops if isinstance(op, kernel.DescribeOp)]
        traps = [op for op in ops if isinstance(op, kernel.TrapOp)]
        self.status_buffer = self._add_parameter(_STATUS_TYPE, "status") if traps else None
        for trap in traps:
            message = prefix_location(trap.message.data, trap.location)
            self._lower_trap(trap, trap_codes.setdefault(message, len(trap_codes) + 1))

    def _add_parameter(self, type_: MemRefType | kernel.TensorMapType, name: str) -> SSAValue:
        block = self.function.body.block
        parameter = block.insert_arg(type_, len(block.args))
        parameter.name_hint = name
        return parameter

    def _hoist_tensor_map(self, op: kernel.DescribeOp) -> tuple[int, kernel.DescribeOp]:
        if not isinstance(buffer := op.buffer, BlockArgument) or buffer.block is not self.function.body.block:
            raise GaiaError(f"kernel.describe takes a parameter of its kernel, not a local {buffer.type}", op.location)
        op.result.replace_all_uses_with(self._add_parameter(kernel.TensorMapType(), "map"))
        erase_op(op)
        return buffer.index, op

    def _lower_trap(self, trap: kernel.TrapOp, trap_code: int) -> None:
        assert trap.parent is not None and self.status_buffer is not None
        builder = Builder(trap.parent, trap.location, insert_before=trap)
        code, offset = (
            builder.emit_pure(kernel.LiteralOp, to=i32, literal=DenseAttr.of(value, I32)) for value in (trap_code, 0)
        )
        builder.add_op(kernel.StoreOp.of(code, self.status_buffer, offset))
        erase_op(trap)

    def record_aliases(self, operands: Sequence[SSAValue]) -> None:
        for output, other in product(self.output_indices, range(len(operands))):
            if output != other and _may_alias(operands[output], operands[other]):
                self.aliased_indices |= {output, other}

    def build_gpu_function(self) -> gpu.FuncOp:
        function = self.function
        block = function.body.detach_block(0)
        Builder(block, function.location).add_op(gpu.ReturnOp([]))
        grid_shape = function.grid_shape
        workgroup_shape = function.workgroup_shape
        result = gpu.FuncOp(self.name, (block.arg_types, ()), Region(block), True, workgroup_shape, grid_shape)
        result.location = function.location
        aliased = as_attribute(sorted(self.aliased_indices)) if self.aliased_indices else None
        attributes = {
            gpu_attributes.OCCUPANCY_ATTRIBUTE: function.occupancy,
            gpu_attributes.SHARED_ATTRIBUTE: function.shared,
            gpu_attributes.CLUSTER_ATTRIBUTE: function.cluster,
            gpu_attributes.OVERLAPS_ATTRIBUTE: UnitAttr() if get_bool(function.overlaps) else None,
            gpu_attributes.ALIASED_ATTRIBUTE: aliased,
        }
        result.attributes.update(
            function.attributes | {key: value for key, value in attributes.items() if value is not None}
        )
        return result


class _LaunchRewriter:
    """Rewrites the launches of one host function."""

    def __init__(self, function: func.FuncOp, module_name: str) -> None:
        self.block = function.body.block
        self.location = function.location
        self.module_name = module_name
        self.constants: dict[IntegerAttr, SSAValue] = {}
        self.status_buffer: SSAValue | None = None

    def _make_entry_builder(self) -> Builder:
        return Builder(self.block, self.location, insert_before=self.block.first_op)

    def _get_constant(self, value: IntegerAttr) -> SSAValue:
        if value not in self.constants:
            self.constants[value] = self._make_entry_builder().add_op(arith.ConstantOp(value)).result
            self.constants[value].name_hint = f"c{value.value.data}"
        return self.constants[value]

    def _get_size_constants(self, sizes: Sequence[int]) -> list[SSAValue]:
        return [self._get_constant(IntegerAttr(size, IndexType())) for size in sizes]

    def _emit_extra_operands(self, op: LaunchOp, callee: _KernelOutliner, builder: Builder) -> Iterator[SSAValue]:
        for parameter_index, describe in callee.tensor_maps:
            buffer = op.operands[parameter_index]
            parameter = callee.function.parameters[parameter_index]
            if dtype_of(buffer).itemsize != dtype_of(parameter).itemsize:
                raise GaiaError(f"a tensor map of {parameter.type} cannot describe {buffer.type}", op.location)
            properties = dict(describe.properties)
            types = describe.result_types
            tensor_map = kernel.DescribeOp.create(operands=[buffer], result_types=types, properties=properties)
            yield builder.add_op(tensor_map).result
        if callee.status_buffer is not None:
            if self.status_buffer is None:
                alloc = self._make_entry_builder().add_op(memref.AllocOp([], [], _STATUS_TYPE))
                alloc.attributes[gpu_attributes.STATUS_ATTRIBUTE] = UnitAttr()
                self.status_buffer = alloc.memref
                alloc.memref.name_hint = "status"
            yield self.status_buffer

    def rewrite_launch(self, op: LaunchOp, callee: _KernelOutliner) -> None:
        assert op.parent is not None
        builder = Builder(op.parent, op.location, insert_before=op)
        function = callee.function
        callee.record_aliases(op.operands)
        cluster = get_int(function.cluster, 1)
        shared = get_int(function.shared)
        launch = gpu.LaunchFuncOp(
            SymbolRefAttr(self.module_name, [callee.name]),
            self._get_size_constants(function.grid_shape),
            self._get_size_constants(function.workgroup_shape),
            self._get_size_constants((cluster, 1, 1)) if cluster > 1 else None,
            [*op.operands, *self._emit_extra_operands(op, callee, builder)],
            dynamicSharedMemorySize=self._get_constant(IntegerAttr(shared, i32)) if shared else None,
        )
        builder.add_op(launch)
        erase_op(op)


@dataclass(frozen=True)
class OutlinePass(ModulePass):
    """Takes `kernel.func`s and `domain.launch`es, and leaves `gpu.func`s in one `gpu.module`, and `gpu.launch_func`s.

    Each kernel is named by a C identifier of Gaia's own. `kernel.describe` moves to the host, and `kernel.trap`
    becomes a store to a status buffer. A module whose memory is not planned yet is left alone.
    """

    name = "outline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = [child for child in op.ops if isinstance(child, kernel.FuncOp)]
        calls = {
            host: [call for call in host.walk() if isinstance(call, CallOp | LaunchOp)]
            for host in get_host_functions(op)
        }
        if not functions or any(isinstance(call, CallOp) for host_calls in calls.values() for call in host_calls):
            return
        if any(isinstance(child, gpu.ModuleOp) for child in op.ops):
            raise GaiaError(
                f"kernel.func @{functions[0].sym_name.data} cannot join a module that is already outlined",
                functions[0].location,
            )
        namer = SymbolNamer(op)
        trap_codes = dict[str, int]()
        names = {function: namer.make_unique_name(_make_identifier(function.sym_name.data)) for function in functions}
        kernels = {
            function.sym_name.data: _KernelOutliner(function, name, trap_codes) for function, name in names.items()
        }
        module_name = namer.make_unique_name("kernels")
        for function, launches in calls.items():
            if not launches:
                continue
            host = _LaunchRewriter(function, module_name)
            for launch in launches:
                if isinstance(launch, LaunchOp) and (callee := kernels.get(launch.callee.string_value())):
                    host.rewrite_launch(launch, callee)
            if host.status_buffer is not None:
                function.attributes[gpu_attributes.CHECKS_ATTRIBUTE] = ArrayAttr(map(StringAttr, trap_codes))
        body = Region(Block([outliner.build_gpu_function() for outliner in kernels.values()]))
        container = gpu.ModuleOp.create(properties={"sym_name": StringAttr(module_name)}, regions=[body])
        op.body.block.insert_op_before(container, functions[0])
        op.attributes["gpu.container_module"] = UnitAttr()
        for kernel_function in functions:
            erase_op(kernel_function)


def _make_identifier(name: str) -> str:
    return "gaia_" + re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")[:_MAX_NAME_LENGTH]
