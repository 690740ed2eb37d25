"""Traces NumPy programs into the `tensorop` dialect."""

from gaia.frontend import numpy

__all__ = ["numpy"]
