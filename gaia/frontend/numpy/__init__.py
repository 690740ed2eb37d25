"""NumPy's functions on traced values, one module for each topic. Importing them fills the registry."""

from gaia.frontend.numpy import (
    axes,
    creation,
    differences,
    einsum,
    elementwise,
    fft,
    grids,
    histograms,
    index_tricks,
    indexing,
    joining,
    padding,
    picking,
    products,
    python_numbers,
    reductions,
    shapes,
    sorting,
    statistics,
    ufuncs,
)

__all__ = [
    "axes", "creation", "differences", "einsum", "elementwise", "fft", "grids", "histograms", "index_tricks",
    "indexing", "joining", "padding", "picking", "products", "python_numbers", "reductions", "shapes", "sorting",
    "statistics", "ufuncs",
]  # fmt: skip
