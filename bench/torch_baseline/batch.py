"""A batch's KV cache, the ways to attend over it, and one greedy step."""

import itertools
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .model import Model, Shape, Stages, normal

ROPE_THETA = 500_000.0
SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
ATTENTIONS = [*SDPA_BACKENDS, "varlen"]


class Batch:
    """Decodes the last position of each context, or prefills the whole of one context.

    A layer's keys lie without padding as [sequence][KV head][position][head_dim], and so do its values.
    """

    def __init__(self, shape: Shape, contexts: list[int], prefill: bool = False) -> None:
        self.shape, self.contexts, self.prefill = shape, contexts, prefill
        lengths = torch.tensor(contexts)
        self.head_starts = F.pad(lengths.repeat_interleave(shape.kv_heads).cumsum(0), (1, 0)).int()
        self.query_starts = torch.arange(len(self.head_starts), dtype=torch.int32)
        positions = torch.arange(contexts[0]) if prefill else lengths - 1
        self.slots = self.head_starts[:-1].view(-1, shape.kv_heads) + positions[:, None]

        frequencies = ROPE_THETA ** (-torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        self.rotation = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])

        size = sum(contexts) * shape.kv_heads, shape.head_dim
        self.caches = [(normal(*size), normal(*size)) for _ in range(shape.layers)]
        for cache in itertools.chain(*self.caches):
            torch._dynamo.maybe_mark_dynamic(cache, 0)
        self.tokens = torch.randint(shape.vocab, positions.shape)
        self.no_delta = torch.zeros(len(positions), shape.hidden, dtype=torch.bfloat16)

    def cache_bytes(self) -> int:
        return sum(cache.nbytes for cache in itertools.chain(*self.caches))

    def step(self, model: Model, stages: Stages, attention: str | None = None) -> Tensor:
        """Returns the logits. Decoding also replaces `tokens` by their successors."""
        before, after, finish = stages
        attend = self._varlen if attention == "varlen" else self._causal if self.prefill else self._by_length
        x, delta = F.embedding(self.tokens, model.embedding), self.no_delta
        with sdpa_kernel(SDPA_BACKENDS[attention]) if attention in SDPA_BACKENDS else nullcontext():
            for layer, (keys, values) in zip(model.layers, self.caches, strict=True):
                x, q = before(x, delta, layer, self.rotation, keys, values, self.slots)
                x, delta = after(x, attend(q, keys, values).reshape(len(x), -1), layer)
        if self.prefill:
            x, delta = x[-1:], delta[-1:]
        logits, tokens = finish(x, delta, model.final_norm, model.lm_head)
        if not self.prefill:
            self.tokens.copy_(tokens)
        return logits

    def _causal(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        k, v = (cache.view(1, self.shape.kv_heads, len(q), -1) for cache in (keys, values))
        q = q[None].transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def _by_length(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """One call for each run of equal contexts, so that the backend splits each length its own way."""
        outputs, row, slot = [], 0, 0
        for context, run in itertools.groupby(self.contexts):
            rows = len(list(run))
            end = slot + rows * self.shape.kv_heads * context
            k, v = (cache[slot:end].view(rows, self.shape.kv_heads, context, -1) for cache in (keys, values))
            outputs.append(
                F.scaled_dot_product_attention(q[row : row + rows, :, None], k, v, enable_gqa=True)
            )
            row, slot = row + rows, end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _varlen(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """One call of FlashAttention's variable-length kernel, to which each KV head is a sequence."""
        q = q.reshape(-1, self.shape.heads // self.shape.kv_heads, self.shape.head_dim)
        # The operator behind torch.nn.attention.varlen, which lacks grouped queries in PyTorch 2.11.
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            q,
            keys[:, None],
            values[:, None],
            cum_seq_q=self.query_starts,
            cum_seq_k=self.head_starts,
            max_q=1,
            max_k=max(self.contexts),
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
        )
        return outputs[0]
