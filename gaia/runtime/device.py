"""The interfaces of a device and a loaded program, and `DeviceArray`."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from gaia.dialects.elements import Array, DType, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from gaia.runtime.plan import Interface, Plan

type Memory = Any
"""A dense, aligned array as a device holds it: a NumPy or CuPy array, a torch tensor, or an OpenCL buffer."""

type Launcher = Callable[..., tuple[Any, ...]]
"""Runs a program with no check on its arguments. Updated arguments are written, and the other results returned."""

HOST = "host"
"""The residence of arrays in the process's own memory. Any other residence is a device's name."""


class Program(ABC):
    """A program that is loaded on a device."""

    @abstractmethod
    def make_launcher(self, kinds: Sequence[type | None], interface: Interface) -> Launcher:
        """Return a launcher on `Memory` and scalars. `kinds` has the type of each array passed directly, else None.

        `interface` is that of the calls. With run-time sizes, its tensors may be smaller than the program's own.
        """


class Device(ABC):
    name: str
    description: str
    target: str = "opencl-cpu"
    shares_host_memory: bool = True
    """Whether its `Memory` is a NumPy array, so that host arrays are used in place."""
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    supports_f64: bool = True
    survives_fork: bool = True
    """Whether a child process can use the driver that its parent initialized."""
    is_forked: bool = False

    def mark_forked(self) -> None:
        """Called in the child process after a fork."""
        self.is_forked = not self.survives_fork

    def check_process(self) -> None:
        if self.is_forked:
            raise GaiaError(
                f"{self.name} cannot be used in a process that was forked after its driver was initialized: "
                "spawn the process instead, as with multiprocessing.get_context('spawn')"
            )

    def upload_array(self, array: Array) -> Memory:
        """Copy a host array of any layout to the device."""
        copy = allocate_host_array(array.shape, to_native_dtype(array.dtype))
        copy[...] = array
        return copy

    def download_array(self, memory: Memory, shape: Shape, dtype: DType) -> Array:
        """Return the contents as a host array, which is `memory` itself if the device shares host memory."""
        return memory  # type: ignore[no-any-return]

    def download_async(self, memory: Memory, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """Enqueue a download. The returned function waits for it, and not for later work, and returns the array."""
        contents = self.download_array(memory, shape, dtype)
        return lambda: contents

    def overwrite_array(self, memory: Memory, array: Array) -> None:
        memory[...] = array

    def get_free_bytes(self) -> int | None:
        """Return an upper bound on the memory that can be allocated now, or None if it is unknown."""
        return None

    def reserve_memory(self, nbytes: int) -> None:  # noqa: B027
        """Preallocate for many arrays that total `nbytes`."""

    def record_replay(self, call: Callable[[], object]) -> Callable[[], object]:
        """Return the cheapest way to repeat `call`, which must only update device arrays and have no run-time check."""
        return call

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all enqueued work."""


class KernelDevice(Device):
    """A device that runs generated kernels."""

    identity: str
    """All that a built binary depends on besides its source: the driver, the hardware and the options."""

    @abstractmethod
    def build_binaries(self, module: ModuleOp) -> tuple[bytes, ...]:
        """Compile the kernels of an outlined `module`, which may be modified."""

    @abstractmethod
    def load_program(self, plan: Plan, binaries: Sequence[bytes]) -> Program: ...

    def record_timestamp(self) -> Any:
        """Return a timestamp for the completion of the work enqueued so far."""
        self.synchronize()
        return time.perf_counter()

    def get_elapsed_seconds(self, first: Any, second: Any) -> float:
        """Return the time between two results of `record_timestamp`. The device must have reached both."""
        return float(second - first)


def count_usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allocate_host_array(shape: Shape, dtype: DType) -> Array:
    """Return an uninitialized host array that is aligned to `BUFFER_ALIGNMENT`."""
    array = np.empty(shape, dtype)
    if array.ctypes.data % BUFFER_ALIGNMENT == 0:
        return array
    padded = np.empty(array.nbytes + BUFFER_ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, padded, -padded.ctypes.data % BUFFER_ALIGNMENT)


def to_native_dtype(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def to_contiguous(array: Array) -> Array:
    """Return `array` in row-major order and native byte order, copying only if necessary."""
    return np.asarray(array, to_native_dtype(array.dtype), order="C")


class DeviceArray:
    """An array that stays on a device between calls. `gaia.to_device` makes one, and `np.asarray` reads it back."""

    __slots__ = ("__weakref__", "device", "dtype", "memory", "shape")

    def __init__(self, device: Device, memory: Memory, shape: Shape, dtype: DType) -> None:
        self.device = device
        self.memory = memory
        self.shape = shape
        self.dtype = dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """Device memory means nothing in another process, so a pickle holds a host array."""
        return np.asarray, (np.asarray(self),)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a DeviceArray takes a copy")
        host = self.device.download_array(self.memory, self.shape, self.dtype)
        return np.array(host, dtype, copy=True if self.device.shares_host_memory else None)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='{self.device.name}')"
