"""Loads a program from the in-memory cache, else from the disk cache, else by compiling it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.errors import GaiaError
from gaia.runtime import cache
from gaia.runtime.device import KernelDevice, Program
from gaia.runtime.plan_reader import read_plan

MAX_LOADED_PROGRAMS = 128
"""The capacity of the LRU cache that keeps programs loaded after their last reference is dropped."""


class _ProgramEntry:
    """Its lock makes threads that request the same program wait for the first to build it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.program: Program | None = None


_lock = threading.Lock()
_entries: OrderedDict[tuple[KernelDevice, str], _ProgramEntry] = OrderedDict()


def get_or_build_program(device: KernelDevice, key: str, lower_module: Callable[[], ModuleOp]) -> Program:
    """Return the program for `key`. `lower_module` returns its outlined module, and is called only on a miss."""
    with _lock:
        entry = _entries.setdefault((device, key), _ProgramEntry())
        _entries.move_to_end((device, key))
        if len(_entries) > MAX_LOADED_PROGRAMS:
            _entries.popitem(last=False)
    with entry.lock:
        if entry.program is None:
            entry.program = _load_from_disk(device, key) or build_program(device, lower_module(), key)
        return entry.program


def _load_from_disk(device: KernelDevice, key: str) -> Program | None:
    if (entry := cache.load_entry(key)) is not None:
        with suppress(GaiaError):  # A driver may reject a binary for a reason that the key does not capture.
            return device.load_program(*entry)
    return None


def build_program(device: KernelDevice, module: ModuleOp, key: str | None = None) -> Program:
    plan = read_plan(module)
    entry = plan, device.build_binaries(module) if plan.launches else ()
    program = device.load_program(*entry)
    if key is not None:
        cache.store_entry(key, entry)
    return program
