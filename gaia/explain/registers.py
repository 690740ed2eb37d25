"""Each kernel's register usage, as `ptxas` reports it. This needs NVRTC, but no GPU."""

import re
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.errors import GaiaError
from gaia.dialects.target import Target
from gaia.printers import print_source

_PTXAS_ENTRY_PATTERN = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


@dataclass(frozen=True)
class RegisterUsage:
    count: int
    """Registers per thread."""
    spilled_bytes: int


def query_register_usage(outlined: ModuleOp, target: Target) -> dict[str, RegisterUsage]:
    """Return the usage by kernel name. The result is empty for OpenCL, or if NVRTC is missing."""
    if target.language != "cuda":
        return {}
    try:
        from gaia.runtime.cuda import nvrtc

        nvrtc.get_version()
    except (ImportError, GaiaError):
        return {}
    # A compilation that hits the driver's cache has no log.
    source = print_source(outlined, "cuda")
    _, log = nvrtc.compile_with_log(source, target.architecture, "--ptxas-options=-v", "--no-cache")
    return {name: RegisterUsage(int(count), int(spilled)) for name, spilled, count in _PTXAS_ENTRY_PATTERN.findall(log)}
