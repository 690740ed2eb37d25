"""Lowers workgroup-level tile ops (`domain`) to thread-level register ops (`kernel`), and outlines the kernels.

`domain-to-kernel` looks up each op's class in `LOWERING_RULES`. Importing this package registers the built-in rules,
and a plugin adds one for its own op with `register_lowering`.
"""

from gaia.passes.lowering import (
    collectives,
    control,
    copies,
    elementwise,
    fragment_mma,
    memory,
    mma,
    pipelines,
    relayouts,
    shifts,
    warp_specialization,
)
from gaia.passes.lowering.state import LOWERING_RULES, LoweredValue, Lowering, register_lowering

__all__ = [
    "LOWERING_RULES",
    "LoweredValue",
    "Lowering",
    "collectives",
    "control",
    "copies",
    "elementwise",
    "fragment_mma",
    "memory",
    "mma",
    "pipelines",
    "register_lowering",
    "relayouts",
    "shifts",
    "warp_specialization",
]
