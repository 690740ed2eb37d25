"""Matches a matmul, a softmax and a second matmul, and rewrites them as one equivalent node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from xdsl.ir import Operation, OpResult, SSAValue

from gaia.dialects.builder import get_constant, to_ssa
from gaia.dialects.elements import dtype_of, kind, shape_of, size_of
from gaia.dialects.index import Access, FloorDiv, Index, Mod, count_iterations, extent_of, linearize
from gaia.dialects.index.solving import count_assignments, get_mixed_radix_terms, invert_index, iter_linear_parts
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import SPARSE_SOFTMAX, fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner, insert_node
from gaia.dialects.opnode.matching import strip_rounding
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.real import round_to_half
from gaia.passes.analysis.accesses import delinearize_axes
from gaia.passes.analysis.matmul import MatmulTerm, match_matmul
from gaia.passes.analysis.matmul_problem import infer_half_dtype
from gaia.passes.fusion.graph import get_op_position
from gaia.passes.fusion.node_emitter import collect_member_names


class _MismatchError(Exception):
    """A node does not read its producer one softmax row at a time."""


def _linearize_access(access: Access, tensor: SSAValue) -> Index:
    return linearize(access.indices, shape_of(tensor))


def _find_invertible_store(tensor: SSAValue) -> fused.StoreOp | None:
    """Return the only store to `tensor`, if it is invertible and its node has one reduction axis and no check."""
    node = tensor.owner
    is_complex = kind(dtype_of(tensor)) == "c"
    if not isinstance(node, fused.FusedOp) or node.inits or len(node.reduction_axes) != 1 or is_complex:
        return None
    stores = [store for store in node.iter_stores() if store.destination is tensor]
    if len(stores) != 1 or any(isinstance(op, fused.RequireOp) for op in node.body.walk()):
        return None
    store = stores[0]
    access = stores[0].access.data
    on_axes = all(symbol.owner is node.body.block for symbol in store.symbols) and store.parent_op() is node
    covers = on_axes and set(node.parallel_axes) <= set(store.symbols) and not access.guards
    return store if covers and get_mixed_radix_terms(_linearize_access(access, tensor)) is not None else None


def _has_max_reduction(tensor: SSAValue) -> bool:
    ops = tensor.owner.body.block.ops if isinstance(tensor.owner, fused.FusedOp) else ()
    return any(isinstance(op, fused.AccumulateOp) and op.combiner.data == "max" for op in ops)


@dataclass(frozen=True)
class AttentionChain:
    score_matmul: fused.FusedOp
    softmax: fused.FusedOp
    value_matmul: fused.FusedOp
    weights_load: fused.LoadOp
    """The load of the softmax result in `value_matmul`."""
    value_term: MatmulTerm
    escaping_results: tuple[OpResult, ...]
    """The results of the softmax node that other ops use. Each has one value for each query."""

    @staticmethod
    def match_from_consumer(value_matmul: fused.FusedOp, positions: Mapping[Operation, int]) -> AttentionChain | None:
        loads = [
            load
            for load in value_matmul.iter_loads()
            if value_matmul.reduction_axes[0] in load.symbols and not load.access.data.guards
        ]
        loads = [load for load in loads if _has_max_reduction(load.source) and _find_invertible_store(load.source)]
        if len(loads) != 1 or not (matmul := match_matmul(value_matmul)) or len(matmul.terms) != 1:
            return None
        weights = loads[0]
        softmax = cast(fused.FusedOp, loads[0].source.owner)
        sources = {
            load.source.owner
            for load in softmax.iter_loads()
            if softmax.reduction_axes[0] in load.symbols and _find_invertible_store(load.source)
        }
        score_matmuls = [source for source in sources if isinstance(source, fused.FusedOp) and match_matmul(source)]
        address = _linearize_access(weights.access.data, weights.source)
        is_injective = get_mixed_radix_terms(address) is not None
        reads_once = is_injective and count_assignments(address.variables) == size_of(weights.source)
        has_same_keys = extent_of(softmax.reduction_axes[0]) == count_iterations(value_matmul.reduction_axes)
        if not (len(score_matmuls) == 1 and reads_once and has_same_keys and softmax.parent is value_matmul.parent):
            return None
        escaping_results = []
        for result in softmax.results:
            if users := [use.operation for use in result.uses if not value_matmul.is_ancestor(use.operation)]:
                is_per_query = (store := _find_invertible_store(result)) and softmax.reduction_axes[
                    0
                ] not in store.symbols
                if not is_per_query or any(
                    get_op_position(user, positions) < positions[value_matmul] for user in users
                ):
                    return None
                escaping_results.append(result)
        return AttentionChain(
            score_matmuls[0], softmax, value_matmul, weights, matmul.terms[0], tuple(escaping_results)
        )

    def emit_merged_node(self) -> fused.FusedOp | None:
        """Insert the merged node before `value_matmul`, with axes split and collapsed to match the weights' tensor."""
        value_matmul = self.value_matmul
        builder = NodeBuilder(self.value_matmul.location)
        point: dict[SSAValue, Index] = {}
        queries = self._find_collapsible_axes(self.weights_load.access.data.indices[-2:], value_matmul.parallel_axes)
        for axis in value_matmul.parallel_axes:
            if axis not in queries:
                point[axis] = linearize(builder.add_parallel_axes(extents := self._get_split_extents(axis)), extents)
        point |= delinearize_axes(builder.add_parallel_axes([count_iterations(queries)])[0], queries)
        keys = self._find_collapsible_axes(self.weights_load.access.data.indices, value_matmul.reduction_axes)
        keys = keys if len(keys) == len(value_matmul.reduction_axes) else list(value_matmul.reduction_axes)
        point |= delinearize_axes(builder.add_reduction_axes([count_iterations(keys)])[0], keys)
        for output_index, result in enumerate([*value_matmul.results, *self.escaping_results]):
            builder.add_output(shape_of(result), dtype_of(result), value_matmul.inits_by_output.get(output_index))
        cloner = _AttentionCloner(self, value_matmul, builder, point, {})
        try:
            softmax = cloner.inline_producer(self.weights_load, cloner.map_access(self.weights_load))
            cloner.emit_effects(value_matmul.body.block.ops)
            for output_index, result in enumerate(self.escaping_results, len(value_matmul.results)):
                store = cast(fused.StoreOp, _find_invertible_store(result))
                builder.emit_real_store(output_index, softmax.map_access(store), softmax.get_scalar(store.value))
        except _MismatchError:
            builder.body.erase(safe_erase=False)
            return None
        nodes = (self.score_matmul, self.softmax, value_matmul)
        merged = insert_node(builder, value_matmul, collect_member_names(nodes))
        merged.attributes.update({**self.score_matmul.attributes, **value_matmul.attributes})
        merged.attributes.pop(SPARSE_SOFTMAX, None)
        if SPARSE_SOFTMAX in self.softmax.attributes:
            merged.attributes[SPARSE_SOFTMAX] = self.softmax.attributes[SPARSE_SOFTMAX]
        return merged

    def _find_collapsible_axes(self, indices: Sequence[Index], axes: Sequence[SSAValue]) -> list[SSAValue]:
        """Return several of `axes` that are the digits of one of `indices`, outermost first; or none."""
        symbols = dict(self.weights_load.get_bindings())
        digit_axes = ([symbols[variable] for variable, _ in get_mixed_radix_terms(index) or ()] for index in indices)
        return next((digits for digits in digit_axes if len(digits) > 1 and {*digits} <= {*axes}), [])

    def _get_split_extents(self, axis: SSAValue) -> list[int]:
        variables = {variable for variable, symbol in self.weights_load.get_bindings() if symbol is axis}
        atoms = (
            atom
            for index in self.weights_load.access.data.indices
            for part in iter_linear_parts(index)
            for atom, _ in part.terms
        )
        place_values = [extent_of(axis)]
        divisors = {
            atom.right.offset for atom in atoms if isinstance(atom, FloorDiv | Mod) and atom.left.atom in variables
        }
        for divisor in sorted(divisors, reverse=True):
            place_values += [divisor] if place_values[-1] % divisor == 0 else []
        return [upper // lower for upper, lower in pairwise([*place_values, 1])]

    def replace_with(self, merged: fused.FusedOp) -> None:
        for old, new in zip([*self.value_matmul.results, *self.escaping_results], merged.results, strict=True):
            old.replace_all_uses_with(new)
        for node in (self.value_matmul, self.softmax, self.score_matmul):
            if all(result.first_use is None for result in node.results):
                erase_op(node)


class _AttentionCloner(BodyCloner):
    """Clones one of the three nodes, and recomputes what it loads from the one before."""

    def __init__(
        self,
        chain: AttentionChain,
        node: fused.FusedOp,
        builder: NodeBuilder,
        point: Mapping[SSAValue, Index],
        cloners: dict[Operation, _AttentionCloner],
    ) -> None:
        super().__init__(builder, point)
        self.chain = chain
        self.node = node
        self.point = point
        self.cloners = cloners
        self.producer = {chain.value_matmul: chain.softmax, chain.softmax: chain.score_matmul}.get(node)

    def inline_producer(self, op: fused.LoadOp, access: Access) -> _AttentionCloner:
        """Return a cloner of the producer of `op` at the single point that `access` reads."""
        if not (store := _find_invertible_store(op.source)) or access.guards:
            raise _MismatchError
        node = fused.get_enclosing_node(store)
        solution = invert_index(_linearize_access(store.access.data, op.source), _linearize_access(access, op.source))
        assert solution is not None
        point = {symbol: solution[0][variable] for variable, symbol in store.get_bindings()}
        if node is self.chain.softmax:
            key = self.builder.get_variable(self.builder.body.args[-1])
            follows_keys = point.setdefault(node.reduction_axes[0], key) is key
            if not follows_keys or any(key.variables & point[axis].variables for axis in node.parallel_axes):
                raise _MismatchError
        cloner = self.cloners.setdefault(node, _AttentionCloner(self.chain, node, self.builder, point, self.cloners))
        if cloner.point != point:
            raise _MismatchError
        return cloner

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        if op.source.owner is not self.producer:
            return super().emit_load(op, access)
        producer = self.inline_producer(op, access)
        value = producer.get_scalar(cast(fused.StoreOp, _find_invertible_store(op.source)).value)
        half_dtypes = {
            infer_half_dtype(operand) for operand in (self.chain.value_term.left, self.chain.value_term.right)
        }
        # Tensor cores take the weights as the 16-bit floats that they were stored as.
        needs_rounding = (
            op is self.chain.weights_load and half_dtypes == {dtype_of(op.source)} and not _is_rounded(value)
        )
        return round_to_half(value, dtype_of(op.source)) if needs_rounding else value

    def get_dependencies(self, op: Operation) -> Sequence[SSAValue]:
        if self.node is self.chain.score_matmul and isinstance(op, fused.ReductionAxesOp):
            return []
        return list(super().get_dependencies(op))

    def emit_op(self, op: Operation) -> Sequence[Index | Scalar]:
        if self.node is self.chain.score_matmul and isinstance(op, fused.ReductionAxesOp):
            (axis,) = self.node.reduction_axes
            factors = cast(Operation, op.state[0].owner).operands
            dtype = dtype_of(op.results[0])
            return [self.emit_dot_product(axis, dtype, lambda inner, _: list(map(inner.get_scalar, factors)))]
        is_add = self.node is self.chain.score_matmul and isinstance(op, fused.ApplyOp) and op.operator.data == "add"
        if is_add and isinstance(op.operands[0].owner, fused.ReductionAxesOp) and get_constant(op.operands[1]) == 0:
            return [self.get_scalar(op.operands[0])]  # The loop starts from the 0 that turns a sum of -0 into 0.
        if self.node is self.chain.softmax and op.results and (stored := self._match_store_rounding(op.results[0])):
            return [self.get_scalar(stored)]
        return super().emit_op(op)

    def _match_store_rounding(self, value: SSAValue) -> SSAValue | None:
        """Return the reduction result that `value` rounds, if a store of that result rounds it the same way."""
        source, half_dtype = strip_rounding(value)
        stores = (store for store in self.node.iter_stores() if store.value is source and half_dtype is not None)
        implied = any(dtype_of(store.destination) == half_dtype for store in stores)
        return source if implied and isinstance(source.owner, fused.ReductionAxesOp) else None


def _is_rounded(value: Scalar) -> bool:
    return infer_half_dtype(to_ssa(value)) is not None
