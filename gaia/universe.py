"""The entry point through which stock `xdsl-opt` finds Gaia's dialects and passes."""

from xdsl.universe import Universe

from gaia.dialects import DIALECTS
from gaia.passes import PASSES

UNIVERSE = Universe(all_dialects=DIALECTS, all_passes=PASSES)
