"""FFTs along the last axis: Stockham stages, and Bluestein's algorithm for lengths with a large prime factor.

The stages of one pass work on subtransforms that fit in shared memory, so each pass can fuse into one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import isqrt

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import Array, DType, dtype_of, get_real_dtype, shape_of
from gaia.dialects.index import Index, less_than
from gaia.dialects.operation import get_bool
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Complex, Scalar
from gaia.passes.decomposition.butterflies import RADIX_PRIMES, emit_butterfly, multiply_complex
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point
from gaia.passes.decomposition.reductions import scale_components

MAX_RADIX = 16
"""For composite radices. A larger one leaves too few threads on an SM."""

MAX_TABLE_ELEMENTS = 1 << 15
"""A longer twiddle or chirp table would crowd the caches and the program, so its values are computed on the fly."""

SUBTRANSFORMS_PER_WORKGROUP = 8
"""The subtransforms of a long signal are strided, so a workgroup needs several to read whole memory sectors."""

SignalReader = Callable[[NodeBuilder, Point, Index], Scalar]
"""Returns an element of a signal, given the batch indices and the index in the signal."""


def decompose_fft(emitter: DecompositionEmitter, op: opnode.FftOp) -> SSAValue:
    *batch_shape, length = shape_of(op.input)
    sign, scale = (1, 1 / length) if get_bool(op.inverse) else (-1, 1)
    fft = FftEmitter(emitter, tuple(batch_shape), dtype_of(op.input))
    return fft.materialize_signal(fft.emit_transform(StoredSignal(op.input), length, sign, scale), length).tensor


@cache
def _find_prime_factors(length: int) -> tuple[int, ...] | None:
    """Return the prime factors of `length`, largest first, or None if one is not in `RADIX_PRIMES`."""
    factors: list[int] = []
    for prime in RADIX_PRIMES:
        while length % prime == 0:
            factors.append(prime)
            length //= prime
    return tuple(factors) if length == 1 else None


def _factor_evenly(length: int, max_factor: int) -> list[int]:
    """Return a few balanced factors of `length`, largest first. Only a prime may exceed `max_factor`."""
    primes = _find_prime_factors(length) or ()
    factors: list[int] = []
    while primes and (not factors or any(factor > max_factor and factor not in RADIX_PRIMES for factor in factors)):
        factors = [1] * (len(factors) + 1)
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
    return sorted(factors, reverse=True)


def _choose_convolution_length(min_length: int) -> int:
    """Return the cheapest length of at least `min_length`. Every stage costs about the same for each element."""
    lengths = [odd << (ceil_divide(min_length, odd) - 1).bit_length() for odd in (1, 3, 5, 9)]
    return min(lengths, key=lambda length: length * len(_factor_evenly(length, MAX_RADIX)))


def _emit_phasor(half_turns: Scalar) -> Scalar:
    return Complex(half_turns.apply("cospi"), half_turns.apply("sinpi"))


def _multiply_signals(signal: SignalReader, factors: SignalReader) -> SignalReader:
    """Return the pointwise product of a batched `signal` and unbatched `factors`."""
    return lambda builder, batch, index: multiply_complex(signal(builder, batch, index), factors(builder, (), index))


@dataclass(frozen=True)
class StoredSignal:
    """A `SignalReader` for a tensor whose last axis is the signal, in natural order."""

    tensor: SSAValue

    def __call__(self, builder: NodeBuilder, batch: Point, index: Index) -> Scalar:
        return builder.emit_load(self.tensor, [*batch, index])


@dataclass(frozen=True)
class FftEmitter:
    """Emits transforms of a batch of complex signals. `sign` is that of the exponent: -1 forward, and 1 inverse."""

    emitter: DecompositionEmitter
    batch_shape: tuple[int, ...]
    dtype: DType

    @property
    def max_pass_length(self) -> int:
        """The longest signal that one pass transforms."""
        return self.emitter.target.shared_bytes // self.dtype.itemsize

    def materialize_signal(self, signal: SignalReader, length: int) -> StoredSignal:
        if isinstance(signal, StoredSignal) and shape_of(signal.tensor)[-1] == length:
            return signal
        tensor = self.emitter.emit_map(
            [*self.batch_shape, length], self.dtype, lambda builder, point: signal(builder, point[:-1], point[-1])
        )
        return StoredSignal(tensor)

    def emit_transform(self, signal: SignalReader, length: int, sign: int, scale: float = 1) -> SignalReader:
        if _find_prime_factors(length) is None:
            return self.emit_bluestein(signal, length, sign, scale)
        return self.emit_stockham(signal, length, sign, scale)

    def emit_stockham(self, signal: SignalReader, length: int, sign: int, scale: float = 1) -> SignalReader:
        """An inverse reverses the radix order, so each thread starts with the elements it ends a forward FFT with."""
        max_length = length if length <= self.max_pass_length else self.max_pass_length // SUBTRANSFORMS_PER_WORKGROUP
        input_length = 1
        for pass_length in _factor_evenly(length, max_length)[::-sign]:
            is_last = input_length * pass_length == length
            signal = self._emit_pass(signal, length, input_length, pass_length, sign, scale if is_last else 1)
            input_length *= pass_length
        return signal

    def _emit_pass(
        self, signal: SignalReader, length: int, input_length: int, pass_length: int, sign: int, scale: float
    ) -> SignalReader:
        """Merge every `pass_length` transforms of `input_length` into one, `radix` of them in each stage."""
        subtransform_count = length // pass_length
        shape = [*self.batch_shape, *([subtransform_count] if subtransform_count > 1 else []), pass_length]
        stride = 1
        x = None
        for radix in _factor_evenly(pass_length, MAX_RADIX)[::-sign]:
            block_length = stride * radix
            builder = self.emitter.create_builder()
            extents = [subtransform_count // input_length, input_length, pass_length // block_length, stride]
            *batch, outer, inner, block, k = builder.add_parallel_axes([*self.batch_shape, *extents])
            subtransform = outer * input_length + inner
            row = [*batch, subtransform][: len(shape) - 1]
            indices = [leg * (pass_length // radix) + block * stride + k for leg in range(radix)]
            if x is None:
                legs = [signal(builder, tuple(batch), j * subtransform_count + subtransform) for j in indices]
            else:
                legs = [builder.emit_load(x, [*row, j]) for j in indices]
            if input_length * stride > 1:
                twiddles = self._emit_twiddles(builder, k * input_length + inner, input_length * stride, radix, sign)
                legs[1:] = map(multiply_complex, legs[1:], twiddles)
            output = builder.add_output(shape, self.dtype)
            for leg, value in enumerate(emit_butterfly(legs, sign)):
                scaled = scale_components(value, "mul", scale) if block_length == pass_length and scale != 1 else value
                builder.emit_store(output, [*row, block * block_length + leg * stride + k], scaled)
            x = self.emitter.insert_node(builder)[0]
            stride = block_length
        assert x is not None
        return StoredSignal(x) if subtransform_count == 1 else partial(_load_pass_output, x, input_length)

    def _emit_twiddles(self, builder: NodeBuilder, k: Index, stride: int, radix: int, sign: int) -> list[Scalar]:
        """Return exp(sign 2 pi i k leg / (stride radix)) for each leg from 1, as an exact root or a product of two."""
        step = isqrt(radix - 1) + 1
        order = stride * radix
        exact_legs = [*range(1, step), *range(step, radix, step)]
        if stride * len(exact_legs) <= MAX_TABLE_ELEMENTS:
            table = self.emit_table(np.exp(sign * 2j * np.pi / order * np.outer(exact_legs, np.arange(stride))))
            roots = {leg: builder.emit_load(table, [row, k]) for row, leg in enumerate(exact_legs)}
        else:
            roots = {leg: self._emit_root_of_unity(builder, k * leg, order, sign) for leg in exact_legs}
        return [
            roots.get(leg) or multiply_complex(roots[leg % step], roots[leg - leg % step]) for leg in range(1, radix)
        ]

    def emit_table(self, values: Array) -> SSAValue:
        return self.emitter.emit_constant(values.astype(self.dtype))

    def _emit_root_of_unity(self, builder: NodeBuilder, power: Index, order: int, sign: int) -> Scalar:
        """Return exp(sign 2 pi i power / order)."""
        real_dtype = get_real_dtype(self.dtype)
        if order & (order - 1) == 0:
            return _emit_phasor(builder.emit_index(power).cast(real_dtype) * (2 * sign / order))
        # The ratio is inexact, and centering `power` on zero makes its rounding error smaller.
        centered = (power + order // 2) % order - order // 2
        return _emit_phasor(builder.emit_index(centered).cast(real_dtype) / (sign * order / 2))

    def emit_bluestein(self, signal: SignalReader, length: int, sign: int, scale: float) -> SignalReader:
        """With jk = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution with a chirp, at any longer length."""
        padded_length = _choose_convolution_length(2 * length - 2)
        emit_chirp = self._tabulate_chirp if padded_length <= MAX_TABLE_ELEMENTS else self._compute_chirp
        chirp, response = emit_chirp(length, padded_length, sign)
        modulated = self.materialize_signal(_multiply_signals(signal, chirp), length).tensor

        def load_padded(builder: NodeBuilder, batch: Point, index: Index) -> Scalar:
            return builder.emit_load(modulated, [*batch, index], [less_than(index, length)])

        spectrum = self.emit_stockham(load_padded, padded_length, -1)
        convolved = self.emit_stockham(_multiply_signals(spectrum, response), padded_length, 1, scale)
        return _multiply_signals(convolved, chirp)

    def _tabulate_chirp(self, length: int, padded_length: int, sign: int) -> tuple[SignalReader, SignalReader]:
        """Return the chirp, and the transform of its conjugate at every lag, as constants.

        The transform is divided by `padded_length` here, so that no stage of the convolution exceeds its result.
        """
        lags = np.minimum(np.arange(padded_length), padded_length - np.arange(padded_length))
        chirp = np.exp(sign * 1j * np.pi / length * (lags * lags % (2 * length))) * (lags < length)
        response = np.fft.fft(chirp.conj()) / padded_length
        return StoredSignal(self.emit_table(chirp[:length])), StoredSignal(self.emit_table(response))

    def _compute_chirp(self, length: int, padded_length: int, sign: int) -> tuple[SignalReader, SignalReader]:
        """As `_tabulate_chirp`, but computed on the device."""

        def emit_chirp(builder: NodeBuilder, index: Index, direction: int) -> Scalar:
            k = builder.emit_index(index)
            centered = (k * k + length).apply("remainder", 2 * length) - length
            return _emit_phasor(centered.cast(get_real_dtype(self.dtype)) / (direction * length))

        def emit_conjugate(builder: NodeBuilder, point: Point) -> Scalar:
            lag = (point[0] + padded_length // 2) % padded_length - padded_length // 2
            in_bounds = builder.emit_predicate([less_than(lag, length), less_than(-lag, length)])
            return in_bounds.select(emit_chirp(builder, lag, -sign), 0)

        conjugate = StoredSignal(self.emitter.emit_map([padded_length], self.dtype, emit_conjugate))
        unbatched = FftEmitter(self.emitter, (), self.dtype)
        response = unbatched.emit_stockham(conjugate, padded_length, -1, 1 / padded_length)
        return lambda builder, _, index: emit_chirp(builder, index, sign), response


def _load_pass_output(
    x: SSAValue, input_length: int, builder: NodeBuilder, batch: Sequence[Index], index: Index
) -> Scalar:
    """Read the output of a pass, where each subtransform holds the elements of a transform at stride `input_length`."""
    pass_length = shape_of(x)[-1]
    subtransform = index // (input_length * pass_length) * input_length + index % input_length
    return builder.emit_load(x, [*batch, subtransform, index // input_length % pass_length])
