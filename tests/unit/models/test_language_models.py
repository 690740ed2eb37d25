"""Language models, against `transformers`."""

import json
from unittest import mock

import gguf
import numpy as np
import pytest
from tiny_models import (
    CONTEXT_LENGTH,
    LLAMA_3_ROPE,
    PROMPT,
    VOCABULARY_SIZE,
    TinyModel,
    compute_reference_logits,
    decode_with_logits,
)

import gaia
from gaia import GaiaError, models
from gaia.cli.main import main
from gaia.models.gguf_file import read_gguf
from gaia.models.sampling import Sampling, sample_token
from gaia.models.tokenizer import Tokenizer
from gaia.runtime.discovery import choose_device

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
TEXTS = ["Hello,  world!\n\n 12345 isn't   \tit?", "naïve 日本語 🙂<|im_end|> x", " leading and trailing "]


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def smol():
    from gaia.models.huggingface import download_model

    try:
        return download_model(SMOL, progress=False)
    except GaiaError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def plain_file(tmp_path_factory):
    return TinyModel("llama", "f32").write_gguf(tmp_path_factory.mktemp("models") / "plain.gguf")


def assert_follows(model, reference, prompt, count, tolerance):
    tokens, logits = decode_with_logits(model, prompt, count)
    expected = compute_reference_logits(reference, prompt + tokens[:-1])[len(prompt) - 1 :]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)
    assert tokens == expected.argmax(-1).tolist()
    return tokens


def test_real_weights_give_the_logits_and_tokens_of_transformers(transformers, smol, compiled_device):
    model = models.load(smol, compiled_device, context=256, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False))
    assert model.encode(CHAT) == prompt
    reference = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype="float32")
    tokens = assert_follows(model, reference, prompt, 64, 1e-3)
    assert len(tokens) == 64
    assert str(model.generate(CHAT, 8)) == tokenizer.decode(tokens[:8])
    answer = model.generate([{"role": "user", "content": "What is the capital of France?"}], 40)
    assert "Paris" in str(answer) and answer.stopped
    assert str(model.generate(answer.prompt, 40, stop=["Paris"])) == str(answer).partition("Paris")[0]
    assert str(model.generate(answer.prompt, 40, stop="Berlin")) == str(answer)


@pytest.mark.parametrize(("context", "length"), [(16, 10), pytest.param(CONTEXT_LENGTH, 70, marks=pytest.mark.full)])
def test_mixed_schemes_match_their_dequantised_weights(transformers, tmp_path, compiled_device, context, length):
    tiny = TinyModel("llama", "q4_k", {"attn_v": "q6_k", "output": "q8_0", "attn_output": "f16"}, tied=False)
    model = models.load(tiny.write_gguf(tmp_path / "mixed.gguf"), compiled_device, context=context, dtype="float32")
    assert_follows(model, tiny.build_reference(), PROMPT[:length], 6, 1e-4)


@pytest.mark.parametrize(("family", "rope"), [("qwen2", None), ("llama", LLAMA_3_ROPE)])
def test_folders(transformers, tmp_path, family, rope):
    reference = TinyModel(family, "f32", tied=family == "qwen2").build_reference(rope)
    reference.save_pretrained(tmp_path, max_shard_size="2MB")
    assert_follows(models.load(tmp_path, "interpreter", context=40), reference, PROMPT[:35], 2, 1e-4)


def test_qwen_files_keep_their_rows_in_order(transformers, tmp_path):
    tiny = TinyModel("qwen2", "bf16")
    model = models.load(tiny.write_gguf(tmp_path / "qwen.gguf"), "interpreter", context=8)
    assert_follows(model, tiny.build_reference(), PROMPT[:5], 2, 1e-4)


def test_files_scale_rope_by_a_tensor(tmp_path, plain_file):
    factors = np.linspace(1, 8, 32, dtype=np.float32)
    path = TinyModel("llama", "f32").write_gguf(
        tmp_path / "a.gguf", lambda w: w.add_tensor("rope_freqs.weight", factors)
    )
    np.testing.assert_allclose(
        read_gguf(path).rope_frequencies * factors, read_gguf(plain_file).rope_frequencies, rtol=1e-6
    )


def test_quantising_at_load(transformers, plain_file):
    import torch

    reference, kind = TinyModel("llama", "f32").build_reference(), gguf.GGMLQuantizationType.Q4_0
    for each in (each for each in reference.parameters() if each.ndim == 2):
        each.data = torch.from_numpy(gguf.dequantize(gguf.quantize(each.data.numpy(), kind), kind))
    assert_follows(models.load(plain_file, "interpreter", quantize="q4_0", context=8), reference, PROMPT[:5], 2, 1e-4)


def test_new_prompts_compile_nothing_and_reuse_the_cache(plain_file, compiled_device):
    model = models.load(plain_file, compiled_device, context=75)
    first = list(model.tokens(PROMPT))
    assert len(first) == 75 - len(PROMPT) + 1
    with mock.patch.object(gaia.compiler, "compile", side_effect=AssertionError):
        assert list(model.tokens(PROMPT + first[:2])) == first[2:]
        list(model.tokens(PROMPT[::-1][:33], 3))
        assert list(model.tokens(PROMPT)) == first
    texts = [list(model.tokens(PROMPT[:9], 20, temperature=1.0, seed=seed)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.5, 5), Sampling(1.0, 0, 0.6), Sampling(2.0, 9, 0.8)])
def test_sampling_has_the_distribution_of_transformers(transformers, sampling):
    import torch

    logits = np.random.default_rng(0).standard_normal(24).astype(np.float32) * 2
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(None, torch.from_numpy(logits)[None])
    scores = transformers.TopKLogitsWarper(sampling.top_k or 24)(None, scores)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(0).numpy()
    draws, token, counts = np.arange(500, dtype=np.float32) / 500, np.zeros(1, np.int32), np.zeros(24)
    settings, draw = np.float32([sampling.temperature, sampling.top_p]), gaia.jit(sample_token)
    for position in range(500):
        draw(logits, token, np.int32([position]), draws, settings, sampling.count_candidates(24))
        counts[token[0]] += 1
    np.testing.assert_allclose(counts / 500, expected, atol=2.01 / 500)
    assert not counts[expected == 0].any()


def with_tokenizer(kind, tokens, types, **settings):
    def edit(writer):
        writer.add_tokenizer_model(kind)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        for name, value in settings.items():
            getattr(writer, f"add_{name}")(value)

    return edit


def test_file_tokenises_as_its_source_does(smol, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    source = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    source = source.compile() if hasattr(source, "compile") else source
    description = json.loads((smol / "tokenizer.json").read_bytes())
    tokens = [source.id_to_token(each) for each in range(source.get_vocab_size())]
    special = {token["id"] for token in description["added_tokens"]}
    merges = [each if isinstance(each, str) else " ".join(each) for each in description["model"]["merges"]]
    types = [3 if each in special else 1 for each in range(len(tokens))]
    edit = with_tokenizer("gpt2", tokens, types, token_merges=merges, tokenizer_pre="smollm", eos_token_id=2)
    tokenizer = read_gguf(TinyModel("llama", "f32").write_gguf(tmp_path / "smol.gguf", edit)).tokenizer
    assert 2 in tokenizer.stop_token_ids
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == source.encode(text).ids
        pieces = list(tokenizer.decode_stream([], ids))
        assert "".join(pieces) == source.decode(ids) and "\ufffd" not in "".join(pieces) and len(pieces) > 1


def sentence_pieces(**settings):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581abc", "ab", "bc", "\u2581a"]
    tokens += [f"w{number}" for number in range(VOCABULARY_SIZE - len(tokens))]
    scores = [{"bc": -1.0, "ab": -2.0, "\u2581a": -3.0}.get(each, -9.0) for each in tokens]
    types = [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259)
    return with_tokenizer("llama", tokens, types, token_scores=scores, bos_token_id=1, eos_token_id=2, **settings)


def test_sentence_pieces_join_by_score(tmp_path):
    pytest.importorskip("tokenizers")
    tokenizer = read_gguf(TinyModel("llama", "f32").write_gguf(tmp_path / "a.gguf", sentence_pieces())).tokenizer
    ids = tokenizer.encode("abc é")
    assert list(map(tokenizer.backend.id_to_token, ids)) == ["<s>", "\u2581a", "bc", "\u2581", "<0xC3>", "<0xA9>"]
    assert "".join(tokenizer.decode_stream(ids[:3], ids[3:])) == " é"


def test_template_runs_in_a_sandbox():
    with pytest.raises(GaiaError, match=r"chat template failed.*unsafe"):
        Tokenizer(None, "{{ messages.__class__.__mro__ }}", {}, frozenset()).encode_chat(CHAT)


def test_generate_command(tmp_path, capsys):
    pytest.importorskip("tokenizers")
    edit = sentence_pieces(chat_template="{{ bos_token }}{% for m in messages %}{{ m.content }}c{% endfor %}")
    path = TinyModel("llama", "f32").write_gguf(tmp_path / "a.gguf", edit)
    assert main(["generate", str(path), "--prompt", "ab", "-n", "5", "--context", "75"]) == 0
    out, err = capsys.readouterr()
    assert out == f"{models.load(path, context=75).generate('abc', 5)}\n"
    assert "5 new tokens" in err and "tokens/s" in err and "stopped by --max-tokens" in err


def test_stop_string_ends_text_and_command(tmp_path, capsys):
    pytest.importorskip("tokenizers")
    path = TinyModel("llama", "f32", tied=False).write_gguf(tmp_path / "a.gguf", sentence_pieces())
    model = models.load(path, context=75)
    full_text = str(model.generate("abc", 12))
    stop_string = full_text[len(full_text) // 2 :][:4]
    expected = full_text.partition(stop_string)[0]
    answer = model.generate("abc", 12, stop=[stop_string])
    assert "".join(answer) == expected != ""
    assert answer.stopped and len(answer.tokens) < 12
    options = ["-n", "12", "--context", "75", "--stop", "absent", "--stop", stop_string]
    assert main(["generate", str(path), "--prompt", "abc", *options]) == 0
    out, err = capsys.readouterr()
    assert out == f"{expected}\n" and "stopped by" not in err


def cut_to(fraction):
    def make(path):
        contents = TinyModel("llama", "f32").write_gguf(path).read_bytes()
        path.write_bytes(contents[: int(len(contents) * fraction)])

    return make


def with_unknown_scheme(path):
    blocks, kind = np.zeros((VOCABULARY_SIZE, 84), np.uint8), gguf.GGMLQuantizationType.Q2_K
    TinyModel("llama", "f32").write_gguf(
        path, lambda writer: writer.add_tensor("output.weight", blocks, raw_dtype=kind)
    )


def with_extra_tensor(path):
    TinyModel("llama", "f32").write_gguf(
        path, lambda writer: writer.add_tensor("blk.0.ffn_up.bias", np.ones(3, np.float32))
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (cut_to(0.9999), "truncated"),
        (cut_to(0.0001), "truncated"),
        (cut_to(0), "not a GGUF file"),
        (TinyModel("mamba", "f32").write_gguf, "unknown architecture 'mamba'"),
        (with_unknown_scheme, "output.weight is in the unknown scheme 'q2_k'"),
        (with_extra_tensor, "blk.0.ffn_up.bias is no part of an architecture"),
        (lambda path: None, "is no file or directory"),
        (lambda path: path.mkdir(), "has no config.json"),
    ],
)
def test_bad_files_are_named(tmp_path, capsys, make, message):
    make(path := tmp_path / "bad.gguf")
    assert main(["generate", str(path), "--prompt", "a"]) == 1
    assert message in capsys.readouterr().err


def test_truncated_directory_is_rejected(transformers, tmp_path):
    TinyModel("llama", "f32").build_reference().save_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-10])
    with pytest.raises(GaiaError, match=r"model\.safetensors is truncated"):
        models.load(tmp_path)


def test_limits_are_named(plain_file):
    model = models.load(plain_file, context=20)
    for prompt, message in (
        (PROMPT, "70 tokens, but the context holds 20"),
        ([], "empty"),
        ([VOCABULARY_SIZE], "vocabulary"),
    ):
        with pytest.raises(GaiaError, match=message):
            model.tokens(prompt)
    with pytest.raises(GaiaError, match=f"the model's {CONTEXT_LENGTH} tokens"):
        models.load(plain_file, context=CONTEXT_LENGTH + 1)
    with pytest.raises(GaiaError, match="cannot quantise to the scheme 'q3'"):
        models.load(plain_file, quantize="q3")
    with (
        mock.patch.object(choose_device(None), "get_free_bytes", lambda: 1000),
        pytest.raises(GaiaError, match="too large"),
    ):
        models.load(plain_file)
