"""Finds devices, and chooses one for a call."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pkgutil import resolve_name

from gaia.dialects.errors import GaiaError
from gaia.runtime.device import HOST, Device

_BACKENDS = {"cuda": "cuda.device", "opencl": "opencl.device", "interpreter": "interpreted"}
"""In priority order. Each module's `discover_devices()` returns its devices, best first, or raises `GaiaError`."""

_lock = threading.Lock()


@cache
def _discover_cached(kind: str) -> Sequence[Device] | str:
    try:
        discovered: Sequence[Device] = resolve_name(f"gaia.runtime.{_BACKENDS[kind]}:discover_devices")()
    except ImportError as error:
        return f"{error}: install it with pip install 'gaia-compiler[{kind}]'"
    except GaiaError as error:
        return str(error)
    for device in discovered if hasattr(os, "register_at_fork") else ():
        os.register_at_fork(after_in_child=device.mark_forked)
    return discovered


def find_devices(kind: str) -> Sequence[Device] | str:
    """Return the devices of the backend `kind`, or a message that says why there are none."""
    with _lock:
        return _discover_cached(kind)


def iter_backends() -> Iterator[tuple[str, Sequence[Device] | str]]:
    return ((kind, find_devices(kind)) for kind in _BACKENDS)


def _iter_devices() -> Iterator[Device]:
    return (device for _, discovered in iter_backends() if not isinstance(discovered, str) for device in discovered)


def devices() -> list[str]:
    """The names of the devices present, best first."""
    return [device.name for device in _iter_devices()]


def get_device(name: str) -> Device:
    """Return the best device that matches `name`. There is no fallback to another device."""
    kind, _, pattern = str(name).partition(":")
    if kind not in _BACKENDS:
        raise GaiaError(f"unknown device '{name}': choose cuda, cuda:N, opencl, opencl:<part of a name> or interpreter")
    if isinstance(discovered := find_devices(kind), str):
        raise GaiaError(f"device '{name}' is not present: {discovered}")
    matches = [device for device in discovered if device.name == name or not pattern]
    if kind == "opencl":
        matches += [device for device in discovered if pattern.lower() in f"{device.name} {device.description}".lower()]
    if not matches:
        raise GaiaError(
            f"device '{name}' is not present: choose from {', '.join(device.name for device in discovered)}"
        )
    return matches[0]


def choose_device(
    name: str | None, residences: Iterable[str] = (), needs_f64: Callable[[], bool] = lambda: False
) -> Device:
    """Return the device `name`, else the arguments', else `GAIA_DEVICE`, else the best that can run the program.

    `needs_f64` is called only if the best device lacks f64.
    """
    device_names = sorted(set(residences) - {HOST})
    if name is not None:
        # "cuda" alone matches every CUDA device, so the arguments' residence selects one.
        return get_device(next((residence for residence in device_names if residence.startswith(f"{name}:")), name))
    if len(device_names) > 1:
        raise GaiaError(f"the arguments are on several devices: {' and '.join(device_names)}")
    if chosen_name := device_names[0] if device_names else os.environ.get("GAIA_DEVICE"):
        return get_device(chosen_name)
    best = _find_best_device(needs_f64=False)
    return best if best.supports_f64 or not needs_f64() else _find_best_device(needs_f64=True)


@cache
def _find_best_device(*, needs_f64: bool) -> Device:
    best = next(device for device in _iter_devices() if device.supports_f64 or not needs_f64)
    if best.name == "interpreter":
        warnings.warn(
            f"Gaia found no device{' with float64' * needs_f64}, so its slow interpreter runs. For one, pip install "
            "'gaia-compiler[cuda]' (an NVIDIA GPU) or 'gaia-compiler[cpu]' (any x86 CPU). `gaia devices` says more.",
            RuntimeWarning,
            stacklevel=2,
        )
    return best
