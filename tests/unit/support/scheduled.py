"""Runs the schedules of one target on any device."""

import re

import pytest

import gaia
from gaia.runtime.discovery import get_device


def require_subgroups(device):
    if not getattr(get_device(device), "has_subgroups", False):
        pytest.skip("the device lacks Intel's subgroups")


def run_tiles(tiles, arguments, device, target="sm_90a"):
    """Run `domain` IR. Falls back to the interpreter if the workgroups of `target` exceed an OpenCL device's limits."""
    native = device.startswith("cuda") and target.startswith("sm_")
    if has_subgroups := target == "opencl-gpu-intel":
        require_subgroups(device)
    try:
        return gaia.compile(tiles, device, target=target if native or has_subgroups else None)(*arguments)
    except gaia.GaiaError as error:
        if not target.startswith("sm_") or native or not re.search("of shared memory|has groups of", error.cause):
            raise
        return gaia.compile(tiles, "interpreter")(*arguments)


def run_scheduled(function, arguments, device, target="sm_90a"):
    """Return the results of `function` as scheduled for `target`, and its `domain` IR."""
    tiles = gaia.jit(function).lower(*arguments, target=target).ir("domain")
    return run_tiles(tiles, arguments, device, target), tiles
