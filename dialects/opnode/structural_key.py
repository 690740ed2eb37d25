"""Structural keys, which are equal for fused nodes that compile to the same kernel."""

from collections.abc import Hashable, Sequence

from xdsl.ir import SSAValue

from gaia.dialects.opnode import fused


def compute_structural_key(node: fused.FusedOp, ignored: tuple[str, ...] = ()) -> Hashable:
    """Returns a key that depends neither on which tensors `node` uses, nor on the `ignored` properties."""
    value_ids: dict[SSAValue, int] = {value: index for index, value in enumerate(node.inputs)}
    parts: list[Hashable] = [tuple(value.type for value in value_ids)]
    for op in node.walk():
        operands = () if op is node else tuple(value_ids[operand] for operand in op.operands)
        arguments = [argument for region in op.regions for argument in region.block.args]
        value_ids.update((value, index) for index, value in enumerate([*op.results, *arguments], len(value_ids)))
        properties = [
            item for item in (*op.properties.items(), *op.attributes.items()) if item[0] not in ("members", *ignored)
        ]
        # A check's location is part of its error message.
        location = op.location if isinstance(op, fused.RequireOp) else None
        argument_types = [argument.type for argument in arguments]
        parts.append((op.name, operands, *properties, *op.result_types, *argument_types, location))
    return tuple(parts)


def compute_subgraph_key(nodes: Sequence[fused.FusedOp], outputs: Sequence[SSAValue]) -> Hashable:
    """Returns the structural key of `nodes`, which pass tensors to each other and together produce `outputs`."""
    tensors = [tensor for node in nodes for tensor in (*node.inputs, *node.results)]
    return *map(compute_structural_key, nodes), *map(tensors.index, [*tensors, *outputs])
