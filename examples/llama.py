"""Llama from the public graph API.   Usage: python llama.py FOLDER PROMPT [DEVICE]"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from vdcores import graph as vg


def rope_frequencies(config: dict[str, Any], dim: int) -> torch.Tensor:
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    plain: torch.Tensor = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    assert kind in ("default", "llama3"), f"this example has no {kind} RoPE"
    if kind == "default":
        return plain
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1))


def llama(
    device: vg.Device, config: dict[str, Any], weights: dict[str, torch.Tensor], rows: int, pages: int
) -> vg.Graph:
    """One step: from `rows` tokens to the likeliest next ones."""
    graph = vg.Graph()
    heads, kv_heads, eps = (
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config["rms_norm_eps"],
    )
    dim = config.get("head_dim") or config["hidden_size"] // heads

    def gain(name: str) -> vg.Value:
        return graph.constant(name, device.upload(weights[f"{name}.weight"], "bf16"))

    def packed(prefix: str, *names: str, runs: int = 1) -> vg.Value:
        parts = [weights[f"{prefix}.{name}.weight"] for name in names]
        tensor = device.pack_gated(*parts) if names[0] == "gate_proj" else device.pack(*parts, runs=runs)
        return graph.constant(f"{prefix}.{names[0]}", tensor)

    frequencies = graph.constant("frequencies", device.upload(rope_frequencies(config, dim)))
    embeddings = packed("model", "embed_tokens")
    x = vg.gather(embeddings, graph.input("tokens", (1, rows), "i32"))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        qkv_weight = packed(f"{layer}.self_attn", "q_proj", "k_proj", "v_proj", runs=kv_heads)
        qkv = vg.linear(x, qkv_weight, rms_gain=gain(f"{layer}.input_layernorm"), eps=eps)
        cache = graph.constant(f"{layer}.cache", device.kv_cache(pages, kv_heads, dim))
        mixed = vg.attention(qkv, cache, frequencies, heads=heads, kv_heads=kv_heads)
        x = vg.linear(mixed, packed(f"{layer}.self_attn", "o_proj"), add=x)
        gate_up = packed(f"{layer}.mlp", "gate_proj", "up_proj")
        inner = vg.linear(x, gate_up, rms_gain=gain(f"{layer}.post_attention_layernorm"), eps=eps)
        x = vg.linear(inner, packed(f"{layer}.mlp", "down_proj"), add=x)
    tied = config.get("tie_word_embeddings")
    head = embeddings if tied else graph.constant("lm_head", device.pack(weights["lm_head.weight"]))
    graph.output("next", vg.argmax(vg.linear(x, head, rms_gain=gain("model.norm"), eps=eps)))
    return graph


def generate(device: vg.Device, folder: Path, prompt: list[int], count: int) -> list[int]:
    weights = {
        key: value for file in folder.glob("model*.safetensors") for key, value in load_file(file).items()
    }
    pages = range((len(prompt) + count) // 16 + 1)
    step = llama(device, json.loads((folder / "config.json").read_text()), weights, 1, len(pages)).compile(
        device
    )
    tokens = list(prompt)
    chosen, on_host = device.allocate((1, 1), "i32"), torch.zeros(1, dtype=torch.int32)
    for position in range(len(prompt) + count - 1):
        step.run(tokens=on_host.fill_(tokens[position]), next=chosen, sequences=[(1, position, pages)])
        if position + 1 == len(tokens):
            device.copy(chosen, on_host)
            tokens.append(int(on_host))
    return tokens[len(prompt) :]


if __name__ == "__main__":
    device = vg.Device(sys.argv[3] if len(sys.argv) > 3 else "auto")
    tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
    print(tokenizer.decode(generate(device, Path(sys.argv[1]), tokenizer.encode(sys.argv[2]).ids, 8)))
