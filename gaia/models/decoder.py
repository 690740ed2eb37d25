"""A model's weights and KV cache on a device, and its compiled prefill, decode and sampling programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from gaia.dialects.elements import F32, I32, Array, DType
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import get_target
from gaia.frontend.jit import Jitted
from gaia.models import llama
from gaia.models.sampling import Sampling, sample_token
from gaia.runtime.device import Device, DeviceArray
from gaia.runtime.transfers import to_device

_GREEDY = Sampling()
_TENSOR_CORE_PREFILL_TOKENS = 512
_DEFAULT_PREFILL_TOKENS = 32


class Decoder:
    """Generates token ids. The KV cache persists between calls, so the common prefix of two prompts is reused."""

    def __init__(
        self, weights: llama.LlamaWeights, kv_head_count: int, context: int, dtype: DType, device: Device
    ) -> None:
        self.weights = weights
        self.context_length = context
        self.device = device
        self.vocabulary_size: int = weights.embedding.shape[0]
        zeros = np.zeros((context, kv_head_count, 2 * weights.rope_frequencies.shape[0]), dtype)
        kv_cache = tuple((self._upload_array(zeros), self._upload_array(zeros)) for _ in weights.layers)
        token, position = (self._upload_array(np.zeros(1, I32)) for _ in range(2))
        logits = self._upload_array(np.zeros(self.vocabulary_size, F32))
        self.state = llama.DecoderState(kv_cache, token, position, logits)
        has_tensor_cores = get_target(device.target).has_tensor_cores
        self.prefill_length = min(_TENSOR_CORE_PREFILL_TOKENS if has_tensor_cores else _DEFAULT_PREFILL_TOKENS, context)
        """The number of tokens in one prefill chunk, whatever the length of the prompt."""
        self._tokens = self._upload_array(np.zeros(self.prefill_length, I32))
        self._bounds = self._upload_array(np.zeros(2, I32))
        self._uniform_samples = self._upload_array(np.zeros(context + 1, F32))
        self._sampling_settings = self._upload_array(np.zeros(2, F32))
        self._samplers: dict[int, Callable[[], object]] = {}
        self._cached_tokens: list[int] = []

    def _upload_array(self, array: Array) -> DeviceArray:
        return to_device(array, self.device.name)

    def _overwrite_array(self, array: DeviceArray, values: Any) -> None:
        self.device.overwrite_array(array.memory, np.asarray(values, array.dtype))

    def _compile_program(self, function: Callable[..., None], *arguments: Any) -> Callable[[], object]:
        return self.device.record_replay(Jitted(function, self.device.name, strict=True).bind(*arguments))

    @cached_property
    def decode_program(self) -> Callable[[], object]:
        return self._compile_program(llama.decode_token, self.weights, self.state)

    @cached_property
    def prefill_program(self) -> Callable[[], object]:
        return self._compile_program(llama.prefill_tokens, self.weights, self.state, self._tokens, self._bounds)

    def compile_programs(self, sampling: Sampling = _GREEDY) -> None:
        """Build the programs now, rather than when they are first needed."""
        _ = self.prefill_program, self.decode_program, self._prepare_sampler(sampling)

    def check_prompt(self, tokens: Sequence[int]) -> None:
        if not len(tokens):
            raise GaiaError("the prompt is empty")
        if len(tokens) > self.context_length:
            raise GaiaError(f"the prompt has {len(tokens)} tokens, but the context holds {self.context_length}")
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary_size:
            raise GaiaError(f"the prompt has a token outside the model's vocabulary of {self.vocabulary_size}")

    def prefill_prompt(self, tokens: Sequence[int]) -> None:
        """Fill the KV cache for `tokens` and predict the next token. The prefix that is already cached is skipped."""
        self.check_prompt(tokens)
        pairs = zip(self._cached_tokens, tokens[:-1], strict=False)
        prefix_length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        del self._cached_tokens[prefix_length:]
        for start in range(prefix_length, len(tokens), self.prefill_length):
            chunk_start = min(start, self.context_length - self.prefill_length)
            chunk = tokens[chunk_start : chunk_start + self.prefill_length]
            self._overwrite_array(self._tokens, np.pad(chunk, (0, self.prefill_length - len(chunk))))
            self._overwrite_array(self._bounds, [chunk_start, len(chunk) - 1])
            self.prefill_program()
        self._cached_tokens = list(tokens)

    @property
    def last_token(self) -> int:
        """The most recently selected token."""
        return int(self.device.download_array(self.state.token.memory, (1,), I32)[0])

    @property
    def logits(self) -> Array:
        """The logits from which `last_token` was selected."""
        return np.asarray(self.state.logits)

    def _prepare_sampler(self, sampling: Sampling) -> Callable[[], object]:
        if not sampling.temperature:
            return lambda: None
        samples = np.random.default_rng(sampling.seed).random(self.context_length + 1, np.float32)
        self._overwrite_array(self._uniform_samples, samples)
        self._overwrite_array(self._sampling_settings, [max(sampling.temperature, 1e-30), sampling.top_p])
        if (candidate_count := sampling.count_candidates(self.vocabulary_size)) not in self._samplers:
            state = self.state
            arrays = state.logits, state.token, state.position, self._uniform_samples, self._sampling_settings
            self._samplers[candidate_count] = self._compile_program(sample_token, *arrays, candidate_count)
        return self._samplers[candidate_count]

    def generate_tokens(self, tokens: Sequence[int], sampling: Sampling = _GREEDY) -> Iterator[int]:
        """Yield the tokens that follow the prompt `tokens`, until the context is full."""
        run_sampler = self._prepare_sampler(sampling)
        self.prefill_prompt(tokens)
        cached = self._cached_tokens
        run_sampler()
        while True:
            has_capacity = len(cached) < self.context_length
            await_token = self.device.download_async(self.state.token.memory, (1,), I32)
            # A step needs nothing from the host, so a GPU runs the next one while the caller handles this token.
            if runs_ahead := has_capacity and not self.device.shares_host_memory:
                self.decode_program()
                run_sampler()
            yield (token := int(await_token()[0]))
            if self._cached_tokens is not cached:
                raise GaiaError("the model has read another prompt since this text began")
            if not has_capacity:
                return
            if not runs_ahead:
                self.decode_program()
                run_sampler()
            cached.append(token)
