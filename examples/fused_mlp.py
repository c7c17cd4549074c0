"""Norm, gate, up, down and residual as one program, on PyTorch's own tensors."""

import torch
from torch.nn import functional as F

from vdcores import graph as vg


def fused_mlp(graph: vg.Graph, device: vg.Device, name: str, x: vg.Value, *weights: torch.Tensor) -> vg.Value:
    gain, gate, up, down = weights
    gate_up = graph.constant(f"{name}.gate_up.weight", device.pack_gated(gate, up))
    inner = vg.linear(x, gate_up, rms_gain=graph.constant(f"{name}.gain", gain), name=f"{name}.gate_up")
    return vg.linear(
        inner, graph.constant(f"{name}.down.weight", device.pack(down)), add=x, name=f"{name}.down"
    )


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
    graph.output("y", fused_mlp(graph, device, "mlp", graph.input("x", (8, 512), "bf16"), *weights))
    program = graph.compile(device)

    y = torch.empty(x.shape, device=place)
    program.run(x=x, y=y)  # on PyTorch's current stream
    expected = torch_mlp(x.float(), *(weight.float() for weight in weights))
    error = float((y - expected).norm() / expected.norm())
    print(f"relative error {error:.1e} on {device}")
    assert error < 0.01


if __name__ == "__main__":
    main()
