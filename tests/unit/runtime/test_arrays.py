"""Arrays of each library and layout go in, and results come back in the same library."""

import ml_dtypes
import numpy as np
import pytest

import gaia
from gaia.runtime.arrays import get_array_layout, get_flat_span, get_signature
from gaia.runtime.transfers import to_host

VIEWS = {
    "dense": lambda x: x[:3],
    "unaligned": lambda x: x.reshape(-1)[1:13].reshape(3, 4),
    "transposed": lambda x: x[:4, :3].T,
    "reversed": lambda x: x[4:1:-1, ::-1],
    "stepped": lambda x: x[1::2],
    "broadcast": lambda x: np.broadcast_to(x[1], (3, 4)),
}


def negation(element, device):
    type_ = f"tensor<3x4x{element}>"
    text = f"func.func @main(%x: {type_}) -> {type_} {{ %y = tensorop.unary neg %x \n return %y : {type_} }}"
    return gaia.compile(text, device)


def grid(dtype=np.float32):
    return np.arange(24).reshape(6, 4).astype(dtype)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_span_is_aligned_and_holds_the_array(view, dtype):
    array = VIEWS[view](grid(dtype))
    found = get_array_layout(array)
    assert found.is_plain == (view == "dense")
    if not found.is_plain:
        flat = get_flat_span(array)
        assert flat.ctypes.data % 16 == 0 and flat.shape == (found.span_length,) and np.shares_memory(flat, array)
        positions = found.offset + np.tensordot(found.strides, np.indices(found.shape), 1)
        np.testing.assert_array_equal(flat[positions], array)


def test_signatures_tell_layouts_apart():
    assert len({get_signature(view(grid())) for view in VIEWS.values()}) == len(VIEWS)
    assert get_signature(grid()) == get_signature(grid() + 1)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("element", "dtype"), [("f32", "<f4"), ("f32", ">f4"), ("bf16", ml_dtypes.bfloat16)])
def test_numpy_in_any_layout(device, view, element, dtype):
    array = VIEWS[view](grid(dtype))
    result = negation(element, device)(array)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, -array)


@pytest.mark.parametrize("view", ["dense", "unaligned", "transposed", "stepped"])
@pytest.mark.parametrize(("element", "dtype"), [("f32", "float32"), ("bf16", "bfloat16")])
def test_torch_in_torch_out(device, view, element, dtype):
    torch = pytest.importorskip("torch")
    place = "cuda" if device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    tensor = VIEWS[view](torch.from_numpy(grid()).to(place, getattr(torch, dtype)))
    result = negation(element, device)(tensor)
    assert result.device == tensor.device and torch.equal(result, -tensor)


def test_lazily_negated_tensor_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(gaia.GaiaError, match="resolve_neg"):
        negation("f32", "interpreter")(torch.ones(3, 4, dtype=torch.complex64).conj().imag)


def test_dlpack_producer_is_accepted(device):
    class Producer:
        def __dlpack__(self, **options):
            return grid()[:3].__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    np.testing.assert_array_equal(negation("f32", device)(Producer()), -grid()[:3])


def test_resident_arrays_stay_on_their_device(device):
    host = grid()[:3]
    resident = gaia.to_device(host, device)
    host[:] = 0
    result = negation("f32", None)(resident)
    assert isinstance(result, gaia.DeviceArray) and result.device is resident.device
    np.asarray(result)[:] = 0
    np.testing.assert_array_equal(result, -grid()[:3])


@pytest.fixture
def cupy():
    if "cuda:0" not in gaia.devices():
        pytest.skip("needs a CUDA device")
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("view", ["dense", "unaligned", "transposed", "reversed", "stepped"])
def test_cupy_in_cupy_out(cupy, view):
    array = VIEWS[view](cupy.asarray(grid()))
    result = negation("f32", None)(array)
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(result.get(), -VIEWS[view](grid()))
    np.testing.assert_array_equal(to_host(array), VIEWS[view](grid()))


def test_call_follows_work_on_another_stream(cupy):
    double, x = gaia.jit(lambda x: x * 2), cupy.zeros(1 << 26, np.float32)
    double(x)
    cupy.cuda.Device().synchronize()

    def fill(value):
        for step in range(20, -1, -1):
            x.fill(value + step)

    with cupy.cuda.Stream(non_blocking=True):
        fill(3)
        assert (double(x).get() == 6).all()
    with cupy.cuda.Stream() as stream:
        fill(4)
    assert (double(x).get() == 8).all()
    stream.synchronize()


def test_call_runs_on_torchs_current_stream(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    double = gaia.jit(lambda x: x * 2)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 26, device="cuda")
        double(x)
        for step in range(20, -1, -1):
            x.fill_(3 + step)
        assert bool((double(x) == 6).all())


@pytest.mark.sampled(one_in=4, each=("path",))
@pytest.mark.parametrize("path", ["call", "bind", "captured", "compile"])
@pytest.mark.parametrize("layout", ["dense", "strided", "unaligned"])
def test_write_to_a_torch_tensor_makes_autograd_refuse_its_saved_value(device, path, layout):
    torch = pytest.importorskip("torch")
    location = "cuda" if device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    base = torch.from_numpy(np.ones(17, np.float32)[1:]) if layout == "unaligned" else torch.ones(16, device=location)
    x = base[::2] if layout == "strided" else base[:8]
    factor = torch.full((8,), 2.0, device=x.device)

    def scale(x, factor):
        x *= factor

    def scale_captured(factor):
        x[...] *= factor

    calls = {
        "call": lambda: gaia.jit(scale, device)(x, factor),
        "bind": lambda: gaia.jit(scale, device).bind(x, factor)(),
        "captured": lambda: gaia.jit(scale_captured, device)(factor),
        "compile": lambda: gaia.compile(gaia.jit(scale).lower(*np.ones((2, 8), "f4")).ir("tensorop"), device)(
            x, factor
        ),
    }
    weight = torch.ones(8, device=x.device, requires_grad=True)
    stale_loss = (weight * x).sum()
    valid_loss = (weight * factor).sum()
    calls[path]()
    assert x.tolist() == [2] * 8
    valid_loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def test_write_to_a_torch_inference_tensor_needs_no_version(device):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        x = torch.ones(4)
        gaia.jit(lambda x: np.negative(x, out=x), device)(x)
    assert x.tolist() == [-1] * 4
