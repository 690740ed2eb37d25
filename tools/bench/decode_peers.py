"""PyTorch baselines for the rows in decode.py, as functions and their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

BaselineProgram = tuple[Callable[..., Any], list[Any]]


def _make_random_tensor(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * shape[-1] ** -0.5


def make_int4_product(rows: int, columns: int, count: int) -> BaselineProgram:
    """PyTorch's int4 matmul kernel, with a scale and a zero point per group of 32."""
    codes = torch.randint(256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
    packed, factors = torch._convert_weight_to_int4pack(codes, 8), _make_random_tensor(columns // 32, rows, 2)
    return lambda x: torch._weight_int4pack_mm(x, packed, 32, factors), [_make_random_tensor(count, columns)]


def compile_decode_step(shape: Any, length: int) -> BaselineProgram:
    """A bf16 decode step with a KV cache of `length`. Coordinate descent tuning makes Inductor generate the GEMVs."""
    width, size, groups = shape.width, shape.width // shape.heads, shape.key_heads
    matrices = (width + 2 * groups * size, width), (width, width), (2 * shape.hidden, width), (width, shape.hidden)
    layers = [
        (
            [_make_random_tensor(*each) for each in matrices],
            _make_random_tensor(2, width),
            [_make_random_tensor(groups, length, size) for _ in range(2)],
        )
        for _ in range(shape.layers)
    ]
    table, gain, frequencies = (
        _make_random_tensor(shape.vocabulary, width),
        _make_random_tensor(width),
        _make_random_tensor(size // 2).float(),
    )

    def step(token: Any, position: Any) -> Any:
        x, angles = table[token], position * frequencies.repeat(2)
        seen = torch.arange(length, device="cuda") <= position

        def rotated(heads: Any) -> Any:
            turned = torch.cat([-heads[:, size // 2 :], heads[:, : size // 2]], 1)
            return (heads * angles.cos() + turned * angles.sin()).bfloat16()

        for (qkv, output, gate_up, down), gains, (keys, values) in layers:
            heads = (functional.rms_norm(x, [width], gains[0]) @ qkv.T).view(-1, size)
            keys.index_copy_(1, position, rotated(heads[-2 * groups : -groups])[:, None])
            values.index_copy_(1, position, heads[-groups:, None])
            scores = rotated(heads[: shape.heads]).view(groups, -1, size) @ keys.mT / size**0.5
            x = x + (torch.where(seen, scores, -torch.inf).softmax(-1) @ values).view(1, -1) @ output.T
            hidden = functional.rms_norm(x, [width], gains[1]) @ gate_up.T
            x = x + (functional.silu(hidden[:, : shape.hidden]) * hidden[:, shape.hidden :]) @ down.T
        return (functional.rms_norm(x, [width], gain) @ table.T).argmax(-1)

    compiled = torch.compile(step, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    return compiled, [torch.tensor([each], device="cuda") for each in (0, length - 1)]
