"""Gaia among other compiler tools: stock `xdsl-opt`, `mlir-opt`, and a plugin from outside the package."""

import importlib
import shutil
import subprocess
import tomllib
from io import StringIO

import numpy as np
import pytest
from ml_dtypes import bfloat16
from paths import EXAMPLES
from scipy import special
from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.xdsl_opt_main import xDSLOptMain

import gaia
from gaia import interpreter, ops
from gaia.cli import opt
from gaia.dialects import DIALECTS
from gaia.dialects.parsing import parse_module, print_module
from gaia.passes import PASSES
from gaia.passes.pipeline import TIERS
from gaia.passes.scheduling import TargetKind, driver

EXTENSION = EXAMPLES / "extension"
MLIR_OPT = next(filter(None, map(shutil.which, ["mlir-opt", *(f"mlir-opt-{n}" for n in range(30, 18, -1))])), None)


def xdsl_opt(*arguments):
    tool, stream = xDSLOptMain(args=list(map(str, arguments))), StringIO()
    tool.prepare_output = lambda: stream
    stream.close = lambda: None
    tool.run()
    return stream.getvalue()


def test_stock_xdsl_opt_loads_each_dialect_and_pass():
    tool = xDSLOptMain(args=[])
    assert {name: tool.available_passes[name]().name for name in PASSES} == {name: name for name in PASSES}
    for name in DIALECTS:
        tool.ctx.load_registered_dialect(name)
    assert set(DIALECTS) <= {each.name for each in tool.ctx.loaded_dialects}


def test_stock_xdsl_opt_goes_from_tier_to_tier(tmp_path):
    path = EXAMPLES / "softmax.mlir"
    expected = gaia.lower(path, "sm_90a").source
    for tier in TIERS:
        text = xdsl_opt(path, "-p", f"gaia-pipeline{{target=sm_90a until={tier}}}")
        (path := tmp_path / f"{tier}.mlir").write_text(text)
    assert gaia.lower(path).source == expected


def mixed(a, rows):
    """Tensor maps, a constant, an index check, a host loop and complex numbers."""
    picked = (a @ a)[rows].astype(np.float32) * np.float32([1, np.inf] * 128)
    return np.fft.fft(ops.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, picked)[0, :8])


@pytest.fixture(scope="module")
def tiers():
    lowered = gaia.jit(mixed).lower(np.empty((256, 256), bfloat16), np.empty(4, int), target="sm_90a")
    return [lowered.module(tier) for tier in TIERS]


@pytest.mark.parametrize("generic", [False, True], ids=["custom", "generic"])
def test_tiers_parse_back_with_locations(tiers, generic):
    for module in tiers:
        parsed = parse_module(print_module(module, generic=generic, locations=True))
        # The custom form lists the operands of an index in the order in which it names them.
        assert parsed.is_structurally_equivalent(module) or not generic
        pairs = (pair for pair in zip(parsed.walk(), module.walk(), strict=True) if pair[0].name != "scf.yield")
        assert all(new.name == old.name and old.location in (new.location, UNKNOWN_LOC) for new, old in pairs)


@pytest.mark.skipif(MLIR_OPT is None, reason="needs mlir-opt")
def test_mlir_opt_reads_each_tier_and_gives_it_back(tiers):
    command = [MLIR_OPT, "--allow-unregistered-dialect", "--mlir-print-op-generic"]
    for module in tiers:
        text = subprocess.check_output(command, input=print_module(module, generic=True, locations=True), text=True)
        assert parse_module(text).is_structurally_equivalent(module)


PLUGIN_SCHEDULES = {kind: [] for kind in TargetKind}
"""The example registers its schedule once, on import. It disables the disk cache, so other tests must not see it."""


@pytest.fixture
def robust(tmp_path, monkeypatch):
    """The example's module, with the entry points that installing it would record."""
    project = tomllib.loads((EXTENSION / "pyproject.toml").read_text())["project"]
    (record := tmp_path / "robust-0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\n")
    entries = (f"{name} = {value}" for name, value in project["entry-points"]["xdsl.universe"].items())
    (record / "entry_points.txt").write_text("\n".join(["[xdsl.universe]", *entries]))
    monkeypatch.setattr(driver, "_registered_rules", PLUGIN_SCHEDULES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXTENSION)
    return importlib.import_module("robust")


def test_outside_op_fuses_and_runs(robust, device):
    module, passes = robust.read(EXTENSION / "shrink.mlir"), {"tensorop": [robust.ExpandRobustPass()]}
    weights, step = np.random.default_rng(0).standard_normal((2, 1024), np.float32)
    moved = weights - step
    found = gaia.compile(module, device, passes=passes)(weights, step)
    np.testing.assert_array_equal(found, np.sign(moved) * np.maximum(np.abs(moved) - 0.5, 0))
    (kernel,) = gaia.lower(module, "opencl-gpu", passes=passes).report().kernels
    assert [number for _, number in kernel.lines] == [6, 7]


def test_outside_op_is_verified(robust, tmp_path):
    (path := tmp_path / "bad.mlir").write_text((EXTENSION / "shrink.mlir").read_text().replace("0.5", "-1.0"))
    with pytest.raises(gaia.GaiaError, match=r"bad.mlir:7: .*must not be negative"):
        robust.read(path)


def test_command_lines_find_plugin_pass(robust, capsys):
    arguments = [str(EXTENSION / "shrink.mlir"), "-p", "expand-robust,gaia-pipeline{target=sm_90a}"]
    assert xdsl_opt(*arguments).count("gpu.launch_func") == 1
    assert opt.main([*arguments, "-t", "cuda"]) == 0
    assert capsys.readouterr().out.count("__global__") == 1


@pytest.mark.parametrize("pass_name", ["canonicalize", "gaia-canonicalize"])
def test_plugin_pattern_is_applied(robust, pass_name):
    text = xdsl_opt(EXTENSION / "loss.mlir", "-p", pass_name)
    assert "robust.huber %residual" in text
    assert "abs" not in text


def test_plugin_rules_match_scipy(robust, device):
    module = robust.read(EXTENSION / "loss.mlir")
    predicted, observed = np.random.default_rng(0).standard_normal((2, 20, 50), np.float32)
    expected = special.huber(1.5, predicted - observed)
    (interpreted,) = interpreter.run(module, predicted, observed)
    np.testing.assert_allclose(interpreted, expected, rtol=1e-6)
    target = "opencl-gpu" if device.startswith(("opencl", "interpreter")) else None
    np.testing.assert_allclose(gaia.compile(module, device, target=target)(predicted, observed), expected, rtol=1e-6)


def test_plugin_schedule_has_priority(robust, capsys):
    assert opt.main([str(EXTENSION / "loss.mlir"), "-p", "gaia-pipeline{target=sm_90a}", "-t", "cuda"]) == 0
    source = capsys.readouterr().out
    assert source.count("__global__") == 1
    assert "__launch_bounds__(96" in source


def test_plugin_loads_its_dialect_after_a_command_has(robust):
    assert opt.main([str(EXTENSION / "loss.mlir")]) == 0
    assert "robust.huber" in print_module(robust.read(EXTENSION / "loss.mlir"))
