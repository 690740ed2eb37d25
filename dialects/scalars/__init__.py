"""Scalar operators and reduction combiners, each declared once for every tier."""

from gaia.dialects.scalars.combiners import COMBINERS, Combiner
from gaia.dialects.scalars.operators import OPERATORS, Operator
from gaia.dialects.scalars.symbolic import Complex, Scalar

__all__ = ["COMBINERS", "OPERATORS", "Combiner", "Complex", "Operator", "Scalar"]
