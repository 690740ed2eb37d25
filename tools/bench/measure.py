"""One case: make inputs, check Gaia against float64, and time it beside its peers."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import numpy_programs
import torch
from rows import RowCase
from turns import Timer, measure_microseconds, time_interleaved

import gaia
from gaia.runtime.discovery import get_device

TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4, "complex64": 1e-5, "float64": 1e-12}
"""The maximum relative error by dtype: several epsilons, since programs round when they store between kernels."""


@dataclass
class RowResult:
    case: RowCase
    error: float = float("nan")
    microseconds: float = float("nan")
    first_call_seconds: float = float("nan")
    extra_bytes: int | None = None
    """The peak of device memory during a call, beyond its inputs and results."""
    peers: dict[str, float] = field(default_factory=dict)
    beside: float = float("nan")
    """Microseconds on a second driver of the CPU."""

    @property
    def is_correct(self) -> bool:
        return self.error <= TOLERANCES[self.case.dtype]


def is_cpu(device: str) -> bool:
    return get_device(device).shares_host_memory


def make_case_inputs(case: RowCase, torch_device: str) -> list[Any]:
    generator = torch.Generator(torch_device).manual_seed(0)
    return [
        torch.randint(kind, shape, generator=generator, device=torch_device, dtype=torch.int32)
        if isinstance(kind, int)
        else torch.randn(shape, generator=generator, device=torch_device, dtype=getattr(torch, kind))
        for shape, kind in case.inputs
    ]


def _copy_to_numpy(inputs: Sequence[Any]) -> list[Any]:
    """Copies `inputs` to NumPy's allocations, which have a smaller alignment than PyTorch's."""
    return [x.numpy().copy() for x in inputs]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _as_tensor(x: Any) -> Any:
    if not isinstance(x, gaia.DeviceArray):
        return torch.as_tensor(x)
    return torch.from_numpy(np.asarray(x).astype(np.float32) if x.dtype.name == "bfloat16" else np.asarray(x))


def _widen_precision(x: Any) -> Any:
    return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x


def compute_relative_error(case: RowCase, inputs: Sequence[Any], results: Any) -> float:
    row = case.row
    oracle = row.get_function("exactly")
    sample = slice(-row.sample, None)
    expected = oracle(*(_widen_precision(x[sample] if number in row.batched else x) for number, x in enumerate(inputs)))
    errors = []
    for result, exact in zip(_as_tuple(results), _as_tuple(expected), strict=True):
        found = _as_tensor(result).to(exact.device)[sample]
        exact = exact if exact.is_complex() else exact.double()
        errors.append(
            float((_widen_precision(found) - exact).norm() / exact.norm()) if found.shape == exact.shape else 1.0
        )
    return max(errors, key=lambda error: (error != error, error))


def _synchronizes_with_gpu(function: Callable[..., Any], inputs: Sequence[Any]) -> bool:
    """Such a function cannot be captured in a CUDA graph. For example, bincount reads a size back to the host."""
    function(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _time_torch(function: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """On a GPU, times CUDA graph replays, which excludes Python overhead."""
    if not inputs[0].is_cuda or _synchronizes_with_gpu(function, inputs):
        return measure_microseconds(lambda: function(*inputs), lambda _: inputs[0].is_cuda and torch.cuda.synchronize())
    return time_replays(function, inputs, 0.01)


def time_replays(function: Callable[..., Any], inputs: Sequence[Any], batch_seconds: float = 0.002) -> float:
    """Times CUDA graph replays. Short calls are batched in one graph, to amortize the launch overhead."""
    wait = lambda _: torch.cuda.synchronize()  # noqa: E731
    calls = 8 if measure_microseconds(lambda: function(*inputs), wait, 0) < 100 else 1
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        wait(function(*inputs))
        graph.capture_begin()
        try:
            for _ in range(calls):
                function(*inputs)
        finally:
            graph.capture_end()
    return measure_microseconds(graph.replay, wait, batch_seconds) / calls


def _make_peer_timer(peer: str, case: RowCase, inputs: Sequence[Any]) -> Timer:
    """Compiles the peer, if it is a compiler."""
    row = case.row
    if peer == "numpy":
        arrays, plain = _copy_to_numpy(inputs), getattr(numpy_programs, row.program, None) or row.get_function()
        if "ops" in plain.__code__.co_names:
            raise NotImplementedError("NumPy lacks an op of this program")
        return lambda: measure_microseconds(lambda: plain(*arrays), lambda _: None)
    if peer == "library":
        (special := row.get_function("library"))(*inputs)
        return lambda: measure_microseconds(lambda: special(*inputs), lambda _: torch.cuda.synchronize())
    if peer == "jax":
        import jax

        jax.config.update("jax_enable_x64", case.dtype == "float64")
        arrays = [jax.dlpack.from_dlpack(x) for x in inputs]
        compiled = jax.jit(row.get_function("jax")).lower(*arrays).compile()
        return lambda: measure_microseconds(lambda: compiled(*arrays), jax.block_until_ready)
    torch.backends.cudnn.benchmark = True
    function = row.get_function("torch")
    if peer != "eager":
        mode = "max-autotune-no-cudagraphs" if peer == "autotune" else None
        # Dynamo caches on the code object, and stops compiling one that reaches the recompilation limit.
        own = FunctionType(
            function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
        )
        (function := torch.compile(own, dynamic=False, mode=mode))(*inputs)
    return lambda: _time_torch(function, inputs)


class Trial:
    """The constructor compiles everything, and may run in parallel. `run` needs exclusive use of the device."""

    def __init__(self, case: RowCase, device: str, peers: Sequence[str], beside: str | None = None) -> None:
        self.on_cuda, self.device, self.result = device.startswith("cuda"), get_device(device), RowResult(case)
        self.inputs = resident = make_case_inputs(case, "cpu" if is_cpu(device) else device if self.on_cuda else "cuda")
        self.on_cpu = is_cpu(device)
        if not self.on_cuda:
            resident = _copy_to_numpy(resident) if self.on_cpu else [gaia.to_device(x.cpu(), device) for x in resident]
        self.others = [partial(gaia.jit(case.row.get_function(), device=beside), *resident)] if beside else []
        self.call = partial(gaia.jit(case.row.get_function(), device=device), *resident)
        start = time.perf_counter()
        self.wait(self.call())
        self.result.first_call_seconds = time.perf_counter() - start
        self.timers: dict[str, Timer] = {}
        for peer in (each for each in peers if each != "library" or case.row.get_function(each)):
            with _suppress_peer_failure(peer, case):
                self.timers[peer] = _make_peer_timer(peer, case, self.inputs)

    def wait(self, _: object) -> None:
        torch.cuda.synchronize() if self.on_cuda else self.device.synchronize()

    def run(self) -> RowResult:
        result = self.result
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats()
        self.wait(results := self.call())
        if self.on_cuda:
            result.extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        found = [results, *(call() for call in self.others)]
        result.error = float(np.max([compute_relative_error(result.case, self.inputs, each) for each in found]))
        del results, found
        own = partial(measure_microseconds, self.call, self.wait)
        if not self.on_cpu:
            result.microseconds = own()
        for peer, timer in self.timers.items():
            with _suppress_peer_failure(peer, result.case):
                result.peers[peer] = timer()
        if self.on_cpu:
            others = [partial(measure_microseconds, call, lambda _: None) for call in self.others]
            timers = [own, *others, *map(self.timers.__getitem__, result.peers)]
            result.microseconds, *figures = time_interleaved(timers, gaia_count=1 + len(others))
            result.beside = figures.pop(0) if others else result.beside
            result.peers = dict(zip(result.peers, figures, strict=True))
        return result


@contextmanager
def _suppress_peer_failure(peer: str, case: RowCase) -> Iterator[None]:
    """Suppresses the exception of a peer that cannot run `case`, which then has no timing."""
    try:
        yield
    except Exception as error:
        print(f"  {peer} on {case.row.name} {case}: {repr(error)[:80]}", file=sys.stderr)
