"""IR to IR transformations, in one directory for each stage. `pipeline` lists them in order.

Each pass is an xDSL `ModulePass`, found here by its class name or in `PASSES` by its name on the command line.
"""

from xdsl.passes import ModulePass

from gaia.passes.pipeline import PASS_CLASS_PATHS, PASSES, create_schedule_queries

__all__ = ["PASSES", "create_schedule_queries"]


def __getattr__(class_name: str) -> type[ModulePass]:
    for name, path in PASS_CLASS_PATHS.items():
        if path.endswith(f":{class_name}"):
            return PASSES[name]()
    raise AttributeError(f"module '{__name__}' has no attribute '{class_name}'")
