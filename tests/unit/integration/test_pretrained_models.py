"""Published models with their real weights, which are downloaded. No op may be left to PyTorch."""

import numpy as np
import pytest
from counting import count_compilations

import gaia

pytestmark = pytest.mark.full

SENTENCES = ["A compiler turns programs into kernels.", "The quick brown fox jumps over the lazy dog, twice a day."]


def compiled(model, device):
    import torch

    torch.compiler.reset()
    return torch.compile(model, backend="gaia", fullgraph=True, options={"strict": True, "device": device})


def assert_agrees(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * float(abs(expected).max()))


def test_minilm_agrees_with_onnxruntime(device):
    onnxruntime, transformers = pytest.importorskip("onnxruntime"), pytest.importorskip("transformers")
    name = "Xenova/all-MiniLM-L6-v2"
    path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "onnx/model.onnx")
    tokenizer, session = transformers.AutoTokenizer.from_pretrained(name), onnxruntime.InferenceSession(path)
    model = gaia.compile(path, device)
    for sentences in (SENTENCES, SENTENCES[:1]):
        inputs = dict(tokenizer(sentences, padding=True, return_tensors="np", return_token_type_ids=True))
        assert_agrees(model(**inputs), session.run(None, inputs)[0])


def test_minilm_takes_fifty_lengths_in_four_programs(compiled_device):
    onnxruntime, hub = pytest.importorskip("onnxruntime"), pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, session = gaia.compile(path, compiled_device), onnxruntime.InferenceSession(path)
    with count_compilations() as built:
        for length in range(17, 512, 10):
            tokens = np.random.default_rng(length).integers(30000, size=(1, length))
            inputs = {"input_ids": tokens, "attention_mask": tokens // 3000 % 9 // 8 ^ 1, "token_type_ids": tokens % 2}
            assert_agrees(model(**inputs), session.run(None, inputs)[0])
    assert len(built) == 4


def resnet18(weights, x):
    import torch.nn.functional as F

    def layer(x, conv, norm, stride):
        filters = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{each}"] for each in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, filters, None, stride, filters.shape[-1] // 2), *statistics)

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (layer(y, f"{block}.conv2", f"{block}.bn2", 1) + shortcut).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_resnet18_agrees_with_eager(device):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    weights = pytest.importorskip("safetensors.torch").load_file(path)
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert_agrees(compiled(resnet18, device)(weights, images), resnet18(weights, images))


def test_gpt2_agrees_with_eager(device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES[1], return_tensors="pt")
    with torch.no_grad():
        assert_agrees(compiled(model, device)(**inputs).logits, model(**inputs).logits)
