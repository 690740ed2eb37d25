"""The flat form of kernels, and its JSON."""

import json

import numpy as np
import pytest
from paths import EXAMPLES
from single_ops import build_module, make_random_operand

import gaia
from gaia.dialects.elements import BF16
from gaia.dialects.kernel.flat import flatten_kernel, flatten_module
from gaia.dialects.kernel.flat_json import from_json, to_json
from gaia.dialects.parsing import parse_module

SOFTMAX = EXAMPLES / "softmax.mlir"

KERNEL = """
kernel.func @{} grid = [1] group = [32] outputs = 1 (%in: memref<8xui32>, %out: memref<4xf32>) {{
  %zero = kernel.literal 0 : i32
  %start = kernel.literal {} : f32
  %again = kernel.literal 0 : i32
  %left = kernel.load %in, %zero : vector<4xui32>
  %right = kernel.load %in, %again displacement = 4 : vector<2xui32>
  %a, %b, %c, %d = kernel.mma f16 %left, %right, %start, %start, %start, %start
  kernel.store %d, %out, %zero
}}"""


def flat_kernel(name="first", start="0.0"):
    return flatten_kernel(parse_module(KERNEL.format(name, start)).body.block.first_op)


def test_result_ids():
    body = flat_kernel().body
    ops = {op.kind.name: op for op in body.ops}
    assert (ops["kernel.mma"].result_id_count(), list(ops["kernel.mma"].result_ids())) == (4, [7, 8, 9, 10])
    assert (ops["kernel.store"].result, list(ops["kernel.store"].result_ids())) == (None, [])
    assert ops["kernel.store"].operands == (10, 1, 2)
    assert [op.operands for op in body.ops if op.kind.literal] == [(0,), (1,), (0,)]


def test_bodies_are_equal_by_their_bits_and_not_their_names():
    assert len({flat_kernel().body, flat_kernel("second").body}) == 1
    assert flat_kernel().body != flat_kernel(start="-0.0").body


@pytest.mark.parametrize("tier", ["kernel", "gpu"])
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "opencl-cpu"])
def test_json_loses_nothing(target, tier):
    lines = "%p = tensorop.matmul %a, %a\ntensorop.gather %p, %b axis = 0"
    lowered = gaia.lower(build_module(lines, make_random_operand((256, 256), BF16), np.arange(3)), target)
    module = lowered.module(tier)
    flat = flatten_module(module)
    assert flat.kernels
    assert from_json(to_json(flat)) == flat
    assert parse_module(to_json(flat)).is_structurally_equivalent(module)


def test_json_keeps_locations_and_runs(compiled_device, tmp_path):
    module, path = (
        gaia.lower(SOFTMAX, "opencl-gpu" if "opencl" in compiled_device else "sm_80").module(),
        tmp_path / "a.json",
    )
    path.write_text(to_json(flatten_module(module)))
    assert {op.location for op in module.walk() if "softmax" in str(op.location)} <= {
        op.location for op in parse_module(path.read_text()).walk()
    }
    x = make_random_operand((64, 1000))
    np.testing.assert_allclose(
        gaia.compile(path, compiled_device)(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5
    )


def ops(document):
    return document["kernels"][0]["body"]["ops"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=2), '"version": 1}, not .*"version": 2'),
        (lambda document: document.pop("host"), "module must be an object with the fields host, kernels"),
        (lambda document: ops(document)[4].update(operands=[-1]), r"ops\[4\].operands\[0\] must be an unsigned 32-bit"),
        (lambda document: ops(document)[4].update(operands=[0, 99]), "op 5, kernel.load, refers to a value"),
        (lambda document: ops(document)[1].update(operands=[7]), "op 2, kernel.literal, refers to a value"),
        (lambda document: ops(document)[2].update(result=0), "needs 1 result ids of its own"),
        (lambda document: ops(document).pop(), "a region of kernel.func does not end"),
        (lambda document: ops(document)[4].update(operands=[0, 3]), "an offset is i32 or i64, not f32"),
        (lambda document: ops(document)[4]["kind"].update(name="kernel.fetch"), "kernel.fetch"),
        (lambda document: ops(document)[4]["kind"].update(name="\ud800"), "name must be text, with no lone surrogate"),
    ],
)
def test_bad_json_is_named(damage, message):
    document = json.loads(to_json(flatten_module(parse_module(KERNEL.format("first", "0.0")))))
    damage(document)
    with pytest.raises(gaia.GaiaError, match=message):
        parse_module(json.dumps(document), "bad.json")


@pytest.mark.parametrize("text", ['{"format": ', "[" * 100_000], ids=["truncated", "deep"])
def test_text_that_is_not_json(text):
    with pytest.raises(gaia.GaiaError, match=r"bad\.json: this is not valid JSON"):
        parse_module(text, "bad.json")
