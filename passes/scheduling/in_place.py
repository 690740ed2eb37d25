"""Finds the inputs of an elementwise kernel whose buffers its outputs may overwrite."""

from gaia.dialects.index import Index, extent_of
from gaia.passes.analysis.accesses import AccessAnalysis


def find_reuse_pairs(accesses: AccessAnalysis) -> list[int]:
    """Returns the `reuses` property of a `domain.call`: flattened pairs of an input index and an output index.

    In each pair, an iteration point loads from the input only the element that it stores to the output.
    """
    node = accesses.node
    inputs = node.inputs
    pairs = []
    for output_index, output in enumerate(node.results):
        stores = [access for access in accesses.memory_accesses if access.tensor is output]
        addresses = {store.address for store in stores}
        are_plain = all(store.op.parent_op() is node and not store.op.properties.get("combiner") for store in stores)
        if not (len(addresses) == 1 and are_plain and _is_injective(stores[0].address, accesses)):
            continue
        for input_index, source in enumerate(inputs):
            loads = (access for access in accesses.memory_accesses if access.tensor is source)
            if source.type == output.type and all(
                load.address in addresses and load.op.parent_op() is node for load in loads
            ):
                pairs += [input_index, output_index]
    return pairs


def _is_injective(address: Index, accesses: AccessAnalysis) -> bool:
    """Whether `address` is a mixed-radix number whose digits are all of the node's axes."""
    axis_atoms = {accesses.get_atom(axis) for axis in accesses.node.body.block.args if extent_of(axis) > 1}
    max_offset = 0
    for atom, stride in sorted(address.terms, key=lambda term: abs(term[1])):
        if abs(stride) <= max_offset:
            return False
        max_offset += abs(stride) * atom.high
    return {atom for atom, _ in address.terms} == axis_atoms
