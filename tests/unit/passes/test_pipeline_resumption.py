"""IR that is printed after any pass parses, verifies, and goes on to the very same generated code."""

import re

import pytest
from ir_samples import LIT_FILES, iterate_ir_samples
from xdsl.dialects.builtin import UNKNOWN_LOC

import gaia
from gaia.passes import PASSES
from gaia.passes.pipeline import TIERS

ALWAYS = ("fuse_attention-1-sm_90a", "split_reductions-2-sm_90a")
SAMPLED = pytest.mark.sampled(one_in=12)


def code(text, target):
    return re.sub(r"#line .*\n", "", gaia.lower(text, target).source)


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(each, id=each.name, marks=() if each.name in ALWAYS else SAMPLED)
        for each in iterate_ir_samples()
        if each.name != "cse-0-opencl-cpu"  # Lowering makes two of its ops equal, which a second gaia-cse then finds.
    ],
)
def test_resumed_pipeline_gives_same_code(sample):
    expected = code(sample.text, sample.target)
    assert [name for name, text in sample.collect_stages().items() if code(text, sample.target) != expected] == []


def test_ops_keep_source_lines():
    sample = next(each for each in iterate_ir_samples() if each.name == "softmax-sm_90a")
    for tier in TIERS:
        ops = gaia.lower(sample.text, sample.target).module(tier).walk()
        assert {op.name for op in ops if op.location == UNKNOWN_LOC} <= {"builtin.module", "gpu.module"}


def test_passes_have_lit_tests():
    assert {name.removeprefix("gaia-").replace("-", "_") for name in PASSES} <= {
        "pipeline",
        *(p.stem for p in LIT_FILES),
    }
