"""Which device runs a program, and the limits that its target takes from it."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from against_numpy import assert_matches, make_random_array
from mock_cuda import install_driver
from scheduled import run_scheduled

import gaia
from gaia.dialects.target import get_target
from gaia.passes import FoldDoublesPass
from gaia.runtime import discovery

RTX_4090 = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 9,
    "MULTIPROCESSOR_COUNT": 128,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 99 << 10,
    "L2_CACHE_SIZE": 72 << 20,
}

FORKING_PROGRAM = """
import os, sys
import numpy as np
import gaia

function = gaia.jit(np.sum, sys.argv[1])
function(np.ones(3, np.float32))
if os.fork() == 0:
    for size in (3, 4):
        try:
            print(function(np.ones(size, np.float32)) == size, flush=True)
        except gaia.GaiaError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
print(function(np.ones(3, np.float32)) == 3)
"""


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, "sm_90a"),
        ({"MULTIPROCESSOR_COUNT": 114}, "sm_90a-cores114-cluster8"),
        (RTX_4090, "sm_89-cores128-cache73728"),
        ({"COMPUTE_CAPABILITY_MAJOR": 10, "MULTIPROCESSOR_COUNT": 148}, "sm_100-cores148-shared227-cache51200"),
    ],
)
def test_target_has_the_limits_of_its_gpu(monkeypatch, attributes, expected):
    install_driver(monkeypatch, **attributes)
    assert discovery.choose_device(None).target == expected
    assert get_target(expected).compute_unit_count == attributes.get("MULTIPROCESSOR_COUNT", 132)


@pytest.mark.parametrize("name", ["sm_100a", "sm_103f", "sm_120a-cores170"])
def test_target_accepts_feature_set_suffixes(name):
    target = get_target(name)
    assert target.architecture == name.partition("-")[0]
    assert target.mma_instructions == get_target("sm_80").mma_instructions


@pytest.mark.parametrize(
    "name", ["sm_90a-cores0", "sm_90a-warps4", "sm_80-cluster8", "sm_89a", "sm_90f", "opencl-gpu-cores4"]
)
def test_target_refuses_invalid_limits(name):
    with pytest.raises(gaia.GaiaError, match=name):
        get_target(name)


@pytest.mark.parametrize(("target", "has_cluster_of_16"), [("sm_90a", True), ("sm_90a-cores114-cluster8", False)])
def test_target_limits_bound_clusters_and_survive_in_ir(target, has_cluster_of_16):
    text = gaia.jit(gaia.ops.softmax).lower(np.empty((64, 1 << 18), np.float16), target=target).ir("kernel")
    resumed = gaia.lower(text)
    assert resumed.target == target
    assert any(launch.cluster == (16, 1, 1) for launch in resumed.kernels) == has_cluster_of_16


def test_target_with_few_cores_gives_numpys_result(tile_device):
    def normalize(x):
        return x / (x * x).sum(1, keepdims=True)

    x = make_random_array((8, 1 << 17))
    assert_matches(run_scheduled(normalize, [x], tile_device, "sm_90a-cores14-cluster8")[0], normalize(x))


@pytest.mark.parametrize(
    ("target", "is_split"), [("sm_80", True), ("sm_86", False), ("sm_89", False), ("sm_120", False)]
)
def test_f32_product_is_split_only_where_tensor_cores_are_fast_enough(target, is_split):
    x = np.empty((2048, 2048), np.float32)
    assert ("bf16" in gaia.jit(np.matmul).lower(x, x, target=target).ir("opnode")) == is_split


@pytest.mark.filterwarnings("ignore:Gaia found no device")
@pytest.mark.parametrize(
    ("attributes", "cause"), [({"COMPUTE_CAPABILITY_MAJOR": 7}, "the GPU is sm_70"), ({"version": 12040}, "CUDA 12.4")]
)
def test_default_device_skips_an_unsupported_gpu(monkeypatch, attributes, cause):
    install_driver(monkeypatch, **attributes)
    assert gaia.jit(np.negative)(np.ones(2, np.float32)).tolist() == [-1, -1]
    with pytest.raises(gaia.GaiaError, match=cause):
        gaia.to_device([1], "cuda")


@pytest.mark.filterwarnings("ignore:Gaia found no device")
def test_default_device_skips_one_without_f64_only_for_f64(monkeypatch):
    if isinstance(found := discovery.find_devices("opencl"), str):
        pytest.skip(found)
    limited = type(found[0])(found[0].device, "opencl:limited")
    limited.supports_f64 = False
    limited.identity += " without f64"
    search = discovery.find_devices
    monkeypatch.setattr(
        discovery, "find_devices", lambda kind: {"cuda": "absent", "opencl": [limited]}.get(kind) or search(kind)
    )
    monkeypatch.setattr(discovery, "_find_best_device", cache(discovery._find_best_device.__wrapped__))
    monkeypatch.delenv("GAIA_DEVICE", raising=False)
    for dtype, expected in (("f4", limited.name), ("f8", "interpreter"), ("c16", "interpreter")):
        x = np.ones(3, dtype)
        assert gaia.compile(gaia.jit(np.exp).lower(x).ir("tensorop")).select_device(x).name == expected
        assert gaia.to_device(x).device.name == expected
    assert gaia.jit(lambda n: n / 2)(np.arange(2)).tolist() == [0, 0.5]
    with pytest.raises(gaia.GaiaError, match="float64, which opencl:limited lacks"):
        gaia.jit(np.exp, limited.name)(np.ones(3))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ["opencl:pocl", "opencl:intel", "cuda"])
def test_forked_child_computes_or_is_told_to_spawn(name):
    try:
        discovery.get_device(name)
    except gaia.GaiaError as error:
        pytest.skip(str(error))
    command = [sys.executable, "-c", FORKING_PROGRAM, name]
    assert (
        subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split() == ["True"] * 3
    )


F32_PROGRAMS = {
    "linspace": lambda x, _: np.linspace(0, 1, 64, dtype=np.float32) * x,
    "tables": lambda x, _: np.hanning(64).astype(np.float32) * x @ np.eye(64, k=1).astype(np.float32),
    "median": lambda x, _: (np.median(x, 1), np.nanmedian(np.where(x > 1, np.nan, x), 0)),
    "quantile": lambda x, _: (np.quantile(x, 0.3, 1), np.percentile(x, 90)),
    "histogram": lambda x, _: np.histogram(x, 10, (-1, 1)),
    "pad": lambda x, value: np.pad(x, 1, constant_values=value),
    "python_float": lambda x, _: x / float(x.max()),
}


@pytest.mark.parametrize("name", F32_PROGRAMS)
def test_f32_program_emits_no_double(device, name):
    arguments = make_random_array((8, 64)), 0.3
    lowered = gaia.jit(F32_PROGRAMS[name]).lower(*arguments, target="opencl-gpu")
    assert "double" not in lowered.source
    actual = gaia.jit(F32_PROGRAMS[name], device, passes={"tensorop": [FoldDoublesPass("opencl-gpu")]})(*arguments)
    assert_matches(actual, F32_PROGRAMS[name](*arguments))
