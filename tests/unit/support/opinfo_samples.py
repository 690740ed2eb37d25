"""Runs one of PyTorch's OpInfo samples through the backend and in eager mode, and compares them."""

import functools
import random
from operator import getitem

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree

from gaia import GaiaError
from gaia.torch import recording
from gaia.torch.compiler import compile_graph, get_decomposition_table, make_autograd_settings
from gaia.torch.inference import trace_aten_graph

UNINITIALIZED_RESULT_OPS = ("empty", "new_empty", "resize_", "resize_as_")
UNSPECIFIED_TIE_ORDER_OPS = ("topk", "sort", "argsort", "msort")
"""PyTorch does not say which of several equal elements comes first."""


@functools.cache
def load_operators():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {f"{each.name}.{each.variant_test_name}".rstrip("."): each for each in op_db}
    return {name: each for name, each in named.items() if not name.startswith(UNINITIALIZED_RESULT_OPS)}


def list_opinfo_samples(name, dtype, count, differentiate=False):
    operator = load_operators()[name]
    supported = operator.supported_backward_dtypes("cpu") if differentiate else operator.supported_dtypes("cpu")
    if dtype not in supported or (differentiate and not operator.supports_autograd):
        return []
    if dtype == torch.uint8 and ("interpolate" in name or "upsample" in name):
        return []  # The backend keeps these in PyTorch by rewriting Dynamo's graph, which `check` bypasses.
    found = list(operator.sample_inputs("cpu", dtype, requires_grad=differentiate))
    return random.Random(name).sample(found, min(count, len(found)))


def _list_tensors(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _run_with_gradients(function, inputs):
    """Return the results, and the gradients of a fixed random linear combination of them."""
    results = _list_tensors(function(*inputs))
    roots, leaves = [each for each in results if each.requires_grad], [each for each in inputs if each.requires_grad]
    if not roots or not leaves:
        return results, []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in roots]
    return results, torch.autograd.grad(roots, leaves, weights, allow_unused=True, materialize_grads=True)


def _assert_close(found, expected, exact):
    """Assert that the error against float64 is within a small multiple of eager mode's, or of the dtype's epsilon."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not (expected.is_floating_point() or expected.is_complex()):
        assert torch.equal(found, expected)
    elif not torch.allclose(found, expected, 16 * (step := torch.finfo(expected.dtype).eps), 0, equal_nan=True):
        finite = expected.isfinite()
        torch.testing.assert_close(found[~finite], expected[~finite], equal_nan=True)
        exact = exact().to(torch.complex128)[finite]
        allowed = 4 * (expected[finite] - exact).abs().max() + 16 * step * exact.abs().max().clamp(min=1)
        assert (error := (found[finite] - exact).abs().max()) <= allowed, f"off by {error}, not at most {allowed}"


def _widen_precision(x):
    wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return x.detach().to(wide).requires_grad_(x.requires_grad)


def _compile_without_autograd(function, options):
    """Use the inference fast path, on a single-call graph such as Dynamo would produce."""

    def flat(*inputs):
        return tuple(_list_tensors(function(*inputs)))

    def run(*inputs):
        graph, mode = Graph(), FakeTensorMode()
        call = graph.call_function(flat, tuple(graph.placeholder(f"x{n}") for n in range(len(inputs))))
        examples = [mode.from_tensor(each) for each in inputs]
        with mode, enable_python_dispatcher():
            results = flat(*examples)
        parts = [graph.call_function(getitem, (call, n)) for n in range(len(results))]
        for node, example in zip((*call.args, call, *parts), (*examples, results, *results), strict=True):
            node.meta["example_value"] = example
        graph.output(tuple(parts))
        module = trace_aten_graph(GraphModule({}, graph), inputs, get_decomposition_table())
        assert module is not None, "it needs AOTAutograd"
        return compile_graph("inference", options, module)(inputs)

    return run


def check_sample(name, sample, device, operator=None, autograd=True):
    """Return the ATen ops that Gaia ran, or None if it does not support `sample`."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    inputs = _list_tensors(leaves)

    def function(*tensors):
        rest = iter(tensors)
        first, args, kwargs = pytree.tree_unflatten(
            [next(rest) if isinstance(each, torch.Tensor) else each for each in leaves], structure
        )
        return (operator or load_operators()[name])(first, *args, **kwargs)

    before = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
    options = {"strict": True, "device": device}
    compiled = (
        aot_function(function, **make_autograd_settings(options))
        if autograd
        else _compile_without_autograd(function, options)
    )
    with recording() as reports:
        try:
            found = _run_with_gradients(compiled, inputs)
        except Exception as error:
            if (isinstance(error, GaiaError) and "strict" in str(error)) or not reports:
                return None  # Gaia refuses it, or PyTorch cannot trace it.
            raise
    with torch.no_grad():
        for changed, original in zip(inputs, before, strict=True):
            if changed._version and not torch.equal(changed, original):
                changed.copy_(original)
    expected = _run_with_gradients(function, inputs)

    @functools.cache
    def exact():
        try:
            return _run_with_gradients(function, [_widen_precision(each) for each in before])
        except RuntimeError:
            return expected

    for part in (0, 1):
        for number, pair in enumerate(zip(found[part], expected[part], strict=True)):
            if name not in UNSPECIFIED_TIE_ORDER_OPS or (part, number, name != "argsort") == (0, 0, True):
                _assert_close(*(each.detach() for each in pair), lambda p=part, n=number: exact()[p][n].detach())
    return {op for report in reports for op in report.compiled}
