"""A bf16 decoder on random weights, in three stages that torch.compile fuses.

One layer is compiled and reused for the rest. It is compiled as two halves around the attention call, so
that another attention backend or context length needs no new compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5
ARGMAX_CHUNK = 128  # divides every preset's vocabulary


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    qk_norm: bool = False
    qkv_bias: bool = False


PRESETS = {
    "tiny": Shape(64, 96, 2, 4, 2, 32, 256, qk_norm=True, qkv_bias=True),
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 64, 49152),
    "llama-3.2-1b": Shape(2048, 8192, 16, 32, 8, 64, 128256),
    "llama-3.1-8b": Shape(4096, 14336, 32, 32, 8, 128, 128256),
    "qwen3-0.6b": Shape(1024, 3072, 28, 16, 8, 128, 151936, qk_norm=True),
    "qwen3-1.7b": Shape(2048, 6144, 28, 16, 8, 128, 151936, qk_norm=True),
    "qwen3-8b": Shape(4096, 12288, 36, 32, 8, 128, 151936, qk_norm=True),
    "qwen2.5-7b": Shape(3584, 18944, 28, 28, 4, 128, 152064, qkv_bias=True),
    "mistral-small-24b": Shape(5120, 32768, 40, 32, 8, 128, 131072),
}


def normal(*size: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return torch.empty(size, dtype=torch.bfloat16).normal_(mean, std)


def matrix(rows: int, columns: int) -> Tensor:
    return normal(rows, columns, std=columns**-0.5)


def gain(size: int) -> Tensor:
    return normal(size, mean=1.0, std=0.1)


class Projection:
    """Projections of one input as one product; `widths` are their numbers of outputs."""

    def __init__(self, weight: Tensor, widths: list[int]) -> None:
        self.weight = weight
        self.widths = widths

    def apply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class Layer(NamedTuple):
    attn_norm: Tensor
    qkv: Projection
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class Model(NamedTuple):
    shape: Shape
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    lm_head: Tensor

    def bytes_per_step(self) -> int:
        """Every weight but the embedding table, of which a step reads only its rows."""
        parts = [self.final_norm, self.lm_head, *(part for layer in self.layers for part in layer)]
        tensors = [part.weight if isinstance(part, Projection) else part for part in parts]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def random_model(s: Shape) -> Model:
    def projection(inputs: int, *widths: int) -> Projection:
        return Projection(matrix(sum(widths), inputs), list(widths))

    q_width, kv_width = s.heads * s.head_dim, s.kv_heads * s.head_dim
    layers = [
        Layer(
            attn_norm=gain(s.hidden),
            qkv=projection(s.hidden, q_width, kv_width, kv_width),
            qkv_bias=normal(q_width + 2 * kv_width, std=0.1) if s.qkv_bias else None,
            q_norm=gain(s.head_dim) if s.qk_norm else None,
            k_norm=gain(s.head_dim) if s.qk_norm else None,
            out=projection(q_width, s.hidden),
            mlp_norm=gain(s.hidden),
            gate_up=projection(s.hidden, s.intermediate, s.intermediate),
            down=projection(s.intermediate, s.hidden),
        )
        for _ in range(s.layers)
    ]
    return Model(s, normal(s.vocab, s.hidden), layers, gain(s.hidden), matrix(s.vocab, s.hidden))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight).to(x.dtype)


def rope(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    swapped = torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)
    return (x * cos + swapped * signed_sin).to(x.dtype)


def before_attention(
    x: Tensor, delta: Tensor, layer: Layer, rotation: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds the previous layer's output, puts K and V into their slots of the cache, and returns (x, Q)."""
    rows, kv_heads = slots.shape
    x = x + delta
    qkv = layer.qkv.apply(rms_norm(x, layer.attn_norm))
    if layer.qkv_bias is not None:
        qkv = qkv + layer.qkv_bias
    qkv = qkv.reshape(rows, -1, keys.shape[1])
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = rms_norm(q, layer.q_norm), rms_norm(k, layer.k_norm)
    cos, signed_sin = rotation
    keys[slots] = rope(k, cos, signed_sin)
    values[slots] = v
    return x, rope(q, cos, signed_sin)


def after_attention(x: Tensor, attended: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """Returns (x, MLP output); the caller's next norm absorbs their sum."""
    # Adding in float32 fuses the sum into the norm; in bf16 it becomes a copy and an addmm.
    x = (x.float() + layer.out.apply(attended)).to(x.dtype)
    gate, up = layer.gate_up.apply(rms_norm(x, layer.mlp_norm)).chunk(2, dim=-1)
    return x, layer.down.apply(F.silu(gate) * up)


def head(x: Tensor, delta: Tensor, norm: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (logits, tokens). The argmax has two stages so that it spreads over the GPU."""
    logits = F.linear(rms_norm(x + delta, norm), weight)
    maxima, offsets = logits.unflatten(-1, (-1, ARGMAX_CHUNK)).max(-1)
    chunk = maxima.argmax(-1, keepdim=True)
    return logits, (chunk * ARGMAX_CHUNK + offsets.gather(-1, chunk)).squeeze(-1)


Stages = tuple[Callable[..., tuple[Tensor, Tensor]], ...]
EAGER: Stages = (before_attention, after_attention, head)
