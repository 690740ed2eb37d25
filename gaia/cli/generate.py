"""`gaia generate`: streams the generated text to standard output, and statistics to standard error."""

import argparse
import sys
from dataclasses import asdict

from gaia import models
from gaia.dialects.errors import GaiaError


def generate_text(options: argparse.Namespace) -> int:
    sampling = models.Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    if not sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        raise GaiaError("--top-k and --top-p need a --temperature above 0")
    text = sys.stdin.read() if options.prompt == "-" else options.prompt
    settings = {name: getattr(options, name) for name in ("quantize", "context", "dtype")}
    model = models.load(options.model, options.device, progress=sys.stderr.isatty(), **settings)
    messages = [{"role": "user", "content": text}]
    if options.system is not None:
        messages.insert(0, {"role": "system", "content": options.system})
    is_chat = options.system is not None or not (options.raw or model.tokenizer.chat_template is None)
    generation = model.generate(
        messages if is_chat else text, options.max_tokens, options.stop or None, **asdict(sampling)
    )
    model.decoder.compile_programs(sampling)
    for chunk in generation:
        print(chunk, end="", flush=True)
    print(flush=True)
    statistics = f"{len(generation.prompt)} prompt tokens in {generation.prompt_seconds:.3f} s"
    statistics += f"; {len(generation.tokens)} new tokens"
    if generation.steps:
        statistics += f" at {generation.steps / generation.step_seconds:.1f} tokens/s"
    if not generation.stopped:
        limit = "--max-tokens" if len(generation.tokens) == options.max_tokens else "the end of --context"
        statistics += f"; stopped by {limit}"
    print(f"{statistics} ({model.decoder.device.name})", file=sys.stderr)
    return 0
