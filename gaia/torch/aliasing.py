"""Graph inputs that share memory.

AOTAutograd specializes a graph on how its example inputs alias, and Dynamo does not guard that. So each graph is traced
for inputs with separate storages. The result is valid for any call in which no mutated input overlaps another input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from gaia.torch.report import signal_fallback

_MAX_OVERLAP_WORK = 100_000
"""The number of candidate solutions after which `np.shares_memory` gives up, and overlap is assumed."""

_get_address = torch.Tensor.data_ptr


def _has_storage(value: Any) -> bool:
    """Whether `value` is a strided tensor that holds its own elements, unlike a wrapper subclass."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested or value.is_meta:
        return False
    return isinstance(value, FakeTensor) or type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _list_fake_inputs(module: Any, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's fake tensors for `inputs`, which have the symbolic sizes."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return [
        value if isinstance(value, FakeTensor) else node.meta.get("example_value", value)
        for node, value in zip(placeholders, inputs, strict=True)
    ]


def _create_unaliased_fake(example: Any) -> Any:
    """A fake tensor with the metadata of `example`, in a new storage."""
    with TracingContext.get().fake_mode, torch.inference_mode(example.is_inference()), torch.enable_grad():
        element_count = example.untyped_storage().nbytes() // example.element_size()
        base = torch.empty(element_count, dtype=example.dtype, device=example.device)
        if not example.is_leaf:
            base = base.requires_grad_().clone()
        fake = base.as_strided(example.shape, example.stride(), example.storage_offset())
        if example.is_leaf:
            fake = fake.detach().requires_grad_(example.requires_grad)
    torch._C._set_conj(fake, example.is_conj())
    torch._C._set_neg(fake, example.is_neg())
    return fake


def separate_storages(module: Any, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a fake tensor in place of each tensor that shares its storage with another."""
    storages = [StorageWeakRef(value.untyped_storage()) if _has_storage(value) else None for value in inputs]
    user_counts = Counter(filter(None, storages))
    return [
        _create_unaliased_fake(example) if user_counts[storage] > 1 else value
        for value, example, storage in zip(inputs, _list_fake_inputs(module, inputs), storages, strict=True)
    ]


def _compute_extent(tensor: Any) -> int:
    """The number of bytes from the start of the first element to the end of the last."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last_offset + 1) * tensor.element_size() if tensor.numel() else 0


def _create_address_array(tensor: Any) -> Any:
    """An array at the addresses of the elements of `tensor`. It must not be read: they may be device addresses."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _have_common_element(first: Any, second: Any) -> bool:
    """Interleaved tensors, such as two columns of a matrix, have none."""
    if first.device != second.device:
        return False
    try:
        return bool(
            np.shares_memory(_create_address_array(first), _create_address_array(second), max_work=_MAX_OVERLAP_WORK)
        )
    except np.exceptions.TooHardError:
        return True


class _OverlapCheck:
    """Finds a mutated tensor that overlaps another, among tensors like `examples`."""

    def __init__(self, examples: Sequence[Any], mutated_indices: Collection[int]) -> None:
        self._mutated_indices = mutated_indices
        self._dynamic_indices = [index for index, example in enumerate(examples) if example._has_symbolic_sizes_strides]
        self._extents = [0 if example._has_symbolic_sizes_strides else _compute_extent(example) for example in examples]
        self._last_disjoint_key: object = None

    def find_overlap(self, tensors: Sequence[Any]) -> tuple[int, int] | None:
        addresses = list(map(_get_address, tensors))
        key = addresses, [(tensors[index].shape, tensors[index].stride()) for index in self._dynamic_indices]
        if key == self._last_disjoint_key:
            return None
        extents = self._extents.copy()
        for index in self._dynamic_indices:
            extents[index] = _compute_extent(tensors[index])

        # A sweep by start address. Only tensors whose address ranges intersect need the exact test.
        active_indices: list[int] = []
        sweep_end = 0
        for index in sorted(range(len(tensors)), key=addresses.__getitem__):
            start = addresses[index]
            if start >= sweep_end:
                active_indices.clear()
            for other in active_indices:
                is_mutated = index in self._mutated_indices or other in self._mutated_indices
                intersects = start < addresses[other] + extents[other] and extents[index]
                if is_mutated and intersects and _have_common_element(tensors[other], tensors[index]):
                    return other, index
            active_indices.append(index)
            sweep_end = max(sweep_end, start + extents[index])
        self._last_disjoint_key = key
        return None


def _list_mutation_flags(input_count: int) -> list[bool]:
    """Whether the graph that AOTAutograd has just compiled mutates each of its inputs."""
    flags = [info.mutates_data for info in TracingContext.get().fw_metadata.input_info]
    # AOTAutograd renumbers the inputs if it has merged or flattened some.
    return flags if len(flags) == input_count else [any(flags)] * input_count


def _get_input_name(placeholder: Any) -> str:
    """The expression by which Dynamo reads the input, such as `L['x']`, if it is not an intermediate value."""
    source = getattr(placeholder, "_dynamo_source", None)
    return str((source or placeholder).name)


def guard_overlap(compiled: Callable[..., Any], module: Any, inputs: Sequence[Any], strict: bool) -> Callable[..., Any]:
    """`compiled`, except that `module` runs eagerly for a call in which a mutated input overlaps another input."""
    attributes = dict(module.named_parameters(remove_duplicate=False))
    attributes.update(module.named_buffers(remove_duplicate=False))
    attribute_tensors = tuple(attributes.values())
    values = [*attribute_tensors, *inputs]
    tensor_indices = [index for index, value in enumerate(values) if _has_storage(value)]
    is_mutated = _list_mutation_flags(len(values))
    mutated_indices = {position for position, index in enumerate(tensor_indices) if is_mutated[index]}
    if not mutated_indices or len(tensor_indices) < 2:
        return compiled

    examples = [*attribute_tensors, *_list_fake_inputs(module, inputs)]
    names = [*attributes, *map(_get_input_name, module.graph.find_nodes(op="placeholder"))]
    check = _OverlapCheck([examples[index] for index in tensor_indices], mutated_indices)
    # DistributedDataParallel's graph splitter makes the first call with fake tensors, which have no addresses.
    is_fake_call = TracingContext.get().fakify_first_call
    has_warned = False

    def call_unless_overlapping(*arguments: Any) -> Any:
        nonlocal is_fake_call, has_warned
        if is_fake_call:
            is_fake_call = False
            return compiled(*arguments)
        values = attribute_tensors + arguments
        overlap = check.find_overlap([values[index] for index in tensor_indices])
        if overlap is None:
            return compiled(*arguments)
        if not has_warned:
            first, second = (names[tensor_indices[position]] for position in overlap)
            signal_fallback([f"the whole graph: inputs {first} and {second} overlap, and one is mutated"], strict)
            has_warned = True
        return module(*arguments)

    return call_unless_overlapping
