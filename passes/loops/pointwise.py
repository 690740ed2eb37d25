"""Matches a counted loop whose body is one map, in which each point reads only its own elements of the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from gaia.dialects.elements import HALF_DTYPES, dtype_of, shape_of
from gaia.dialects.index import Access, Guard, Index, count_iterations, extent_of
from gaia.dialects.index.solving import is_contiguous
from gaia.dialects.operation import get_terminator
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.program import get_constant_int
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.real import round_to_half
from gaia.passes.analysis.accesses import AccessAnalysis, MemoryAccess


@dataclass(frozen=True)
class CarriedScalar:
    """One real scalar of a point's loop-carried state, with the store that sets it and the loads that read it."""

    store: fused.StoreOp
    loads: tuple[fused.LoadOp, ...]
    initial_tensor: SSAValue
    """The tensor that holds it before the loop."""

    def round_to_storage(self, value: Scalar) -> Scalar:
        """Return `value` as the next iteration would load it from memory."""
        dtype = dtype_of(self.initial_tensor)
        return round_to_half(value, dtype) if dtype in HALF_DTYPES else value


@dataclass(frozen=True)
class PointwiseLoop:
    loop: scf.ForOp
    node: fused.FusedOp
    iterations: range
    carried_scalars: tuple[CarriedScalar, ...]
    stacked_outputs: Mapping[int, SSAValue | None]
    """The initial value of each output of which every iteration writes a slice; None if it is fully overwritten."""
    offset: SSAValue | None = None
    """A host scalar that is added to each of `iterations`, if they are one chunk of a longer loop."""

    @property
    def induction_variable(self) -> SSAValue:
        return self.loop.body.block.args[0]

    @property
    def point_count(self) -> int:
        return count_iterations(self.node.parallel_axes)

    def declare_axes_and_outputs(
        self, builder: NodeBuilder, inits: Mapping[int, SSAValue | None]
    ) -> dict[SSAValue, Index]:
        """Declare the axes and outputs of `node` on `builder`, and return the new index of each axis."""
        for output_index, result in enumerate(self.node.results):
            builder.add_output(shape_of(result), dtype_of(result), inits.get(output_index))
        axes = self.node.parallel_axes
        return dict(zip(axes, builder.add_parallel_axes(map(extent_of, axes)), strict=True))

    def create_iteration_cloner(
        self, builder: NodeBuilder, point: Mapping[SSAValue, Index], iteration: Index, guards: Sequence[Guard] = ()
    ) -> BodyCloner:
        """Return a cloner of the body at `iteration`, counted from 0. The caller must map the loads of the state."""
        counter_index = iteration * self.iterations.step + self.iterations.start
        counter = builder.emit_index(counter_index).cast(dtype_of(self.induction_variable))
        if self.offset is not None:
            counter += builder.emit_load(self.offset, [])
        counters: dict[SSAValue, Scalar] = {
            load.result: counter for load in self.node.iter_loads() if load.source is self.induction_variable
        }
        cloner = BodyCloner(builder, {**point, **counters})
        cloner.store_guards = guards
        return cloner

    def emit_iteration_effects(self, cloner: BodyCloner) -> None:
        """Emit the checks and stores of one iteration, except the stores of the carried state."""
        state_stores = {scalar.store for scalar in self.carried_scalars}
        cloner.emit_effects(op for op in self.node.body.block.ops if op not in state_stores)


def get_state_access(scalar: CarriedScalar, builder: NodeBuilder, point: Mapping[SSAValue, Index]) -> Access:
    return BodyCloner(builder, point).map_access(scalar.store)


def match_pointwise_loop(loop: scf.ForOp) -> PointwiseLoop | None:
    block = loop.body.block
    (start, stop, stride) = map(get_constant_int, (loop.lb, loop.ub, loop.step))
    node = block.first_op
    yielded = get_terminator(block).operands
    if (
        start is None
        or stop is None
        or stride is None
        or stride < 1
        or len(iterations := range(start, stop, stride)) < 2
    ):
        return None
    if not isinstance(node, fused.FusedOp) or node.next_op is not block.last_op:
        return None
    if node.reduction_axes or node.first_shift:
        return None
    if len(yielded) != len(node.results) or set(yielded) != set(node.results):
        return None
    accesses = AccessAnalysis(node)
    carried_scalars = list[CarriedScalar]()
    stacked_outputs = dict[int, SSAValue | None]()
    for argument, initial, result in zip(block.args[1:], loop.iter_args, yielded, strict=True):
        output_index = node.results.index(result)
        loads, stores = (
            [access for access in accesses.memory_accesses if access.tensor is tensor] for tensor in (argument, result)
        )
        if (
            node.inits_by_output.get(output_index) is argument
            and not loads
            and all(_is_disjoint_per_iteration(store, block.args[0], iterations) for store in stores)
        ):
            stacked_outputs[output_index] = None if _covers_output(accesses, stores, iterations) else initial
        elif output_index not in node.inits_by_output and (
            scalars := _match_carried_scalars(node, loads, stores, initial)
        ):
            carried_scalars += scalars
        else:
            return None
    return PointwiseLoop(loop, node, iterations, tuple(carried_scalars), stacked_outputs)


def _match_carried_scalars(
    node: fused.FusedOp, loads: list[MemoryAccess], stores: list[MemoryAccess], initial: SSAValue
) -> list[CarriedScalar]:
    """Return the scalars of one state tensor, or none unless each load reads what the same point stored."""
    store_ops = {store.access: store.op for store in stores if isinstance(store.op, fused.StoreOp)}
    is_direct = all(
        not access.access.guards and all(symbol.owner is node.body.block for symbol in access.op.symbols)
        for access in loads + stores
    )
    runs_once = len(store_ops) == len(stores) and all(access.op.parent_op() is node for access in loads + stores)
    if not (is_direct and runs_once and all(load.access in store_ops for load in loads)):
        return []
    scalars = []
    for access, store in store_ops.items():
        load_ops = tuple(load.op for load in loads if load.access == access and isinstance(load.op, fused.LoadOp))
        scalars.append(CarriedScalar(store, load_ops, initial))
    return scalars


def _is_induction_variable(symbol: SSAValue, counter: SSAValue, iterations: range) -> bool:
    """Whether the bounded index `symbol` equals `counter` in all `iterations`, so that it is never clamped."""
    source = symbol.owner.input.owner if isinstance(symbol.owner, fused.PositionOp) else None
    return (
        isinstance(source, fused.LoadOp)
        and source.source is counter
        and 0 <= iterations[0] <= iterations[-1] < extent_of(symbol)
    )


def _is_disjoint_per_iteration(store: MemoryAccess, counter: SSAValue, iterations: range) -> bool:
    """Whether no two iterations store to one element, because an index of `store` is affine in `counter`."""
    counters = {
        variable for variable, symbol in store.op.get_bindings() if _is_induction_variable(symbol, counter, iterations)
    }
    indices = store.op.access.data.indices
    return "combiner" not in store.op.properties and any(
        len(index.terms) == 1 and index.terms[0][0] in counters for index in indices
    )


def _covers_output(accesses: AccessAnalysis, stores: list[MemoryAccess], iterations: range) -> bool:
    if len(stores) != 1 or stores[0].access.guards or stores[0].op.parent_op() is not accesses.node:
        return False
    address = stores[0].address
    indirect_symbols = [symbol for symbol in stores[0].op.symbols if symbol.owner is not accesses.node.body.block]
    spans_output = (address.low, address.high + 1) == (0, prod(fused.get_indexed_shape(stores[0].tensor)))
    return (
        spans_output
        and is_contiguous(address)
        and len(indirect_symbols) == 1
        and iterations == range(extent_of(indirect_symbols[0]))
    )
