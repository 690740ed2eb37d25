"""`torch.compile` with Gaia's backend, against eager mode."""

import copy
import gc
import re
import warnings
import weakref

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from gaia.torch import FallbackWarning, backend, recording  # noqa: E402
from gaia.torch.compiler import compile_graph  # noqa: E402

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def place(device):
    """Tensors are made where the device can use them in place. Compiled code names it: torch 2.11 forgets it there."""
    with torch.device("cuda" if device.startswith("cuda") else "cpu") as chosen:
        yield chosen


def compiled(function, device="interpreter", strict=True, options=(), **arguments):
    options = {"device": device, "strict": strict, **dict(options)}
    return torch.compile(function, backend=backend, options=options, **arguments)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, tokens):
        logits = self.head(self.block(self.tokens(tokens[:, :-1]), self.mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(model, function, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(function(batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def test_transformer_trains_with_eagers_losses(device, place):
    model, batches = Transformer(), (torch.randint(11, (20, 4, 1)) + torch.arange(9)) % 11
    twin = copy.deepcopy(model)
    with recording() as reports:
        losses = train(model, compiled(model, device, fullgraph=True), batches)
    assert_close(losses, train(twin, twin, batches), rtol=1e-4, atol=1e-5)
    assert losses[-1] < losses[0] / 4
    assert [(each.kind, len(each.programs)) for each in reports] == [("forward", 1), ("backward", 1)]


def test_convolutional_network_trains_and_updates_its_statistics():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(0)
    model, batches = nn.Sequential(*layers, nn.Linear(32, 1), nn.Tanh()), torch.randn(3, 2, 2, 8, 8)
    twin = copy.deepcopy(model)
    assert_close(train(model, compiled(model), batches), train(twin, twin, batches))
    assert_close(model.state_dict(), twin.state_dict())


def test_channels_last_network_is_read_in_place(device, place):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 6, 6, 3).permute(0, 3, 1, 2)
    with torch.no_grad(), recording() as reports, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(compiled(model, device)(x), model(x), check_stride=True)
    assert "tensorop.conv" in reports[0].programs[0].ir("tensorop")


def test_pytorchs_own_encoder_runs_in_inference():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        assert_close(compiled(model)(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
        assert_close(compiled(model.self_attn)(x, x, x), model.self_attn(x, x, x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, x):
        y = self.layers(x)
        y += x
        y.relu_()
        return y


def test_plain_inference_needs_no_autograd(device, place, monkeypatch):
    monkeypatch.setattr("gaia.torch.compiler.aot_autograd", None)
    layers = Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 3)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 6, 6, 4).permute(0, 3, 1, 2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_close(compiled(model, device)(x), model(x), check_stride=True)


def write_under_a_view(x):
    y = x + 1
    row = y[0]
    y.mul_(2)
    return (row + 1,)


def write_through_a_view(x):
    y = x + 1
    y.split(2)[1].mul_(2)
    return (y + 1,)


def write_under_another_name(x):
    y = x + 1
    before, same = y * 3, y.contiguous()
    same.add_(y).add_(before)
    return before, y.sin()


def write_of_a_wider_type(x):
    return ((x + 1).half().add_(x / 3),)


def transpose_in_place(x):
    y = x + 1
    before = y[0] * 2
    y.t_()
    return before, y[0] * 2


def equal_calls_of_other_arguments(x):
    y, z = x.sin(), x.cos()
    return y - y, y - z, z - y, y * 0.0, y * -0.0, (y > 0) * 1, (y > 0) * 1.0, (y > 0) * True


@pytest.mark.parametrize(
    "function",
    [
        write_under_a_view,
        write_through_a_view,
        write_under_another_name,
        write_of_a_wider_type,
        transpose_in_place,
        equal_calls_of_other_arguments,
    ],
)
def test_inference_keeps_the_meaning_of_writes_and_repeats(function):
    x = torch.randn(4, 4)
    for found, expected in zip(compiled(function)(x), function(x), strict=True):
        assert_close(found, expected)
        assert torch.equal(found.signbit(), expected.signbit())


def with_gaps(x):
    y = torch.lgamma(x.exp() + 1).t()
    return torch.cummax(torch.lgamma(y * 2 + 3), 0).values.sum(1) + x[0]


def test_unsupported_op_runs_in_pytorch_with_one_warning(device, place):
    x, function = torch.randn(4, 3), compiled(with_gaps, device, strict=False)
    with warnings.catch_warnings(record=True, action="always") as caught, recording() as reports:
        assert_close(function(x), with_gaps(x))
        assert_close(function(x + 1), with_gaps(x + 1))
    (message,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert list(reports[0].fallbacks) == ["aten.lgamma.default", "aten.cummax.default"]
    assert f"{__file__}:{with_gaps.__code__.co_firstlineno + 1}: aten.lgamma" in message
    assert "aten.cummax" in message
    assert "aten.cummax" in str(reports[0])


def test_strict_names_every_op_that_gaia_lacks():
    with pytest.raises(Exception, match=r"(?s)GaiaError.*aten\.lgamma.*aten\.cummax"):
        compiled(with_gaps)(torch.randn(4, 3))


@pytest.mark.parametrize(("options", "message"), [({"stric": True}, "stric"), ({"device": "tpu"}, "unknown device")])
def test_bad_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend=backend, options=options)(torch.ones(2))


@pytest.mark.filterwarnings("ignore::gaia.torch.FallbackWarning")
def test_random_numbers_are_eagers():
    def noisy(x):
        return F.dropout(x + torch.rand_like(x), 0.5) * torch.randn(x.shape)

    x, results = torch.randn(5, 7), []
    for function in (noisy, compiled(noisy, strict=False)):
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore::gaia.torch.FallbackWarning")
def test_shapes_that_depend_on_data_stay_in_pytorch():
    def positives(x):
        return (x * 2)[x > 0].exp().sum() + x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function = compiled(positives, strict=False, fullgraph=True)
        for x in torch.randn(3, 9):
            assert_close(function(x), positives(x))


def test_writes_reach_the_caller(device, place):
    def update(cache, other, position, row):
        cache[position] = row
        other[::2].mul_(2)
        return cache.sum(0), cache[1]

    ours = torch.randn(4, 3), torch.randn(3, 6).t(), torch.tensor([2]), torch.randn(1, 3)
    theirs, version = copy.deepcopy(ours), ours[0]._version
    results = compiled(update, device)(*ours)
    assert_close((results, ours), (update(*theirs), theirs))
    assert results[1].data_ptr() == ours[0][1].data_ptr()
    assert ours[0]._version > version


@pytest.mark.filterwarnings("ignore::gaia.torch.FallbackWarning")
def test_as_strided_counts_from_the_start_of_the_storage():
    def window(x):
        return x.as_strided((2, 2), (1, 1), 4) + (x * 2).as_strided((2, 2), (2, 1), 1)

    function, memory = compiled(window, strict=False), torch.arange(16.0)
    for start in (0, 4):
        assert_close(function(memory[start : start + 8]), window(memory[start : start + 8]))


@torch.library.custom_op("gaia_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.filterwarnings("ignore::gaia.torch.FallbackWarning")
def test_custom_ops_and_branches_run_in_pytorch():
    def mixed(x):
        double(y := x + 1)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) * 3

    function = compiled(mixed, strict=False, fullgraph=True)
    for x in (torch.ones(3), torch.full((3,), -4.0)):
        assert_close(function(x), (torch.sin if x[0] > 0 else torch.cos)(2 * x + 2) * 3)


@pytest.mark.filterwarnings("ignore::gaia.torch.FallbackWarning")
def test_writes_to_arguments_that_overlap():
    def update(x, y):
        x.add_(1)
        return y * 2

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close((compiled(update, strict=False)(ours[:4], ours[2:]), ours), (update(theirs[:4], theirs[2:]), theirs))


def test_results_have_eagers_strides_and_aliases(device, place):
    def layouts(x):
        y = x.t() + 1
        made = torch.arange(3, device=place), x.new_zeros(0, 2)
        return y, y[1:].t(), y.clone(), x.clone(), x[:, :1].sin().expand(-1, 5), *made

    x = torch.randn(3, 4)
    results = compiled(layouts, device)(x)
    assert_close(results, layouts(x), check_stride=True)
    memories = [each.untyped_storage().data_ptr() for each in (x, *results[:5])]
    assert memories[1] == memories[2]
    assert len(set(memories)) == 5


def test_transposed_result_does_not_keep_its_sources_until_the_end():
    def products(x):
        totals = []
        for _ in range(8):
            x = x @ x
            totals.append(x.sum(2).t() + 1)
        return totals

    x = torch.randn(3, 64, 64) / 16
    with recording() as reports:
        assert_close(compiled(products)(x), products(x), check_stride=True)
    (arena,) = re.findall(r"memref.alloc\(\) : memref<(\d+)xi8>", reports[0].programs[0].ir("kernel"))
    assert int(arena) <= 4 * x.nbytes


def test_result_that_needs_gradients_can_be_changed_in_place():
    x = torch.randn(3, 4, requires_grad=True)
    compiled(lambda x: torch.roll(x.t() * 2, 1))(x).add_(1).sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))


def test_arguments_may_lose_their_alignment(device, place):
    function, memory = compiled(lambda x: x * 2 + 1, device), torch.randn(70)
    for start in (0, 1, 4, 3):
        assert_close(function(memory[start : start + 64]), memory[start : start + 64] * 2 + 1)


def test_constants_in_the_graph(device, place):
    def scaled(x):
        return (x + 1) * torch.tensor([1.0, 2.0, 3.0], device=place) + torch.tensor(4, device=place)

    x = torch.randn(2, 3)
    with recording() as reports:
        assert_close(compiled(scaled, device)(x), scaled(x))
    assert len(reports[0].programs) == 1


def test_first_call_does_not_keep_its_arguments():
    graph = make_fx(lambda x: (x + 1,), tracing_mode="fake")(torch.ones(3))
    function, x = compile_graph("inference", {"device": "interpreter"}, graph), torch.ones(3)
    gc.disable()
    try:
        function([x])
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_graph_with_no_inputs(device, place):
    assert_close(compiled(lambda: torch.arange(5, device=place) * 2.5, device)(), torch.arange(5) * 2.5)


def test_symbolic_sizes_are_specialised_once_each():
    def varying(x, count, scale):
        rows = torch.arange(x.shape[0])[:, None] + x.reshape(x.shape[0], -1).t().softmax(0).t()
        return rows[:, :count] * scale / x.shape[1] ** 0.5, x.transpose(0, 2) + 1, x.shape[0] * 2

    function = compiled(varying, dynamic=True)
    with recording() as reports:
        for shape, count, scale in [
            ((3, 4, 5), 2, 0.5),
            ((6, 7, 2), 3, 0.25),
            ((3, 4, 5), 2, 2.5),
            ((3, 4, 5), 4, 0.5),
        ]:
            x = torch.randn(shape)
            assert_close(function(x, count, scale), varying(x, count, scale), check_stride=True)
    assert [len(each.programs) for each in reports] == [3]


def test_lengths_share_a_program(device, place):
    """After `eval`, torch 2.11 would give this layer to no backend."""
    model = nn.Sequential(nn.Embedding(11, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
    function = compiled(model, device, dynamic=True, options={"dynamic": True, "buckets": [32]})
    with recording() as reports, torch.no_grad():
        for length in (5, 9, 32, 16, 2):
            tokens = torch.randint(11, (3, length))
            assert_close(function(tokens), model(tokens), rtol=1e-4, atol=1e-4)
    assert [len(each.programs) for each in reports] == [2]


def test_batches_of_images_share_a_program():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3)).eval()
    function = compiled(model, dynamic=True, options={"dynamic": True, "buckets": [8]})
    with recording() as reports, torch.no_grad():
        for batch in (3, 5, 2, 8):
            images = torch.randn(batch, 2, 12, 12).to(memory_format=torch.channels_last)
            assert_close(function(images), model(images))
    assert [len(each.programs) for each in reports] == [2]


def test_training_with_lengths_that_vary():
    model = nn.Sequential(nn.Embedding(11, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
    twin, batches = copy.deepcopy(model), [torch.randint(11, (3, length)) for length in (5, 9, 7, 16)]
    function = compiled(lambda x: model(x).sin().mean(), dynamic=True, options={"dynamic": True, "buckets": [16]})
    with recording() as reports:
        losses = train(model, function, batches)
    assert_close(losses, train(twin, lambda x: twin(x).sin().mean(), batches))
    assert_close(list(model.parameters()), list(twin.parameters()))
    assert [len(each.programs) for each in reports] == [2, 2]


def test_symbolic_sizes_in_training():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Flatten(0, 1), nn.GELU())
    function = compiled(model, dynamic=True)
    for shape in [(2, 3, 4), (5, 7, 4)]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(
            *(torch.autograd.grad(each(x).sin().sum(), [x, *model.parameters()]) for each in (function, model))
        )


@pytest.mark.parametrize("token", [5, -1])
def test_index_out_of_range_raises(device, place, token):
    with pytest.raises(IndexError):
        compiled(F.embedding, device)(torch.tensor([0, token]), torch.randn(5, 3))


def test_pytorchs_promotion(device, place):
    def mixed(half, whole, wide):
        return half * 0.1, half * wide, whole / 2, whole * wide, whole + 200, whole > 2.5, half.sum(), whole.sum()

    inputs = torch.randn(5).bfloat16(), torch.arange(5, dtype=torch.int8), torch.tensor(0.3, dtype=torch.float64)
    assert_close(compiled(mixed, device)(*inputs), mixed(*inputs))


F32_FUNCTIONS = {
    "arange": lambda x, scale: x * torch.arange(-1, 2, 0.1)[:7].sin(),
    "linspace": lambda x, scale: x * torch.linspace(0, x.max(), 7) + torch.linspace(0, 20, 7, dtype=torch.int32),
    "logspace": lambda x, scale: x * torch.logspace(-3, 1, 7),
    "python_float": lambda x, scale: (x * scale + (scale * 2 + 1)) / x.shape[-2] ** 0.5 * (x > scale),
    "layer_norm": lambda x, scale: F.layer_norm(x, (7,)),
    "max_pool": lambda x, scale: F.max_pool2d(x, 2, ceil_mode=True),
    "upsample": lambda x, scale: F.interpolate(x, scale_factor=1.7),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", F32_FUNCTIONS)
def test_f32_graphs_need_no_fp64(name, dynamic):
    function = F32_FUNCTIONS[name]
    x = torch.randn(2, 3, 5, 7)
    with recording() as reports:
        actual = compiled(function, options={"target": "opencl-gpu"}, dynamic=dynamic)(x, 0.3)
    assert_close(actual, function(x, 0.3))
    (program,) = reports[0].programs
    assert not re.search(r"\bdouble", program.source)


@pytest.mark.parametrize("bounds", [(0, 400, 0.1), (-1000.25, 1000, 0.3), (7.7, -3, -0.0007), (1e6, 1e6 + 9, 0.01)])
def test_arange_in_f32_is_within_two_ulps_of_f64(device, place, bounds):
    actual = compiled(lambda: torch.arange(*bounds, device=place), device)()
    expected = torch.arange(*bounds, dtype=torch.float64).float()
    assert_close(actual, expected, rtol=2 * torch.finfo().eps, atol=1e-12)


@pytest.mark.filterwarnings("ignore::gaia.FallbackWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_uint8_interpolation_equals_eager_mode(dynamic):
    def resize(image):
        enlarged = F.interpolate(image + 1, scale_factor=1.7, mode="bilinear")
        return enlarged, F.interpolate(enlarged, image.shape[2:], mode="bicubic", antialias=True) // 2

    image = torch.randint(255, (2, 3, 9, 11), dtype=torch.uint8)
    assert_close(compiled(resize, strict=False, dynamic=dynamic)(image), resize(image))


def test_inference_tracer_reports_its_internal_errors(monkeypatch):
    monkeypatch.setattr("gaia.torch.inference._AtenGraphBuilder._inline_graph", None)
    x = torch.randn(3)
    with pytest.warns(RuntimeWarning, match="internal error.*TypeError"):
        assert_close(compiled(lambda x: x + 1)(x), x + 1)


def test_fully_masked_row_of_attention_is_zeros(device, place):
    x, mask = torch.ones(1, 1, 2, 4), torch.tensor([[False, False], [True, False]])
    attend = compiled(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), device)
    assert attend(x, mask)[0, 0].tolist() == [[0] * 4, [1] * 4]


def test_attention_gradient_uses_unrounded_scores(device, place):
    """Scores near 128 differ by less than one step of bf16."""
    q = torch.tensor([[[[16.0, 1, 0, 0]]]], dtype=torch.bfloat16).expand(1, 1, 2, 4).contiguous()
    k = torch.tensor([[[[16.0, 0.875, 0, 0], [16, 0, 0, 0]]]], dtype=torch.bfloat16)
    v = torch.ones_like(k, requires_grad=True)
    gradients = [
        torch.autograd.grad(attend(q, k, v).sum(), v)
        for attend in (compiled(lambda *x: F.scaled_dot_product_attention(*x), device), F.scaled_dot_product_attention)
    ]
    assert_close(*gradients)


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x), rtol=2**-6, atol=2**-6)


def flash(gradient, q, k, v, mask):
    out, sums, *sizes, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3)
    saved = out, sums, *sizes, 0.0, True, seed, offset
    return out, *aten._scaled_dot_product_flash_attention_backward(gradient, q, k, v, *saved, scale=0.3)


def efficient(gradient, q, k, v, mask):
    saved = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, scale=0.3)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return saved[0], *backward(gradient, q, k, v, mask, *saved, 0.0, [True] * 4, scale=0.3)


def cudnn(gradient, q, k, v, mask):
    out, sums, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, scale=0.3)
    saved = out, sums, seed, offset, mask, *sizes, 0.0, False
    return out, *aten._scaled_dot_product_cudnn_attention_backward(gradient, q, k, v, *saved, scale=0.3)


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(("kernel", "groups"), [(flash, 2), (efficient, 4), (cudnn, 1)])
def test_attention_kernels_that_pytorch_chooses_on_a_gpu(kernel, groups, mode):
    """Their shape rules need no GPU, so each is traced for CPU tensors."""
    inputs = *torch.randn(2, 2, 4, 6, 8), *torch.randn(2, 2, groups, 6, 8), torch.randn(2, 4, 6, 6)
    graph = make_fx(kernel, tracing_mode=mode)(*inputs)
    found = compile_graph("inference", {"strict": True, "device": "interpreter"}, graph)(list(inputs))
    *leaves, mask = (each.clone().requires_grad_() for each in inputs[1:])
    masking = {"is_causal": True} if kernel is flash else {"attn_mask": mask}
    out = F.scaled_dot_product_attention(*leaves, **masking, scale=0.3, enable_gqa=True)
    assert_close(found, (out, *torch.autograd.grad(out, [*leaves, mask][: len(found) - 1], inputs[0])))
