"""The base class of `domain.func` and `kernel.func`."""

from abc import ABC
from math import prod
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, MemRefType, StringAttr
from xdsl.ir import BlockArgument
from xdsl.irdl import opt_prop_def, prop_def, region_def, traits_def
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface

from gaia.dialects.elements import dtype_of
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, Types, get_int, get_ints

GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)
MAX_THREADS = 16384


class KernelFunction(Op, ABC):
    """A kernel: a `grid` of workgroups (thread blocks) of shape `group`. Each has one to three dimensions.

    The block takes buffers and scalars. Only its last `outputs` buffers are written. An output may alias an input only
    where the call allows it. `occupancy` is the number of workgroups that must fit on one SM. `shared` is the size of
    shared memory in bytes, once it is allocated.

    `cluster` is the number of thread blocks in a cluster. At the `domain` tier a cluster is one workgroup, whose
    threads are distributed over its blocks. At the `kernel` tier the grid counts the individual blocks.
    """

    MNEMONIC: ClassVar = "sym_name"

    sym_name = prop_def(StringAttr)
    grid = prop_def(DenseArrayBase)
    group = prop_def(DenseArrayBase)
    outputs = prop_def(IntegerAttr)
    occupancy = opt_prop_def(IntegerAttr)
    shared = opt_prop_def(IntegerAttr)
    cluster = opt_prop_def(IntegerAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return (*get_ints(self.grid), 1, 1)[:3]

    @property
    def workgroup_shape(self) -> tuple[int, ...]:
        return (*get_ints(self.group), 1, 1)[:3]

    @property
    def thread_count(self) -> int:
        return prod(self.workgroup_shape)

    @property
    def parameters(self) -> tuple[BlockArgument, ...]:
        return tuple(self.body.block.args)

    @property
    def output_parameters(self) -> tuple[BlockArgument, ...]:
        return self.parameters[len(self.parameters) - get_int(self.outputs) :]

    def infer(self) -> Types:
        for name, sizes in (("grid", get_ints(self.grid)), ("group", get_ints(self.group))):
            require(
                1 <= len(sizes) <= 3 and min(sizes) >= 1, f"a {name} is one to three positive sizes, not {list(sizes)}"
            )
        is_within_limits = all(size <= limit for size, limit in zip(self.grid_shape, GRID_LIMITS, strict=True))
        require(is_within_limits, f"a grid of {list(self.grid_shape)} is past the limit of {list(GRID_LIMITS)}")
        require(
            self.thread_count <= MAX_THREADS,
            f"a group of {self.thread_count} threads is past the limit of {MAX_THREADS}",
        )
        require(
            0 <= get_int(self.outputs) <= len(self.parameters),
            "there are more outputs than parameters",
            outputs=get_int(self.outputs),
            parameter_count=len(self.parameters),
        )
        require(
            all(isinstance(output.type, MemRefType) for output in self.output_parameters),
            "each output must be a buffer",
            outputs=self.output_parameters,
        )
        for parameter in self.parameters:
            dtype_of(parameter)
        return ()
