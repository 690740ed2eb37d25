"""CUDA-C to a cubin. This needs no GPU and no driver."""

from __future__ import annotations

import gc
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc
from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.errors import GaiaError
from gaia.dialects.kernel.values import LiteralOp, PackOp, PickOp, get_lane_count
from gaia.dialects.xdsl_internals import walk_block
from gaia.printers import list_kernels
from gaia.printers.cuda.printer import CudaPrinter
from gaia.runtime.device import count_usable_cpus

OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--std=c++17", "-w")
"""The passes decide which multiplications contract into FMAs, so that a recomputed value has the same bits."""

LINE_INFO = os.environ.get("GAIA_LINE_INFO", "0") not in ("", "0")
"""Whether cubins map each instruction to the user's source line. That makes them several times larger."""

_ZERO_COST_OPS = (LiteralOp, PackOp, PickOp)
"""The printer emits no code for these."""

_MIN_JOB_LINES = 400
"""In lines of CUDA-C. Starting a compilation costs about as much as compiling 100."""


def _check_result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise GaiaError(f"NVRTC failed: {status.name}")
    return values[0] if len(values) == 1 else values


def get_version() -> str:
    try:
        return ".".join(map(str, _check_result(nvrtc.nvrtcVersion())))
    except RuntimeError as error:
        raise GaiaError(f"NVRTC is missing: pip install 'gaia-compiler[cuda]' ({error})") from None


def list_architectures() -> list[int]:
    """The compute capabilities that this NVRTC compiles for, such as 90."""
    return list(_check_result(nvrtc.nvrtcGetSupportedArchs()))


def compile_with_log(source: str, architecture: str, *more_options: str) -> tuple[bytes, str]:
    """Compile `source` for an `architecture` such as "sm_90a". Returns the cubin and the compiler's log."""
    program = _check_result(nvrtc.nvrtcCreateProgram(source.encode(), b"gaia.cu", 0, [], []))
    try:
        options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS, *more_options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_check_result(nvrtc.nvrtcGetProgramLogSize(program)))
        _check_result(nvrtc.nvrtcGetProgramLog(program, log))
        details = log.decode(errors="replace").strip("\0\n")
        if status:
            raise GaiaError(f"NVRTC could not compile the kernels for {architecture} ({status.name}):\n{details}")
        cubin = bytearray(_check_result(nvrtc.nvrtcGetCUBINSize(program)))
        _check_result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), details
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(source: str, architecture: str) -> bytes:
    return compile_with_log(source, architecture, *["--generate-line-info"] * LINE_INFO)[0]


def _estimate_line_count(kernel: gpu.FuncOp) -> int:
    """Estimate the number of lines of CUDA-C that `kernel` prints as."""
    return sum(
        get_lane_count(op.results[0])
        for op in walk_block(kernel.body.block)
        if op.results and type(op) not in _ZERO_COST_OPS
    )


def _partition_into_jobs(kernels: Sequence[gpu.FuncOp]) -> list[list[gpu.FuncOp]]:
    """Group `kernels` into compilation jobs, largest first so that the threads finish together."""
    if len(kernels) < 2 or count_usable_cpus() < 2:
        return [list(kernels)]
    line_counts = {kernel: _estimate_line_count(kernel) for kernel in kernels}
    job_lines = max(sum(line_counts.values()) // (4 * count_usable_cpus()), _MIN_JOB_LINES)
    jobs: list[list[gpu.FuncOp]] = []
    for kernel in sorted(kernels, key=line_counts.__getitem__, reverse=True):
        if not jobs or sum(map(line_counts.__getitem__, jobs[-1])) >= job_lines:
            jobs.append([])
        jobs[-1].append(kernel)
    return jobs


def compile_module(module: ModuleOp, architecture: str) -> tuple[bytes, ...]:
    """Compile the kernels of an outlined `module` into cubins. NVRTC compiles some while others are printed."""
    jobs = _partition_into_jobs(list_kernels(module))
    sources = (CudaPrinter().print_program(job, LINE_INFO) for job in jobs)
    if len(jobs) == 1:
        return (compile_source(next(sources), architecture),)
    with ThreadPoolExecutor(count_usable_cpus()) as executor:
        futures = [executor.submit(compile_source, source, architecture) for source in sources]
        gc.collect(1)  # The passes have left much garbage, and this thread is otherwise idle.
        return tuple(future.result() for future in futures)
