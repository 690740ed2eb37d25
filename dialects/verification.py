"""Verifies a module: xDSL's checks on each op, and the rules between ops that xDSL does not check."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from xdsl.dialects.builtin import UNKNOWN_LOC, DenseArrayBase, LocationAttr, MemRefType, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.domain.host import CallOp, LaunchOp
from gaia.dialects.elements import bytes_of, check_shape, dtype_of, get_real_dtype, shape_of
from gaia.dialects.errors import GaiaError, require
from gaia.dialects.index import BoundedType
from gaia.dialects.kernel_function import KernelFunction
from gaia.dialects.operation import check_types, get_int, get_ints, get_terminator
from gaia.dialects.program import PARTIAL_ATTRIBUTE, SENSITIVE_ATTRIBUTE, UPDATES_ATTRIBUTE, get_updated_arguments


def verify_module(module: ModuleOp) -> None:
    """Raises `GaiaError`, with the file and line, for the first invalid op."""
    _verify_op(module, set())
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, KernelFunction)}
    for function in module.ops:
        if isinstance(function, FuncOp):
            with report_errors_at(function):
                _check_host_function(function)
            for op in function.walk():
                if isinstance(op, CallOp | LaunchOp):
                    with report_errors_at(op):
                        _check_call(op, kernels)


def find_location(op: Operation | None) -> LocationAttr:
    """Returns the location of `op`, or else of the nearest enclosing op that has one."""
    while op is not None and op.location == UNKNOWN_LOC:
        op = op.parent_op()
    return UNKNOWN_LOC if op is None else op.location


@contextmanager
def report_errors_at(op: Operation) -> Iterator[None]:
    """Converts a verifier failure to a `GaiaError` at the location of `op`."""
    try:
        yield
    except GaiaError:
        raise
    except VerifyException as error:
        raise GaiaError(f"{op.name}: {error}", find_location(op)) from None
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A verifier may rely on the ops around it, which the generic syntax lets a user get wrong in any way.
        raise GaiaError(f"{op.name} is malformed: {error!r}", find_location(op)) from error


def _verify_op(op: Operation, visible: set[SSAValue]) -> None:
    with report_errors_at(op):
        for index, operand in enumerate(op.operands):
            if operand not in visible:
                name = f"%{operand.name_hint}" if operand.name_hint else f"operand {index}"
                raise VerifyException(f"{name} is used before its definition, or outside its scope")
        for region in op.regions:
            _verify_region(op, region, set() if op.has_trait(IsolatedFromAbove) else visible)
        if op.name in ("scf.if", "scf.while", "scf.for"):
            _check_control_flow(op)
        op.verify(verify_nested_ops=False)
    visible.update(op.results)


def _verify_region(op: Operation, region: Region, visible: set[SSAValue]) -> None:
    if region.first_block is not region.last_block:
        raise VerifyException(f"a region has one block, not {len(region.blocks)}: use scf for control flow")
    if (block := region.first_block) is None:
        return
    require(block.first_op is not None or op.has_trait(NoTerminator), "a region must end with a terminator", op=op.name)
    visible.update(block.args)
    for nested_op in block.ops:
        _verify_op(nested_op, visible)
    visible.difference_update(block.args, *(nested_op.results for nested_op in block.ops))


def _check_control_flow(op: Operation) -> None:
    """Checks the types that the regions of an `scf` op take and yield, which xDSL does not."""
    if op.name == "scf.while":
        before, after = (region.block for region in op.regions)
        check_types("the first region must take", op.operand_types, before.arg_types)
        check_types("the second region must take", op.result_types, after.arg_types)
        require(
            get_terminator(before).name == "scf.condition",
            "the first region must end with scf.condition",
            terminator=get_terminator(before).name,
        )
        check_types("scf.condition must pass on", op.result_types, get_terminator(before).operand_types[1:])
        yielding_blocks = [after]
        expected = op.operand_types
    else:
        yielding_blocks = [region.block for region in op.regions if region.blocks]
        expected = op.result_types
        require(
            len(yielding_blocks) == len(op.regions) or not op.results,
            "with results, it needs an else region",
            results=op.results,
        )
    for block in yielding_blocks:
        require(
            get_terminator(block).name == "scf.yield",
            "a region must end with scf.yield",
            terminator=get_terminator(block).name,
        )
        check_types("a region must yield", expected, get_terminator(block).operand_types)


def _check_host_function(function: FuncOp) -> None:
    require(function.body.blocks, "the function has no body")
    inputs = function.function_type.inputs.data
    outputs = function.function_type.outputs.data
    for type_ in (*inputs, *outputs):
        if isinstance(type_, TensorType | MemRefType):
            check_shape(shape_of(type_))
    if (partial := function.attributes.get(PARTIAL_ATTRIBUTE)) is not None:
        require(isinstance(partial, DenseArrayBase), f"{PARTIAL_ATTRIBUTE} must be an array", value=partial)
        flat_indices = [index for index, type_ in enumerate((*inputs, *outputs)) if len(shape_of(type_)) == 1]
        require(
            {*get_ints(cast(DenseArrayBase, partial))} <= {*flat_indices},
            f"{PARTIAL_ATTRIBUTE} lists flat tensors only",
            value=partial,
        )
    if (sensitive := function.attributes.get(SENSITIVE_ATTRIBUTE)) is not None:
        is_valid = isinstance(sensitive, DenseArrayBase) and {*get_ints(sensitive)} <= {*range(len(outputs))}
        require(
            is_valid, f"{SENSITIVE_ATTRIBUTE} must be an array of result indices below {len(outputs)}", value=sensitive
        )
    if (updates := function.attributes.get(UPDATES_ATTRIBUTE)) is None:
        return
    require(isinstance(updates, DenseArrayBase), f"{UPDATES_ATTRIBUTE} must be an array", value=updates)
    updated = get_updated_arguments(function)
    require(
        len(set(updated)) == len(updated) <= len(outputs),
        "each updated argument needs one result of its own",
        updates=updated,
        result_count=len(outputs),
    )
    for index, result in zip(updated, outputs[len(outputs) - len(updated) :], strict=True):
        require(0 <= index < len(inputs), f"there is no argument {index} to update")
        is_updatable = inputs[index] == result and isinstance(result, TensorType | MemRefType)
        require(is_updatable, f"argument {index} is {inputs[index]}, and cannot be updated with {result}")


def _check_call(op: CallOp | LaunchOp, kernels: dict[str, KernelFunction]) -> None:
    name = op.callee.string_value()
    require(name in kernels, f"there is no kernel @{name}")
    kernel = kernels[name]
    argument_types: Sequence[Attribute] = op.operand_types
    if isinstance(op, CallOp):
        output_count = get_int(kernel.outputs)
        require(len(op.results) == output_count, f"@{name} has {output_count} outputs, not {len(op.results)}")
        argument_types = [*(value.type for value in op.inputs), *op.result_types]
    check_arguments(
        name, argument_types, kernel.body.block.arg_types, TensorType if isinstance(op, CallOp) else MemRefType
    )


def check_arguments(
    name: str, arguments: Sequence[Attribute], parameters: Sequence[Attribute], container: type
) -> None:
    """Checks the arguments of a call to the kernel `name`. An argument for a buffer must be a `container` type."""
    require(len(arguments) == len(parameters), f"@{name} has {len(parameters)} parameters, not {len(arguments)}")
    for index, (type_, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        if isinstance(parameter, MemRefType):
            is_compatible = isinstance(type_, container) and _is_reinterpretable(type_, parameter)
        else:
            is_compatible = parameter == (type_.element_type if isinstance(type_, BoundedType) else type_)
        if not is_compatible:
            raise VerifyException(f"parameter {index} of @{name} is {parameter}, not {type_}")


def _is_reinterpretable(argument: Attribute, parameter: Attribute) -> bool:
    """A kernel may view a buffer in another shape, complex elements as pairs of reals, and any buffer as bytes."""
    has_same_elements = get_real_dtype(dtype_of(argument)) == get_real_dtype(dtype_of(parameter))
    return (has_same_elements or dtype_of(parameter).itemsize == 1) and bytes_of(argument) == bytes_of(parameter)
