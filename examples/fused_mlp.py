"""Norm, gate, up, down and residual on PyTorch's own tensors. The compiler makes two products of them."""

import torch
from torch.nn import functional as F

from vdcores import graph as vg


def fused_mlp(graph: vg.Graph, name: str, x: vg.Value, *weights: torch.Tensor) -> vg.Value:
    names = ("gain", "gate", "up", "down")
    gain, gate, up, down = (
        graph.weight(f"{name}.{n}.weight", w) for n, w in zip(names, weights, strict=True)
    )
    normed = vg.rms_norm(x, gain)
    gates, ups = vg.linear(normed, gate, name=f"{name}.gate"), vg.linear(normed, up, name=f"{name}.up")
    return x + vg.linear(vg.map("silu", gates) * ups, down, name=f"{name}.down")


def torch_mlp(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    gain, gate, up, down = weights
    normed = F.rms_norm(x, gain.shape, gain, 1e-5)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def main() -> None:
    place = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    shapes = [(8, 512), (512,), (2048, 512), (2048, 512), (512, 2048)]
    x, gain, gate, up, down = (torch.randn(shape, device=place).bfloat16() for shape in shapes)
    weights = gain, gate / 16, up / 16, down / 32

    device, graph = vg.Device(place), vg.Graph()
    graph.output("y", fused_mlp(graph, "mlp", graph.input("x", (8, 512), "bf16"), *weights))
    program = graph.compile(device)
    print(graph.listing(fused=True))

    y = torch.empty(x.shape, device=place)
    program.run(x=x, y=y)  # on PyTorch's current stream
    expected = torch_mlp(x.float(), *(weight.float() for weight in weights))
    error = float((y - expected).norm() / expected.norm())
    print(f"relative error {error:.1e} on {device}")
    assert error < 0.01


if __name__ == "__main__":
    main()
