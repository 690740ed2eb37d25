"""Order-preserving integer keys for sorts and searches."""

from gaia.dialects.elements import F32, I32, I64, DType, get_compute_dtype, get_value_range, kind
from gaia.dialects.opnode.half_precision import cast_register
from gaia.dialects.scalars import Scalar


def get_key_dtype(dtype: DType) -> DType:
    if kind(dtype) != "f":
        return dtype
    return I32 if get_compute_dtype(dtype) == F32 else I64


def encode_sort_key(x: Scalar, dtype: DType) -> Scalar:
    """Return an integer key in NumPy's sort order: the two zeros are equal, and every NaN comes last."""
    if kind(dtype) != "f":
        return x
    x = cast_register(x, dtype)
    magnitude = abs(x).bitcast(get_key_dtype(dtype))
    return x.ne(x).select(get_value_range(magnitude.dtype)[1] - 1, (x < 0).select(-magnitude, magnitude))


def encode_reversible_key(x: Scalar, dtype: DType) -> Scalar:
    """As `encode_sort_key`, but -0.0 comes just before 0.0, so that the key can be decoded."""
    if kind(dtype) != "f":
        return x
    bits = cast_register(x, dtype).bitcast(get_key_dtype(dtype))
    return x.ne(x).select(get_value_range(bits.dtype)[1], _flip_if_negative(bits))


def decode_reversible_key(key: Scalar, dtype: DType) -> Scalar:
    return _flip_if_negative(key).bitcast(get_compute_dtype(dtype)) if kind(dtype) == "f" else key.cast(dtype)


def _flip_if_negative(bits: Scalar) -> Scalar:
    return (bits < 0).select(bits ^ get_value_range(bits.dtype)[1], bits)
