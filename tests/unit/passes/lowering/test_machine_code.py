"""What NVRTC makes of the tensor-core schedules, read back with NVIDIA's disassembler. No GPU is needed."""

import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gaia
from gaia import ops

PROGRAMS = {
    "product": (lambda a, b: a @ b, [(4096, 4096), (4096, 4096)]),
    "relayed product": (lambda a, b: ops.gelu(a @ b, "none"), [(4096, 768), (768, 3072)]),
    "convolution": (lambda x, weight: ops.conv2d(x, weight, padding=1), [(32, 128, 56, 56), (128, 128, 3, 3)]),
    "attention": (lambda q, k, v: ops.attention(q, k, v, causal=True), [(4, 32, 4096, 128)] * 3),
}
MATRIX_INSTRUCTIONS = {"sm_90a": "HGMMA", "sm_80": "HMMA"}
SPILLS = {"LDL", "STL"}


@pytest.mark.parametrize("target", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_tensor_cores_are_used_and_no_register_spills(name, target, tmp_path):
    nvrtc = pytest.importorskip("gaia.runtime.cuda.nvrtc")
    if (disassembler := next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm"), None)) is None:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    function, shapes = PROGRAMS[name]
    source = gaia.jit(function).lower(*(np.empty(shape, bfloat16) for shape in shapes), target=target).source
    (cubin := tmp_path / "kernels.cubin").write_bytes(nvrtc.compile_source(source, target))
    listing = subprocess.check_output([disassembler, "--print-code", cubin], text=True)
    instructions = set(re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z]\w*)", listing))
    assert MATRIX_INSTRUCTIONS[target] in instructions
    assert not SPILLS & instructions
