"""ONNX's ops as NumPy and `gaia.ops` calls. An op that is missing here runs by the standard's function body."""

from gaia.onnx.ops import control, elementwise, indexing, layers, quantization, recurrent, reductions, resizing, shapes  # noqa: F401
from gaia.onnx.ops.table import translates as TRANSLATIONS

__all__ = ["TRANSLATIONS"]
