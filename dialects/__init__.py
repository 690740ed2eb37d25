"""Gaia's IR: four dialects, and the index algebra, layouts and scalar operators that they share."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.ir import Dialect

DIALECTS: dict[str, Callable[[], Dialect]] = {
    name.lower(): partial(resolve_name, f"gaia.dialects.{name.lower()}:{name}")
    for name in ("TensorOp", "OpNode", "Domain", "Kernel")
}

PLUGIN_DIALECTS: dict[str, Callable[[], Dialect]] = {}
"""The dialects of installed plugins. The commands fill this at startup."""


def make_context(*, with_plugins: bool = False) -> Context:
    """Returns a context with Gaia's and xDSL's dialects registered. Each is imported on first use.

    `with_plugins` adds `PLUGIN_DIALECTS`. It is off by default, since `load_dialect` rejects a registered dialect.
    """
    context = Context()
    plugin_dialects = PLUGIN_DIALECTS if with_plugins else {}
    for name, load in (get_all_dialects() | plugin_dialects | DIALECTS).items():
        context.register_dialect(name, load)
    return context
