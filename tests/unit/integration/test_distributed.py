"""The examples that run in several processes. Each compares its results with NumPy's or eager mode's."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from paths import EXAMPLES

DIRECTORY = EXAMPLES / "distributed"


def needs(library):
    return pytest.mark.skipif(find_spec(library) is None, reason=f"needs {library}")


def output_of(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    return subprocess.check_output([sys.executable, *arguments], text=True, env=environment, timeout=300)


@needs("distributed")
def test_blocks_of_a_dask_array():
    """As in a notebook, there is no file from which the workers could import the functions."""
    output = output_of("-c", (DIRECTORY / "dask_blocks.py").read_text())
    assert output.splitlines() == ["standardize matches NumPy", "diffuse matches NumPy"]


@pytest.mark.full
@needs("torch")
def test_training_under_distributed_data_parallel():
    output = output_of(DIRECTORY / "torch_data_parallel.py")
    assert output.count("2 graphs compiled") == output.count("weights match eager") == 2
