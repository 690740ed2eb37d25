"""What the sort schedules share. Each is a sequence of kernel launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Block

from gaia.dialects.elements import DType, Shape, kind
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig

RADIX = 256
"""A digit is one byte. With a larger radix, the destinations of the keys would not stay in the L1 cache."""

TensorSpec = tuple[Shape, DType]


@dataclass(frozen=True)
class SortStep:
    """One launch. Steps pass tensors by name: the op's input is "keys", and the last output is its result."""

    block: Block
    launch: LaunchConfig
    inputs: Sequence[str]
    outputs: Mapping[str, TensorSpec]
    in_place: bool = False
    """Whether the only input is the initial value of the output, rather than a separate argument."""
    scalar_arguments: Sequence[int] = ()
    """The leading arguments, as i32."""


def get_sign_bias(key_dtype: DType) -> int:
    """Returns the bias that maps keys to unsigned integers in the same order."""
    return 1 << 8 * key_dtype.itemsize - 1 if kind(key_dtype) == "i" else 0
