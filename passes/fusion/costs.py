"""The limits and cost coefficients of fusion. Costs are in scalar instructions."""

from gaia.dialects.target import Target

MAX_BODY_OPS = 400
"""A larger kernel spills registers and is slow to compile."""

MAX_INDEX_DEPTH = 4
"""The nesting depth of divisions and remainders. The size of an address can double with each level."""

MAX_INLINE_DEPTH = 48
"""The nesting depth of inlined producers, which are emitted recursively."""

MAX_DUPLICATED_OPS = 32
"""How many ops may be duplicated only to save a launch."""

MAX_SERIAL_REDUCTION_LENGTH = 16
"""A reduction of at most this many terms can be a loop in one thread."""

GATHER_TRIP_COUNT_LIMIT = 32
"""A gather is not inlined into a loop with at least this many iterations."""

MAX_PAIRWISE_REDUCTION_LENGTH = 512
"""Replaces `MAX_SERIAL_REDUCTION_LENGTH` for a result per pair of elements of much smaller tensors."""

MIN_PAIRWISE_SIZE_RATIO = 2
"""How many times larger than its inputs the result of a pairwise reduction must be."""

MAX_UNROLLED_EXTENT = 4
"""An axis or a loop of at most this extent is unrolled."""

LAUNCH_BOUND_MATMUL_MACS = 1 << 28
"""Tensor cores do this many multiply-accumulates in less time than a launch takes."""

MAX_SMALL_K = 256
"""A matmul with at most this K may become part of attention or of a fused MLP."""

MAX_SIBLING_MATMULS = 3
"""How many launch-bound matmuls with a common operand share a kernel: the query, key and value projections."""

LONG_REDUCTION_ELEMENTS = 1 << 15
"""One workgroup takes longer to read this many elements than a launch takes."""

INSTRUCTIONS_PER_ELEMENT = 32
"""The arithmetic that takes a workgroup as long as reading one element does."""

COLUMNS_PER_WORKGROUP = 32
"""How many independent reductions a workgroup takes when they are adjacent in memory."""

VECTOR_WIDTH = 8
"""About how many adjacent points one thread computes, sharing their common subexpressions."""

INSTRUCTIONS_PER_BYTE = 10
"""The cost of one byte of global memory traffic."""

LOAD_INSTRUCTIONS = 4
"""The cost of a load that hits the cache."""

LAUNCH_INSTRUCTIONS = 10_000_000
"""The cost of a kernel launch."""

_RESERVED_PARAMETERS = 8
"""Kernel parameters that fusion leaves for the schedules."""


def get_parameter_limit(target: Target | None = None) -> int:
    """Return how many inputs and outputs a fused node may have."""
    return (target or Target).max_parameters - _RESERVED_PARAMETERS


def get_element_weight(instruction_count: int) -> int:
    """Return how many plain elements of a reduction one with `instruction_count` instructions counts as."""
    return max(instruction_count // INSTRUCTIONS_PER_ELEMENT, 1)
