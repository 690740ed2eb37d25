"""Every command loads the installed `xdsl.universe` plugins."""

import subprocess
import sys

import numpy as np
import pytest

from gaia.cli import main, opt
from gaia.dialects import PLUGIN_DIALECTS

PLUGIN_SOURCE = """
from xdsl.ir import Dialect, ParametrizedAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.universe import Universe

@irdl_attr_definition
class TagAttr(ParametrizedAttribute):
    name = "sample.tag"

UNIVERSE = Universe(all_dialects={"sample": lambda: Dialect("sample", [], [TagAttr])})
"""

PROGRAM = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> attributes {tag = #sample.tag} {
  %y = tensorop.unary neg %x
  func.return %y : tensor<4xf32>
}
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def write_distribution(source):
        (metadata_directory := tmp_path / "sample_plugin-0.dist-info").mkdir()
        (metadata_directory / "METADATA").write_text("Name: sample-plugin\n")
        (metadata_directory / "entry_points.txt").write_text("[xdsl.universe]\nsample = sample_plugin:UNIVERSE\n")
        (tmp_path / "sample_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write_distribution
    sys.modules.pop("sample_plugin", None)
    PLUGIN_DIALECTS.clear()


@pytest.fixture
def program_path(tmp_path):
    (path := tmp_path / "program.mlir").write_text(PROGRAM)
    return str(path)


@pytest.mark.parametrize("passes", ["", "gaia-dce", "cse"])
def test_opt_loads_plugin_dialect_with_any_passes(install_plugin, program_path, passes, capsys):
    assert opt.main([program_path, "-p", passes]) == 1
    install_plugin(PLUGIN_SOURCE)
    assert opt.main([program_path, "-p", passes]) == 0
    assert "#sample.tag" in capsys.readouterr().out


def test_run_loads_plugin_dialect(install_plugin, program_path, tmp_path):
    install_plugin(PLUGIN_SOURCE)
    np.save(input_path := str(tmp_path / "x.npy"), x := np.arange(4, dtype=np.float32))
    output_path = str(tmp_path / "y.npy")
    assert main.main(["run", program_path, input_path, "-d", "interpreter", "-o", output_path]) == 0
    np.testing.assert_array_equal(np.load(output_path), -x)


def test_explain_loads_plugin_dialect(install_plugin, program_path, capsys):
    install_plugin(PLUGIN_SOURCE)
    assert main.main(["explain", program_path, "--target", "opencl-gpu"]) == 0
    assert "1 kernel" in capsys.readouterr().out


@pytest.mark.filterwarnings("always")
def test_broken_plugin_warns_and_command_continues(install_plugin, tmp_path, capsys):
    install_plugin("raise ImportError('a dependency is missing')")
    (path := tmp_path / "plain.mlir").write_text(PROGRAM.replace("attributes {tag = #sample.tag}", ""))
    assert opt.main([str(path)]) == 0
    assert "warning: cannot load the plugin 'sample'" in capsys.readouterr().err


def test_startup_without_plugins_skips_entry_point_search():
    code = (
        "import sys; from gaia.cli.plugins import load_plugins; before = set(sys.modules); load_plugins();"
        "print(*set(sys.modules) - before, *{'xdsl.universe'} & before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
