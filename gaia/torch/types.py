"""PyTorch's dtypes, promotion and memory layouts, in NumPy's terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from gaia.dialects.elements import ELEMENT_TYPES, DType, Shape
from gaia.frontend.tracer import Tracer

DTYPES: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in ELEMENT_TYPES}


class TensorMetadata(NamedTuple):
    """The metadata of a tensor in PyTorch's example. Symbolic sizes have their hints, and may differ in a call."""

    shape: Shape
    dtype: DType
    strides: Shape
    offset: int
    is_static: bool

    @property
    def axis_order(self) -> list[int]:
        """The axes, in order of decreasing stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a contiguous range of memory, in any order."""
        pairs = zip(self.shape, self.strides, self.compute_dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in pairs)

    def compute_dense_strides(self, shape: Shape) -> Shape:
        order = self.axis_order
        return tuple(
            prod(shape[inner_axis] for inner_axis in order[order.index(axis) + 1 :]) for axis in range(len(shape))
        )


def _get_hint(number: Any) -> Any:
    """Return the example value of a symbolic `number`. Unlike `int`, this adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def extract_metadata(example: Any) -> Any:
    if isinstance(example, tuple | list):
        return tuple(map(extract_metadata, example))
    if not isinstance(example, torch.Tensor):
        return _get_hint(example)
    shape = example.shape
    strides = example.stride()
    offset = example.storage_offset()
    is_static = all(type(value) is int for value in (*shape, *strides))
    return TensorMetadata(
        extract_metadata(shape), DTYPES[example.dtype], extract_metadata(strides), _get_hint(offset), is_static
    )


def bind_symbols(examples: Sequence[Any], actual: Sequence[Any]) -> dict[Any, int]:
    """Map each of `examples` that is a plain symbol to the corresponding value in `actual`."""
    pairs = zip(examples, actual, strict=True)
    bindings = ((example.node.expr, value) for example, value in pairs if isinstance(example, torch.SymInt))
    return {expression: value for expression, value in bindings if expression.is_Symbol}


def evaluate_symbolic(example: Any, default: Any, symbols: Mapping[Any, int]) -> Any:
    is_bound = isinstance(example, torch.SymInt) and example.node.expr.free_symbols <= symbols.keys()
    return int(example.node.expr.subs(symbols)) if is_bound else default


def promote_dtypes(first: Any, second: Any) -> DType:
    """Apply PyTorch's promotion, in which numbers and tensors of rank 0 count only if they are of a higher kind."""
    proxies = (
        torch.empty([0][: value.ndim], dtype=getattr(torch, value.dtype.name)) if isinstance(value, Tracer) else value
        for value in (first, second)
    )
    return DTYPES[torch.result_type(*proxies)]
