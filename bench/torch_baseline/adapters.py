"""A different LoRA adapter for every row of a batch, on all seven projections, computed in three ways.

Weights are stacked in the order of the rows ahead of time, so that no step pays for gathering them.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .model import Model, Projection, matrix


class Adapter(NamedTuple):
    down: Tensor  # [projections, rank, inputs]
    up: Tensor  # [outputs of all projections, rank]


def padded_stack(tensors: list[Tensor]) -> Tensor:
    """Stacks tensors whose last dimension is a rank."""
    rank = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([F.pad(tensor, (0, rank - tensor.shape[-1])) for tensor in tensors])


def with_down_rows(base: Projection, adapters: list[Adapter]) -> Tensor:
    """The base matrix and, below it, all down matrices as [projection][adapter][rank]."""
    return torch.cat([base.weight, torch.cat([adapter.down for adapter in adapters], 1).flatten(0, 1)])


class Batched(Projection):
    """Two batched products for each projection, with ranks padded to the largest."""

    def __init__(self, base: Projection, adapters: list[Adapter]) -> None:
        super().__init__(base.weight, base.widths)
        self.down = padded_stack([adapter.down.mT for adapter in adapters]).mT.flatten(1, 2).contiguous()
        ups = padded_stack([adapter.up for adapter in adapters]).split(base.widths, 1)
        self.ups = [up.contiguous() for up in ups]

    def apply(self, x: Tensor) -> Tensor:
        lows = torch.bmm(x[:, None], self.down.mT).chunk(len(self.ups), -1)
        deltas = [torch.bmm(low, up.mT)[:, 0] for low, up in zip(lows, self.ups, strict=True)]
        return (F.linear(x, self.weight).float() + torch.cat(deltas, -1)).to(x.dtype)


class Masked(Projection):
    """Every row goes through every adapter, and a mask keeps its own. No rank is padded."""

    def __init__(self, base: Projection, adapters: list[Adapter]) -> None:
        super().__init__(with_down_rows(base, adapters), base.widths)
        self.mask = torch.block_diag(*(torch.ones_like(adapter.up[0]) for adapter in adapters))
        self.ups = torch.cat([adapter.up for adapter in adapters], 1).split(base.widths)

    def apply(self, x: Tensor) -> Tensor:
        y, outputs = F.linear(x, self.weight), sum(self.widths)
        lows = y[:, outputs:].unflatten(1, (len(self.ups), -1)) * self.mask[:, None]
        deltas = [F.linear(lows[:, index], up) for index, up in enumerate(self.ups)]
        return (y[:, :outputs].float() + torch.cat(deltas, -1)).to(x.dtype)


class Fused(Projection):
    """The down products ride in the base product, and the up products are one generated kernel."""

    def __init__(self, base: Projection, adapters: list[Adapter]) -> None:
        super().__init__(with_down_rows(base, adapters), base.widths)
        block = math.gcd(*base.widths)
        self.up = torch.unflatten(padded_stack([adapter.up for adapter in adapters]), 1, (-1, block))
        ranks = [adapter.up.shape[1] for adapter in adapters]
        in_projection = padded_stack(list(torch.arange(sum(ranks)).split(ranks)))
        projection = torch.arange(len(base.widths)).repeat_interleave(torch.tensor(base.widths) // block)
        # The column of the base product for each [row, block, rank]; padding meets zeros in `up`.
        self.columns = sum(base.widths) + sum(ranks) * projection[:, None] + in_projection[:, None]

    def apply(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight)
        lows = y.gather(1, self.columns.flatten(1)).view(self.columns.shape)
        delta = (self.up.float() * lows[:, :, None].float()).sum(-1).flatten(1)
        return (y[:, : sum(self.widths)] + delta).to(x.dtype)


METHODS: dict[str, type[Batched | Masked | Fused]] = {"bmm": Batched, "masked": Masked, "fused": Fused}


def random_adapter(base: Projection, rank: int) -> Adapter:
    down = matrix(len(base.widths) * rank, base.weight.shape[1]).unflatten(0, (-1, rank))
    return Adapter(down, matrix(sum(base.widths), rank) / 2)


def adapter_bytes(model: Model, ranks: list[int]) -> int:
    bases = [part for layer in model.layers for part in layer if isinstance(part, Projection)]
    return 2 * sum(ranks) * sum(base.weight.shape[1] + width for base in bases for width in base.widths)


def with_adapters(model: Model, ranks: list[int], method: str) -> Model:
    """The model with one random adapter for each rank; every method gets the same adapters."""

    def adapted(base: Projection) -> Projection:
        return METHODS[method](base, [random_adapter(base, rank) for rank in ranks])

    torch.manual_seed(1)
    layers = [
        layer._replace(
            qkv=adapted(layer.qkv),
            out=adapted(layer.out),
            gate_up=adapted(layer.gate_up),
            down=adapted(layer.down),
        )
        for layer in model.layers
    ]
    return model._replace(layers=layers)
