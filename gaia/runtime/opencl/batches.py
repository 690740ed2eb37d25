"""Runs a plan on a CPU: launches are appended to a table, which one kernel runs when the host needs their results.

The driver runs in this process, so a buffer is just an address. gaia/printers/opencl/batches.py has the kernel.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from struct import Struct, calcsize
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from gaia.dialects.elements import Array, DType
from gaia.printers.opencl.batches import ENTRY_POINT, LAUNCH_HEADER, TABLE_HEADER
from gaia.runtime import plan
from gaia.runtime.device import Launcher, allocate_host_array, count_usable_cpus
from gaia.runtime.opencl import memory_pool
from gaia.runtime.opencl.queued_program import QueuedProgram, QueueWriter
from gaia.runtime.plan import Name, Plan, Step, Steps
from gaia.runtime.throttling import InsertFence

if TYPE_CHECKING:
    from gaia.runtime.opencl.device import OpenCLDevice

MAX_BATCH_BYTES = 32 << 10
"""A batch runs as soon as its launch records exceed this size."""

MIN_MIGRATION_SECONDS = 250e-6
"""After a batch that is shorter than this, the calling thread is not migrated."""

_get_current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None
_get_word_at = ctypes.c_size_t.from_address
_DATA_POINTER_OFFSET = object.__basicsize__


def get_data_address(array: Array) -> int:
    """Read the data pointer at its offset in NumPy's C ABI. `array.ctypes.data` takes ten times as long."""
    return _get_word_at(id(array) + _DATA_POINTER_OFFSET).value


def _read_scalar(address: int, dtype: DType) -> Any:
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


def _migrate_to_first_cpu() -> None:
    """Move the calling thread to the one CPU to which Intel's driver pins no worker.

    The calling thread runs workgroups too, and Linux is slow to move it off a CPU that it shares with a worker.
    """
    if _get_current_cpu and _get_current_cpu() != min(allowed := os.sched_getaffinity(0)):
        with suppress(OSError):
            try:
                os.sched_setaffinity(0, [min(allowed)])
            finally:
                os.sched_setaffinity(0, allowed)


class BatchedProgram(QueuedProgram):
    def __init__(self, device: OpenCLDevice, launch_plan: Plan, cl_program: Any, names: Sequence[str]) -> None:
        super().__init__(device, launch_plan)
        self.kernel = cl.Kernel(cl_program, ENTRY_POINT)
        self.kernel_indices = {name: index for index, name in enumerate(names)}
        workgroup_count = max(launch.grid[0] for launch in launch_plan.launches)
        self.global_size = (min(workgroup_count, device.device.max_compute_units, count_usable_cpus()),)
        self.table = memoryview(b"")
        self.should_migrate = False

    def run_batch(self, batch: bytearray) -> None:
        """Run the launches in `batch`, and clear it."""
        if not (size := len(batch)):
            return
        if len(self.table) < TABLE_HEADER.size + size:
            self.table = (memory := memory_pool.allocate_pages(TABLE_HEADER.size + 2 * size)).data
            self.kernel.set_arg(0, np.uint64(get_data_address(memory)))
        table = self.table
        queue = self.device.queue
        stopped = True
        table[TABLE_HEADER.size : TABLE_HEADER.size + size] = batch
        batch.clear()
        if self.should_migrate:
            _migrate_to_first_cpu()
        start = perf_counter()
        while stopped:
            TABLE_HEADER.pack_into(table, 0, size, False)
            try:
                cl.enqueue_nd_range_kernel(queue, self.kernel, self.global_size, (1,))
            finally:
                # Even after an interrupt, kernels must finish with the caller's arrays before the call returns.
                queue.finish()
            stopped = TABLE_HEADER.unpack_from(table)[1]
        is_long = perf_counter() - start > MIN_MIGRATION_SECONDS
        self.should_migrate = is_long and self.global_size[0] > 1 and not self.device.is_pocl

    def write_launcher(self, launch_plan: Plan) -> Launcher:
        return _BatchLauncherWriter(self, launch_plan).build_launcher()


class _BatchLauncherWriter(QueueWriter):
    def __init__(self, program: BatchedProgram, launch_plan: Plan) -> None:
        super().__init__(launch_plan, program.device)
        self.program = program
        self.run_statement = f"{self.bind_global(program.run_batch)}(batch)"
        self.address_getter = self.bind_global(get_data_address)

    @contextmanager
    def write_call_scope(self, parameters: list[Name]) -> Iterator[None]:
        with self.write_device_lock():
            self.write_line("batch = bytearray()")
            yield
            self.write_line(self.run_statement)

    def get_fence(self) -> tuple[InsertFence, Name]:
        def insert_fence(batch: bytearray) -> Callable[[], None]:
            self.program.run_batch(batch)
            return lambda: None

        return insert_fence, "batch"

    def write_argument(self, index: int, name: Name) -> None:
        self.write_line(f"{name} = {self.address_getter}({name}_array)")

    def write_steps(self, steps: Steps) -> None:
        for are_launches, consecutive in groupby(steps, lambda step: isinstance(step, plan.Launch)):
            if are_launches:
                self._write_launches([step for step in consecutive if isinstance(step, plan.Launch)])
            else:
                super().write_steps(tuple(consecutive))

    def write_step(self, step: Step) -> None:
        if isinstance(step, plan.CallbackStep | plan.ReadStep | plan.ClearStep):
            self.write_line(self.run_statement)
        super().write_step(step)

    def write_device_step(self, step: Step) -> None:
        device = self.device
        bind = self.bind_global
        write = self.write_line
        match step:
            case plan.AllocateStep(name, spec, returned=False):
                scratch = f"{bind(device.get_scratch_buffer)}({next(self.scratch_indices)}, {spec.nbytes})"
                write(f"{name} = {self.address_getter}({scratch}.hostbuf)")
            case plan.AllocateStep(name, spec):
                if spec.nbytes >= memory_pool.MIN_POOLED_BYTES:
                    allocate = bind(device.host_pool.allocate_array)
                    write(f"{name}_array, _ = {allocate}({spec.shape}, {bind(spec.dtype)}, {spec.nbytes})")
                else:
                    write(f"{name}_array = {bind(allocate_host_array)}({spec.shape}, {bind(spec.dtype)})")
                self.write_argument(0, name)
            case plan.BufferViewStep(name, source, offset):
                write(f"{name} = {source} + {offset}")
            case plan.ConstantStep(name, data):
                write(f"{name} = {get_data_address(self.program.upload_constant(data))}")
            case plan.ReadStep(name, dtype, source):
                write(f"{name} = {bind(_read_scalar)}({source}, {bind(dtype)})")
            case plan.ClearStep(buffer):
                write(f"{bind(ctypes.memset)}({buffer}, 0, 4)")
            case plan.CopyStep(source, destination, nbytes):
                with self.write_block(f"if {source} != {destination}"):
                    write(self.run_statement)
                    write(f"{bind(ctypes.memmove)}({destination}, {source}, {nbytes})")

    def _write_launches(self, launches: Sequence[plan.Launch]) -> None:
        batch_format = "="
        fields = list[object]()
        for launch in launches:
            record_format = LAUNCH_HEADER + "".join(
                "Q" if parameter == "buffer" else "8s" for parameter in launch.parameters
            )
            batch_format += record_format
            fields += [self.program.kernel_indices[launch.name], calcsize(f"={record_format}"), launch.grid[0], 0]
            pairs = zip(launch.parameters, launch.arguments, strict=True)
            fields += [name if parameter == "buffer" else f"{name}.tobytes()" for parameter, name in pairs]
        self.write_line(f"batch += {self.bind_global(Struct(batch_format).pack)}({', '.join(map(str, fields))})")
        self.write_line(f"if len(batch) > {MAX_BATCH_BYTES}: {self.run_statement}")
