"""Finds chains of stencils among the maps of a block, and partitions each chain into kernels of several steps."""
