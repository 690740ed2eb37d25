"""Tokenizers, chat templates, streaming and stop strings. Comparisons are against `transformers`."""

import json
import random
from pathlib import Path

import pytest

from gaia import GaiaError
from gaia.models.gguf_tokenizer import build_tokenizer
from gaia.models.huggingface_tokenizer import read_tokenizer
from gaia.models.stopping import StopCriteria

pytest.importorskip("tokenizers")

SPACE = "\u2581"
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
TOKENS = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, "a", "b", f"{SPACE}a", "ab"]
TOKEN_IDS = {token: token_id for token_id, token in enumerate(TOKENS)}
TEXTS = ["a b", " ab  a", "<s>a</s> b<s>b", "b\n日本語 🙂", "a<extra>b"]
MESSAGES = [{"role": "user", "content": "a <b> é", "tool_calls": None}, {"role": "assistant", "content": "b"}]
PADDING = {"strategy": {"Fixed": 32}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}


def make_added_token(content):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, "special": True, **flags}


def write_tokenizer(directory, settings, **spec_overrides):
    """tokenizer.json has the layout of Llama 2's, whose normalizer prepends a space after each special token."""
    normalizers = [
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ]
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": TOKEN_IDS[token], **make_added_token(token)} for token in SPECIAL_TOKENS],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": TOKEN_IDS, "merges": [f"{SPACE} a", "a b"], "byte_fallback": True},
    }
    (directory / "tokenizer.json").write_text(json.dumps(spec | spec_overrides))
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"} | settings))
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"}))


def load_tokenizer(directory):
    return read_tokenizer(directory, {"model_type": "llama"})


def load_reference(directory):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(directory)


def build_sentencepiece_tokenizer(**settings):
    types = [2, 3, 3, *[6] * 256, *[1] * 5]
    values = {"model": "llama", "tokens": TOKENS, "scores": [0.0] * len(TOKENS), "token_type": types, **settings}
    return build_tokenizer(lambda key, default=None: values.get(key.removeprefix("ggml."), default), Path("a.gguf"))


def build_byte_level_tokenizer():
    """Token `n` is the byte `n`, and token 256 is a space with the first byte of `日`."""
    characters = list(pytest.importorskip("gguf.vocab").bytes_to_unicode().items())
    tokens = [character for _, character in sorted(characters)]
    pair = [tokens[0x20], tokens[0xE6]]
    values = {"ggml.model": "gpt2", "ggml.tokens": [*tokens, "".join(pair)], "ggml.merges": [" ".join(pair)]}
    return build_tokenizer(lambda key, default=None: values.get(key, default), Path("a.gguf"))


@pytest.mark.parametrize(
    ("settings", "spec_overrides"),
    [
        ({}, {}),
        ({"legacy": False}, {}),
        ({"legacy": True}, {}),
        ({"add_prefix_space": False}, {}),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}, {}),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, {"padding": PADDING, "truncation": TRUNCATION}),
        ({"added_tokens_decoder": {str(len(TOKENS)): make_added_token("<extra>")}}, {}),
        ({"additional_special_tokens": ["ab"]}, {}),
    ],
)
def test_encoding_matches_transformers(tmp_path, settings, spec_overrides):
    write_tokenizer(tmp_path, settings, **spec_overrides)
    tokenizer = load_tokenizer(tmp_path)
    reference = load_reference(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text), text


def test_non_legacy_tokenizer_adds_no_space_after_special_token(tmp_path):
    write_tokenizer(tmp_path, {"legacy": False}, padding=PADDING, truncation=TRUNCATION)
    assert [TOKENS[token] for token in load_tokenizer(tmp_path).encode("b</s>b")] == [SPACE, "b", "</s>", "b"]


def test_split_special_tokens_is_refused(tmp_path):
    write_tokenizer(tmp_path, {"split_special_tokens": True})
    with pytest.raises(GaiaError, match="split_special_tokens"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none %}a{% endif %}{% if documents is not none %}b{% endif %}.",
        "{% set x = 'a' %}{% for m in messages %}{% generation %}\n{% set x = 'b' %}{{ m.content }}"
        "{% endgeneration %}\n{{ x }}{% endfor %}",
        "{{ bos_token }}{{ unk_token }}{{ eos_token }}{{ pad_token }}",
        "{{ messages | tojson }}{{ messages[1] | tojson(indent=2) }}{{ 'tool_calls' in messages[0] }}",
    ],
)
def test_chat_template_matches_transformers(tmp_path, template):
    write_tokenizer(tmp_path, {"chat_template": template})
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "</s>"}}))
    expected = load_reference(tmp_path).apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert load_tokenizer(tmp_path).encode_chat(MESSAGES) == expected


def test_text_files_may_have_bom_and_crlf(tmp_path):
    (directory := tmp_path / "modèle é").mkdir()
    write_tokenizer(directory, {})
    (directory / "chat_template.jinja").write_text("{% if true %}\na\nb{% endif %}\n")
    for path in directory.iterdir():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert [TOKENS[token] for token in load_tokenizer(directory).encode_chat(MESSAGES)] == [f"{SPACE}a", "<0x0A>", "b"]


def test_gguf_special_tokens_are_applied():
    template = "{{ unk_token }}{{ pad_token }}{% generation %}{{ bos_token }}{% endgeneration %}"
    tokenizer = build_sentencepiece_tokenizer(chat_template=template, padding_token_id=2, add_eos_token=True)
    assert tokenizer.encode_chat(MESSAGES) == [0, 2, 1]
    assert tokenizer.encode("a") == [1, TOKEN_IDS[f"{SPACE}a"], 2]


@pytest.mark.parametrize("build", [build_sentencepiece_tokenizer, build_byte_level_tokenizer])
def test_stream_completes_prompt_at_every_split(build):
    tokenizer = build()
    text = "a 日本語🙂\n\n ab  é 日a"
    tokens = tokenizer.encode(text)
    token_bytes = [bytes([byte]) for byte in range(256)]
    if build is build_byte_level_tokenizer:
        token_bytes.append(b" \xe6")
    else:
        token_bytes = [b""] * 3 + token_bytes + [token.replace(SPACE, " ").encode() for token in TOKENS[259:]]
    for index in range(len(tokens) + 1):
        prompt_text = b"".join(token_bytes[token] for token in tokens[:index]).decode(errors="ignore").removeprefix(" ")
        assert prompt_text + "".join(tokenizer.decode_stream(tokens[:index], tokens[index:])) == text, index


def test_stream_isolates_invalid_bytes_and_skips_special_tokens():
    tokenizer = build_sentencepiece_tokenizer()
    invalid_byte = TOKEN_IDS["<0xFF>"]
    word = TOKEN_IDS[f"{SPACE}a"]
    assert "".join(tokenizer.decode_stream(tokenizer.encode("日本語"), [invalid_byte, word])) == "\ufffd a"
    assert "".join(tokenizer.decode_stream(tokenizer.encode("a\ufffd"), [word])) == " a"
    assert "".join(tokenizer.decode_stream([invalid_byte] * 5, [TOKEN_IDS["<0x0A>"], word])) == "\n a"
    assert "".join(tokenizer.decode_stream([word, *[2] * 10], [*[1] * 10, word, len(TOKENS), word])) == " a a"


def test_stop_strings_truncate_text_across_pieces():
    generator = random.Random(0)
    for _ in range(300):
        pieces = ["".join(generator.choices("abc", k=generator.randint(1, 3))) for _ in range(6)]
        strings = tuple("".join(generator.choices("abc", k=3)) for _ in range(2))
        text = "".join(pieces)
        end = min((text.index(string) for string in strings if string in text), default=len(text))
        assert "".join(StopCriteria(frozenset(), strings).truncate_text(pieces)) == text[:end]


@pytest.mark.parametrize(
    ("stop", "expected_tokens"),
    [(None, {2}), ("ab", {2}), (["a", "b"], {2}), (["<s>"], {1, 2}), ([7], {7}), ([7, "a"], {7}), ([], set())],
)
def test_stop_strings_keep_end_token(stop, expected_tokens):
    assert StopCriteria.parse(stop, build_sentencepiece_tokenizer()).tokens == expected_tokens


@pytest.mark.parametrize("stop", ["", [""], [1.5], [[1, 2]]])
def test_stop_rejects_invalid_item(stop):
    with pytest.raises(GaiaError, match="stop takes token ids and non-empty strings"):
        StopCriteria.parse(stop, build_sentencepiece_tokenizer())
