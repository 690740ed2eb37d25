"""Lowers Dynamo's graph to functional ATen graphs, through AOTAutograd if required, and compiles them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dynamo.backends.common import aot_autograd

from gaia.compiler import pause_garbage_collection
from gaia.dialects.errors import GaiaError
from gaia.runtime.discovery import get_device
from gaia.torch.aliasing import guard_overlap, separate_storages
from gaia.torch.inference import trace_aten_graph
from gaia.torch.interpolation import keep_uint8_interpolation_eager
from gaia.torch.nodes import find_translation
from gaia.torch.ops import BORROWED_DECOMPOSITIONS
from gaia.torch.partition import GraphPartitioner
from gaia.torch.report import Report, record_report, signal_fallback
from gaia.torch.rng import decompose_dropout, is_seeded, keep_unused_random_ops, partition_joint_graph
from gaia.torch.segment import CompiledSegment
from gaia.torch.sensitivity import add_sensitivity_marks, mark_sensitive_nodes

_OPTIONS = ("strict", "device", "target", "deterministic", "tune", "passes", "dynamic", "buckets")


@cache
def get_decomposition_table() -> dict[Any, Any]:
    """Return PyTorch's decompositions to Core ATen, except for random ops and ops that Gaia translates.

    The public table adds the composite ops, which tracing decomposes anyway, and which take 0.2 s to list.
    """
    packets = [getattr(torch.ops.aten, name) for name in BORROWED_DECOMPOSITIONS if hasattr(torch.ops.aten, name)]
    candidates = {**_core_aten_decompositions_post_autograd(), **get_decompositions(packets)}
    table = {op: function for op, function in candidates.items() if find_translation(op) is None and not is_seeded(op)}
    return table | {torch.ops.aten.native_dropout.default: decompose_dropout}


def compile_graph(kind: str, options: Mapping[str, Any], module: Any, *_: Any) -> Callable[[Sequence[Any]], Any]:
    """Compile the ATen graph `module`. Return a boxed function, which takes the arguments as one list."""
    mark_sensitive_nodes(module.graph)
    options = dict(options)
    partitioner = GraphPartitioner(module, inputs_are_guarded=kind != "backward")
    report = Report(kind, partitioner.compiled_ops, partitioner.fallbacks)
    strict = options.pop("strict", False)
    programs = report.programs if record_report(report) else None
    if report.fallbacks:
        signal_fallback(report.fallbacks.values(), strict)
    forward = partitioner.build_module(lambda segment: CompiledSegment(segment, options, programs).launch).forward
    # AOTAutograd restores the views and the version counters that users can see.
    disable_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView

    def call_boxed(arguments: Sequence[Any]) -> Any:
        with disable_view_tracking():
            return forward(*arguments)

    call_boxed._boxed_call = True  # type: ignore[attr-defined]
    return call_boxed


def make_autograd_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "inference_compiler": partial(compile_graph, "inference", options),
        "fw_compiler": partial(compile_graph, "forward", options),
        "bw_compiler": partial(compile_graph, "backward", options),
        "decompositions": get_decomposition_table(),
        "partition_fn": add_sensitivity_marks(partition_joint_graph),
        "keep_inference_input_mutations": True,
    }


def _compile_with_autograd(module: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    with keep_unused_random_ops():
        compiled = aot_autograd(**make_autograd_settings(options))(module, separate_storages(module, inputs))
    return guard_overlap(compiled, module, inputs, options.get("strict", False))


def backend(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` are `strict`, `dynamic`, `buckets` and those of `gaia.compile`.

    Inductor's modes are accepted, and change nothing.
    """
    options = {"deterministic": torch.are_deterministic_algorithms_enabled(), **(options or {})}
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise GaiaError(f"unknown options {unknown}: the backend has {', '.join(_OPTIONS)}")
    if options.get("device") is not None:
        get_device(options["device"])
    keep_uint8_interpolation_eager(module)
    with pause_garbage_collection():
        if (graph := trace_aten_graph(module, example_inputs, get_decomposition_table())) is None:
            return _compile_with_autograd(module, example_inputs, options)
        call = compile_graph("inference", options, graph)
    return lambda *arguments: call(arguments)
