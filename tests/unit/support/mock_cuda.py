"""A CUDA driver and a CuPy that run nothing, and record the calls that they receive."""

import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest

from gaia.runtime import discovery

cu = pytest.importorskip("cuda.bindings.driver")
SUCCESS = cu.CUresult.CUDA_SUCCESS

H100_SXM = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "L2_CACHE_SIZE": 50 << 20,
}

_RETURN_NOTHING = """cuInit cuCtxPushCurrent cuCtxPopCurrent cuCtxSynchronize cuModuleUnload cuFuncSetAttribute
cuLaunchKernelEx cuMemcpyHtoDAsync cuMemcpyDtoDAsync cuStreamSynchronize cuStreamBeginCapture cuGraphDestroy
cuGraphLaunch cuGraphExecDestroy cuGraphAddDependencies cuGraphKernelNodeSetAttribute cuEventRecord
cuEventSynchronize cuEventDestroy"""
_RETURN_HANDLE = """cuCtxGetCurrent cuModuleLoadData cuModuleGetFunction cuGraphCreate cuGraphInstantiate
cuGraphAddKernelNode cuGraphAddMemcpyNode cuThreadExchangeStreamCaptureMode cuEventCreate"""


def _create_cupy():
    class Array:
        def __init__(self, shape, dtype):
            self.data = SimpleNamespace(ptr=4096)

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0, setDevice=lambda index: None),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        alloc=lambda nbytes: SimpleNamespace(ptr=8192),
        MemoryPool=mock.Mock,
        using_allocator=nullcontext,
    )
    return SimpleNamespace(cuda=cuda, ndarray=Array)


def install_driver(monkeypatch, *, version=13000, **attributes):
    """Mock one GPU, whose `attributes` override an H100's. Returns the arguments of each call, by function name."""
    calls = defaultdict(list)
    handles = count(1)
    values = {getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{k}"): v for k, v in (H100_SXM | attributes).items()}

    def patch_function(name, get_results):
        def record_call(*arguments):
            calls[name].append(arguments)
            return SUCCESS, *get_results(*arguments)

        monkeypatch.setattr(cu, name, record_call)

    for name in _RETURN_NOTHING.split():
        patch_function(name, lambda *_: [])
    for name in _RETURN_HANDLE.split():
        patch_function(name, lambda *_: [next(handles)])
    patch_function("cuDeviceGetCount", lambda: [1])
    patch_function("cuDeviceGet", lambda index: [index])
    patch_function("cuDeviceGetAttribute", lambda key, _: [values[key]])
    patch_function("cuDeviceGetName", lambda *_: [b"Mock GPU\0"])
    patch_function("cuDeviceTotalMem", lambda _: [16 << 30])
    patch_function("cuDriverGetVersion", lambda: [version])
    patch_function("cuStreamIsCapturing", lambda _: [0])
    monkeypatch.setitem(sys.modules, "cupy", _create_cupy())
    monkeypatch.delenv("GAIA_DEVICE", raising=False)
    search = discovery.find_devices
    cuda_devices = discovery._discover_cached.__wrapped__("cuda")
    monkeypatch.setattr(discovery, "find_devices", lambda kind: cuda_devices if kind == "cuda" else search(kind))
    monkeypatch.setattr(discovery, "_find_best_device", cache(discovery._find_best_device.__wrapped__))
    return calls
