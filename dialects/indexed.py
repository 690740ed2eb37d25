"""The ops that connect index expressions to scalars, and their builder, shared by `opnode` and `domain`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import UNKNOWN_LOC, IntegerAttr, LocationAttr, StringAttr, i1
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import operand_def, opt_prop_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from gaia.dialects.builder import ScalarBuilder, get_constant, to_ssa
from gaia.dialects.elements import BOOL, I64, DType, dtype_of, element_type, kind
from gaia.dialects.errors import require
from gaia.dialects.index import (
    Access,
    Guard,
    Index,
    IndexLike,
    Variable,
    as_index,
    bounded_type,
    extent_of,
    make_variable,
)
from gaia.dialects.operation import AccessOp, Op, Types
from gaia.dialects.scalars import Scalar


class PointwiseOp(Op, ABC):
    def make_result_type(self, element: Attribute) -> Attribute:
        """Returns the result type for an element type. The `domain` tier adds the operands' layout."""
        return element


class IndexValueOp(AccessOp, PointwiseOp, ABC):
    """The value of one index expression, as an integer."""

    symbols = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        self.check_access(self.symbols, 1)
        require(not self.access.data.guards, "an index value has no guards", guards=self.access.data.guards)
        dtype = dtype_of(self.declared_type) if self.results else I64
        require(kind(dtype) in "iu", "an index value must be an integer", dtype=dtype)
        return self.make_result_type(element_type(dtype))


class PredicateOp(AccessOp, PointwiseOp, ABC):
    """Evaluates a predicate: true where all guards hold."""

    symbols = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        self.check_access(self.symbols, 0)
        return self.make_result_type(i1)


class ClampIndexOp(PointwiseOp, ABC):
    """Clamps an integer to a bounded index, for use in index expressions. With `wrap`, negatives count from the end."""

    input = operand_def()
    wrap = opt_prop_def(IntegerAttr)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        require(kind(dtype_of(self.input)) in "biu", f"a position comes from an integer, not {dtype_of(self.input)}")
        require(self.declared_type, "the extent must be given")
        return self.make_result_type(bounded_type(extent_of(self.result)))


class RuntimeCheckOp(AccessOp, ABC):
    """Makes the call raise `make_check_error(message)` if the guards hold and the condition is false."""

    condition = operand_def()
    symbols = var_operand_def()
    message = prop_def(StringAttr)

    def infer(self) -> Types:
        self.check_access(self.symbols, 0)
        require(dtype_of(self.condition) == BOOL, f"the condition must be bool, not {dtype_of(self.condition)}")
        return ()


LoopBody = Callable[[Index, list[Scalar]], Sequence[Scalar]]


class IndexedBuilder(ScalarBuilder, ABC):
    """A builder that maps index variables to SSA values of bounded type, and back."""

    INDEX: ClassVar[type[IndexValueOp]]
    PREDICATE: ClassVar[type[PredicateOp]]
    CLAMP_INDEX: ClassVar[type[ClampIndexOp]]
    REQUIRE: ClassVar[type[RuntimeCheckOp]]

    def __init__(self, block: Block, location: LocationAttr = UNKNOWN_LOC) -> None:
        super().__init__(block, location)
        self.symbols: dict[Variable, SSAValue] = {}
        self._variables: dict[SSAValue, Index] = {}

    def get_variable(self, value: SSAValue) -> Index:
        """Returns the index variable for a value of bounded type."""
        if value not in self._variables:
            index = self._variables[value] = make_variable(f"v{len(self._variables)}", extent_of(value))
            self.symbols.update(dict.fromkeys(index.variables, value))
        return self._variables[value]

    def get_symbols(self, access: Access) -> list[SSAValue]:
        return [self.symbols[variable] for variable in access.variables]

    def emit_access_op(
        self, cls: type[Op], access: Access, *operands: SSAValue, dtype: DType, **properties: Hashable
    ) -> Scalar:
        """Returns the result of a pure op whose operands are `operands` and then the symbols of `access`."""
        symbols = self.get_symbols(access)
        result_type = self.get_result_type(dtype, symbols)
        return self.wrap_value(self.emit_pure(cls, *operands, *symbols, to=result_type, access=access, **properties))

    def emit_index(self, expression: IndexLike, dtype: DType = I64) -> Scalar:
        if (index := as_index(expression)).is_constant:
            return self.emit_literal(index.offset, I64).cast(dtype)
        return self.emit_access_op(self.INDEX, Access((index,)), dtype=dtype)

    def emit_predicate(self, guards: Iterable[Guard]) -> Scalar:
        access = Access.of((), guards)
        if access.is_unreachable or not access.guards:
            return self.emit_literal(not access.guards, BOOL)
        return self.emit_access_op(self.PREDICATE, access, dtype=BOOL)

    def clamp_index(self, value: Scalar, extent: int, wrap: bool = False) -> Index:
        """Clamps `value` to an index in [0, extent). With `wrap`, a negative one first counts from the end."""
        if extent <= 1:
            return as_index(0)
        if (constant := get_constant(value)) is not None:
            return as_index(min(max(int(constant) + (extent if wrap and constant < 0 else 0), 0), extent - 1))
        if isinstance(source := to_ssa(value).owner, IndexValueOp) and value.dtype == I64:
            replacements = {variable: self.get_variable(symbol) for variable, symbol in source.get_bindings()}
            index = source.access.data.indices[0].substitute(replacements)
            if index.low >= 0 and index.high < extent:
                return index
        type_ = self.get_clamped_type(extent, to_ssa(value))
        return self.get_variable(self.emit_pure(self.CLAMP_INDEX, to_ssa(value), to=type_, wrap=wrap or None))

    def get_clamped_type(self, extent: int, value: SSAValue) -> Attribute:
        return bounded_type(extent)

    def emit_guard(self, condition: Scalar) -> Guard:
        """Converts a data-dependent `condition` to a guard."""
        return self.clamp_index(condition, 2) - 1

    def emit_require(self, condition: Scalar, message: str, guards: Iterable[Guard] = ()) -> None:
        access = Access.of((), guards)
        if not access.is_unreachable and not get_constant(condition):
            self.add_op(self.REQUIRE.of(to_ssa(condition), *self.get_symbols(access), access=access, message=message))

    @abstractmethod
    def emit_loop(
        self, extent: int, initial: Sequence[Scalar], body: LoopBody, *, early_exit: bool = False
    ) -> list[Scalar]:
        """Emits a loop in which `body(counter, state)` returns the next state. Returns the final state."""
