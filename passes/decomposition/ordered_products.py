"""Float products with NumPy's result at the ends of the float range.

NumPy multiplies from left to right. Another order gives the same result, up to rounding, while all partial products
are normal. So a product is taken in parallel with `normal_prod`, and again in sequence if that result is not finite.
"""

from collections.abc import Callable, Sequence
from math import prod

from gaia.dialects.index import Index, delinearize, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Complex, Scalar

CHUNK_LENGTH = 16
"""Factors between two tests for an early exit, whose loads overlap. A product with no more is always sequential."""


def emit_ordered_product(
    builder: NodeBuilder, extents: Sequence[int], load_factor: Callable[[Sequence[Index]], Scalar], initial: Scalar
) -> Scalar:
    """Return `initial` times `load_factor(point)` over `extents`. A long product adds the node's reduction axes."""
    factor_count = prod(extents)
    if factor_count <= CHUNK_LENGTH:
        (product,) = builder.emit_loop(
            factor_count, [initial], lambda index, state: [state[0] * load_factor(delinearize(index, extents))]
        )
        return product

    def multiply_chunk(chunk_index: Index, state: list[Scalar]) -> list[Scalar]:
        is_done, previous = state

        def multiply_factor(offset: Index, partials: list[Scalar]) -> list[Scalar]:
            index = chunk_index * CHUNK_LENGTH + offset
            factor = load_factor(delinearize(index % factor_count, extents))
            in_bounds = builder.emit_predicate([less_than(index, factor_count)])
            return [in_bounds.select(partials[0] * factor, partials[0])]

        (updated,) = builder.emit_loop(CHUNK_LENGTH, [previous], multiply_factor)
        return [is_done | _is_saturated(updated), is_done.select(previous, updated)]

    factor = load_factor(builder.add_reduction_axes(extents))
    parallel_product = initial * builder.emit_accumulate("normal_prod", factor)[0]
    is_valid = parallel_product.apply("isfinite")
    initial_state = [is_valid, is_valid.select(parallel_product, initial)]
    chunk_count = ceil_divide(factor_count, CHUNK_LENGTH)
    _, product = builder.emit_loop(chunk_count, initial_state, multiply_chunk, early_exit=True)
    if isinstance(product, Complex):
        return product
    # After an early exit, the remaining factors can only change the sign or give NaN, in any order.
    unit_product = builder.emit_accumulate("prod", _drop_magnitude(factor))[0]
    return abs(product) * _drop_magnitude(initial) * unit_product


def _is_saturated(product: Scalar) -> Scalar:
    """Whether no finite, nonzero factor can change the magnitude of `product`."""
    if isinstance(product, Complex):
        return product.real.apply("isnan") & product.imag.apply("isnan")
    return product.eq(0) | ~product.apply("isfinite")


def _drop_magnitude(factor: Scalar) -> Scalar:
    """1 with the sign of `factor`. Zeros, infinities and NaN are unchanged."""
    return _is_saturated(factor).select(factor, factor.as_scalar(1).apply("copysign", factor))
