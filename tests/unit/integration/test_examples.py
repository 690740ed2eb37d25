"""Each NumPy example has a jitted `program` and `make_inputs(large)`, and gives what it gives with no decorator."""

import runpy

import pytest
from against_numpy import check_against_numpy
from paths import EXAMPLES

from gaia.dialects.verification import verify_module

PROGRAMS = sorted(path for path in EXAMPLES.glob("*.py") if "def make_inputs" in path.read_text())


def test_example_count():
    assert len(PROGRAMS) >= 11


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_example_matches_numpy(path, device):
    example = runpy.run_path(str(path))
    check_against_numpy(device, example["program"].__wrapped__, *example["make_inputs"]())


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_example_runs_as_a_script(path, monkeypatch, capsys):
    monkeypatch.setenv("GAIA_DEVICE", "interpreter")
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_example_gives_valid_tiles_for_a_gpu(path):
    example = runpy.run_path(str(path))
    lowered = example["program"].lower(*example["make_inputs"](), target="sm_90a")
    verify_module(lowered.module("domain"))
    assert lowered.kernels
