"""Kernels whose buffers may start at an offset in a memory object.

OpenCL has sub-buffers for that, but NVIDIA's driver can crash when one is released.
"""

from xdsl.dialects import gpu
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, SSAValue

from gaia.dialects.kernel.memory import get_storage_dtype
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.printers.opencl.vectors import VectorPrinter


def _list_buffer_arguments(block: Block) -> list[SSAValue]:
    return [argument for argument in block.args if isinstance(argument.type, MemRefType)]


class OffsetPrinter(VectorPrinter):
    """After a kernel's own parameters comes a `uint` for each buffer: its start, in units of `BUFFER_ALIGNMENT`."""

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        buffers = _list_buffer_arguments(kernel.body.block)
        starts = "".join(f", uint {self.get_scalar(buffer)}_start" for buffer in buffers)
        return super().format_signature(kernel, parameters + starts)

    def print_block(self, block: Block) -> None:
        for buffer in _list_buffer_arguments(block) if isinstance(block.parent_op(), gpu.FuncOp) else ():
            name = self.get_scalar(buffer)
            unit_elements = BUFFER_ALIGNMENT // get_storage_dtype(buffer).itemsize
            self.print_line(f"{name} += (size_t){name}_start * {unit_elements};")
        super().print_block(block)
