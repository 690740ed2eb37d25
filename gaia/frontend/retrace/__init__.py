"""Runs a function that is not replayed: its own Python, once, on the real objects, with its array work deferred.

`rewriter` makes a version of the function whose expressions go through `hooks`. A hook records an array operation on
the `tape` and returns a *lazy value*. Lazy values live only in the local variables of rewritten functions: any other
use *forces* them, so all other code sees real NumPy arrays. The tape runs before anything that could write to an array.
"""

from gaia.frontend.retrace.retracer import Retracer
from gaia.frontend.retrace.single_program import record_single_program

__all__ = ["Retracer", "record_single_program"]
