"""The Python API: load a language model and generate text."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gaia.dialects.elements import BF16, F16, F32, Array, DType
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import get_target
from gaia.models import huggingface
from gaia.models.checkpoint import Checkpoint
from gaia.models.decoder import Decoder
from gaia.models.gguf_file import read_gguf
from gaia.models.loading import WeightUploader
from gaia.models.sampling import Sampling
from gaia.models.stopping import Stop, StopCriteria
from gaia.models.tokenizer import Tokenizer
from gaia.ops.quantized import check_rounding_scheme
from gaia.runtime.discovery import choose_device

type Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
"""Plain text; a conversation of messages, each with a "role" and a "content"; or tokens."""

DEFAULT_CONTEXT = 4096


class Text:
    """Text that is generated lazily: iterate to stream its pieces, or call `str` for all of it."""

    def __init__(self, model: LanguageModel, prompt: list[int], tokens: Iterator[int], stop: StopCriteria) -> None:
        self.prompt = prompt
        self.tokens = list[int]()
        self.stopped = False
        """Whether it ended at a stop token or string, rather than at the limit or the end of the context."""
        self.prompt_seconds = self.step_seconds = 0.0
        self.steps = 0
        self._pieces: list[str] = []
        pieces = model.tokenizer.decode_stream(prompt, self._time_tokens(tokens, stop.tokens))
        self._stream = self._truncate_text(pieces, stop)

    def _truncate_text(self, pieces: Iterator[str], stop: StopCriteria) -> Iterator[str]:
        if (yield from stop.truncate_text(pieces)):
            self.stopped = True

    def _time_tokens(self, tokens: Iterator[int], stop_tokens: frozenset[int]) -> Iterator[int]:
        start = time.perf_counter()
        for self.steps, token in enumerate(tokens):
            if self.steps:
                self.step_seconds += time.perf_counter() - start
            else:
                self.prompt_seconds = time.perf_counter() - start
            if token in stop_tokens:
                self.stopped = True
                return
            self.tokens.append(token)
            yield token
            start = time.perf_counter()

    def __iter__(self) -> Iterator[str]:
        for piece in self._stream:
            self._pieces.append(piece)
            yield piece

    def __str__(self) -> str:
        self._pieces += self._stream
        return "".join(self._pieces)


class LanguageModel:
    """A decoder and its tokenizer. It has one KV cache, so it generates one text at a time."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer | None) -> None:
        self.decoder = decoder
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise GaiaError("the model's files have no tokenizer, so it accepts and returns only tokens")
        return self._tokenizer

    def encode(self, prompt: Prompt) -> list[int]:
        items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt)
        elif all(isinstance(item, int | np.integer) for item in items):
            tokens = list(map(int, items))
        elif all(isinstance(item, Mapping) for item in items):
            tokens = self.tokenizer.encode_chat(items)
        else:
            raise GaiaError("a prompt is a string, a list of messages or a list of tokens")
        self.decoder.check_prompt(tokens)
        return tokens

    def logits(self, prompt: Prompt) -> Array:
        """Return the logits of the token that follows `prompt`."""
        self.decoder.prefill_prompt(self.encode(prompt))
        return self.decoder.logits

    def tokens(self, prompt: Prompt, max_tokens: int | None = None, **sampling: Any) -> Iterator[int]:
        """Yield the tokens that follow `prompt`, including stop tokens. `sampling` has the fields of `Sampling`."""
        if max_tokens is not None and max_tokens < 0:
            raise GaiaError(f"the number of tokens must be 0 or more, not {max_tokens}")
        return islice(self.decoder.generate_tokens(self.encode(prompt), Sampling(**sampling)), max_tokens)

    def generate(self, prompt: Prompt, max_tokens: int | None = None, stop: Stop = None, **sampling: Any) -> Text:
        """Return the text that follows `prompt`, up to a token or string in `stop`.

        Token ids in `stop` replace the model's end tokens. Strings apply in addition to the tokens.
        """
        tokens = self.encode(prompt)
        return Text(self, tokens, self.tokens(tokens, max_tokens, **sampling), StopCriteria.parse(stop, self.tokenizer))


def _read_checkpoint(model: str | os.PathLike[str], progress: bool) -> Checkpoint:
    path = Path(model).expanduser()
    if path.is_file():
        return read_gguf(path)
    if path.is_dir():
        return huggingface.read_directory(path)
    if not isinstance(model, str) or path.suffix == ".gguf" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise GaiaError(f"'{model}' is no file or directory, nor a Hugging Face name such as OWNER/MODEL")
    return huggingface.read_directory(huggingface.download_model(model, progress))


def _choose_activation_dtype(requested: Any, scheme: str, target: str) -> DType:
    if requested is None:
        return {"f32": F32, "f16": F16}.get(scheme, BF16) if get_target(target).has_tensor_cores else F32
    for dtype in (F32, F16, BF16):
        if requested in (dtype.name, dtype, dtype.type):
            return dtype
    raise GaiaError(f"the dtype must be float32, float16 or bfloat16, not {requested}")


def _choose_context(context: int | None, checkpoint: Checkpoint) -> int:
    window = checkpoint.sliding_window or checkpoint.context_length
    if context is None:
        return min(checkpoint.context_length, window, DEFAULT_CONTEXT)
    if not 0 < context <= checkpoint.context_length:
        raise GaiaError(f"the context must be from 1 to the model's {checkpoint.context_length} tokens, not {context}")
    if context > window:
        raise GaiaError(f"the context must be at most the model's sliding_window of {window} tokens, not {context}")
    return context


def load(
    model: str | os.PathLike[str],
    device: str | None = None,
    *,
    quantize: str | None = None,
    context: int | None = None,
    dtype: Any = None,
    progress: bool = False,
) -> LanguageModel:
    """Load a model from a GGUF file, a Hugging Face directory, or a Hugging Face name.

    `quantize` names a scheme for the matrices that the files store as floats. `context` is the maximum total number of
    prompt and generated tokens. `dtype` is the type of the KV cache and of matmul inputs.
    """
    if quantize is not None:
        check_rounding_scheme(quantize := quantize.lower())
    selected = choose_device(device)
    checkpoint = _read_checkpoint(model, progress)
    context = _choose_context(context, checkpoint)
    uploader = WeightUploader(checkpoint, selected.name, quantize)
    dtype = _choose_activation_dtype(dtype, uploader.get_scheme("blk.0.ffn_up.weight"), selected.target)
    head_size = 2 * len(checkpoint.rope_frequencies)
    cache_bytes = 2 * checkpoint.layer_count * context * checkpoint.kv_head_count * head_size * dtype.itemsize
    if (free := selected.get_free_bytes()) is not None and uploader.total_bytes + cache_bytes > free:
        needs = f"its weights take {uploader.total_bytes / 1e9:.2f} GB and its cache {cache_bytes / 1e9:.2f} GB"
        advice = "quantize it, or shorten the context"
        raise GaiaError(f"the model is too large for the {free / 1e9:.2f} GB of {selected.name}: {needs}; {advice}")
    selected.reserve_memory(uploader.total_bytes + cache_bytes)
    decoder = Decoder(uploader.load_weights(progress), checkpoint.kv_head_count, context, dtype, selected)
    return LanguageModel(decoder, checkpoint.tokenizer)
