"""Whole networks through torch.compile: Gaia beside Inductor, with and without CUDA graphs.

Each figure comes from a process of its own with empty caches, and each result is checked against eager mode in f32.

    python tools/bench/models.py [MODEL ...] [--batches 1 32] [--backends gaia inductor graphs captured] [--train]
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = ("resnet50", "bert", "vit", "gpt2")
PEERS = ("inductor", "graphs", "captured")
"""Inductor: by default, with its own CUDA graphs, and captured as one graph that excludes its Python overhead."""
BACKENDS = ("gaia", *PEERS, "eager")


def _make_backend(name: str, entered: list[float]) -> Callable[..., Any]:
    """Records in `entered` when Dynamo calls the backend, to exclude Dynamo's tracing from the compile time."""
    import torch

    if name == "gaia":
        from gaia.torch import backend

        def inner(graph: Any, inputs: Any) -> Any:
            return backend(graph, inputs, options={"strict": True})
    else:
        inner = torch._TorchCompileInductorWrapper("reduce-overhead" if name == "graphs" else None, None, False)

    def timed(graph: Any, inputs: Any) -> Any:
        entered.append(time.perf_counter())
        return inner(graph, inputs)

    return timed


def _make_step(model: Any, function: Any, x: Any, train: bool) -> Callable[[], Any]:
    """A call that gives the network's output, or in training the gradients of a loss."""
    import torch

    def infer() -> Any:
        with torch.no_grad():
            return [function(x)]

    def differentiate() -> Any:
        model.zero_grad()
        function(x).flatten(0, -2)[:, :10].float().square().mean().backward()
        return [each.grad for each in model.parameters()]

    return differentiate if train else infer


def _compute_relative_error(found: list[Any], exact: list[Any]) -> float:
    pairs = list(zip(found, exact, strict=True))
    return (
        sum(float((x.float().cpu() - y).norm()) ** 2 for x, y in pairs) / sum(float(y.norm()) ** 2 for _, y in pairs)
    ) ** 0.5


def _profile_kernels(step: Callable[[], Any]) -> list[str]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    return [f"{e.device_time_total:9.1f} us {e.count:4} x {e.key[:90]}" for e in events if e.device_time_total]


def measure_model(options: argparse.Namespace) -> dict[str, Any]:
    import torch
    from measure import time_replays
    from networks import NETWORKS
    from turns import measure_microseconds

    (name,), (batch,), (backend,) = options.models, options.batches, options.backends
    torch_device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    wait = (lambda _: torch.cuda.synchronize()) if torch_device.type == "cuda" else (lambda _: None)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch_device:
        model, x = NETWORKS[name][0](options.depth).to(dtype), NETWORKS[name][1](batch, options.length)
    model.train(options.train)
    if x.is_floating_point():
        layout = torch.channels_last if options.layout == "channels-last" else torch.contiguous_format
        model, x = model.to(memory_format=layout), x.to(dtype, memory_format=layout)
    wide = copy.deepcopy(model).float()
    exact = [each.cpu() for each in _make_step(wide, wide, x.float() if x.is_floating_point() else x, options.train)()]
    del wide
    result: dict[str, Any] = {
        "eager_error": _compute_relative_error(_make_step(model, model, x, options.train)(), exact)
    }
    model.zero_grad()
    if torch_device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # A backend that needs them gets them again.

    entered: list[float] = []
    torch.backends.cudnn.benchmark = True
    compiled = (
        model if backend == "eager" else torch.compile(model, backend=_make_backend(backend, entered), dynamic=False)
    )
    step = _make_step(model, compiled, x, options.train)
    wait(step())
    result["compile_seconds"] = time.perf_counter() - entered[0] if entered else 0.0
    if torch_device.type == "cuda":
        # Inductor records its graphs in the next calls, so this peak includes their memory.
        torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        wait(step())
    result["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20 if torch_device.type == "cuda" else float("nan")
    result["error"] = _compute_relative_error(step(), exact)
    is_captured = backend == "captured" and torch_device.type == "cuda" and not options.train
    result["microseconds"] = time_replays(step, [], 0.1) if is_captured else measure_microseconds(step, wait, 0.1)
    result["kernels"] = _profile_kernels(step) if options.profile else []
    return result


def _measure_in_subprocess(options: argparse.Namespace, model: str, batch: int, backend: str) -> dict[str, Any] | str:
    """Returns the measurements, or the reason for the failure."""
    request = json.dumps(vars(options) | {"models": [model], "batches": [batch], "backends": [backend]})
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as directory:
        caches = {f"{name}_CACHE_DIR": f"{directory}/{name}" for name in ("GAIA", "TORCHINDUCTOR", "TRITON")}
        command, environment = [sys.executable, __file__, "--one", request], os.environ | caches | {"PYTHONPATH": paths}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.stderr[-2000:] if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _is_correct(result: dict[str, Any]) -> bool:
    return bool(result["error"] <= 2 * result["eager_error"] + 1e-4)


def compare_backends(options: argparse.Namespace) -> int:
    print(f"{'model':9} batch {'backend':9} {'time, us':>10} {'compile, s':>10} {'peak, MiB':>10}    error  eager's")
    speedups, failures = [], 0
    for model, batch in ((model, batch) for model in options.models for batch in options.batches):
        times = {}
        for backend in options.backends:
            result, label = _measure_in_subprocess(options, model, batch, backend), f"{model:9} {batch:5} {backend:9}"
            if isinstance(result, str):
                failures += 1
                print(f"{label} failed:\n{result}", flush=True)
                continue
            failures += not _is_correct(result)
            times[backend] = result["microseconds"]
            figures = "{microseconds:10.0f} {compile_seconds:10.1f} {peak_mib:10.0f} {error:8.1e} {eager_error:8.1e}"
            print(f"{label} {figures.format(**result)}{'' if _is_correct(result) else ' WRONG'}", flush=True)
            print("".join(f"    {line}\n" for line in result["kernels"]), end="")
        if "gaia" in times and (peers := [times[each] for each in PEERS if each in times]):
            speedups.append(min(peers) / times["gaia"])
    if speedups:
        mean, lowest = statistics.geometric_mean(speedups), min(speedups)
        print(f"Gaia's speed over the better peer's: {mean:.2f}x as a geometric mean, {lowest:.2f}x at the lowest")
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help=f"of {', '.join(MODELS)} (default: all)")
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--backends", nargs="+", choices=BACKENDS, default=["gaia", *PEERS], help="graphs, captured: with CUDA graphs")
    add("--train", action="store_true", help="time the forward and the backward pass")
    add("--length", type=int, default=128, help="of the token sequences (default: 128)")
    add("--depth", type=int, help="fewer blocks, for a quick look")
    add("--layout", choices=("channels-last", "contiguous"), default="channels-last", help="of images and filters")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--device", default="cuda", help="a torch device (default: cuda)")
    add("--profile", action="store_true", help="list the time of each CUDA kernel")
    add("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure_model(argparse.Namespace(**json.loads(options.one)))))
        return 0
    if unknown := sorted(set(options.models) - set(MODELS)):
        parser.error(f"unknown models {unknown}: choose from {', '.join(MODELS)}")
    return compare_backends(options)


if __name__ == "__main__":
    sys.exit(main())
