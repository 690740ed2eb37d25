"""Decompositions of tensor ops into fused nodes, and the two passes that apply them."""

from gaia.passes.decomposition.emitter import DecompositionEmitter, register_decomposition

__all__ = ["DecompositionEmitter", "register_decomposition"]
