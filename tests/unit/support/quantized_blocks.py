"""Random blocks of each scheme, and their values according to the gguf package."""

import gguf
import numpy as np

F16_FIELD_OFFSETS = {
    "q4_0": [0], "q4_1": [0, 2], "q5_0": [0], "q5_1": [0, 2], "q8_0": [0],
    "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208],
}  # fmt: skip


def make_random_blocks(scheme, rows, columns, seed=0):
    """Return the packed bytes and the dequantized weights, whose standard deviation is about 1 / sqrt(columns)."""
    kind, generator = gguf.GGMLQuantizationType[scheme.upper()], np.random.default_rng(seed)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (rows, columns // block, size), np.uint8)
    factors = generator.uniform(-1, 1, (len(F16_FIELD_OFFSETS[scheme]), rows, columns // block, 1))
    for _ in range(2):
        for offset, factor in zip(F16_FIELD_OFFSETS[scheme], factors, strict=True):
            blocks[..., offset : offset + 2] = factor.astype(np.float16).view(np.uint8)
        weights = gguf.dequantize(blocks.reshape(rows, -1), kind)
        factors /= weights.std() * columns**0.5
    return blocks.reshape(rows, -1), weights
