"""Quantised products and decoding, on random weights: `python tools/bench/decode.py [ROW ...]`. It needs CUDA."""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
os.environ["CUDA_CACHE_DISABLE"] = "1"

import decode_peers
import gguf
import ml_dtypes
import numpy as np
import torch
from measure import time_replays
from turns import measure_microseconds

import gaia
from gaia.dialects.opnode.quantization import SCHEMES
from gaia.models import llama
from gaia.models.decoder import Decoder
from gaia.runtime.discovery import get_device

BF16 = np.dtype(ml_dtypes.bfloat16)
DISTINCT_ROW_COUNT = 64
"""Distinct rows per matrix. The others are sampled from these, which keeps the reference computation small."""
NORM_GAIN = 0.25
"""The gain of each norm. With 1, so few distinct rows make a model chaotic: bf16 rounding changes logits by 10%."""


class ModelShape(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    tied: bool


SHAPES = {
    "135m": ModelShape(30, 576, 9, 3, 1536, 49152, True),
    "1b": ModelShape(16, 2048, 32, 8, 8192, 128256, True),
    "8b": ModelShape(32, 4096, 32, 8, 14336, 128256, False),
}
PRODUCTS = {"gemv_q4": ("q4_0", 1, 50), "gemm_q4": ("q4_0", 16, 62), "gemv_q4_k": ("q4_k", 1, 57)}
MODELS = {"135m_q8_0": 350, "1b_bf16": 940, "1b_q4_0": 450, "8b_q4_0": 1750, "8b_q4_k": 2010}


class MatrixFactory:
    """Creates random matrices on the device, and keeps their dequantized values for the reference computation."""

    def __init__(self, scheme: str) -> None:
        torch.manual_seed(0)
        self.scheme, self.generator = scheme, np.random.default_rng(0)
        self.pools: dict[int, tuple[Any, Any]] = {}
        self.rows: dict[int, tuple[Any, Any]] = {}

    def make_row_pool(self, columns: int) -> tuple[Any, Any]:
        weights = self.generator.standard_normal((DISTINCT_ROW_COUNT, columns), np.float32) * columns**-0.5
        if self.scheme == "bf16":
            return (stored := torch.from_numpy(weights).cuda().bfloat16()), stored.double()
        kind, scheme = gguf.GGMLQuantizationType[self.scheme.upper()], SCHEMES[self.scheme]
        if self.scheme == "q4_k":
            blocks = self.generator.integers(
                0, 256, (DISTINCT_ROW_COUNT, columns // scheme.block_size, scheme.words_per_block), np.uint8
            )
            blocks[..., :4] = (np.array([1, 7.5]) * columns**-0.5 / 256).astype(np.float16).view(np.uint8)
            blocks = blocks.reshape(DISTINCT_ROW_COUNT, -1)
        else:
            blocks = gguf.quantize(weights, kind)
        return torch.from_numpy(blocks).cuda(), torch.from_numpy(gguf.dequantize(blocks, kind)).cuda().double()

    def __call__(self, rows: int, columns: int) -> Any:
        if columns not in self.pools:
            self.pools[columns] = self.make_row_pool(columns)
        (stored, values), chosen = self.pools[columns], torch.randint(DISTINCT_ROW_COUNT, (rows,), device="cuda")
        if self.scheme == "bf16":
            matrix: Any = to_device_array(stored[chosen])
        else:
            matrix = gaia.QuantizedArray.from_blocks(to_device_array(stored[chosen]), self.scheme)
        self.rows[id(matrix)] = values, chosen
        return matrix

    def multiply(self, x: Any, matrix: Any) -> Any:
        values, chosen = self.rows[id(matrix)]
        return (x.double() @ values.T)[..., chosen]


def to_device_array(tensor: Any) -> gaia.DeviceArray:
    import cupy

    dtype = np.dtype(BF16 if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch."))
    memory = cupy.from_dlpack(tensor.view(torch.uint8)).copy().view(dtype)
    return gaia.DeviceArray(get_device("cuda"), memory, tuple(tensor.shape), dtype)


def make_random_weights(shape: ModelShape, matrix: Callable[[int, int], Any]) -> llama.LlamaWeights:
    size = shape.width // shape.heads

    def gain() -> Any:
        return gaia.to_device(np.full(shape.width, NORM_GAIN, np.float32), "cuda")

    def layer() -> llama.LlamaLayer:
        qkv, output = matrix((shape.heads + 2 * shape.key_heads) * size, shape.width), matrix(shape.width, shape.width)
        gate_up, down = matrix(2 * shape.hidden, shape.width), matrix(shape.width, shape.hidden)
        return llama.LlamaLayer(gain(), (qkv,), None, output, gain(), gate_up, down)

    embedding, head = (
        matrix(shape.vocabulary, shape.width),
        None if shape.tied else matrix(shape.vocabulary, shape.width),
    )
    frequencies = gaia.to_device((5e5 ** -(np.arange(0, size, 2) / size)).astype(np.float32), "cuda")
    return llama.LlamaWeights(embedding, tuple(layer() for _ in range(shape.layers)), gain(), head, frequencies, 1e-5)


def compute_reference_logits(
    weights: llama.LlamaWeights, matrices: MatrixFactory, key_heads: int, tokens: list[int]
) -> Any:
    """Returns the logits after the last token, computed by PyTorch in float64."""
    values, chosen = matrices.rows[id(weights.embedding)]
    x, frequencies = values[chosen[tokens]], torch.from_numpy(np.asarray(weights.rope_frequencies)).cuda().double()
    turns = torch.exp(1j * torch.arange(len(x), device="cuda")[:, None] * frequencies)

    def normed(x: Any) -> Any:
        return NORM_GAIN * torch.nn.functional.rms_norm(x, x.shape[-1:], eps=weights.epsilon)

    def rotated(x: Any) -> Any:
        return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turns).flatten(-2)

    for layer in weights.layers:
        heads = matrices.multiply(normed(x), layer.qkv[0]).view(len(x), -1, 2 * len(frequencies)).transpose(0, 1)
        q, k, v = heads.split([len(heads) - 2 * key_heads, key_heads, key_heads])
        h = torch.nn.functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + matrices.multiply(h.transpose(0, 1).flatten(1), layer.output)
        h = matrices.multiply(normed(x), layer.gate_up)
        x = x + matrices.multiply(torch.nn.functional.silu(h[:, 0::2]) * h[:, 1::2], layer.down)
    return matrices.multiply(normed(x[-1]), weights.head or weights.embedding)


def compute_relative_error(found: Any, exact: Any) -> float:
    return float((torch.as_tensor(found).cuda().double() - exact).norm() / exact.norm())


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_decode_step(decoder: Decoder, position: int) -> float:
    """Returns the host-to-host latency per token in microseconds, around `position`."""
    tokens = decoder.generate_tokens([0] * (position - 33))
    next(tokens)
    return 1e6 * statistics.median(time_call(lambda: next(tokens)) for _ in range(64))


def run_product(name: str, rows: int, columns: int) -> float:
    (scheme, count, target), function = PRODUCTS[name], gaia.jit(lambda w, x: x @ w.T)
    w, x = (matrices := MatrixFactory(scheme))(rows, columns), torch.randn(count, columns, device="cuda").bfloat16()
    call = function.bind(w, to_device_array(x))
    found = compute_relative_error(np.asarray(call()).astype(np.float32), matrices.multiply(x, w))
    taken = measure_microseconds(call, lambda _: torch.cuda.synchronize())
    print(f"{name:11}{rows} x {columns}: {taken:.1f} us (target {target}), error {found:.1e}", flush=True)
    return found


def run_model(name: str, context: int) -> float:
    import cupy

    size, _, scheme = name.partition("_")
    shape, pool = SHAPES[size], cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    weights = make_random_weights(shape, matrices := MatrixFactory(scheme))
    decoder = Decoder(weights, shape.key_heads, context, BF16, get_device("cuda"))
    stored, free = pool.used_bytes() - before, torch.cuda.mem_get_info()[0]
    compiling = time_call(lambda: decoder.decode_program), time_call(lambda: decoder.prefill_program)
    working = free - torch.cuda.mem_get_info()[0]
    prompts = np.random.default_rng(0).integers(0, shape.vocabulary, (4, 512)).tolist()
    reading = min(time_call(lambda each=each: (decoder.prefill_prompt(each), decoder.last_token)) for each in prompts)  # type: ignore[misc]
    tokens = [*prompts[-1], decoder.last_token]
    decoder.decode_program()
    found = compute_relative_error(decoder.logits, compute_reference_logits(weights, matrices, shape.key_heads, tokens))
    times = [f"{time_decode_step(decoder, at):.0f} us at {at}" for at in (1024, 8000) if at + 32 <= context]
    print(f"{name:11}{', '.join(times)} (target {MODELS[name]}), error {found:.1e}")
    print(f"{'':11}512 prompt tokens {reading * 1e3:.1f} ms; compiling {compiling[0]:.1f} + {compiling[1]:.1f} s")
    print(f"{'':11}{stored / 1e6:.0f} MB of weights and cache, {working / 1e6:.0f} MB of working space", flush=True)
    return found


def run_peer(name: str, rows: int, columns: int) -> None:
    if name in PRODUCTS:
        peer, program = "PyTorch's int4", decode_peers.make_int4_product(rows, columns, PRODUCTS[name][1])
    else:
        peer, program = "torch.compile in bf16", decode_peers.compile_decode_step(SHAPES[name.partition("_")[0]], 1024)
    print(f"{name:11}{peer}: {time_replays(*program, 0.01):.1f} us", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench/decode.py", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW", help=", ".join([*PRODUCTS, *MODELS]))
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--shape", type=int, nargs=2, default=(28672, 8192), help="of the products' matrix")
    parser.add_argument("--peers", action="store_true", help="time PyTorch too, which takes minutes to compile")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*PRODUCTS, *MODELS}:
        parser.error(f"unknown {', '.join(unknown)}")
    names = arguments.names or [*PRODUCTS, *MODELS]
    for name in names if arguments.peers else ():
        run_peer(name, *arguments.shape)
    with tempfile.TemporaryDirectory() as os.environ["GAIA_CACHE_DIR"]:
        errors = [
            run_product(name, *arguments.shape) if name in PRODUCTS else run_model(name, arguments.context)
            for name in names
        ]
    return 0 if all(each < 5e-2 for each in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
