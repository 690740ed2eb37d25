"""Each setting of a model file that changes the logits is applied as in `transformers`, or refused by name."""

import json

import numpy as np
import pytest
from tiny_models import LLAMA_3_ROPE, PROMPT, TinyModel, compute_reference_logits

from gaia import GaiaError, models

TOKENS = PROMPT[:8]
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def save_model(directory, settings, family="llama", tied=True):
    TinyModel(family, "f32", tied=tied).build_reference().save_pretrained(directory)
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))


def write_gguf(directory, settings):
    def add_settings(writer):
        methods = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in settings.items():
            methods.get(type(value), writer.add_array)(f"llama.{key}", value)

    return TinyModel("llama", "f32").write_gguf(directory / "model.gguf", add_settings)


def assert_logits_match(path, reference, device="interpreter"):
    actual = models.load(path, device, context=len(TOKENS), dtype="float32").logits(TOKENS)
    np.testing.assert_allclose(actual, compute_reference_logits(reference, TOKENS)[-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": LINEAR_ROPE},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 300.0},
        {"rope_parameters": LLAMA_3_ROPE, "original_max_position_embeddings": 16},
        {"rope_parameters": {key: value for key, value in LLAMA_3_ROPE.items() if not key.startswith("original")}},
        {"hidden_act": "swish"},
    ],
)
def test_config_setting_is_applied(transformers, tmp_path, settings):
    save_model(tmp_path, settings)
    assert_logits_match(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("head", ["distinct", "equal", "without_embedding"])
def test_lm_head_in_tied_checkpoint(transformers, tmp_path, head):
    from safetensors.numpy import load_file, save_file

    save_model(tmp_path, {"tie_word_embeddings": True}, tied=False)
    tensors = load_file(tmp_path / "model.safetensors")
    if head == "equal":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    elif head == "without_embedding":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_logits_match(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert (models.load(tmp_path, "interpreter").decoder.weights.head is not None) == (head == "distinct")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "RoPE scaling 'yarn'"),
        ({"rope_parameters": {"full_attention": LINEAR_ROPE}}, "rope_parameters for each layer type"),
        ({"rope_scaling": {"rope_type": "linear", "factor": -1}}, "must be positive"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types = 'linear_attention'"),
        ({"model_type": "llama"}, "attention_bias"),
    ],
)
def test_config_setting_is_refused(transformers, tmp_path, settings, message):
    save_model(tmp_path, settings, "qwen2")
    with pytest.raises(GaiaError, match=message):
        models.load(tmp_path, "interpreter")


def test_sliding_window_limits_context(transformers, tmp_path):
    settings = {"use_sliding_window": True, "sliding_window": len(TOKENS), "layer_types": ["sliding_attention"] * 2}
    save_model(tmp_path, settings, "qwen2")
    assert_logits_match(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    for path in (tmp_path, write_gguf(tmp_path, {"attention.sliding_window": len(TOKENS)})):
        assert models.load(path, "interpreter").decoder.context_length == len(TOKENS)
        with pytest.raises(GaiaError, match="sliding_window of 8 tokens, not 9"):
            models.load(path, "interpreter", context=9)


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({"rope.scale_linear": 4.0}, LINEAR_ROPE),
        ({"rope.scale_linear": 2.0, "rope.scaling.factor": 4.0}, LINEAR_ROPE),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, None),
        ({"expert_count": 0, "attention.causal": True, "rope.dimension_count": 64, "vocab_size": 300}, None),
    ],
)
def test_gguf_setting_is_applied(transformers, tmp_path, settings, rope):
    assert_logits_match(write_gguf(tmp_path, settings), TinyModel("llama", "f32").build_reference(rope))


def test_gguf_attn_factor_scales_cosines_and_sines(transformers, tmp_path, compiled_device):
    reference = TinyModel("llama", "f32").build_reference()
    reference.model.rotary_emb.attention_scaling = 1.25
    assert_logits_match(write_gguf(tmp_path, {"rope.scaling.attn_factor": 1.25}), reference, compiled_device)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.scaling.type", "yarn"),
        ("rope.dimension_count", 32),
        ("rope.scaling.alpha", 1000.0),
        ("attention.causal", False),
        ("attention.scale", 0.5),
        ("attention.max_alibi_bias", 8.0),
        ("attention.sliding_window", [4, 8]),
        ("final_logit_softcapping", 30.0),
    ],
)
def test_gguf_setting_is_refused(tmp_path, key, value):
    with pytest.raises(GaiaError, match=f"the setting llama.{key} "):
        models.load(write_gguf(tmp_path, {key: value}), "interpreter")
