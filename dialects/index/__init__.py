"""The index algebra: every address, view and mask in Gaia is one of these expressions."""

from gaia.dialects.index.access import Access, AccessAttr, BoundedType, bounded_type, count_iterations, extent_of
from gaia.dialects.index.expression import (
    ZERO,
    Atom,
    FloorDiv,
    Index,
    IndexLike,
    Mod,
    Mul,
    Variable,
    Xor,
    as_index,
    make_variable,
)
from gaia.dialects.index.shapes import (
    Guard,
    at_least,
    delinearize,
    in_bounds_guards,
    less_than,
    linearize,
    reshape_indices,
)

__all__ = [
    "ZERO",
    "Access",
    "AccessAttr",
    "Atom",
    "BoundedType",
    "FloorDiv",
    "Guard",
    "Index",
    "IndexLike",
    "Mod",
    "Mul",
    "Variable",
    "Xor",
    "as_index",
    "at_least",
    "bounded_type",
    "count_iterations",
    "delinearize",
    "extent_of",
    "in_bounds_guards",
    "less_than",
    "linearize",
    "make_variable",
    "reshape_indices",
]
