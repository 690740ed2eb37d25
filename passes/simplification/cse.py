"""Common subexpression elimination, at every tier."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import FloatAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsolatedFromAbove

from gaia.dialects.operation import erase_op
from gaia.passes.simplification.dce import is_pure


def _compute_attribute_key(attributes: Mapping[str, Attribute]) -> Hashable:
    # The attributes for 0.0 and -0.0 compare equal.
    return frozenset(
        (name, value, str(value.value.data) if isinstance(value, FloatAttr) else None)
        for name, value in attributes.items()
    )


def _compute_op_key(op: Operation, value_ids: dict[SSAValue, int]) -> Hashable:
    """Return a key that is equal for equivalent ops. Numbers the values of the op's regions in `value_ids`."""
    operands = tuple([value_ids.get(operand, operand) for operand in op.operands])
    regions = tuple([tuple([_compute_block_key(block, value_ids) for block in region.blocks]) for region in op.regions])
    return (
        type(op),
        operands,
        _compute_attribute_key(op.properties),
        _compute_attribute_key(op.attributes),
        tuple(op.result_types),
        regions,
    )


def _compute_block_key(block: Block, value_ids: dict[SSAValue, int]) -> Hashable:
    for value in (*block.args, *(result for op in block.ops for result in op.results)):
        value_ids[value] = len(value_ids)
    return tuple(block.arg_types), tuple([_compute_op_key(op, value_ids) for op in block.ops])


def _eliminate_duplicates(parent: Operation, ops_in_scope: dict[Hashable, Operation]) -> None:
    """`ops_in_scope` maps keys to the pure ops that dominate `parent`, and is restored on return."""
    for block in (block for region in parent.regions for block in region.blocks):
        outer_count = len(ops_in_scope)
        for op in list(block.ops):
            if op.regions:
                _eliminate_duplicates(op, {} if op.has_trait(IsolatedFromAbove) else ops_in_scope)
            if not (op.results and is_pure(op)):
                continue
            if (existing := ops_in_scope.setdefault(_compute_op_key(op, {}), op)) is not op:
                for old, new in zip(op.results, existing.results, strict=True):
                    old.replace_all_uses_with(new)
                erase_op(op)
        while len(ops_in_scope) > outer_count:
            ops_in_scope.popitem()


@dataclass(frozen=True)
class CSEPass(ModulePass):
    """Replaces a pure op by an equal one in scope, at any tier. Regions are compared op by op."""

    name = "gaia-cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _eliminate_duplicates(op, {})
