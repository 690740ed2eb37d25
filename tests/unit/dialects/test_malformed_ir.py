"""Bad IR gives a diagnostic with its place, and never a traceback."""

import re

import numpy as np
import pytest
from ir_samples import iterate_ir_samples
from mutants import check_mutant, make_mutant

import gaia
from gaia.dialects.parsing import parse_module


@pytest.mark.parametrize("name", ["softmax-sm_90a", "fused_norm-opencl-cpu", "tile_matmul-opencl-gpu"])
def test_mutants_are_compiled_or_refused(name):
    sample = next(each for each in iterate_ir_samples() if each.name == name)
    assert {check_mutant(make_mutant(sample, seed), sample.target) for seed in range(120)} == {"compiled", "refused"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("builtin.module {\n" * 1000, "deep.mlir:65: brackets nest deeper than the limit of 64"),
        ("func.func @f(%x: " + "tuple<" * 1000, "deep.mlir:1: brackets nest deeper"),
        (f"func.func @f(%x: tensor<{'1x' * 33}f32>) {{ return }}", "deep.mlir:1: .*rank 33 is past the limit of 32"),
        (f"func.func @f(%x: tensor<{'65536x' * 4}f32>) {{ return }}", r"deep.mlir:1: .*past 2\^48 elements"),
        ("func.func @f(%x: tensor<?xf32>) { return }", "deep.mlir:1: .*every size must be static"),
        ('\n"' + "never closed " * 20, "deep.mlir:2: this string .* does not end on its line"),
        (
            "#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}, #a{n}]\n" for n in range(40)),
            "deep.mlir:17: #a16 stands for more",
        ),
        ("%y = arith.constant dense<1.0> : tensor<65536x65536xf32>", "deep.mlir:1: .*limited to 1048576 elements"),
        ("\n%i99999 = arith.constant 1 : i99999999999", "deep.mlir:2: this integer type is too wide"),
        ("", "deep.mlir:1: "),
    ],
    ids=["regions", "types", "rank", "size", "dynamic", "string", "aliases", "splat", "width", "empty"],
)
def test_limits(text, message):
    with pytest.raises(gaia.GaiaError, match=message):
        parse_module(text, "deep.mlir")


def test_pipeline_with_too_many_stages_is_rejected_quickly():
    x = np.empty((1024, 1024), np.float16)
    text = gaia.jit(np.matmul).lower(x, x, target="sm_90a").ir("domain")
    slots = re.search(r"memref<(\d+)x\d+x\d+xf16>", text)[1]
    with pytest.raises(gaia.GaiaError, match="the mbarriers of 2147483648 stages do not fit"):
        _ = gaia.lower(re.sub(rf"(?<=<){slots}(?=[x>])", str(1 << 31), text), "sm_90a").source
