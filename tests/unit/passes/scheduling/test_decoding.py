"""Quantised arrays against the gguf package, and the schedules of a decoding step against NumPy."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from quantized_blocks import F16_FIELD_OFFSETS, make_random_blocks
from scheduled import run_tiles
from tiny_models import PROMPT, TinyModel

import gaia
from gaia import GaiaError, QuantizedArray, models, ops
from gaia.frontend.trees import flatten, map_leaves
from gaia.models import llama

BF16 = ml_dtypes.bfloat16


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def on_host(tree):
    return map_leaves(lambda each: np.asarray(each) if hasattr(each, "shape") else each, tree)


def quantized(scheme, rows, columns, device="interpreter"):
    blocks, weights = make_random_blocks(scheme, rows, columns)
    return QuantizedArray.from_blocks(blocks, scheme, device), weights.astype(np.float64)


def as_on_hopper(function, device, *arguments):
    """The result by the kernels that an H100 would run, and their number. Every array must be used."""
    arguments = on_host(arguments)
    lowered = gaia.jit(function).lower(*arguments, target="sm_90a")
    arrays = [each for each in flatten(arguments)[0] if isinstance(each, np.ndarray)]
    module = lowered.module("domain")
    return run_tiles(module, arrays, device), sum(op.name == "domain.call" for op in module.walk())


def assert_close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(found, np.float64), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("scheme", F16_FIELD_OFFSETS)
def test_quantization_scheme_matches_gguf(scheme):
    columns = 512 if scheme.endswith("k") else 160
    (w, exact), x = quantized(scheme, 40, columns), noise(columns)
    np.testing.assert_array_equal(w.astype(np.float32), exact)
    stored = gaia.jit(lambda blocks: ops.gather_dequant(blocks, np.arange(40), scheme), device="interpreter")
    np.testing.assert_array_equal(stored(make_random_blocks(scheme, 40, columns)[0]), exact)
    assert_close(as_on_hopper(lambda w, x: w @ x, "interpreter", w, x)[0], exact @ x)


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize(("scheme", "columns"), [("q4_0", 96), ("q6_k", 256)])
def test_quantised_arrays_in_any_function(device, scheme, columns):
    def function(w, x, many, rows):
        return w @ x, np.tanh(many @ w.T), w @ many[:3].T, w[rows] * 2, w[5:1:-2]

    (w, exact), arguments = (
        quantized(scheme, 37, columns, device),
        (noise(columns), noise(20, columns), np.array([-1, 3])),
    )
    for found, expected in zip(gaia.jit(function)(w, *arguments), function(exact, *arguments), strict=True):
        assert_close(found, expected)
    with pytest.raises(IndexError):
        w[np.array([37])]


def test_quantize_rounds_as_gguf_does():
    x, kind = noise(5, 64), gguf.GGMLQuantizationType.Q8_0
    w = gaia.quantize(x, "q8_0", "interpreter")
    np.testing.assert_array_equal(w.astype(np.float32), gguf.dequantize(gguf.quantize(x, kind), kind))
    with pytest.raises(GaiaError, match="whole blocks of 32"):
        gaia.quantize(x[:, :40], "q8_0")
    with pytest.raises(GaiaError, match="cannot multiply 64 columns"):
        w @ x[0, :32]


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    ("scheme", "rows", "columns", "count", "dtype"),
    [
        ("q8_0", 17, 32, 1, np.float16),
        ("q4_0", 33, 4192, 16, BF16),
        ("q4_k", 20, 256, 5, np.float32),
        ("q5_0", 4250, 64, 1, np.float32),
        ("bf16", 21, 1203, 2, np.float32),
        ("bf16", 4300, 1096, 1, BF16),
        ("bf16", 40, 1032, 48, BF16),
        ("q4_0", 6400, 2080, 1, BF16),
        ("q4_1", 50, 3104, 14, np.float32),
        ("q5_k", 30, 1280, 1, np.float16),
        ("q6_k", 30, 768, 1, BF16),
        ("q8_0", 30, 1184, 4, BF16),
    ],
)
def test_products_on_tensor_cores(device, scheme, rows, columns, count, dtype):
    if device.startswith("opencl") and columns > 32:
        pytest.skip("without tensor cores, each of their products takes barriers and compiles slowly")
    w, exact = (noise(rows, columns, dtype=BF16),) * 2 if scheme == "bf16" else quantized(scheme, rows, columns)
    x = noise(count, columns, dtype=dtype)
    found, _ = as_on_hopper(lambda w, x: llama.apply_linear(x, w), device, w, x)
    assert_close(found, x.astype(np.float64) @ exact.astype(np.float64).T)


def exact_attention(queries, keys, values, positions):
    results = []
    for query, position in zip(queries.astype(np.float64), positions, strict=True):
        k, v = (
            each[: position + 1].astype(np.float64).repeat(len(query) // each.shape[1], 1) for each in (keys, values)
        )
        weights = np.exp(np.einsum("hd,khd->hk", query, k) / query.shape[1] ** 0.5)
        results.append(np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v))
    return results


NEIGHBORS = {
    "a norm and a gate": (1, lambda w, x: ((y := w @ (x / np.sqrt((x * x).mean())))[0::2] * y[1::2],)),
    "a prologue with another output": (1, lambda w, x: (w @ ((y := x + 1) / y.max()), y)),
    "two epilogues": (1, lambda w, x: ((y := w @ x)[:7] + 1, y[20:] * x[:28])),
    "the product is kept too": (2, lambda w, x: (y := w @ x, y * 2)),
    "a reader of other strips": (2, lambda w, x: ((y := w @ x)[:24] * y[24:],)),
    "a reduction": (2, lambda w, x: ((w @ x).max(),)),
    "a chain": (2, lambda w, x: (w @ np.tile(np.tanh(w @ x)[:32], 2),)),
}


@pytest.mark.parametrize("name", NEIGHBORS)
def test_neighbors_join_a_product(name):
    (kernels, function), (w, exact), x = NEIGHBORS[name], quantized("q4_0", 48, 64), noise(64)
    found, count = as_on_hopper(function, "interpreter", w, x)
    assert count == kernels
    for result, expected in zip(found if isinstance(found, tuple) else [found], function(exact, x), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("positions", "size", "dtype"), [([0], 64, BF16), ([300], 24, np.float32), ([599, 7], 5, np.float16)]
)
def test_attention_reads_only_up_to_the_position(device, positions, size, dtype):
    q, (keys, values) = noise(len(positions), 4, size), noise(2, 600, 2, size, dtype=dtype)
    keys[max(positions) + 1 :] = values[max(positions) + 1 :] = np.nan
    expected = exact_attention(q, keys, values, positions)
    arguments = q, keys, values, np.int32(positions)
    assert_close(gaia.jit(ops.attend, device=device)(*arguments), expected)
    assert_close(as_on_hopper(ops.attend, device, *arguments)[0], expected)


@pytest.mark.parametrize(("positions", "heads", "size"), [([0], 2, 64), ([530], 6, 128), ([77, 599], 32, 64)])
def test_attention_on_tensor_cores(device, positions, heads, size):
    if device.startswith("opencl"):
        pytest.skip("without tensor cores, each of their products takes barriers and compiles slowly")
    q, (keys, values) = noise(len(positions), heads, size, dtype=BF16), noise(2, 600, 2, size, dtype=BF16)
    keys[max(positions) + 1 :] = values[max(positions) + 1 :] = np.nan
    found, _ = as_on_hopper(ops.attend, device, q, keys, values, np.int32(positions))
    assert_close(found, exact_attention(q, keys, values, positions), 2**-7)


def test_loader_runs_ahead_before_a_long_kernel():
    def function(w, x, points):
        return ((w @ np.tanh(w @ x)[:64])[:, None] - points).max(1)

    w = QuantizedArray(np.empty((256, 160), np.uint32), "q4_0", (4096, 64))
    module = gaia.jit(function).lower(w, noise(64), np.empty(1 << 18, np.float32), target="sm_90a").module("kernel")
    module.verify()
    assert any(op.name == "kernel.overlap" and op.parent_op().name == "scf.if" for op in module.walk())


def test_prompt_holds_one_unpacked_matrix_at_a_time():
    def matrix(rows):
        return QuantizedArray(np.empty((rows // 16, 160), np.uint32), "q4_0", (rows, 64))

    def layer():
        return llama.LlamaLayer(noise(64), (matrix(192),), None, matrix(64), noise(64), matrix(128), matrix(64))

    weights = llama.LlamaWeights(matrix(32), tuple(layer() for _ in range(4)), noise(64), None, noise(32), 1e-5)
    cache = tuple((np.empty((256, 1, 64), BF16), np.empty((256, 1, 64), BF16)) for _ in range(4))
    state = llama.DecoderState(cache, np.empty(1, np.int32), np.empty(1, np.int32), noise(32))
    lowered = gaia.jit(llama.prefill_tokens).lower(
        weights, state, np.empty(64, np.int32), np.empty(2, np.int32), target="sm_90a"
    )
    unpacked = [op for op in lowered.module("opnode").walk() if op.name == "opnode.unpack"]
    assert len(unpacked) == 13
    assert not any(op.next_op in unpacked for op in unpacked)


def test_step_is_five_kernels_a_layer_with_the_same_result(tmp_path):
    decoder = models.load(
        TinyModel("qwen2", "q4_0").write_gguf(tmp_path / "a.gguf"), "interpreter", context=256
    ).decoder
    weights, (before, after) = on_host(decoder.weights), (on_host(decoder.state) for _ in range(2))
    for state in (before, after):
        state.token[0], state.position[0] = PROMPT[0], 200
        for array in flatten(state.kv_cache)[0]:
            array[:] = noise(*array.shape)
    gaia.jit(llama.decode_token, device="interpreter")(weights, before)
    module = gaia.jit(llama.decode_token).lower(weights, after, target="sm_90a").module("domain")
    calls = [op.callee.root_reference.data for op in module.walk() if op.name == "domain.call"]
    assert sum(name.startswith(("gemv", "attend")) for name in calls) == 2 * 5 + 1 >= len(calls) - 4
    gaia.jit(llama.decode_token, device="interpreter", target="sm_90a", passes={"domain": []})(weights, after)
    for found, expected in zip(flatten(after)[0], flatten(before)[0], strict=True):
        assert_close(found, expected)
