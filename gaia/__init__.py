"""Gaia compiles tensor programs into fused CUDA and OpenCL kernels, and runs them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gaia.compiler import Executable, Lowered, lower
    from gaia.dialects.errors import FallbackWarning, GaiaError
    from gaia.frontend.jit import jit
    from gaia.ops.quantized import QuantizedArray, quantize
    from gaia.runtime.device import DeviceArray
    from gaia.runtime.discovery import devices
    from gaia.runtime.transfers import to_device
    from gaia.sources import compile

__all__ = [
    "DeviceArray",
    "Executable",
    "FallbackWarning",
    "GaiaError",
    "Lowered",
    "QuantizedArray",
    "compile",
    "devices",
    "jit",
    "lower",
    "quantize",
    "to_device",
]

# Names load on first use, so that `gaia-opt` imports no runtime.
_HOMES = {
    "DeviceArray": "runtime.device",
    "Executable": "compiler",
    "FallbackWarning": "dialects.errors",
    "GaiaError": "dialects.errors",
    "Lowered": "compiler",
    "QuantizedArray": "ops.quantized",
    "compile": "sources",
    "devices": "runtime.discovery",
    "jit": "frontend.jit",
    "lower": "compiler",
    "quantize": "ops.quantized",
    "to_device": "runtime.transfers",
}
_SUBPACKAGES = ("dialects", "interpreter", "models", "onnx", "ops", "passes", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return resolve_name(f"{__name__}.{name}:")
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
