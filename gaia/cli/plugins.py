"""Loads the packages that extend Gaia through an `xdsl.universe` entry point."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xdsl.passes import ModulePass

from gaia.dialects import PLUGIN_DIALECTS

_ENTRY_POINT_GROUP = "xdsl.universe"
_BUILTIN_DISTRIBUTIONS = ("gaia_compiler", "xdsl")
_BUILTIN_MODULES = ("gaia.universe", "xdsl.universe")

type PassLoaders = dict[str, Callable[[], type[ModulePass]]]


def _has_plugin_metadata() -> bool:
    """Whether a third-party distribution mentions the group. This takes 2 ms, and `importlib.metadata` takes 25."""
    for directory in sys.path:
        with suppress(OSError):
            for name in os.listdir(directory or os.curdir):
                stem, suffix = os.path.splitext(name)
                if suffix in (".dist-info", ".egg-info") and stem.partition("-")[0] not in _BUILTIN_DISTRIBUTIONS:
                    with suppress(OSError):
                        if _ENTRY_POINT_GROUP.encode() in Path(directory, name, "entry_points.txt").read_bytes():
                            return True
    return False


def load_plugins() -> PassLoaders:
    """Import each installed plugin, add its dialects to `PLUGIN_DIALECTS`, and return its passes by name."""
    passes: PassLoaders = {}
    PLUGIN_DIALECTS.clear()
    if not _has_plugin_metadata():
        return passes
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=_ENTRY_POINT_GROUP):
        if entry_point.module in _BUILTIN_MODULES:
            continue
        try:
            universe = entry_point.load()
            PLUGIN_DIALECTS.update(universe.all_dialects)
            passes.update(universe.all_passes)
        except Exception as error:
            # The plugin may have nothing to do with this command, so it must not stop it.
            message = f"cannot load the plugin '{entry_point.name}' ({entry_point.value}): {error}"
            warnings.warn(message, stacklevel=1)
    return passes
