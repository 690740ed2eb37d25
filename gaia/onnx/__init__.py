"""Runs ONNX models. `backend` is the `onnx.backend.base.Backend`."""

from importlib.util import find_spec

from gaia.dialects.errors import GaiaError

if find_spec("onnx") is None:
    raise GaiaError("ONNX models need the onnx extra: pip install 'gaia-compiler[onnx]'")

from gaia.onnx.backend import Backend as backend
from gaia.onnx.model import Model

__all__ = ["Model", "backend"]
