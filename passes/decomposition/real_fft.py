"""FFTs of real signals. The even and odd samples are packed into one complex signal of half the length."""

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.index import Access, Index, at_least, less_than
from gaia.dialects.operation import get_bool, get_int
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Complex, Scalar
from gaia.dialects.scalars.symbolic import flatten_complex
from gaia.passes.decomposition.butterflies import multiply_by_i_power, multiply_complex
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point
from gaia.passes.decomposition.fft import FftEmitter
from gaia.passes.decomposition.reductions import scale_components


def decompose_real_fft(emitter: DecompositionEmitter, op: opnode.FftOp) -> SSAValue:
    length = get_int(op.real)
    is_inverse = get_bool(op.inverse)
    fft = FftEmitter(emitter, shape_of(op.input)[:-1], dtype_of(op.input if is_inverse else op.result))
    # Beyond one pass, unpacking needs a round trip through global memory, which costs what packing saves.
    is_packed = length % 2 == 0 and 2 <= length // 2 <= fft.max_pass_length
    if is_inverse:
        return (_emit_packed_inverse if is_packed else _emit_inverse)(fft, op.input, length)
    return (_emit_packed_forward if is_packed else _emit_forward)(fft, op.input, length)


def _emit_forward(fft: FftEmitter, x: SSAValue, length: int) -> SSAValue:
    def load_sample(builder: NodeBuilder, batch: Point, index: Index) -> Scalar:
        return builder.emit_load(x, [*batch, index]).cast(fft.dtype)

    spectrum = fft.emit_transform(load_sample, length, -1)

    def emit_element(builder: NodeBuilder, batch: Point, k: Index) -> Scalar:
        return _zero_dc_nyquist_imag(builder, spectrum(builder, batch, k), k, length)

    return fft.materialize_signal(emit_element, length // 2 + 1).tensor


def _emit_inverse(fft: FftEmitter, x: SSAValue, length: int) -> SSAValue:
    def load_hermitian(builder: NodeBuilder, batch: Point, k: Index) -> Scalar:
        stored_guard = less_than(k, length // 2 + 1)
        mirrored = builder.emit_load(x, [*batch, length - k], [-1 - stored_guard]).apply("conj")
        is_stored = builder.emit_predicate([stored_guard])
        stored = builder.emit_load(x, [*batch, k], [stored_guard])
        return is_stored.select(_zero_dc_nyquist_imag(builder, stored, k, length), mirrored)

    signal = fft.emit_transform(load_hermitian, length, 1, 1 / length)
    return fft.emitter.emit_result(lambda builder, point: flatten_complex([signal(builder, point[:-1], point[-1])])[0])


def _zero_dc_nyquist_imag(builder: NodeBuilder, z: Scalar, k: Index, length: int) -> Scalar:
    """The DC and Nyquist bins are their own conjugates, so they have no imaginary part."""
    real, imaginary = flatten_complex([z])
    return Complex(real, builder.emit_predicate([at_least(k, 1), less_than(2 * k, length)]).select(imaginary, 0))


def _combine_conjugate_pair(z: Scalar, mirrored: Scalar, root: Scalar, sign: int) -> Scalar:
    """Convert between the spectrum of a real signal and that of its packed form. `sign` selects the direction."""
    conjugate = mirrored.apply("conj")
    return z + conjugate + multiply_by_i_power(multiply_complex(z - conjugate, root), sign)


def _emit_root_table(fft: FftEmitter, length: int, sign: int) -> SSAValue:
    roots = np.exp(sign * 2j * np.pi / length * np.arange(length // 2 + 1))
    roots[-1] = -1
    return fft.emit_table(roots)


def _emit_packed_forward(fft: FftEmitter, x: SSAValue, length: int) -> SSAValue:
    half = length // 2
    roots = _emit_root_table(fft, length, -1)

    def load_packed(builder: NodeBuilder, batch: Point, index: Index) -> Scalar:
        return Complex(*(builder.emit_load(x, [*batch, 2 * index + parity]) for parity in (0, 1)))

    spectrum = fft.emit_transform(load_packed, half, -1)

    def emit_element(builder: NodeBuilder, batch: Point, k: Index) -> Scalar:
        # Halving comes first, since twice a finite result can overflow.
        z, mirrored = (scale_components(spectrum(builder, batch, j % half), "mul", 0.5) for j in (k, half - k))
        return _combine_conjugate_pair(z, mirrored, builder.emit_load(roots, [k]), -1)

    return fft.materialize_signal(emit_element, half + 1).tensor


def _emit_packed_inverse(fft: FftEmitter, x: SSAValue, length: int) -> SSAValue:
    half = length // 2
    roots = _emit_root_table(fft, length, 1)

    def emit_packed_bin(builder: NodeBuilder, batch: Point, k: Index) -> Scalar:
        z, mirrored = (
            _zero_dc_nyquist_imag(builder, builder.emit_load(x, [*batch, j]), k, length) for j in (k, half - k)
        )
        return _combine_conjugate_pair(z, mirrored, builder.emit_load(roots, [k]), 1)

    spectrum = fft.materialize_signal(emit_packed_bin, half)
    packed = fft.materialize_signal(fft.emit_transform(spectrum, half, 1, 1 / length), half).tensor
    return fft.emitter.emit_result(
        lambda builder, point: builder.emit_real_load(packed, Access.of([*point[:-1], point[-1] // 2, point[-1] % 2]))
    )
