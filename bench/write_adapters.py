"""Writes PEFT adapters with random weights on all seven projections, to serve beside a named shape."""

import argparse
import json
from pathlib import Path

from safetensors.torch import save_file

from torch_baseline.model import PRESETS, Shape, matrix


def write_adapter(folder: Path, shape: Shape, rank: int) -> None:
    q_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    projections = {
        "self_attn.q_proj": (q_width, shape.hidden),
        "self_attn.k_proj": (kv_width, shape.hidden),
        "self_attn.v_proj": (kv_width, shape.hidden),
        "self_attn.o_proj": (shape.hidden, q_width),
        "mlp.gate_proj": (shape.intermediate, shape.hidden),
        "mlp.up_proj": (shape.intermediate, shape.hidden),
        "mlp.down_proj": (shape.hidden, shape.intermediate),
    }
    tensors = {}
    for name, (outputs, inputs) in projections.items():
        for layer in range(shape.layers):
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = matrix(rank, inputs)
            tensors[f"{module}.lora_B.weight"] = matrix(outputs, rank)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(projections)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, choices=PRESETS)
    parser.add_argument("--rank", type=int, default=16, help="default: %(default)s")
    parser.add_argument("folders", type=Path, nargs="+", help="one for each adapter")
    flags = parser.parse_args()
    for folder in flags.folders:
        write_adapter(folder, PRESETS[flags.model], flags.rank)
