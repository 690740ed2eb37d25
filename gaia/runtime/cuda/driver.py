"""Wrappers for the CUDA driver API. Each needs a current context, and takes addresses and streams as integers."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, NoReturn

import numpy as np
from cuda.bindings import driver as cu

from gaia.dialects.elements import DType
from gaia.dialects.errors import GaiaError
from gaia.runtime.cuda.resources import ReleaseQueue
from gaia.runtime.plan import Launch, TensorMapStep

_DEFAULT_SHARED_BYTES = 48 << 10
MAX_PORTABLE_CLUSTER_SIZE = 8
_TENSOR_MAP_BYTES = 128
_STRUCT_FORMATS = {
    "buffer": "Q",
    "map": f"{_TENSOR_MAP_BYTES}s",
    "bool": "?",
    "float32": "f",
    "float64": "d",
    **{f"int{8 << shift}": code for shift, code in enumerate("bhiq")},
    **{f"uint{8 << shift}": code for shift, code in enumerate("BHIQ")},
}
_TENSOR_MAP_DATA_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
"""By element size in bytes. TMA only moves bits, so the element type does not matter."""


def raise_driver_error(status: Any, action: str) -> NoReturn:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"cannot {action}")
    raise GaiaError(f"CUDA could not {action}: {status.name}")


def check_result(returned: tuple[Any, ...], action: str) -> Any:
    if returned[0]:
        raise_driver_error(returned[0], action)
    return returned[-1]


class CudaModule:
    """A loaded cubin. Once this object is collected, the next load unloads it, and waits for its last kernels."""

    _unused = ReleaseQueue(lambda handle: cu.cuModuleUnload(handle))

    def __init__(self, cubin: bytes) -> None:
        self._unused.flush()
        self.handle = check_result(cu.cuModuleLoadData(cubin), "load the kernels")
        self._unused.register_handle(self, self.handle)

    def find_function(self, name: str) -> Any:
        status, function = cu.cuModuleGetFunction(self.handle, name.encode())
        return None if status == cu.CUresult.CUDA_ERROR_NOT_FOUND else check_result((status, function), f"load {name}")


class CudaKernel:
    """A launch configuration that is prepared once, and reused with different arguments and streams.

    `pack_arguments(argument_buffer, 0, *arguments)` writes the arguments, and `parameters_address` is the array of
    pointers to them. `enqueue()` then launches the kernel, and returns the driver's status in a tuple.
    """

    def __init__(self, launch: Launch, modules: Sequence[CudaModule]) -> None:
        self.name = launch.name
        self.launch = launch
        self._modules = modules
        functions = (module.find_function(launch.name) for module in modules)
        self.function = next((function for function in functions if function is not None), None)
        if self.function is None:
            raise GaiaError(f"the built kernels do not include {launch.name}")
        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.group
        config.sharedMemBytes = launch.shared_bytes
        if launch.shared_bytes > _DEFAULT_SHARED_BYTES // 2:  # Static shared memory counts towards the default too.
            self._set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", launch.shared_bytes)
        if launch.cluster and launch.cluster[0] > MAX_PORTABLE_CLUSTER_SIZE:
            self._set_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if attributes := list(_iter_launch_attributes(launch)):
            config.attrs = attributes
            config.numAttrs = len(attributes)
        codes = [_STRUCT_FORMATS[parameter] for parameter in launch.parameters]
        layout = struct.Struct("".join(codes))
        self.pack_arguments = layout.pack_into
        self.argument_buffer = (ctypes.c_uint64 * (layout.size // 8 + 1))()
        ends = [struct.calcsize("".join(codes[: index + 1])) for index in range(len(codes))]
        start = ctypes.addressof(self.argument_buffer)
        addresses = [start + end - struct.calcsize(code) for code, end in zip(codes, ends, strict=True)]
        self._pointers = (ctypes.c_void_p * (len(codes) + 1))(*addresses)
        self.parameters_address = ctypes.addressof(self._pointers)
        self._launch_on_stream = partial(cu.cuLaunchKernelEx, config, self.function, self.parameters_address, 0)
        self.enqueue: Callable[[], tuple[Any]] = self._launch_on_stream

    def use_stream(self, stream: int) -> None:
        self.config.hStream = cu.CUstream(stream)
        self.enqueue = self._launch_on_stream

    def _set_attribute(self, attribute: str, value: int) -> None:
        key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        check_result(cu.cuFuncSetAttribute(self.function, key, value), f"set {attribute} of {self.name} to {value}")


def _iter_launch_attributes(launch: Launch) -> Iterator[Any]:
    if launch.cluster:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = attribute.value.clusterDim
        cluster.x, cluster.y, cluster.z = launch.cluster
        yield attribute
    if launch.overlaps:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        yield attribute


@cache
def _load_encode_tiled() -> Any:
    """Load `cuTensorMapEncodeTiled` with ctypes. The wrapper in cuda.bindings passes it a misaligned tensor map."""
    returned = cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
    address = int(check_result(returned[:2], "find cuTensorMapEncodeTiled"))
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    return ctypes.CFUNCTYPE(integer, pointer, integer, integer, *[pointer] * 5, *[integer] * 4)(address)


def make_tensor_map_encoder(descriptor: TensorMapStep) -> Callable[[int], bytes]:
    """Return a function from a buffer's address to its tensor map. It is cached, since allocators reuse addresses."""
    itemsize = descriptor.dtype.itemsize
    rank = len(descriptor.sizes)
    if itemsize not in _TENSOR_MAP_DATA_TYPES:
        raise GaiaError(f"a tensor map cannot hold {descriptor.dtype}")
    swizzle = f"{descriptor.swizzle}B" if descriptor.swizzle else "NONE"
    data_type = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TENSOR_MAP_DATA_TYPES[itemsize]}")
    fields = (
        (ctypes.c_uint64 * rank)(*descriptor.sizes),
        (ctypes.c_uint64 * rank)(*(stride * itemsize for stride in descriptor.strides[1:])),
        (ctypes.c_uint32 * rank)(*(size * step for size, step in zip(descriptor.box, descriptor.steps, strict=True))),
        (ctypes.c_uint32 * rank)(*descriptor.steps),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )

    @lru_cache(maxsize=64)
    def encode_tensor_map(address: int) -> bytes:
        padded = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        aligned = ctypes.addressof(padded) + -ctypes.addressof(padded) % _TENSOR_MAP_BYTES
        if status := _load_encode_tiled()(
            aligned, int(data_type), rank, address + descriptor.offset * itemsize, *fields
        ):
            action = f"encode a tensor map of sizes {descriptor.sizes} and box {descriptor.box}"
            raise_driver_error(cu.CUresult(status), action)
        return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)

    return encode_tensor_map


def _create_event() -> Any:
    return check_result(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)), "make an event")


class CudaEvent:
    """A point in a stream that the host can wait for."""

    _unused = ReleaseQueue(lambda handle: cu.cuEventDestroy(handle))

    def __init__(self) -> None:
        self._unused.flush()
        self._handle = _create_event()
        self._unused.register_handle(self, self._handle)

    def record(self, stream: int) -> None:
        check_result(cu.cuEventRecord(self._handle, stream), "record an event")

    def synchronize(self) -> None:
        if (returned := cu.cuEventSynchronize(self._handle))[0] == cu.CUresult.CUDA_ERROR_CAPTURED_EVENT:
            raise GaiaError("a CUDA graph cannot hold this program, since it waits for the result of a run-time check")
        check_result(returned, "run the kernels")


class StatusWord:
    """An i32 of mapped, pinned host memory that kernels store to. Clearing or reading it needs no copy."""

    _free_addresses: ClassVar[list[int]] = []
    """Pinning and freeing are slow, so addresses are reused."""

    def __init__(self) -> None:
        try:
            self.address = self._free_addresses.pop()
        except IndexError:
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            self.address = int(check_result(cu.cuMemHostAlloc(4, flags), "pin host memory"))
        self.word = ctypes.c_int32.from_address(self.address)
        weakref.finalize(self, self._free_addresses.append, self.address)
        self.event = CudaEvent()
        """Recorded after the last kernel that can store to it."""

    def read(self) -> int:
        self.event.synchronize()
        return self.word.value


def read_scalar(address: int, dtype: DType, stream: int) -> Any:
    value = np.empty(1, dtype)
    check_result(cu.cuMemcpyDtoHAsync(value.ctypes.data, address, value.nbytes, stream), "read a value")
    check_result(cu.cuStreamSynchronize(stream), "run the kernels")
    return value[0]


def order_streams(earlier: int, later: int) -> None:
    """Make the stream `later` wait for the work that is now in the stream `earlier`."""
    if earlier != later:
        event = _create_event()
        try:
            check_result(cu.cuEventRecord(event, earlier), "record an event")
            check_result(cu.cuStreamWaitEvent(later, event, 0), "wait for a stream")
        finally:
            cu.cuEventDestroy(event)
