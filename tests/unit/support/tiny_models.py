"""Small models with seeded weights, as GGUF files and as models of `transformers`."""

from dataclasses import dataclass, field

import gguf
import ml_dtypes
import numpy as np
from quantized_blocks import make_random_blocks

LAYER_COUNT, WIDTH, HEAD_COUNT, KV_HEAD_COUNT, HIDDEN_SIZE, VOCABULARY_SIZE, CONTEXT_LENGTH = (
    2,
    256,
    4,
    2,
    512,
    300,
    600,
)
HEAD_SIZE = WIDTH // HEAD_COUNT
PROMPT = np.random.default_rng(1).integers(0, VOCABULARY_SIZE, 70).tolist()

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_HEAD_COUNT * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEAD_COUNT * HEAD_SIZE, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN_SIZE, WIDTH),
    "ffn_up": (HIDDEN_SIZE, WIDTH),
    "ffn_down": (WIDTH, HIDDEN_SIZE),
    "token_embd": (VOCABULARY_SIZE, WIDTH),
    "output": (VOCABULARY_SIZE, WIDTH),
}
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass
class TinyModel:
    family: str
    scheme: str
    others: dict = field(default_factory=dict)
    """Per-matrix overrides of `scheme`."""
    tied: bool = True

    def make_tensors(self):
        """Return the scheme, the stored data and the dequantized values of each tensor, by GGUF name."""
        generator, found = np.random.default_rng(0), {}
        layers = [f"blk.{number}." for number in range(LAYER_COUNT)]
        for name, (rows, columns) in MATRICES.items():
            scheme = self.others.get(name, self.scheme)
            for prefix in (
                layers if "_" in name and name != "token_embd" else [""] * (name != "output" or not self.tied)
            ):
                if scheme in FLOATS:
                    values = (generator.standard_normal((rows, columns)) * columns**-0.5).astype(FLOATS[scheme])
                    stored = values.view(np.uint8)
                else:
                    stored, values = make_random_blocks(scheme, rows, columns, len(found))
                found[f"{prefix}{name}.weight"] = scheme, stored, values.astype(np.float32)
                if self.family == "qwen2" and name in ("attn_q", "attn_k", "attn_v"):
                    found[f"{prefix}{name}.bias"] = "f32", *[generator.uniform(-1, 1, rows).astype(np.float32)] * 2
        for name in ["output_norm", *(prefix + norm for prefix in layers for norm in ("attn_norm", "ffn_norm"))]:
            found[f"{name}.weight"] = "f32", *[generator.uniform(0.5, 1.5, WIDTH).astype(np.float32)] * 2
        return found

    def write_gguf(self, path, edit=lambda writer: None):
        writer = gguf.GGUFWriter(path, self.family)
        writer.add_context_length(CONTEXT_LENGTH)
        writer.add_embedding_length(WIDTH)
        writer.add_block_count(LAYER_COUNT)
        writer.add_head_count(HEAD_COUNT)
        writer.add_head_count_kv(KV_HEAD_COUNT)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(5e4)
        for name, (scheme, stored, _) in self.make_tensors().items():
            if self.family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
                stored = stored.reshape(-1, 2, HEAD_SIZE // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[scheme.upper()])
        edit(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def build_reference(self, rope=None):
        """Build the `transformers` model with the same weights in f32."""
        import torch
        import transformers

        config = transformers.AutoConfig.for_model(
            self.family,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN_SIZE,
            num_hidden_layers=LAYER_COUNT,
            vocab_size=VOCABULARY_SIZE,
            num_attention_heads=HEAD_COUNT,
            num_key_value_heads=KV_HEAD_COUNT,
            max_position_embeddings=CONTEXT_LENGTH,
            rms_norm_eps=1e-5,
            tie_word_embeddings=self.tied,
            rope_parameters={"rope_type": "default", "rope_theta": 5e4, **(rope or {})},
        )
        model, tensors = transformers.AutoModelForCausalLM.from_config(config).eval(), self.make_tensors()
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.family.upper()], LAYER_COUNT)
        for name, parameter in model.named_parameters():
            parameter.data = torch.from_numpy(tensors[names.get_name(name, (".weight", ".bias"))][2])
        return model


def compute_reference_logits(model, tokens):
    """Return the logits after each of `tokens`."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def decode_with_logits(model, prompt, count):
    """The greedy tokens after a prompt, and the logits that each was chosen from."""
    tokens, logits = list(model.tokens(prompt, count)), [model.logits(prompt)]
    while len(logits) < len(tokens):
        model.decoder.decode_program()
        logits.append(model.decoder.logits)
    return tokens, np.stack(logits)
