"""Keeps the interpolation of `uint8` images in PyTorch.

Tracing decomposes it before any backend sees it, into ops that round otherwise than the eager kernel. A custom op is
opaque to tracing.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import interpolate

_NEAREST_MODES = ("nearest", "nearest-exact")


def _interpolate_eagerly(
    image: torch.Tensor,
    size: Sequence[int] | None,
    scale_factor: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> torch.Tensor:
    return interpolate(image, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


_interpolate_uint8 = torch.library.custom_op("gaia::interpolate_uint8", _interpolate_eagerly, mutates_args=())
_interpolate_uint8.register_fake(_interpolate_eagerly)


def keep_uint8_interpolation_eager(module: Any) -> None:
    """Replaces each such call in Dynamo's graph `module` with the custom op."""
    for node in module.graph.find_nodes(op="call_function", target=interpolate):
        example = node.meta["example_value"]
        arguments = inspect.signature(interpolate).bind(*node.args, **node.kwargs)
        arguments.apply_defaults()
        if example.dtype != torch.uint8 or arguments.arguments["mode"] in _NEAREST_MODES:
            continue
        for name in ("size", "scale_factor"):
            value = arguments.arguments[name]
            is_tuple_node = isinstance(value, torch.fx.Node) and isinstance(value.meta["example_value"], Sequence)
            if value is not None and not isinstance(value, Sequence) and not is_tuple_node:
                arguments.arguments[name] = [value] * (example.ndim - 2)
        node.target = torch.ops.gaia.interpolate_uint8.default
        node.args = arguments.args
        node.kwargs = {}
        module.recompile()
