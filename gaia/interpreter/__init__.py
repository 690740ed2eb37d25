"""A NumPy interpreter for every tier above `kernel`: the reference that devices are checked against."""

from gaia.interpreter.host import run
from gaia.interpreter.tensors import register_interpretation

__all__ = ["register_interpretation", "run"]
