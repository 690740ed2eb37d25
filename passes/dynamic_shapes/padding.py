"""Builds one program for all sizes up to a capacity, from static-shape traces of a function.

The program is the trace at the capacity. Whatever differs between the traces becomes an argument, and padding is masked
before any op that would mix it into a result. Nothing is assumed about how the function treats other sizes: each new
size is traced too, and yields the same program, a different one, or a `GaiaError`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Region

from gaia.dialects.elements import dtype_of, tensor_type
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import as_attribute, get_terminator
from gaia.dialects.program import (
    PARTIAL_ATTRIBUTE,
    SENSITIVE_ATTRIBUTE,
    UPDATES_ATTRIBUTE,
    get_host_function,
    get_updated_arguments,
)
from gaia.passes.dynamic_shapes.builder import PaddedProgramBuilder
from gaia.passes.dynamic_shapes.lowering import PaddingLowering
from gaia.passes.dynamic_shapes.padded_axes import TracedSize, is_dynamic_axis
from gaia.passes.dynamic_shapes.padding_rules import PADDING_RULES
from gaia.passes.dynamic_shapes.trace_matching import collect_traced_ops


@dataclass(frozen=True)
class PaddedProgram:
    module: ModuleOp
    argument_sources: Sequence[Any]
    """What the current call passes for each argument: an array, a NumPy scalar, or the index of a call argument."""


def build_padded_program(
    traces: Sequence[ModuleOp], symbols: Sequence[TracedSize], required_arguments: Sequence[int] = ()
) -> PaddedProgram:
    """Merge `traces` into one program. The first trace is at the capacity, and the last is that of the current call.

    `symbols` are the dynamic sizes. The call arguments in `required_arguments` are passed even if nothing reads them.
    """
    functions = [get_host_function(trace) for trace in traces]
    capacity_function = functions[0]
    returned = [get_terminator(function.body.block).operands for function in functions]
    written = [[function.args[index] for index in get_updated_arguments(function)] for function in functions]
    if len({(len(x), len(y)) for x, y in zip(returned, written, strict=True)}) > 1:
        counts = f"result counts = {list(map(len, returned))}, update counts = {list(map(len, written))}"
        raise GaiaError(f"the function has other results at other sizes; got {counts}", capacity_function.location)
    traced_results = list(zip(*returned, strict=True))
    traced_updates = list(zip(*written, strict=True))

    program = PaddedProgramBuilder(symbols)
    lowering = PaddingLowering(program, collect_traced_ops([*traced_updates, *traced_results]), traces[-1])
    lowering.lower_ops(PADDING_RULES)
    program.location = capacity_function.location

    passed_arguments = [source for source in program.argument_sources if type(source) is int]
    if aliased := [argument.index for argument in written[-1] if passed_arguments.count(argument.index) > 1]:
        raise GaiaError(
            f"an array that is written overlaps another; got argument indices = {aliased}", program.location
        )
    for index in sorted(set(required_arguments).difference(passed_arguments)):
        program.add_argument(tensor_type([0], dtype_of(functions[-1].args[index])), index, is_partial=True)

    results = [lowering.values[result] for result in traced_results]
    dynamic_results = [index for index, x in enumerate(results) if any(map(is_dynamic_axis, x.axes))]
    values = [program.emit_pack(x) if index in dynamic_results else x.value for index, x in enumerate(results)]
    program.add_op(func.ReturnOp(*values))

    signature = (program.block.arg_types, [value.type for value in values])
    function = func.FuncOp(capacity_function.sym_name.data, signature, Region(program.block))
    function.location = program.location
    partial_results = [len(program.argument_sources) + index for index in dynamic_results]
    function.attributes[PARTIAL_ATTRIBUTE] = as_attribute([*program.partial_arguments, *partial_results])
    if (sensitive_results := capacity_function.attributes.get(SENSITIVE_ATTRIBUTE)) is not None:
        function.attributes[SENSITIVE_ATTRIBUTE] = sensitive_results
    if traced_updates:
        updated_indices = [program.block.args.index(lowering.arguments[update]) for update in traced_updates]
        function.attributes[UPDATES_ATTRIBUTE] = as_attribute(updated_indices)
    return PaddedProgram(ModuleOp([function]), program.argument_sources)
