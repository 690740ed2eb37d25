"""Networks whose images get their channels last, against the same layers in PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
from against_numpy import make_random_array

import gaia
from gaia import ops

torch = pytest.importorskip("torch")

GAIA = SimpleNamespace(conv=ops.conv2d, pool=ops.max_pool2d, join=np.concatenate, relu=lambda x: np.maximum(x, 0))
TORCH = SimpleNamespace(conv=torch.conv2d, pool=torch.max_pool2d, join=torch.cat, relu=torch.relu)


def residual(f, x, wide, narrow):
    x = f.pool(f.relu(f.conv(x, wide, padding=1)), 3, 2, 1)
    y = f.relu(f.conv(f.relu(f.conv(x, narrow)), wide, padding=1) + f.conv(x, narrow))
    return (y.mean((2, 3)),)


def joined(f, x, wide, narrow):
    x = f.conv(x, wide)
    y = f.join([x[:, 8:24], f.relu(f.conv(x, narrow[:16]))], 1)
    return f.conv(y, wide, stride=2), x[:, :, ::2]


def depthwise(f, x, wide, narrow):
    x = f.conv(f.relu(f.conv(x, narrow)), wide[:, :1], padding=1, groups=32)
    return (f.conv(f.relu(f.conv(x, narrow)), narrow),)


def flattened(f, x, wide, narrow):
    x = f.relu(f.conv(f.conv(x, wide), wide, stride=2))
    return x.reshape(len(x), -1) * 2, f.conv(x.swapaxes(2, 3), narrow)


@pytest.mark.parametrize("network", [residual, joined, depthwise, flattened])
def test_network_gives_pytorchs_result(device, network):
    scales = {(3, 32, 13, 11): 1, (32, 32, 3, 3): 1 / 16, (32, 32, 1, 1): 1 / 4}
    arguments = [make_random_array(shape, np.float16) * scale for shape, scale in scales.items()]
    nodes = gaia.jit(lambda *arrays: network(GAIA, *arrays)).lower(*arguments, target="sm_90a").ir("opnode")
    assert "x32xf16>" in nodes
    results = gaia.compile(nodes, device)(*arguments)
    expected = network(TORCH, *(torch.from_numpy(each).double() for each in arguments))
    for result, exact in zip(results if len(expected) > 1 else [results], expected, strict=True):
        np.testing.assert_allclose(result, exact, rtol=0, atol=2**-9 * float(exact.abs().max()))
