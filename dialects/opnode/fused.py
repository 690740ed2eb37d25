"""The fused node: one kernel, as axes and a scalar body whose loads and stores are index expressions.

Passes name the ops of the body through this module too, as in `fused.LoadOp`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, TensorType
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import NoTerminator, Pure

from gaia.dialects.errors import require
from gaia.dialects.index import BoundedType
from gaia.dialects.operation import AccessOp, Op, Types, check_inits, get_int, get_ints
from gaia.dialects.opnode.body import (
    BODY_OPS,
    NODE_NAME,
    STATIC_MAP_OPS,
    AccumulateOp,
    ApplyOp,
    HoldsOp,
    IndexOp,
    LiteralOp,
    LoadOp,
    LoopOp,
    PositionOp,
    PrefixOp,
    ReductionAxesOp,
    RequireOp,
    ShiftOp,
    StoreOp,
    WithinOp,
    YieldOp,
    find_dynamic_size,
    get_enclosing_node,
    get_indexed_shape,
    get_register_dtype,
)
from gaia.dialects.xdsl_internals import walk_block

__all__ = [
    "BODY_OPS",
    "STATIC_MAP_OPS",
    "AccumulateOp",
    "ApplyOp",
    "FusedOp",
    "HoldsOp",
    "IndexOp",
    "LiteralOp",
    "LoadOp",
    "LoopOp",
    "PositionOp",
    "PrefixOp",
    "ReductionAxesOp",
    "RequireOp",
    "ShiftOp",
    "StoreOp",
    "WithinOp",
    "YieldOp",
    "find_dynamic_size",
    "get_enclosing_node",
    "get_indexed_shape",
    "get_register_dtype",
]  # fmt: skip


@irdl_op_definition
class FusedOp(Op):
    """One kernel. The block's arguments are its axes: first the `parallel` axes, then the reduction axes.

    Iterations of the parallel axes are independent. `accumulate` and `prefix` combine over all reduction axes. The body
    loads from tensors and scalars outside it. The outputs listed in `initialized` start as the operands; every element
    of the others must be stored, up to any dynamic size. `members` names the fused ops, for reports.
    """

    name = NODE_NAME

    inits = var_operand_def(TensorType)
    parallel = prop_def(IntegerAttr)
    initialized = opt_prop_def(DenseArrayBase)
    members = opt_prop_def(StringAttr)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(Pure(), NoTerminator())

    @property
    def parallel_axes(self) -> Sequence[BlockArgument]:
        return self.body.block.args[: get_int(self.parallel)]

    @property
    def reduction_axes(self) -> Sequence[BlockArgument]:
        return self.body.block.args[get_int(self.parallel) :]

    @property
    def inits_by_output(self) -> dict[int, SSAValue]:
        return dict(zip(get_ints(self.initialized), self.inits, strict=True))

    @property
    def member_names(self) -> list[str]:
        return self.members.data.split() if self.members else []

    def has_op(self, kind: type[Operation]) -> bool:
        """Returns whether the body has an op of class `kind` outside all loops."""
        return any(isinstance(op, kind) for op in self.body.block.ops)

    @property
    def is_map(self) -> bool:
        return not self.reduction_axes and not self.has_op(ReductionAxesOp)

    @property
    def first_shift(self) -> ShiftOp | None:
        """A node with shifts is a multistep stencil. Its iterations are not independent, so it fuses no further."""
        return next((op for op in self.body.block.ops if type(op) is ShiftOp), None)

    def iter_loads(self) -> Iterator[LoadOp]:
        return (op for op in walk_block(self.body.block) if isinstance(op, LoadOp))

    def iter_stores(self) -> Iterator[StoreOp]:
        return (op for op in walk_block(self.body.block) if isinstance(op, StoreOp))

    @property
    def inputs(self) -> list[SSAValue]:
        """The values that the body loads from, in order of first use."""
        return list(dict.fromkeys(load.source for load in self.iter_loads()))

    def compute_axis_dependences(self) -> dict[SSAValue, frozenset[SSAValue]]:
        """Maps each value of the body to the axes and loop counters that it varies with."""
        reduction_axes = frozenset[SSAValue](self.reduction_axes)
        dependences: dict[SSAValue, frozenset[SSAValue]] = {axis: frozenset([axis]) for axis in self.body.block.args}

        def visit_op(op: Operation) -> frozenset[SSAValue]:
            axes = frozenset[SSAValue]().union(*(dependences.get(operand, ()) for operand in op.operands))
            if isinstance(op, LoopOp):
                counter, *state = op.body.block.args
                dependences[counter] = frozenset([counter])
                for _ in range(2):
                    dependences.update(dict.fromkeys(state, axes | {counter}))
                    axes = axes.union(*map(visit_op, op.body.block.ops)) - {counter}
            elif isinstance(op, AccumulateOp | PrefixOp):
                axes = axes - reduction_axes if isinstance(op, AccumulateOp) else axes | reduction_axes
            dependences.update(dict.fromkeys(op.results, axes))
            return axes

        for op in self.body.block.ops:
            visit_op(op)
        return dependences

    def infer(self) -> Types:
        axes = self.body.block.args
        require(
            all(isinstance(axis.type, BoundedType) for axis in axes), "each axis must have a bounded type", axes=axes
        )
        require(0 <= get_int(self.parallel) <= len(axes), f"{get_int(self.parallel)} of {len(axes)} axes are parallel")
        initialized = get_ints(self.initialized)
        require(
            len(set(initialized)) == len(initialized) == len(self.inits),
            "`initialized` names one output for each operand",
            initialized=initialized,
            operand_count=len(self.inits),
        )
        check_inits(self.inits_by_output, self.result_types)
        return self.result_types

    def _check_bounds(self, op: AccessOp, tensor: SSAValue) -> None:
        """Checks the unguarded indices that are linear in the axes, since those attain their bounds."""
        axes = {variable for variable, symbol in op.get_bindings() if symbol.owner is self.body.block}
        for axis, (index, size) in enumerate(zip(op.access.data.indices, get_indexed_shape(tensor), strict=True)):
            if not op.access.data.guards and all(atom in axes for atom, _ in index.terms):
                extreme = index.low if index.low < 0 else index.high
                if not 0 <= extreme < size:
                    require(False, f"{op.name} reaches index {extreme} on axis {axis} of {tensor.type}")

    def verify_(self) -> None:
        super().verify_()
        local_values = {value for op in walk_block(self.body.block) for value in op.results}
        for op in walk_block(self.body.block):
            require(isinstance(op, BODY_OPS), f"{op.name} cannot stand in a fused node")
            for operand in op.operands[isinstance(op, LoadOp) :]:
                is_local = operand in local_values or (
                    isinstance(operand, BlockArgument) and self.is_ancestor(operand.block)
                )
                require(is_local, f"{op.name} uses a value from outside the node: load it")
            values = op.operands[isinstance(op, LoadOp) : len(op.operands) - len(getattr(op, "symbols", ()))]
            if any(isinstance(value.type, BoundedType) for value in values):
                require(False, f"{op.name} takes an axis or a position as a number: use opnode.index")
        for load in self.iter_loads():
            self._check_bounds(load, load.source)
        for store in self.iter_stores():
            self._check_bounds(store, store.destination)
        dependences = self.compute_axis_dependences()
        reduction_axes = frozenset(self.reduction_axes)
        for store in self.iter_stores():
            if store.combiner:
                output = get_int(store.output)
                is_invariant = all(reduction_axes.isdisjoint(dependences[operand]) for operand in store.operands)
                require(is_invariant, "a combining store cannot vary along the reduction axes", output=output)
                require(output in self.inits_by_output, "a combining store needs an initialized output", output=output)
        stored = {get_int(store.output) for store in self.iter_stores()} | set(self.inits_by_output)
        require(
            len(stored) == len(self.results),
            "each output must be stored or initialized",
            stored=sorted(stored),
            output_count=len(self.results),
        )
