"""The backend's side effects, against eager mode: mutation of inputs that may overlap, and random draws."""

import warnings

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import gaia  # noqa: E402
from gaia.torch import backend, recording  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gaia.FallbackWarning")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compile_function(function, device="interpreter", strict=False, **arguments):
    return torch.compile(function, backend=backend, options={"device": device, "strict": strict}, **arguments)


def scale_and_combine(x, y):
    x.mul_(3)
    return x.sin() + y, y[1]


def slice_pair(base, offset, length=4):
    return base[4 : 4 + length], base[offset : offset + length]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("offsets", [(12, 6, 4, 1, 0), (6, 12, 7, 6)], ids=["disjoint_first", "overlapping_first"])
def test_mutation_follows_changes_of_overlap(device, offsets, dynamic):
    function = compile_function(scale_and_combine, device, dynamic=dynamic)
    for offset in offsets:
        base = torch.randn(20, device="cuda" if device.startswith("cuda") else "cpu")
        expected_base = base.clone()
        results = function(*slice_pair(base, offset))
        assert_close((results, base), (scale_and_combine(*slice_pair(expected_base, offset)), expected_base))
        assert results[1].data_ptr() == base[offset + 1].data_ptr()


def test_overlap_is_found_when_only_sizes_change():
    function = compile_function(scale_and_combine, dynamic=True)
    base = torch.randn(20)
    for length in (3, 7):
        expected = scale_and_combine(*slice_pair(base.clone(), 9, length))
        assert_close(function(*slice_pair(base, 9, length)), expected)


@pytest.mark.parametrize("offsets", [(12, 6, 12), (6, 12, 2)], ids=["disjoint_first", "overlapping_first"])
def test_gradients_follow_changes_of_overlap(offsets):
    def compute_gradient(function, leaf, offset):
        base = leaf * 2
        total, element = function(*slice_pair(base, offset))
        return torch.autograd.grad(total.square().sum() + element + base.cos().sum(), leaf)

    function = compile_function(scale_and_combine)
    leaf = torch.randn(20, requires_grad=True)
    for offset in offsets:
        assert_close(compute_gradient(function, leaf, offset), compute_gradient(scale_and_combine, leaf, offset))


def test_overlap_is_found_across_storages_and_dtypes():
    def increment(x, bits):
        x.add_(1)
        return bits + 1

    function = compile_function(increment)
    function(torch.ones(4), torch.ones(4, dtype=torch.int32))
    array = torch.randn(6).numpy()
    expected, actual = (
        each(torch.from_numpy(memory[:4]), torch.from_numpy(memory[2:].view("int32")))
        for each, memory in ((increment, array.copy()), (function, array))
    )
    assert_close(actual, expected)


class Accumulator(nn.Module):
    def __init__(self, is_static):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.total = nn.Buffer(torch.randn(4))
        if is_static:
            torch._dynamo.mark_static_address(self.total, guard=True)

    def forward(self, x):
        self.total.add_(1)
        return x * self.weight + self.total


@pytest.mark.parametrize("is_static", [False, True])
def test_mutated_buffer_may_start_to_overlap_an_argument_or_a_parameter(is_static):
    def run_calls(wrap):
        torch.manual_seed(0)
        model = Accumulator(is_static)
        function = wrap(model)
        results = [function(torch.randn(4)), function(model.total[:])]
        model.weight.data = model.total.data
        return *results, function(torch.randn(4)), model.total

    assert_close(run_calls(compile_function), run_calls(lambda model: model))


def test_interleaved_inputs_are_compiled(device):
    base = torch.randn(4, 3, device="cuda" if device.startswith("cuda") else "cpu")
    expected_base = base.clone()
    results = compile_function(scale_and_combine, device, strict=True)(base[:, 0], base[:, 1])
    assert_close((results, base), (scale_and_combine(expected_base[:, 0], expected_base[:, 1]), expected_base))


def test_overlap_warns_once_and_names_the_inputs():
    function = compile_function(scale_and_combine)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            function(*slice_pair(torch.ones(20), 6))
    (message,) = [str(each.message) for each in caught if each.category is gaia.FallbackWarning]
    assert "inputs L['x'] and L['y'] overlap" in message
    assert gaia.torch.FallbackWarning is gaia.FallbackWarning


def test_overlap_is_an_error_if_strict():
    base = torch.ones(20)
    with pytest.raises(gaia.GaiaError, match="overlap"):
        compile_function(scale_and_combine, strict=True)(*slice_pair(base, 6))
    assert_close(base, torch.ones(20))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_returned_view_follows_its_own_argument(requires_grad):
    def select_rows(x, y):
        return x[0], y[1], x + y

    function = compile_function(select_rows, strict=True)
    base, other = (torch.randn(4, 3, requires_grad=requires_grad) * 2 for _ in range(2))
    with recording() as reports:
        for arguments in (base[:3], base[1:]), (other[:3], base[1:]), (base[1:], base[:3]):
            assert_close(function(*arguments), select_rows(*arguments))
    assert len(reports) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_version_counters_change_as_in_eager_mode(device, mode):
    def update(direct, viewed, unchanged):
        direct.add_(unchanged)
        viewed[1:].zero_()

    def list_changes(function):
        tensors = [torch.ones(3, device="cuda" if device.startswith("cuda") else "cpu") for _ in range(3)]
        with mode():
            function(*tensors)
        return [(each._version > 0, each.tolist()) for each in tensors]

    assert list_changes(compile_function(update, device)) == list_changes(update)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.rand(x.shape))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] + torch.rand(gradient.shape)


def fill_strided_views(x):
    y = x.detach().clone()
    y[:, ::2].normal_()
    y.t()[1:5].bernoulli_(0.4)
    y[1:, 7:].uniform_()
    return y


RANDOM_FUNCTIONS = {
    "factories": lambda x: torch.rand(x.shape) + torch.randn_like(x) + torch.randint(9, x.shape) + torch.randperm(20),
    "distributions": lambda x: torch.bernoulli(x.detach()) + torch.poisson(x.detach()) + torch.normal(x.detach(), 2),
    "strided_fills": fill_strided_views,
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout(x, 1.0) + F.rrelu(x - 0.5, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y).sin(), x, use_reentrant=False),
    "backward": NoisyGradient.apply,
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
def test_unused_and_repeated_draws_advance_the_generator(name, requires_grad):
    draw = RANDOM_FUNCTIONS[name]

    def draw_three_times(x):
        draw(x)
        return x * draw(x) + draw(x)

    def run_step(function):
        torch.manual_seed(1)
        x = torch.rand(4, 20, requires_grad=requires_grad)
        result = function(x)
        next_draw = torch.rand(3)
        if requires_grad:
            result.sum().backward()
        return result, next_draw, x.grad, torch.rand(3)

    assert_close(run_step(compile_function(draw_three_times, fullgraph=True)), run_step(draw_three_times))
