"""Four well-known networks in plain PyTorch, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD_COUNT = 768, 12


def _make_conv_batch_norm(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    convolution, norm = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters)
    nn.init.kaiming_normal_(convolution.weight)
    nn.init.uniform_(norm.weight, 0.5, 1.0)
    nn.init.normal_(norm.running_mean, std=0.1)
    nn.init.uniform_(norm.running_var, 0.8, 1.2)
    return nn.Sequential(convolution, norm)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = _make_conv_batch_norm(channels, width, 1)
        self.spatial = _make_conv_batch_norm(width, width, 3, stride)
        self.widen = _make_conv_batch_norm(width, 4 * width, 1)
        keeps_shape = channels == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else _make_conv_batch_norm(channels, 4 * width, 1, stride)

    def forward(self, x: Any) -> Any:
        return (self.widen(self.spatial(self.narrow(x).relu()).relu()) + self.shortcut(x)).relu()


def resnet50(depth: int | None) -> nn.Module:
    layers, channels = [_make_conv_batch_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(min(blocks, depth or blocks)):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class TransformerBlock(nn.Module):
    def __init__(self, norm_first: bool, causal: bool = False, gelu: str = "none", packed: bool = True) -> None:
        """`packed` makes q, k and v by one product, as ViT and GPT-2 do. BERT has three."""
        super().__init__()
        self.norm_first, self.causal = norm_first, causal
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH * each) for each in ([3] if packed else [1, 1, 1]))
        self.output, self.first_norm, self.second_norm = (
            nn.Linear(WIDTH, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(WIDTH),
        )
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(gelu), nn.Linear(4 * WIDTH, WIDTH))

    def attend(self, x: Any) -> Any:
        parts = [part for projection in self.projections for part in projection(x).split(WIDTH, -1)]
        q, k, v = (part.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for part in parts)
        return self.output(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))

    def forward(self, x: Any) -> Any:
        if self.norm_first:
            x = x + self.attend(self.first_norm(x))
            return x + self.feed_forward(self.second_norm(x))
        x = self.first_norm(x + self.attend(x))
        return self.second_norm(x + self.feed_forward(x))


def _make_embedding_table(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class Bert(nn.Module):
    def __init__(self, depth: int | None) -> None:
        super().__init__()
        self.tokens, self.positions, self.segments = (
            _make_embedding_table(30522, WIDTH),
            _make_embedding_table(512, WIDTH),
            _make_embedding_table(2, WIDTH),
        )
        self.blocks = nn.Sequential(
            nn.LayerNorm(WIDTH), *(TransformerBlock(False, packed=False) for _ in range(depth or 12))
        )

    def forward(self, tokens: Any) -> Any:
        return self.blocks(F.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]] + self.segments[0])


class VisionTransformer(nn.Module):
    def __init__(self, depth: int | None) -> None:
        super().__init__()
        self.patches, self.first, self.positions = (
            nn.Conv2d(3, WIDTH, 16, 16),
            _make_embedding_table(1, 1, WIDTH),
            _make_embedding_table(197, WIDTH),
        )
        self.blocks = nn.Sequential(*(TransformerBlock(True) for _ in range(depth or 12)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 1000)

    def forward(self, images: Any) -> Any:
        x = torch.cat([self.first.expand(len(images), -1, -1), self.patches(images).flatten(2).transpose(1, 2)], 1)
        return self.head(self.blocks(x + self.positions)[:, 0])


class Gpt2(nn.Module):
    def __init__(self, depth: int | None) -> None:
        super().__init__()
        self.tokens, self.positions = _make_embedding_table(50257, WIDTH), _make_embedding_table(1024, WIDTH)
        self.blocks = nn.Sequential(
            *(TransformerBlock(True, True, "tanh") for _ in range(depth or 12)), nn.LayerNorm(WIDTH)
        )

    def forward(self, tokens: Any) -> Any:
        x = F.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return F.linear(self.blocks(x), self.tokens)


def _make_images(batch: int, _: int) -> Any:
    return torch.randn(batch, 3, 224, 224)


def _make_tokens(batch: int, length: int) -> Any:
    return torch.randint(30000, (batch, length))


NETWORKS: dict[str, tuple[Callable[[int | None], nn.Module], Callable[[int, int], Any]]] = {
    "resnet50": (resnet50, _make_images),
    "bert": (Bert, _make_tokens),
    "vit": (VisionTransformer, _make_images),
    "gpt2": (Gpt2, _make_tokens),
}
"""How to make each with a given number of blocks, and its input for a batch size and a sequence length."""
