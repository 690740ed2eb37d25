"""`FastOperation` sets xDSL's private fields itself, so it is compared with `IRDLOperation` under the same edits."""

import random

import pytest
from xdsl.dialects.builtin import ModuleOp, f32, i32
from xdsl.ir import Block, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
    var_region_def,
)
from xdsl.traits import IsTerminator, NoTerminator

from gaia.dialects.xdsl_internals import FastOperation

EDIT_COUNT = 40


def define_op(base):
    @irdl_op_definition
    class SampleOp(base):
        name = "test.sample"

        first = operand_def()
        rest = var_operand_def()
        result = result_def()
        bodies = var_region_def()
        traits = traits_def(NoTerminator())

    return SampleOp


def describe_ir(module, ops):
    """Returns everything observable about `ops`, with ops and values as indices."""
    values = [*ops[0].regions[0].block.args, *(op.result for op in ops[1:])]
    return {
        "text": str(module),
        "operands": [[values.index(value) for value in (op.first, *op.rest, *op.operands)] for op in ops[1:]],
        "results": [(ops.index(op.result.owner), op.result.index, op.result.type, len(op.bodies)) for op in ops[1:]],
        "uses": [[(ops.index(use.operation), use.index) for use in value.uses] for value in values],
        "traits": [(op.has_trait(NoTerminator), op.has_trait(IsTerminator)) for op in ops[1:]],
        "walks": [
            [ops.index(nested) for nested in op.walk(reverse=reverse, region_first=region_first)]
            for op in ops
            for reverse in (False, True)
            for region_first in (False, True)
        ],
    }


def apply_random_edits(base, seed):
    """Yields a description of the IR after each edit."""
    op_class = define_op(base)
    rng = random.Random(seed)
    blocks = [Block(arg_types=[i32, f32])]
    module = ModuleOp(Region(blocks[0]))
    ops = [module]
    values = list(blocks[0].args)

    def add_op(op, block):
        block.add_op(op)
        ops.append(op)
        values.append(op.result)
        blocks.extend(region.block for region in op.regions)

    for _ in range(EDIT_COUNT):
        operands = rng.choices(values, k=rng.randint(1, 3))
        op = rng.choice(ops)
        match "create" if op is module else rng.choice(["create", "assign", "set", "replace", "clone", "erase"]):
            case "create":
                regions = [Region(Block()) for _ in range(rng.randrange(3))]
                add_op(op_class.create(operands=operands, result_types=[i32], regions=regions), rng.choice(blocks))
            case "assign":
                op.operands[rng.randrange(len(op.operands))] = operands[0]
            case "set":
                op.set_operands(operands)
            case "replace" if operands[0] is not op.result:
                op.result.replace_all_uses_with(operands[0])
            case "clone" if not op.regions:
                add_op(op.clone(), rng.choice(blocks))
            case "erase" if not op.regions and op.result.first_use is None:
                ops.remove(op)
                values.remove(op.result)
                op.parent.erase_op(op)
        yield describe_ir(module, ops)


@pytest.mark.parametrize("seed", range(4))
def test_fast_operation_matches_irdl_operation(seed):
    assert list(apply_random_edits(FastOperation, seed)) == list(apply_random_edits(IRDLOperation, seed))
