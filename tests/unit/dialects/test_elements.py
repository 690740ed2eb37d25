import ml_dtypes
import numpy as np
import pytest

from gaia.dialects.elements import BF16, CONVERSIONS, ELEMENT_TYPES, U16, dtype_of, element_type, kind
from gaia.dialects.scalars import OPERATORS


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_storage_type_maps_back_to_dtype(dtype):
    assert dtype_of(element_type(dtype)) == dtype


@pytest.mark.parametrize("dtype", CONVERSIONS, ids=str)
def test_conversions_round_as_numpy_does(dtype):
    values = np.array([1 / 3, -2.5e-7, 1234.567], ELEMENT_TYPES[dtype].compute)
    bits = OPERATORS[CONVERSIONS[dtype].to_bits].evaluate([values])
    np.testing.assert_array_equal(bits, values.astype(dtype).view(U16))
    widened = OPERATORS[CONVERSIONS[dtype].from_bits].evaluate([bits])
    np.testing.assert_array_equal(widened, values.astype(dtype).astype(values.dtype), strict=True)


def test_kind_is_float_for_no_void_dtype_but_bf16():
    assert kind(BF16) == "f"
    assert kind(np.dtype(ml_dtypes.int4)) == kind(np.dtype("i4,f4")) == "V"
