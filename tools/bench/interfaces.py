"""Checks and times each feature through each interface, on a small and a large input drawn from a seed.

jit is beside NumPy or CuPy, torch beside eager PyTorch, and onnx beside onnxruntime. Where that peer lacks the feature
or the device, eager PyTorch stands in. run and opt are the commands `gaia run` and `gaia-opt`, timed whole; the peer
of run is a Python script that only reads the inputs and writes an output of the same size.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from math import nan
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
os.environ["CUDA_CACHE_DISABLE"] = "1"
os.environ.pop("OPENBLAS_CORETYPE", None)

import numpy as np
import onnx
import torch
from interfaces_features import FEATURES, Feature
from turns import measure_microseconds, time_interleaved

import gaia
import gaia.torch
from gaia.runtime.discovery import get_device

torch.backends.cudnn.allow_tf32 = False  # Gaia keeps f32's accuracy.

TimedCall = Callable[[], Any]

TOLERANCE = 1e-4
"""The maximum relative error, as a ratio of norms."""

SLOW_CALL_SECONDS = 0.05
"""A slower call is timed only once per round."""

COPY_FILES_SCRIPT = """import sys, numpy as np
inputs = [np.load(each) for each in sys.argv[3:]]
np.save(sys.argv[1], np.ones(int(sys.argv[2]), np.uint8))"""


class FeatureCase:
    """A feature's inputs at one size, in each library, and the result in float64."""

    def __init__(self, feature: Feature, size: str, device: str, seed: int) -> None:
        self.feature, self.size, self.device, self.on_cuda = feature, size, device, device.startswith("cuda")
        self.sizes, torch_device = (
            feature.draw_sizes(size == "large", self.on_cuda, seed),
            device if self.on_cuda else "cpu",
        )
        torch.manual_seed(seed)
        pairs = (each if isinstance(each[0], tuple) else (each, "float32") for each in feature.inputs(**self.sizes))
        self.tensors = [
            torch.randint(kind, shape, device=torch_device)
            if isinstance(kind, int)
            else torch.randn(shape, dtype=getattr(torch, kind), device=torch_device)
            for shape, kind in pairs
        ]
        if self.on_cuda:
            import cupy
        self.arrays = [cupy.from_dlpack(x) if self.on_cuda else x.numpy().copy() for x in self.tensors]
        self.eager = partial(feature.torch, *self.tensors)

    @cached_property
    def exact(self) -> Any:
        return _widen_precision(
            self.feature.torch(*(x if x.dtype == torch.int64 else _widen_precision(x) for x in self.tensors))
        )

    def wait(self, _: object) -> None:
        if self.on_cuda:
            torch.cuda.synchronize()

    def error(self, result: Any) -> float:
        found = _widen_precision(torch.as_tensor(result, device=self.exact.device))
        return float((found - self.exact).norm() / self.exact.norm()) if found.shape == self.exact.shape else 1.0


def _widen_precision(x: Any) -> Any:
    return x.to(torch.complex128) if x.is_complex() else x.double()


def make_jit_calls(case: FeatureCase) -> tuple[TimedCall, TimedCall] | None:
    """Returns Gaia's call and the baseline's, or None if the interface cannot express the feature."""
    if (program := case.feature.numpy) is None:
        return None
    peer = case.eager if "ops" in program.__code__.co_names else partial(program, *case.arrays)
    return partial(gaia.jit(program, device=case.device), *case.arrays), peer


def make_torch_calls(case: FeatureCase) -> tuple[TimedCall, TimedCall]:
    options = {} if case.on_cuda else {"device": case.device}
    compiled = torch.compile(case.feature.torch, backend=gaia.torch.backend, dynamic=False, options=options)
    return partial(compiled, *case.tensors), case.eager


def make_onnx_calls(case: FeatureCase) -> tuple[TimedCall, TimedCall] | None:
    if not case.feature.onnx:
        return None
    named, helper = dict(zip("abc", case.arrays, strict=False)), onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in named.items()
    ]
    nodes = [onnx.parser.parse_node(each) for each in case.feature.onnx.format(**case.sizes).split(";")]
    graph = helper.make_graph(nodes, case.feature.name, inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    own = partial(gaia.compile(model, case.device), *case.arrays)
    if case.on_cuda:
        return own, case.eager
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    return own, partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, named)


def _run_python(code: str, directory: Path, *arguments: object) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GAIA_CACHE_DIR": str(directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, env=environment)


def _run_command(module: str, directory: Path, *arguments: object) -> None:
    _run_python(f"import sys; from gaia.cli.{module} import main; sys.exit(main())", directory, *arguments)


def _write_ir_file(case: FeatureCase) -> Path:
    """Writes the IR to a new directory, which is also the command's cache directory."""
    path = Path(tempfile.mkdtemp(dir=os.environ["GAIA_CACHE_DIR"]), "program.mlir")
    path.write_text(gaia.jit(case.feature.numpy).lower(*case.arrays, target="opencl-cpu").ir("tensorop"))
    return path


def make_run_calls(case: FeatureCase) -> tuple[TimedCall, TimedCall] | None:
    if case.feature.numpy is None:
        return None
    program = _write_ir_file(case)
    output, *inputs = (program.with_name(f"{number}.npy") for number in range(1 + len(case.tensors)))
    for path, x in zip(inputs, case.tensors, strict=True):
        np.save(path, x.cpu().numpy())

    def own() -> Any:
        _run_command("main", program.parent, "run", program, *inputs, "-o", output, "-d", case.device)
        return np.load(output)

    return own, partial(_run_python, COPY_FILES_SCRIPT, program.parent, output, case.eager().nbytes, *inputs)


def make_opt_calls(case: FeatureCase) -> tuple[TimedCall, None] | None:
    if case.feature.numpy is None:
        return None
    program, language = _write_ir_file(case), "cuda" if case.on_cuda else "opencl"
    pipeline = f"gaia-pipeline{{target={get_device(case.device).target}}}"
    arguments = program, "-p", pipeline, "-t", language, "-o", program.with_name("source")
    return partial(_run_command, "opt", program.parent, *arguments), None


CALLS = {"jit": make_jit_calls, "torch": make_torch_calls, "onnx": make_onnx_calls}
COMMANDS = {"run": make_run_calls, "opt": make_opt_calls}


@dataclass
class InterfaceResult:
    feature: str
    size: str
    sizes: str
    interface: str
    microseconds: float = nan
    """Gaia's time. `peer` is the baseline's, in the same unit."""
    peer: float = nan
    first_seconds: float = nan
    error: float = nan
    """NaN for `gaia-opt`, which has no numerical output."""
    note: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.microseconds != self.microseconds or not (self.interface == "opt" or self.error <= TOLERANCE)

    def __str__(self) -> str:
        return (
            f"{self.feature:17}{self.sizes:18}{self.interface:6}{self.microseconds:11.1f}{self.peer:11.1f}"
            f"{self.peer / self.microseconds:7.2f}{self.first_seconds:8.2f}{self.error:9.1e}"
            f"{'  WRONG' * self.is_wrong}  {self.note}".rstrip()
        )


def _time_call(call: TimedCall, wait: Callable[[Any], object]) -> tuple[float, Any]:
    start = time.perf_counter()
    wait(result := call())
    return time.perf_counter() - start, result


def prepare_trial(case: FeatureCase, interface: str, rounds: int) -> Callable[[], InterfaceResult] | None:
    """Compiles and checks `case`, which may run in parallel. The returned timer needs exclusive use of the device."""
    result = InterfaceResult(case.feature.name, case.size, "x".join(map(str, case.sizes.values())), interface)
    try:
        if (calls := (CALLS | COMMANDS)[interface](case)) is None:
            return None
        with warnings.catch_warnings(record=True) as caught:
            result.first_seconds, found = _time_call(calls[0], case.wait)
        if any(each.category is gaia.torch.FallbackWarning for each in caught):
            result.note = "partly in PyTorch"
        result.error = nan if found is None else case.error(found)
    except Exception as error:
        result.note = repr(error)[:200]
        return lambda: result
    own, peer = calls
    try:
        case.wait(peer and peer())
    except Exception as error:
        result.note, peer = f"beside eager PyTorch: {repr(error)[:60]}", case.eager

    def timer(call: TimedCall) -> float:
        if (once := _time_call(call, case.wait)[0]) > SLOW_CALL_SECONDS:
            return once * 1e6
        return measure_microseconds(call, case.wait, 0.002 if case.on_cuda else 0.01)

    def timed() -> InterfaceResult:
        timers = [partial(timer, call) for call in (own, peer) if call]
        result.microseconds, result.peer, *_ = (
            *(time_interleaved(timers, rounds) if rounds else (each() for each in timers)),
            nan,
        )
        return result

    return timed


def prepare_trials(names: Sequence[str], options: argparse.Namespace) -> Iterator[Callable[[], InterfaceResult]]:
    rounds = options.rounds if options.rounds is not None else 0 if options.device.startswith("cuda") else 2
    for interface in CALLS.keys() & options.interfaces:  # Imports and the driver's start are no feature's first call.
        prepare_trial(FeatureCase(FEATURES["map"], "small", options.device, options.seed + 1), interface, 0)
    for name in names:
        for size in options.sizes:
            case = FeatureCase(FEATURES[name], size, options.device, options.seed)
            yield from filter(None, (prepare_trial(case, interface, rounds) for interface in options.interfaces))


def _run_worker(names: Sequence[str], options: argparse.Namespace, barrier: Any, lock: Any) -> list[InterfaceResult]:
    """Runs in a worker process. Workers compile concurrently, and then take their timings serially."""
    try:
        prepared = list(prepare_trials(names, options))
    finally:
        barrier.wait()
    with lock:
        return [timed() for timed in prepared]


def collect_results(options: argparse.Namespace) -> Iterator[InterfaceResult]:
    names, jobs, context = options.names or list(FEATURES), options.jobs, multiprocessing.get_context("spawn")
    if jobs == 1:
        yield from (timed() for timed in prepare_trials(names, options))
        return
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        share = partial(_run_worker, options=options, barrier=manager.Barrier(jobs), lock=manager.Lock())
        for each in pool.map(share, [names[first::jobs] for first in range(jobs)]):
            yield from each


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FEATURE", help=f"by default all: {', '.join(FEATURES)}")
    parser.add_argument("--device", default="opencl", help="cuda, or an OpenCL driver of the CPU")
    parser.add_argument("--interfaces", nargs="+", choices=[*CALLS, *COMMANDS], default=[*CALLS, *COMMANDS])
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, help="turns for Gaia and its peer, with pauses; 2 on a CPU, else none")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile side by side; one times at once")
    options = parser.parse_args()
    if unknown := set(options.names) - FEATURES.keys():
        parser.error(f"unknown {', '.join(unknown)}")
    return options


def main() -> int:
    options, groups = parse_arguments(), defaultdict(list)
    print(f"{'feature':17}{'sizes':18}{'':6}{'gaia us':>11}{'peer us':>11}{'ratio':>7}{'first s':>8}{'error':>9}")
    with tempfile.TemporaryDirectory() as os.environ["GAIA_CACHE_DIR"]:
        for result in collect_results(options):
            print(result, flush=True)
            groups[result.interface, result.size].append(result)
    for (interface, size), group in sorted(groups.items()):
        if right := [each for each in group if not each.is_wrong]:
            ratio = statistics.geometric_mean(each.peer / each.microseconds for each in right)
            own, first = (
                statistics.median(getattr(each, name) for each in right) for name in ("microseconds", "first_seconds")
            )
            print(f"{interface}, {size}: geometric mean {ratio:.2f}; medians {own:.0f} us, first call {first:.2f} s")
    return 1 if any(each.is_wrong for group in groups.values() for each in group) else 0


if __name__ == "__main__":
    sys.exit(main())
