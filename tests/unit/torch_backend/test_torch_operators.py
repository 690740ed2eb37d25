"""PyTorch's own OpInfo samples, against eager mode. `--full` takes every operator; otherwise a seeded few."""

import random
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

import opinfo_samples  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch._inductor import inductor_prims  # noqa: E402

from gaia.torch.ops import TRANSLATIONS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore", "error:internal error:RuntimeWarning")

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64

CHECKED_WITH_THE_BACKEND = (
    "_scaled_dot_product",
    "_native_multi_head",
    "_transformer",
    "sym_",
    "_assert",
    "true_divide",
)
"""Prefixes of the ops that only whole modules, symbolic sizes or a GPU bring."""


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True, **options)


BEYOND_OPINFO = {
    "__lshift__": lambda x: (x * 9).long() << 2,
    "__rshift__": lambda x: (x * 9).long() >> 1,
    "prims.fma": lambda x: inductor_prims.fma(*[x.detach()] * 3),
    "view.dtype": lambda x: x.view(torch.int32),
    "empty_strided": lambda x: torch.empty_strided(x.shape, (900, 200, 20, 2)).copy_(x),
    "as_strided_copy": lambda x: torch.as_strided_copy(x.detach() * 2, (3, 3), (2, 5), 1),
    "as_strided_scatter": lambda x: torch.as_strided_scatter(
        x.detach() * 2, x.detach()[0, 0, :3, :3], (3, 3), (9, 2), 1
    ),
    "prims.iota": lambda x: torch.ops.prims.iota(
        4, start=2, step=3, dtype=torch.int64, device=x.device, requires_grad=False
    ),
    "_upsample_bilinear2d_aa": lambda x: F.interpolate(x.detach(), (3, 11), mode="bilinear", antialias=True),
    "_upsample_bicubic2d_aa": lambda x: F.interpolate(x.detach(), None, (0.7, 1.3), "bicubic", antialias=True),
    "_scaled_dot_product_flash_attention_for_cpu": lambda x: attend(x, x.cos(), x.sin(), is_causal=True),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda x: attend(x, x, -x, attn_mask=x[0, 0, :, :6] > 0.8),
}
"""By the op that each reaches."""


def run(names, device, count, cases):
    """The ATen ops that Gaia ran, and the number of samples."""
    reached, checked, failures = set(), 0, []
    for name in names:
        for dtype, differentiate, autograd in cases:
            for sample in opinfo_samples.list_opinfo_samples(name, dtype, count, differentiate):
                try:
                    ops = opinfo_samples.check_sample(name, sample, device, autograd=autograd)
                except Exception as error:
                    failures.append(f"{name} {dtype} {sample.summary()}: {error}")
                else:
                    reached, checked = reached | (ops or set()), checked + bool(ops)
    assert not failures, "\n".join(failures)
    return reached, checked


EVERY_CASE = [(torch.float32, True, True), *((dtype, False, way) for dtype in DTYPES for way in (True, False))]
"""A dtype, whether to differentiate, and whether to go through AOTAutograd."""


def test_operator_sample(device):
    generator, expected, checked = random.Random(device), 60 if device == "interpreter" else 15, 0
    for name in generator.sample(sorted(opinfo_samples.load_operators()), 4 * expected):
        if checked < expected:
            checked += run([name], device, 1, [generator.choice(EVERY_CASE[:3] * 4 + EVERY_CASE)])[1]
    assert checked == expected


@pytest.mark.parametrize("name", BEYOND_OPINFO)
def test_ops_that_the_samples_miss(name):
    x = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    reached = opinfo_samples.check_sample(
        name, SimpleNamespace(input=x, args=(), kwargs={}), "interpreter", BEYOND_OPINFO[name]
    )
    assert any(name in each for each in reached)


@pytest.mark.full
def test_operator_sweep(device):
    reached, _ = run(opinfo_samples.load_operators(), device, 4, EVERY_CASE)
    overloads = {name.removeprefix("aten.") for name in reached}
    unreached = set(TRANSLATIONS) - overloads - {name.rpartition(".")[0] for name in overloads}
    assert not [name for name in unreached if not name.startswith((*CHECKED_WITH_THE_BACKEND, *BEYOND_OPINFO))]
