"""Prints kernels as source text. `CPrinter` walks the IR, and a subclass for each language supplies its syntax."""

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.errors import GaiaError
from gaia.printers.cuda.printer import CudaPrinter
from gaia.printers.opencl.vectors import VectorPrinter

PRINTERS = {"cuda": CudaPrinter, "opencl": VectorPrinter}


def list_kernels(module: ModuleOp) -> list[gpu.FuncOp]:
    modules = [op for op in module.ops if isinstance(op, gpu.ModuleOp)]
    return [op for gpu_module in modules for op in gpu_module.body.ops if isinstance(op, gpu.FuncOp)]


def print_source(module: ModuleOp, language: str, *, locations: bool = False) -> str:
    """Return the kernels of an outlined module as a "cuda" or "opencl" program. `locations` adds `#line`s."""
    if language not in PRINTERS:
        raise GaiaError(f"unknown language '{language}': choose from {', '.join(PRINTERS)}")
    return PRINTERS[language]().print_program(list_kernels(module), locations)
