"""Dynamic shapes for all frontends: calls with different sizes share a program that is compiled for a capacity."""

from gaia.dynamic_shapes.arguments import (
    Sizes,
    describe_without_sizes,
    get_marked_axes,
    make_placeholder,
    resize_placeholders,
    sizes_of,
)
from gaia.dynamic_shapes.narrowed import NarrowedProgram
from gaia.dynamic_shapes.program_cache import Call, DynamicProgramCache, Policy

__all__ = [
    "Call",
    "DynamicProgramCache",
    "NarrowedProgram",
    "Policy",
    "Sizes",
    "describe_without_sizes",
    "get_marked_axes",
    "make_placeholder",
    "resize_placeholders",
    "sizes_of",
]
