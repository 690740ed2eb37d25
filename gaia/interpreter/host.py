"""Runs the host function: its control flow and memory ops, and each tensor op through the interpreter of its tier."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, func, memref, scf
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, MemRefType, ModuleOp, SymbolRefAttr
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import domain, opnode
from gaia.dialects.dense import DenseAttr
from gaia.dialects.domain.neural import LayerOp
from gaia.dialects.elements import I64, Array, DType, bytes_of, dtype_of, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.gpu_attributes import CONTENTS_ATTRIBUTE
from gaia.dialects.operation import get_terminator, get_used_values
from gaia.dialects.program import get_host_function
from gaia.interpreter.fused import run_node
from gaia.interpreter.tensors import run_tensor_op
from gaia.interpreter.tiles import make_poison_array, run_kernel
from gaia.interpreter.vectorized import make_unsupported_error
from gaia.passes.decomposition.expand_classes import ExpandClassesPass
from gaia.passes.lowering.expand_neural import ExpandNeuralPass


def run(module: ModuleOp, *arguments: object) -> list[Array]:
    """Return all results of the program, including the new contents of updated arguments. No argument is modified."""
    if any(isinstance(op, opnode.NamedOp | LayerOp) for op in module.walk()):
        module = module.clone()
        for expansion_pass in (ExpandClassesPass(), ExpandNeuralPass()):
            expansion_pass.apply(Context(), module)
    function = get_host_function(module)
    parameters = function.body.block.args
    if len(arguments) != len(parameters):
        raise GaiaError(f"the program takes {len(parameters)} arguments, not {len(arguments)}", function.location)
    with np.errstate(all="ignore"):
        arrays = list(map(_convert_argument, arguments, parameters))
        results = HostInterpreter(module).run_block(function.body.block, arrays)
        return [np.array(result, order="C") for result in results]


def _get_dtype(value: SSAValue) -> DType:
    return I64 if isinstance(value.type, IndexType) else dtype_of(value)


def _convert_argument(argument: object, parameter: SSAValue) -> Array:
    dtype = _get_dtype(parameter)
    array = np.asarray(argument, dtype) if isinstance(argument, int | float | complex) else np.asarray(argument)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if (array.shape, array.dtype) != (shape_of(parameter), dtype):
        raise GaiaError(f"an argument must be {parameter.type}, not {array.dtype} of shape {list(array.shape)}")
    return array.copy() if isinstance(parameter.type, MemRefType) else array


def _find_last_uses(block: Block) -> dict[Operation, list[SSAValue]]:
    """Map each op to the results of `block` that are dead after it."""
    last_user = {value: op for op in block.ops for value in get_used_values(op)}
    dead_values: dict[Operation, list[SSAValue]] = {}
    for value in (result for op in block.ops for result in op.results):
        if (op := last_user.get(value)) is not None and op is not block.last_op:
            dead_values.setdefault(op, []).append(value)
    return dead_values


class HostInterpreter:
    def __init__(self, module: ModuleOp) -> None:
        self.symbols = {op.properties.get("sym_name"): op for op in module.ops}
        self.values: dict[SSAValue, Array] = {}
        self.find_last_uses = cache(_find_last_uses)

    def run_block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        """Run `block`, and return the operands of its terminator."""
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            results = self.run_op(op, [self.values[value] for value in op.operands])
            self.values.update(zip(op.results, results, strict=True))
            for value in self.find_last_uses(block).get(op, ()):
                del self.values[value]
        return [self.values[value] for value in get_terminator(block).operands]

    def run_op(self, op: Operation, operands: list[Array]) -> Sequence[Array]:
        if op.dialect_name() == "memref":
            return self.run_memory_op(op, operands)
        match op:
            case opnode.FusedOp():
                return run_node(op, self.values)
            case domain.CallOp():
                outputs = [make_poison_array(shape_of(result), dtype_of(result)) for result in op.results]
                for output_index, init in op.inits_by_output.items():
                    outputs[output_index][...] = self.values[init]
                self.launch_kernel(op, [*operands[: len(op.inputs)], *outputs])
                return outputs
            case domain.LaunchOp():
                self.launch_kernel(op, operands)
                return []
            case func.ReturnOp() | scf.YieldOp() | scf.ConditionOp():
                return []
            case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as constant):
                return [np.asarray(constant.value.data).astype(_get_dtype(op.result))]
            case arith.IndexCastOp():
                return [operands[0].astype(_get_dtype(op.result))]
            case scf.IfOp():
                region = op.true_region if operands[0] else op.false_region
                return self.run_block(region.block, []) if region.blocks else []
            case scf.ForOp():
                return self.run_for(op, operands)
            case scf.WhileOp():
                return self.run_while(op, operands)
        return run_tensor_op(op, operands, self.values)

    def lookup_symbol(self, name: SymbolRefAttr) -> Operation | None:
        return self.symbols.get(name.root_reference)

    def launch_kernel(self, op: domain.CallOp | domain.LaunchOp, arguments: Sequence[Array]) -> None:
        if not isinstance(kernel := self.lookup_symbol(op.callee), domain.FuncOp):
            raise GaiaError(f"the interpreter cannot run {op.callee}, which is not a domain.func", op.location)
        pairs = zip(arguments, kernel.parameters, strict=True)
        run_kernel(kernel, [array.reshape(shape_of(parameter)) for array, parameter in pairs])

    def run_memory_op(self, op: Operation, operands: list[Array]) -> Sequence[Array]:
        match op:
            case memref.AllocOp():
                return [make_poison_array(shape_of(op.memref), dtype_of(op.memref))]
            case memref.ViewOp():
                byte_range = operands[0][operands[1] :][: bytes_of(op.result)]
                return [byte_range.view(dtype_of(op.result)).reshape(shape_of(op.result))]
            case memref.CopyOp():
                operands[1][...] = operands[0]
                return []
            case memref.LoadOp():
                return [np.array(operands[0][tuple(operands[1:])])]
            case memref.GetGlobalOp() if definition := self.lookup_symbol(op.name_):
                if isinstance(contents := definition.attributes.get(CONTENTS_ATTRIBUTE), DenseAttr):
                    return [contents.array]
        raise make_unsupported_error(op)

    def run_for(self, op: scf.ForOp, operands: list[Array]) -> list[Array]:
        start, stop, step, *state = operands
        if step <= 0:
            raise GaiaError(f"the step of a loop must be positive, not {step}", op.location)
        for counter in range(int(start), int(stop), int(step)):
            state = self.run_block(op.body.block, [np.asarray(counter, start.dtype), *state])
        return state

    def run_while(self, op: scf.WhileOp, state: list[Array]) -> list[Array]:
        while True:
            condition, *state = self.run_block(op.before_region.block, state)
            if not condition:
                return state
            state = self.run_block(op.after_region.block, state)
