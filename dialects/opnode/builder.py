"""Builds fused nodes. The decomposition of an op is a few lines on this builder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import DType, dtype_of, kind, size_of, tensor_type
from gaia.dialects.index import ZERO, Access, Guard, Index, IndexLike, bounded_type
from gaia.dialects.indexed import IndexedBuilder, LoopBody
from gaia.dialects.operation import erase_unused_ops
from gaia.dialects.opnode import fused
from gaia.dialects.scalars import Complex, Scalar
from gaia.dialects.scalars.combiners import REDUCTION_COMBINERS
from gaia.dialects.scalars.symbolic import flatten_complex, unflatten_complex


class NodeBuilder(IndexedBuilder):
    """Add axes and outputs, emit the body, then call `build_node`. An axis of extent 1 is the constant index 0."""

    LITERAL = fused.LiteralOp
    APPLY = fused.ApplyOp
    INDEX = fused.IndexOp
    PREDICATE = fused.HoldsOp
    CLAMP_INDEX = fused.PositionOp
    REQUIRE = fused.RequireOp

    def __init__(self, location: LocationAttr = UNKNOWN_LOC) -> None:
        super().__init__(Block(), location)
        self.body = self.block
        self.parallel_count = 0
        self.output_types: list[Attribute] = []
        self.inits: dict[int, SSAValue] = {}

    def add_parallel_axes(self, extents: Iterable[int]) -> tuple[Index, ...]:
        return tuple(self._add_axis(extent, parallel=True) for extent in extents)

    def add_reduction_axes(self, extents: Iterable[int]) -> tuple[Index, ...]:
        """Adds the axes that `emit_accumulate` and `emit_prefix` combine over."""
        return tuple(self._add_axis(extent, parallel=False) for extent in extents)

    def _add_axis(self, extent: int, parallel: bool) -> Index:
        assert extent > 0, "an empty space has no node"
        if extent == 1:
            return ZERO
        axis = self.body.insert_arg(bounded_type(extent), self.parallel_count if parallel else len(self.body.args))
        self.parallel_count += parallel
        return self.get_variable(axis)

    def add_output(self, shape: Sequence[int], dtype: DType, init: SSAValue | None = None) -> int:
        """Adds an output, which starts as `init` if that is given, and returns its index."""
        if init is not None:
            self.inits[len(self.output_types)] = init
        self.output_types.append(tensor_type(shape, dtype))
        return len(self.output_types) - 1

    def emit_load(self, source: SSAValue, indices: Sequence[IndexLike], guards: Sequence[Guard] = ()) -> Scalar:
        """Loads an element, or 0 where a guard is false. The indices must be in bounds where all guards hold."""
        if kind(dtype_of(source)) == "c":
            return Complex(*(self.emit_real_load(source, Access.of((*indices, part), guards)) for part in (0, 1)))
        return self.emit_real_load(source, Access.of(indices, guards))

    def emit_real_load(self, source: SSAValue, access: Access) -> Scalar:
        if access.is_unreachable or not size_of(source):
            return self.emit_literal(0, fused.get_register_dtype(source))
        return self.emit_access_op(fused.LoadOp, access, source, dtype=fused.get_register_dtype(source))

    def emit_store(
        self,
        output: int,
        indices: Sequence[IndexLike],
        value: Scalar,
        guards: Sequence[Guard] = (),
        combiner: str | None = None,
    ) -> None:
        if not isinstance(value, Complex):
            self.emit_real_store(output, Access.of(indices, guards), value, combiner)
            return
        assert combiner in (None, "sum"), "only a sum merges the parts of a complex value separately"
        for part, component in enumerate((value.real, value.imag)):
            self.emit_real_store(output, Access.of((*indices, part), guards), component, combiner)

    def emit_real_store(self, output: int, access: Access, value: Scalar, combiner: str | None = None) -> None:
        if not access.is_unreachable:
            symbols = self.get_symbols(access)
            self.add_op(
                fused.StoreOp.of(to_ssa(value), *symbols, to=(), access=access, output=output, combiner=combiner)
            )

    def emit_shift(self, value: Scalar, offsets: Sequence[int]) -> Scalar:
        return self.wrap_value(self.emit_pure(fused.ShiftOp, to_ssa(value), offsets=tuple(offsets)))

    def emit_accumulate(self, combiner: str, *state: Scalar) -> list[Scalar]:
        return self._emit_combiner_op(fused.AccumulateOp, combiner, state)

    def emit_prefix(self, combiner: str, *state: Scalar) -> list[Scalar]:
        return self._emit_combiner_op(fused.PrefixOp, combiner, state)

    def _emit_combiner_op(
        self, cls: type[fused.ReductionAxesOp], combiner: str, state: Sequence[Scalar]
    ) -> list[Scalar]:
        if len(self.body.args) == self.parallel_count:
            return list(state)
        operands = tuple(map(to_ssa, flatten_complex(state)))
        if (key := (cls, combiner, operands)) not in self._cse_cache:
            self._cse_cache[key] = self.add_op(cls.of(*operands, combiner=combiner)).results
        return unflatten_complex([self.wrap_value(result) for result in self._cse_cache[key]], state)

    def emit_loop(
        self, extent: int, initial: Sequence[Scalar], body: LoopBody, *, early_exit: bool = False
    ) -> list[Scalar]:
        if extent <= 1:
            return list(body(ZERO, list(initial)) if extent else initial)
        operands = [to_ssa(part) for part in flatten_complex(initial)]
        block = Block(arg_types=[bounded_type(extent), *(operand.type for operand in operands)])
        with self.enter_block(block):
            state = unflatten_complex([self.wrap_value(argument) for argument in block.args[1:]], initial)
            next_state = body(self.get_variable(block.args[0]), state)
            self.add_op(fused.YieldOp.of(*map(to_ssa, flatten_complex(next_state))))
        op = self.add_op(fused.LoopOp.of(*operands, regions=[Region(block)], settles=early_exit or None))
        return unflatten_complex([self.wrap_value(result) for result in op.results], initial)

    def combine_states(self, combiner: str, state: Sequence[Scalar], term: Sequence[Scalar]) -> list[Scalar]:
        """Combines `term` into `state`. Adding a product to a sum becomes one fma."""
        op = to_ssa(term[0]).owner
        if combiner == "sum" and len(term) == 1 and isinstance(op, fused.ApplyOp) and op.operator.data == "mul":
            x, y = map(self.wrap_value, op.operands)
            return [x.apply("fma", y, state[0])]
        return REDUCTION_COMBINERS[combiner].combine_states(state, term)

    def reduce_serially(
        self, combiner: str, extents: Sequence[int], dtypes: Sequence[DType], term: Callable[..., Sequence[Scalar]]
    ) -> list[Scalar]:
        """Reduces `term(*counters)`, a state of real `dtypes`, in a loop nest. Short windows need no reduction axes."""
        identity = REDUCTION_COMBINERS[combiner].get_identity(dtypes)

        def emit_loop_nest(counters: tuple[Index, ...], state: list[Scalar]) -> list[Scalar]:
            if len(counters) == len(extents):
                return self.combine_states(combiner, state, term(*counters))
            return self.emit_loop(
                extents[len(counters)], state, lambda counter, inner: emit_loop_nest((*counters, counter), inner)
            )

        initial = [self.emit_literal(value, dtype) for value, dtype in zip(identity, dtypes, strict=True)]
        return emit_loop_nest((), initial)

    def build_node(self, members: Sequence[str] = ()) -> fused.FusedOp:
        """Returns the node, not yet inserted in a block. `members` names its source ops, for reports."""
        erase_unused_ops(self.body)
        return fused.FusedOp.of(
            *self.inits.values(),
            to=self.output_types,
            regions=[Region(self.body)],
            location=self.location,
            parallel=self.parallel_count,
            initialized=list(self.inits) or None,
            members=" ".join(members) or None,
        )
