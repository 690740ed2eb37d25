"""Gaia's attributes on the upstream `gpu`, `memref` and `func` ops of a bufferized and outlined program."""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation

OCCUPANCY_ATTRIBUTE = "gaia.occupancy"
SHARED_ATTRIBUTE = "gaia.shared"
CLUSTER_ATTRIBUTE = "gaia.cluster"
"""On a `gpu.func`: the properties of the same names on its `kernel.func`."""

OVERLAPS_ATTRIBUTE = "gaia.overlaps"
"""On a `gpu.func`: it uses programmatic dependent launch, and waits for the previous kernel itself."""

ALIASED_ATTRIBUTE = "gaia.aliased"
"""On a `gpu.func`: the parameters that, in some launch, alias another parameter while either is written."""

CONTENTS_ATTRIBUTE = "gaia.contents"
"""On a `memref.global`: its exact bits, which upstream's initial value would not keep."""

STATUS_ATTRIBUTE = "gaia.status"
"""On the `memref.alloc` of the zero-initialized i32 status word. A failed run-time check stores its id there."""

CHECKS_ATTRIBUTE = "gaia.checks"
"""On the host function: the file, line and message of checks 1, 2, ..."""


def get_int_attribute(op: Operation, attribute: str, default: int = 0) -> int:
    value = op.attributes.get(attribute)
    return value.value.data if isinstance(value, IntegerAttr) else default
