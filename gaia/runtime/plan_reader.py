"""Reads the launch plan from an outlined module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects import arith, func, gpu, memref, scf
from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, MemRefType, ModuleOp, StringAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import I32, bytes_of, dtype_of, size_of
from gaia.dialects.errors import GaiaError, prefix_location, require
from gaia.dialects.gpu_attributes import CHECKS_ATTRIBUTE, CONTENTS_ATTRIBUTE, OVERLAPS_ATTRIBUTE, STATUS_ATTRIBUTE
from gaia.dialects.kernel import DescribeOp, TensorMapType
from gaia.dialects.operation import get_int, get_ints, get_terminator
from gaia.dialects.program import get_constant_int, get_host_function
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.dialects.verification import check_arguments, report_errors_at
from gaia.printers import list_kernels
from gaia.runtime import plan
from gaia.runtime.plan import Name, Plan, Step, Steps, get_interface, get_value_spec

MAX_LOOP_DEPTH = 16
"""The plan runs as a Python function, and Python nests no more than 20 loops and handlers."""


def read_plan(module: ModuleOp) -> Plan:
    function = get_host_function(module)
    interface = get_interface(module)
    block = function.body.block
    returned = get_terminator(block).operands
    results = returned[: len(interface.results)]
    updates = returned[len(interface.results) :]
    reader = _PlanReader(module, results)
    arguments = reader.get_names(block.args)
    steps = (*reader.read_steps(block), *reader.make_status_check())
    with report_errors_at(get_terminator(block)):
        are_allocated = all(isinstance(result.owner, memref.AllocOp) for result in results)
        require(
            are_allocated and len(set(results)) == len(results),
            "each result must be a memref.alloc of its own",
            results=list(map(_describe_source, results)),
        )
        updated_arguments = [block.args[index] for index in interface.updated_indices]
        require(
            list(updates) == updated_arguments,
            "an update must be its own argument",
            updates=list(map(_describe_source, updates)),
            updated_indices=interface.updated_indices,
        )
    checks = function.attributes.get(CHECKS_ATTRIBUTE)
    entries = checks.data if isinstance(checks, ArrayAttr) else ()
    messages = [entry.data for entry in entries if isinstance(entry, StringAttr)]
    return Plan(interface, arguments, steps, reader.get_names(results), tuple(reader.launches), tuple(messages))


def _describe_source(value: SSAValue) -> str:
    """Return the name of the op that defines `value`, or its index if it is a block argument."""
    if isinstance(value, BlockArgument):
        return f"argument {value.index}"
    return value.owner.name if isinstance(value.owner, Operation) else str(value.type)


def _require_constant(value: SSAValue) -> int:
    if (constant := get_constant_int(value)) is None:
        raise VerifyException(f"sizes and offsets must come from arith.constant; got {_describe_source(value)}")
    return constant


def _get_parameter_kind(value: SSAValue) -> str:
    if isinstance(value.type, MemRefType):
        return "buffer"
    return "map" if isinstance(value.type, TensorMapType) else get_value_spec(value.type).dtype.name


class _PlanReader:
    def __init__(self, module: ModuleOp, returned: Sequence[SSAValue]) -> None:
        self.globals = {op.sym_name.data: op for op in module.ops if isinstance(op, memref.GlobalOp)}
        self.kernels = {kernel.sym_name.data: kernel for kernel in list_kernels(module)}
        self.returned = set(returned)
        self.launches: list[plan.Launch] = []
        self._names: dict[SSAValue, Name] = {}
        self._status: Name | None = None
        self._loop_depth = 0

    def get_name(self, value: SSAValue) -> Name:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def get_names(self, values: Sequence[SSAValue]) -> tuple[Name, ...]:
        return tuple(map(self.get_name, values))

    def make_status_check(self) -> Steps:
        return () if self._status is None else (plan.ReadStep("status", I32, self._status), plan.CheckStep("status"))

    def read_steps(self, block: Block) -> Steps:
        steps: list[Step] = []
        for op in block.ops:
            with report_errors_at(op):
                steps += self._read_op(op)
        return tuple(steps)

    def _read_op(self, op: Operation) -> Iterator[Step]:
        name = self.get_name
        match op:
            case func.ReturnOp() | scf.YieldOp() | scf.ConditionOp():
                pass
            case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number):
                yield plan.ScalarStep(name(op.result), get_value_spec(op.result.type).dtype, number.value.data)
            case arith.IndexCastOp():
                yield plan.ScalarStep(name(op.result), get_value_spec(op.result.type).dtype, name(op.input))
            case memref.AllocOp():
                require(self._loop_depth == 0, "memory must be allocated outside loops", loop_depth=self._loop_depth)
                yield plan.AllocateStep(name(op.memref), get_value_spec(op.memref.type), op.memref in self.returned)
                if STATUS_ATTRIBUTE in op.attributes:
                    require(
                        (dtype_of(op.memref), size_of(op.memref)) == (I32, 1), "the status is one i32", status=op.memref
                    )
                    require(isinstance(op.parent_op(), func.FuncOp), "the status must be allocated outside branches")
                    self._status = name(op.memref)
                    yield plan.ClearStep(self._status)
            case memref.ViewOp():
                offset = _require_constant(op.byte_shift)
                nbytes = bytes_of(op.result)
                source_bytes = bytes_of(op.source)
                require(
                    0 <= offset <= source_bytes - nbytes,
                    f"the view reaches outside its source: {nbytes} bytes at offset {offset} of {source_bytes}",
                )
                require(
                    offset % BUFFER_ALIGNMENT == 0, f"the offset must be a multiple of {BUFFER_ALIGNMENT}, not {offset}"
                )
                is_scratch = isinstance(op.source.owner, memref.AllocOp) and op.source not in self.returned
                require(
                    is_scratch,
                    "the source must be a memref.alloc that is not returned",
                    source=_describe_source(op.source),
                    is_returned=op.source in self.returned,
                )
                yield plan.BufferViewStep(name(op.result), name(op.source), offset)
            case memref.GetGlobalOp():
                yield plan.ConstantStep(name(op.memref), self._read_global(op))
            case memref.CopyOp():
                if nbytes := bytes_of(op.source):
                    yield plan.CopyStep(name(op.source), name(op.destination), nbytes)
            case memref.LoadOp() if not op.indices:
                # After a failed check, the value is meaningless and could make a loop infinite.
                yield from self.make_status_check()
                yield plan.ReadStep(name(op.res), get_value_spec(op.res.type).dtype, name(op.memref))
            case DescribeOp():
                shapes = get_ints(op.sizes), get_ints(op.strides), get_ints(op.box), op.step_sizes
                dtype = dtype_of(op.buffer)
                offset = get_int(op.offset)
                swizzle = get_int(op.swizzle)
                yield plan.TensorMapStep(name(op.result), name(op.buffer), dtype, offset, *shapes, swizzle)
            case gpu.LaunchFuncOp():
                self.launches.append(self._read_launch(op))
                yield self.launches[-1]
            case scf.ForOp() | scf.WhileOp():
                self._loop_depth += 1
                require(self._loop_depth <= MAX_LOOP_DEPTH, f"loops nest deeper than the limit of {MAX_LOOP_DEPTH}")
                yield from self._read_for(op) if isinstance(op, scf.ForOp) else self._read_while(op)
                self._loop_depth -= 1
            case scf.IfOp():
                then, otherwise = (
                    self._read_body(region.block, op.results) if region.blocks else () for region in op.regions
                )
                yield plan.IfStep(name(op.cond), then, otherwise)
            case _:
                raise GaiaError(f"{op.name} cannot run on the host, and no pass lowers it", op.location)

    def _read_global(self, op: memref.GetGlobalOp) -> bytes:
        definition = self.globals.get(op.name_.string_value())
        contents = None if definition is None else definition.attributes.get(CONTENTS_ATTRIBUTE)
        require(isinstance(contents, DenseAttr), f"{op.name_} must be a memref.global with {CONTENTS_ATTRIBUTE}")
        assert isinstance(contents, DenseAttr)
        nbytes = len(contents.data.data)
        require(
            nbytes == bytes_of(op.memref), f"{op.name_} has another size: {nbytes} bytes, not {bytes_of(op.memref)}"
        )
        return contents.data.data

    def _read_launch(self, op: gpu.LaunchFuncOp) -> plan.Launch:
        name = op.kernel.string_value().rpartition(".")[2]
        require(name in self.kernels, f"there is no kernel @{name}")
        kernel = self.kernels[name]
        operand_types = [operand.type for operand in op.kernelOperands]
        check_arguments(name, operand_types, kernel.function_type.inputs.data, MemRefType)
        grid = tuple(map(_require_constant, (op.gridSizeX, op.gridSizeY, op.gridSizeZ)))
        group = tuple(map(_require_constant, (op.blockSizeX, op.blockSizeY, op.blockSizeZ)))
        declared = get_ints(kernel.known_grid_size), get_ints(kernel.known_block_size)
        require(
            (grid, group) == declared, f"@{name} is written for a grid of {declared[0]} and groups of {declared[1]}"
        )
        cluster = [size for size in (op.clusterSizeX, op.clusterSizeY, op.clusterSizeZ) if size is not None]
        shared = op.dynamicSharedMemorySize
        return plan.Launch(
            name=name,
            grid=grid,
            group=group,
            cluster=tuple(map(_require_constant, cluster)) or None,
            shared_bytes=0 if shared is None else _require_constant(shared),
            overlaps=OVERLAPS_ATTRIBUTE in kernel.attributes,
            parameters=tuple(map(_get_parameter_kind, op.kernelOperands)),
            arguments=self.get_names(op.kernelOperands),
        )

    def _make_assignment(self, targets: Sequence[SSAValue], values: Sequence[SSAValue]) -> plan.AssignStep:
        return plan.AssignStep(self.get_names(targets), self.get_names(values))

    def _read_body(self, block: Block, targets: Sequence[SSAValue]) -> Steps:
        return (*self.read_steps(block), self._make_assignment(targets, get_terminator(block).operands))

    def _read_for(self, op: scf.ForOp) -> Iterator[Step]:
        counter, *state = op.body.block.args
        bounds = self.get_name(op.lb), self.get_name(op.ub), self.get_name(op.step)
        yield self._make_assignment(state, op.iter_args)
        body = self._read_body(op.body.block, state)
        dtype = get_value_spec(counter.type).dtype
        yield plan.ForStep(self.get_name(counter), dtype, bounds, body, prefix_location("", op.location))
        yield self._make_assignment(op.results, state)

    def _read_while(self, op: scf.WhileOp) -> Iterator[Step]:
        before = op.before_region.block
        after = op.after_region.block
        condition, *forwarded = get_terminator(before).operands
        yield self._make_assignment(before.args, op.arguments)
        before_steps = (*self.read_steps(before), self._make_assignment(after.args, forwarded))
        yield plan.WhileStep(before_steps, self.get_name(condition), self._read_body(after, before.args))
        yield self._make_assignment(op.results, after.args)
