"""Benchmarks models and quantised matmuls on a CPU against the usual runtimes.

minilm is all-MiniLM-L6-v2 beside onnxruntime. gemv_q4 and gemm_q4 are beside PyTorch's int4 product and NumPy's.
The rest decode beside llama.cpp, whose llama-bench must be on PATH: 135m is SmolLM2, and the others are a few layers of
random weights in the shapes of Llama 3.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import gguf
import numpy as np
import torch
from decode import BF16, DISTINCT_ROW_COUNT, SHAPES, ModelShape
from turns import measure_microseconds, time_interleaved

import gaia
from gaia import models
from gaia.models import huggingface
from gaia.models.loading import HostMatrix, WeightUploader
from gaia.ops.quantized import quantize_blocks

BATCHES = ("1x16", "1x64", "1x256", "8x32", "8x128", "32x64")
PRODUCTS = {"gemv_q4": 1, "gemm_q4": 16}
DECODERS = ("135m_q8_0", "135m_q4_0", "1b_bf16", "1b_q4_0", "8b_q4_0")
STEP_COUNT, PROMPT_LENGTH, RANDOM_LAYER_COUNT = 32, 256, 4


def benchmark_minilm(device: str, batches: Sequence[str]) -> bool:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    model, session, errors = gaia.compile(path, device), onnxruntime.InferenceSession(path, options), []
    print(f"{'batch':8}{'gaia ms':>9}{'onnxruntime ms':>16}{'ratio':>7}{'error':>9}")
    for batch in batches:
        tokens = np.random.default_rng(0).integers(1000, 30000, tuple(map(int, batch.split("x"))))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        calls = partial(model, **inputs), partial(session.run, None, inputs)
        found, (expected,) = (call() for call in calls)
        errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        own, theirs = time_interleaved([partial(measure_microseconds, call, lambda _: None, 0.03) for call in calls])
        print(f"{batch:8}{own / 1e3:9.2f}{theirs / 1e3:16.2f}{theirs / own:7.2f}{errors[-1]:9.1e}", flush=True)
    return all(each < 1e-5 for each in errors)


def make_random_matrix(rows: int, columns: int, scheme: str) -> HostMatrix:
    weights = np.random.default_rng(0).standard_normal((DISTINCT_ROW_COUNT, columns), np.float32) * columns**-0.5
    pool = weights.astype(BF16) if scheme == "bf16" else quantize_blocks(weights, scheme)
    return HostMatrix(pool[np.random.default_rng(rows).integers(DISTINCT_ROW_COUNT, size=rows)], scheme)


def benchmark_product(device: str, name: str, rows: int, columns: int) -> bool:
    blocks, x = make_random_matrix(rows, columns, "q4_0").array, torch.randn(PRODUCTS[name], columns)
    weights, decoded = (
        gaia.QuantizedArray.from_blocks(blocks, "q4_0", device),
        gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0),
    )
    own = partial(gaia.jit(lambda w, x: x @ w.T, device=device), weights, x.numpy())
    exact = x.double().numpy() @ decoded[:256].T
    error = np.linalg.norm(np.asarray(own())[:, :256] - exact) / np.linalg.norm(exact)
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, columns), dtype=torch.int32), 1)
    factors = torch.rand(columns // 32, rows, 2)
    int4 = (
        partial(torch._weight_int4pack_mm_for_cpu, x.to(each), codes, 32, factors.to(each))
        for each in (torch.float32, torch.bfloat16)
    )
    calls = own, *int4, partial(np.matmul, x.numpy(), decoded.T)
    taken, *peers = time_interleaved([partial(measure_microseconds, call, lambda _: None) for call in calls])
    theirs = "int4 on f32 {:.0f}, int4 on bf16 {:.0f}, NumPy {:.0f}".format(*peers)
    print(f"{name} {rows} x {columns}: {taken:.0f} us; {theirs}; ratio {min(peers) / taken:.2f}, error {error:.1e}")
    return bool(error < 1e-5)


def load_smollm_tensors(scheme: str) -> dict[str, HostMatrix]:
    model = huggingface.read_directory(huggingface.download_model("HuggingFaceTB/SmolLM2-135M-Instruct", False))
    loader = WeightUploader(model, "", scheme)
    return {name: loader.read_matrix(name, name.endswith(("attn_q.weight", "attn_k.weight"))) for name in model.tensors}


def make_random_tensors(shape: ModelShape, scheme: str) -> dict[str, HostMatrix]:
    width, hidden, keys = shape.width, shape.hidden, shape.width // shape.heads * shape.key_heads
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    sizes = {f"blk.{number}.{name}": size for number in range(shape.layers) for name, size in layer.items()}
    sizes |= dict.fromkeys(["token_embd", *([] if shape.tied else ["output"])], (shape.vocabulary, width))
    norms = ["output_norm", *(f"blk.{n}.{name}_norm" for n in range(shape.layers) for name in ("attn", "ffn"))]
    tensors = {f"{name}.weight": make_random_matrix(*size, scheme) for name, size in sizes.items()}
    return tensors | {f"{name}.weight": HostMatrix(np.ones(width, np.float32), "f32") for name in norms}


def write_gguf(path: Path, name: str) -> None:
    """Writes the model `name` to `path`, without a tokeniser."""
    size, _, scheme = name.partition("_")
    shape = SHAPES[size] if size == "135m" else SHAPES[size]._replace(layers=RANDOM_LAYER_COUNT)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    for key, rows in (load_smollm_tensors(scheme) if size == "135m" else make_random_tensors(shape, scheme)).items():
        writer.add_tensor(key, rows.array.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[rows.scheme.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(path: Path, prompt: int, steps: int, position: int) -> float:
    """Returns microseconds per token: the minimum with and without flash attention."""
    settings = {"-m": path, "-p": prompt, "-n": steps, "-d": position, "-t": os.cpu_count(), "-fa": "0,1", "-r": 3}
    command = ["llama-bench", "-o", "json", *(str(word) for pair in settings.items() for word in pair)]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return min(statistics.median(run["samples_ns"]) for run in runs) / 1e3 / (prompt + steps)


def time_gaia_decoder(decoder: Any, prompt: int, steps: int, position: int) -> float:
    """Returns microseconds per token as llama-bench does: of a prefill, or of decode steps at a given position."""
    samples = []
    for seed in range(3):
        tokens = np.random.default_rng(seed if prompt else 0).integers(
            0, decoder.vocabulary_size, max(prompt + position, 1)
        )
        start = time.perf_counter()
        next(following := decoder.generate_tokens(tokens.tolist()))
        start = start if prompt else time.perf_counter()
        for _ in range(steps):
            next(following)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6 / (prompt + steps)


def benchmark_decode(device: str, name: str, positions: Sequence[int]) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        write_gguf(path := Path(directory, "model.gguf"), name)
        (decoder := models.load(path, device).decoder).compile_programs()
        cases = {f"steps from {at}": (0, STEP_COUNT, at) for at in positions} | {
            f"prompt of {PROMPT_LENGTH}": (PROMPT_LENGTH, 0, 0)
        }
        print(f"{f'{name}, us a token':24}{'gaia':>8}{'llama.cpp':>11}{'ratio':>7}")
        for label, case in cases.items():
            own, theirs = time_interleaved(
                [partial(time_gaia_decoder, decoder, *case), partial(time_llama_cpp, path, *case)], rounds=2
            )
            print(f"{label:24}{own:8.0f}{theirs:11.0f}{theirs / own:7.2f}", flush=True)
    return bool(np.isfinite(decoder.logits).all())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=("minilm", *PRODUCTS, *DECODERS))
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--batches", nargs="+", default=BATCHES, metavar="BATCHxLENGTH", help="of minilm")
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096), help="of the products' matrix")
    parser.add_argument("--positions", type=int, nargs="*", default=(0, 1024), help="at which decoding starts")
    options = parser.parse_args()

    def is_correct(name: str) -> bool:
        if name in PRODUCTS:
            return benchmark_product(options.device, name, *options.shape)
        if name in DECODERS:
            return benchmark_decode(options.device, name, options.positions)
        return benchmark_minilm(options.device, options.batches)

    return 0 if all(list(map(is_correct, options.names))) else 1


if __name__ == "__main__":
    sys.exit(main())
