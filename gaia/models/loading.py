"""Validates, converts and uploads the tensors of a checkpoint as the weights of the Llama programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gaia.dialects.elements import F32, Array, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.opnode.quantization import AFFINE_SCHEMES, SCHEMES
from gaia.models import llama
from gaia.models.checkpoint import FLOAT_SCHEMES, Checkpoint, import_dependency
from gaia.ops.quantized import QuantizedArray, quantize_blocks
from gaia.runtime.transfers import to_device


class HostMatrix(NamedTuple):
    """A matrix in host memory. In every scheme, a row of `array` is a row of the matrix, so rows can be permuted."""

    array: Array
    scheme: str


def _get_expected_shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    """Return the shape of each required tensor, and of each optional tensor that `checkpoint` has."""
    tensors = checkpoint.tensors
    head_size = 2 * len(checkpoint.rope_frequencies)
    (vocabulary_size, width), (ffn_width, _) = (
        (*tensors[name].shape, 0, 0)[:2] if name in tensors else (0, 0)
        for name in ("token_embd.weight", "blk.0.ffn_up.weight")
    )
    query_width = checkpoint.head_count * head_size
    kv_width = checkpoint.kv_head_count * head_size
    shapes: dict[str, Shape] = {"token_embd.weight": (vocabulary_size, width), "output_norm.weight": (width,)}
    if "output.weight" in tensors:
        shapes["output.weight"] = vocabulary_size, width
    layer_shapes = {
        "ffn_up": (ffn_width, width),
        "ffn_gate": (ffn_width, width),
        "ffn_down": (width, ffn_width),
        "ffn_norm": (width,),
        "attn_q": (query_width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, query_width),
        "attn_norm": (width,),
    }
    for index in range(min(checkpoint.layer_count, len(tensors))):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer_shapes.items()}
        if f"blk.{index}.attn_q.bias" in tensors:
            shapes |= {f"blk.{index}.attn_{name}.bias": layer_shapes[f"attn_{name}"][:1] for name in "qkv"}
    return shapes


@dataclass
class WeightUploader:
    checkpoint: Checkpoint
    device: str
    quantize: str | None

    def __post_init__(self) -> None:
        source = self.checkpoint.source
        tensors = self.checkpoint.tensors
        shapes = _get_expected_shapes(self.checkpoint)
        for name, shape in shapes.items():
            if name not in tensors:
                raise GaiaError(f"{source}: the tensor {name} is missing")
            if tensors[name].shape != shape:
                raise GaiaError(f"{source}: {name} has shape {list(tensors[name].shape)}, not {list(shape)}")
            scheme = tensors[name].scheme
            supported = (*FLOAT_SCHEMES, *(AFFINE_SCHEMES if len(shape) > 1 else ()))
            if scheme not in supported:
                raise GaiaError(
                    f"{source}: {name} is in the unknown scheme '{scheme}': Gaia reads {', '.join(supported)}"
                )
        if unexpected := tensors.keys() - shapes.keys():
            raise GaiaError(f"{source}: the tensor {min(unexpected)} is no part of an architecture that Gaia knows")
        self.report_progress: Callable[[int], object] = int

    def get_scheme(self, name: str) -> str:
        """Return the tensor's scheme on the device. `quantize` applies to float matrices with whole-block rows."""
        tensor = self.checkpoint.tensors[name]
        if len(tensor.shape) == 1:
            return "f32"
        if not self.quantize or tensor.scheme not in FLOAT_SCHEMES:
            return tensor.scheme
        has_whole_blocks = tensor.shape[1] % SCHEMES[self.quantize].block_size == 0
        return self.quantize if has_whole_blocks else tensor.scheme

    def count_bytes(self, name: str) -> int:
        scheme = SCHEMES[self.get_scheme(name)]
        block_count = prod(self.checkpoint.tensors[name].shape) // scheme.block_size
        return block_count * scheme.words_per_block * scheme.storage_dtype.itemsize

    @property
    def total_bytes(self) -> int:
        return sum(map(self.count_bytes, self.checkpoint.tensors))

    def read_matrix(self, name: str, has_rope: bool = False) -> HostMatrix:
        tensor = self.checkpoint.tensors[name]
        scheme = self.get_scheme(name)
        array = tensor.read()
        if scheme != tensor.scheme:
            array = array.astype(F32) if scheme == "f32" else quantize_blocks(array, scheme)
        if has_rope and not self.checkpoint.is_rope_interleaved:
            halves = array.reshape(-1, 2, len(self.checkpoint.rope_frequencies), *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        self.report_progress(self.count_bytes(name))
        return HostMatrix(array, scheme)

    def upload_matrix(self, matrix: HostMatrix) -> Any:
        if matrix.scheme in FLOAT_SCHEMES:
            return to_device(matrix.array, self.device)
        return QuantizedArray.from_blocks(matrix.array, matrix.scheme, self.device)

    def load_weight(self, name: str) -> Any:
        if f"{name}.weight" not in self.checkpoint.tensors:
            return None
        return self.upload_matrix(self.read_matrix(f"{name}.weight"))

    def load_qkv(self, prefix: str, suffix: str) -> tuple[Any, ...]:
        """Upload the query, key and value projections. Adjacent ones with the same scheme are concatenated."""
        parts = [self.read_matrix(f"{prefix}.attn_{name}.{suffix}", has_rope=name != "v") for name in "qkv"]
        groups = groupby(parts, lambda part: part.scheme)
        return tuple(
            self.upload_matrix(HostMatrix(np.concatenate([part.array for part in group]), name))
            for name, group in groups
        )

    def upload_interleaved(self, parts: Sequence[HostMatrix]) -> Any:
        if len({part.scheme for part in parts}) > 1:
            parts = [HostMatrix(_dequantize_matrix(part), "f32") for part in parts]
        array = np.stack([part.array for part in parts], 1)
        return self.upload_matrix(HostMatrix(array.reshape(-1, array.shape[-1]), parts[0].scheme))

    def load_layer(self, prefix: str) -> llama.LlamaLayer:
        return llama.LlamaLayer(
            attention_norm=self.load_weight(f"{prefix}.attn_norm"),
            qkv=self.load_qkv(prefix, "weight"),
            qkv_bias=self.load_qkv(prefix, "bias")[0] if f"{prefix}.attn_q.bias" in self.checkpoint.tensors else None,
            output=self.load_weight(f"{prefix}.attn_output"),
            feed_forward_norm=self.load_weight(f"{prefix}.ffn_norm"),
            gate_up=self.upload_interleaved(
                [self.read_matrix(f"{prefix}.ffn_{name}.weight") for name in ("gate", "up")]
            ),
            down=self.load_weight(f"{prefix}.ffn_down"),
        )

    def load_weights(self, progress: bool) -> llama.LlamaWeights:
        bar_options = {"desc": "Loading", "unit": "B", "unit_scale": True, "leave": False}
        with import_dependency("tqdm").tqdm(total=self.total_bytes, disable=not progress, **bar_options) as bar:
            self.report_progress = bar.update
            return llama.LlamaWeights(
                embedding=self.load_weight("token_embd"),
                head=self.load_weight("output"),
                layers=tuple(self.load_layer(f"blk.{index}") for index in range(self.checkpoint.layer_count)),
                norm=self.load_weight("output_norm"),
                rope_frequencies=to_device(self.checkpoint.rope_frequencies, self.device),
                epsilon=self.checkpoint.epsilon,
                rope_magnitude=self.checkpoint.rope_magnitude,
            )


def _dequantize_matrix(matrix: HostMatrix) -> Array:
    if matrix.scheme in FLOAT_SCHEMES:
        return matrix.array.astype(F32)
    gguf = import_dependency("gguf")
    return np.asarray(gguf.dequantize(matrix.array, gguf.GGMLQuantizationType[matrix.scheme.upper()]))
