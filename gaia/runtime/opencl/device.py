"""OpenCL devices: discovery, memory transfers and compilation."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from pathlib import Path
from site import getuserbase
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl._cl import ImmediateAllocator, MemoryPool, _Program
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.elements import Array, DType, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.printers import list_kernels
from gaia.printers.opencl.batches import BatchPrinter, can_be_batched
from gaia.printers.opencl.buffer_offsets import OffsetPrinter
from gaia.printers.opencl.printer import AMPERE_MACRO
from gaia.printers.opencl.subgroups import SUBGROUP_EXTENSIONS, get_subgroup_size
from gaia.runtime.checks import uses_f64
from gaia.runtime.device import (
    Device,
    KernelDevice,
    Memory,
    Program,
    allocate_host_array,
    count_usable_cpus,
    to_contiguous,
)
from gaia.runtime.opencl.memory_pool import HostMemoryPool, allocate_pages
from gaia.runtime.plan import Plan

_ICD_FILENAMES_VARIABLE = "OCL_ICD_FILENAMES"
_INTEL_PLATFORM = "Intel(R) OpenCL"


@contextmanager
def _set_driver_environment() -> Iterator[None]:
    """Temporarily set the variables that drivers read at startup, so that child processes do not inherit them."""
    original = dict(os.environ)
    settings = {}
    # The .icd file of Intel's driver from PyPI does not contain its installed path.
    libraries = (Path(prefix, "lib", "libintelocl.so") for prefix in (sys.prefix, getuserbase()))
    intel_library = next(filter(Path.exists, libraries), None)
    icd_filenames = original.get(_ICD_FILENAMES_VARIABLE)
    if intel_library is not None and str(intel_library) not in (icd_filenames or ""):
        settings[_ICD_FILENAMES_VARIABLE] = os.pathsep.join(filter(None, (icd_filenames, str(intel_library))))
    # Unless they are pinned, PoCL's threads often wake on one core. Its pinning ignores the affinity mask.
    if count_usable_cpus() == os.cpu_count():
        settings["POCL_AFFINITY"] = original.get("POCL_AFFINITY", "1")
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update({name: original[name] for name in settings.keys() & original})


def discover_devices() -> list[Device]:
    """GPUs come first. Among CPU drivers Intel's does, as it launches and compiles faster."""
    devices: list[cl.Device] = []
    with _set_driver_environment(), suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += [
                    device for device in platform.get_devices() if device.available and device.compiler_available
                ]
    devices = [device for device in devices if device.type & (cl.device_type.GPU | cl.device_type.CPU)]
    if not devices:
        raise GaiaError("no OpenCL driver has a device: install one, such as pip install 'gaia-compiler[cpu]' or PoCL")
    devices.sort(key=lambda device: (not device.type & cl.device_type.GPU, "Intel" not in device.platform.name))
    names = [f"opencl:{device.name.strip()}" for device in devices]
    unique_names = [
        f"{name} #{names[:index].count(name) + 1}" if name in names[:index] else name
        for index, name in enumerate(names)
    ]
    return [OpenCLDevice(device, name) for device, name in zip(devices, unique_names, strict=True)]


class OpenCLDevice(KernelDevice):
    """All work goes through one in-order queue, so that programs can share one scratch buffer."""

    memory_errors = (MemoryError, cl.MemoryError)

    def __init__(self, device: cl.Device, name: str) -> None:
        self.device = device
        self.name = name
        self.is_cpu = not device.type & cl.device_type.GPU
        cpu_target = "opencl-cpu" if device.native_vector_width_float >= 16 else "opencl-cpu-256"
        self.has_subgroups = set(SUBGROUP_EXTENSIONS) <= set(device.extensions.split())
        self.target = cpu_target if self.is_cpu else "opencl-gpu-intel" if self.has_subgroups else "opencl-gpu"
        self.is_pocl = device.platform.name == "Portable Computing Language"
        self.supports_f64 = "cl_khr_fp64" in device.extensions.split()
        # Other drivers wait for worker threads, or for a GPU context, that a forked child does not have.
        self.survives_fork = self.is_cpu and device.platform.name == _INTEL_PLATFORM
        driver = f"{'PoCL' if self.is_pocl else device.platform.name} {device.driver_version}"
        self.description = f"{driver}, {device.max_compute_units} cores, {device.global_mem_size / 2**30:.0f} GiB"
        is_correctly_rounded = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = b"-w -cl-fp32-correctly-rounded-divide-sqrt" if is_correctly_rounded else b"-w"
        if "cl_nv_device_attribute_query" in device.extensions and device.compute_capability_major_nv >= 8:
            self.options += f" -D{AMPERE_MACRO}".encode()
        self.identity = f"{device.name} {device.version} {device.platform.version} {driver} {self.options!r}"
        self.lock = threading.RLock()
        """Held while a program is enqueued: kernel objects hold their arguments, and the scratch buffer is shared."""
        self._context_and_queue: tuple[cl.Context, cl.CommandQueue] | None = None
        self._max_buffer_bytes = device.max_mem_alloc_size
        self._max_idle_bytes = device.global_mem_size // 4
        self.host_pool = HostMemoryPool(self.wrap_host_array)
        self._scratch_buffers: list[cl.Buffer] = []

    def mark_forked(self) -> None:
        """Each later use of the context or the queue goes through `_open_queue` again."""
        super().mark_forked()
        for name in ("context", "queue"):
            vars(self).pop(name, None)

    def _open_queue(self) -> tuple[cl.Context, cl.CommandQueue]:
        self.check_process()
        with self.lock:
            if self._context_and_queue is None:
                self._context_and_queue = (context := cl.Context([self.device])), cl.CommandQueue(context)
            return self._context_and_queue

    @cached_property
    def context(self) -> cl.Context:
        return self._open_queue()[0]

    @cached_property
    def queue(self) -> cl.CommandQueue:
        return self._open_queue()[1]

    @cached_property
    def shares_host_memory(self) -> bool:  # type: ignore[override]
        """A driver may copy a `USE_HOST_PTR` array, so probe with one that has only `BUFFER_ALIGNMENT`."""
        if not self.is_cpu:
            return False
        page = np.zeros(2 * 4096, np.uint8)
        probe = page[-page.ctypes.data % 4096 + BUFFER_ALIGNMENT :][:64]
        cl.enqueue_fill_buffer(self.queue, self.wrap_host_array(probe), b"\1", 0, probe.size).wait()
        return bool(probe.all())

    @cached_property
    def supports_batches(self) -> bool:
        """These drivers run kernels in the process's own address space, and take Clang's atomic functions."""
        return self.shares_host_memory and (self.is_pocl or self.device.platform.name == _INTEL_PLATFORM)

    def wrap_host_array(self, array: Array) -> cl.Buffer:
        """Return a buffer that aliases the memory of `array`."""
        if not array.size:
            return self.allocate_buffer(0)
        self._check_size(array.nbytes)
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=as_bytes(array))

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._max_buffer_bytes:
            raise MemoryError(
                f"{nbytes:,} bytes are past the driver's limit of {self._max_buffer_bytes:,} for one buffer"
            )

    def allocate_buffer(self, nbytes: int) -> cl.Buffer:
        self._check_size(nbytes)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    @cached_property
    def _pool(self) -> MemoryPool:
        return MemoryPool(ImmediateAllocator(self.queue))

    def allocate_pooled(self, nbytes: int) -> Memory:
        """Return a buffer that is reused once it is dropped: a GPU driver takes longer to create one than to fill it.

        Kernels may still be using it then, but the queue orders them before its next use. When memory runs out, the
        pool frees what is idle and tries again.
        """
        self.check_process()
        if not 0 < nbytes <= self._max_buffer_bytes // 2:  # The pool rounds sizes up.
            self._pool.free_held()
            return self.allocate_buffer(nbytes)
        if self._pool.managed_bytes - self._pool.active_bytes > self._max_idle_bytes:
            self._pool.free_held()
        return self._pool.allocate(nbytes)

    def get_scratch_buffer(self, index: int, nbytes: int) -> cl.Buffer:
        """Return scratch buffer `index`, grown to at least `nbytes`. Calls reuse it, since new pages are slow."""
        self._scratch_buffers += [self.allocate_buffer(0) for _ in range(len(self._scratch_buffers), index + 1)]
        if self._scratch_buffers[index].size < (nbytes := max(nbytes, BUFFER_ALIGNMENT)):
            self._pool.free_held()
            self._scratch_buffers[index] = self.allocate_buffer(0)
            if self.shares_host_memory:
                self._scratch_buffers[index] = self.wrap_host_array(allocate_pages(nbytes))
            else:
                self._scratch_buffers[index] = self.allocate_buffer(nbytes)
        return self._scratch_buffers[index]

    def release_scratch(self) -> None:
        """A driver may allocate lazily, so a buffer that proved too large must not be kept."""
        with self.lock:
            self.host_pool.free_idle()
            self._pool.free_held()
            self._scratch_buffers.clear()

    def upload_array(self, array: Array) -> Memory:
        if self.shares_host_memory:
            return super().upload_array(array)
        self.overwrite_array(buffer := self.allocate_pooled(array.nbytes), array)
        return buffer

    def overwrite_array(self, memory: Memory, array: Array) -> None:
        if self.shares_host_memory:
            super().overwrite_array(memory, array)
        elif array.size:
            cl.enqueue_copy(self.queue, memory, as_bytes(to_contiguous(array)))

    def download_array(self, memory: Memory, shape: Shape, dtype: DType) -> Array:
        if self.shares_host_memory:
            return super().download_array(memory, shape, dtype)
        return self.read_buffer(memory, shape, dtype)

    def read_buffer(self, buffer: cl.Buffer, shape: Shape, dtype: DType, offset: int = 0) -> Array:
        array = allocate_host_array(shape, dtype)
        if prod(shape):
            cl.enqueue_copy(self.queue, as_bytes(array), buffer, src_offset=offset)
        return array

    def get_free_bytes(self) -> int:
        return int(self.device.global_mem_size)

    def synchronize(self) -> None:
        self.queue.finish()

    def build_program(self, contents: str | bytes) -> _Program:
        """Build source or a binary. This avoids `pyopencl.Program`, which keeps a second disk cache."""
        context = self.context
        program = None
        try:
            if isinstance(contents, str):
                program = _Program(context, contents)
            else:
                program = _Program(context, [self.device], [contents])
            program._build(self.options, [self.device])
        except cl.Error as error:
            log = "" if program is None else program.get_build_info(self.device, cl.program_build_info.LOG)
            raise GaiaError(f"{self.name} could not build the kernels: {error}\n{log}".strip()) from None
        return program

    def build_binaries(self, module: ModuleOp) -> tuple[bytes, ...]:
        """Return the binary, followed by the names of its kernels if it runs batches."""
        kernels = list_kernels(module)
        if not self.has_subgroups and any(get_subgroup_size(kernel) > 1 for kernel in kernels):
            raise GaiaError(f"these kernels need {' and '.join(SUBGROUP_EXTENSIONS)}, which {self.name} lacks")
        if not self.supports_f64 and uses_f64(module):
            raise GaiaError(f"the program computes in float64, which {self.name} lacks: use float32, or another device")
        if self.supports_batches and all(map(can_be_batched, kernels)):
            names = " ".join(kernel.sym_name.data for kernel in kernels)
            return self._build_binary(BatchPrinter().print_program(kernels)), names.encode()
        return (self._build_binary(OffsetPrinter().print_program(kernels)),)

    def _build_binary(self, source: str) -> bytes:
        if self.is_pocl:
            # Its binary is an archive of its cache directory, which is corrupt if another process writes there.
            return source.encode()
        binaries: Any = self.build_program(source).get_info(cl.program_info.BINARIES)
        return bytes(binaries[0])

    def load_program(self, plan: Plan, binaries: Sequence[bytes]) -> Program:
        from gaia.runtime.opencl.batches import BatchedProgram
        from gaia.runtime.opencl.program import OpenCLProgram

        cl_programs = [self.build_program(binary.decode() if self.is_pocl else binary) for binary in binaries[:1]]
        if len(binaries) > 1:
            return BatchedProgram(self, plan, cl_programs[0], binaries[1].decode().split())
        return OpenCLProgram(self, plan, cl_programs[0] if cl_programs else None)


def as_bytes(array: Array) -> Array:
    """View `array` as bytes, since the buffer protocol has no format for bf16."""
    return array.reshape(-1).view(np.uint8)
