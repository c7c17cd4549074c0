"""How far each value of --quantization moves a model's next-token distributions from transformers' fp32.

The default text is the language reference that comes with Python: English, with some code.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch.utils.dlpack import from_dlpack

from vdcores import graph as vg
from vdcores._core import Engine
from vdcores.hub import resolve_model
from vdcores.tokenizer import Tokenizer


def log_probabilities(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([tokens])).logits[0]
    return logits.double().log_softmax(-1)


def pack_in_place(model: torch.nn.Module, device: str) -> float:
    """Gives each matrix the values that it has in packed12. Returns the share of them that changed."""
    opened, changed, total = vg.Device(device), 0, 0
    for weight in model.parameters():
        if weight.dim() == 2:
            graph = vg.Graph()
            table = graph.weight("table", weight.data, quantization="packed12")
            graph.output("values", vg.gather(table, graph.input("rows", (1, len(weight)), "i32")))
            rows = np.arange(len(weight), dtype=np.int32)[None]
            values = from_dlpack(graph.compile(opened)(rows=rows)["values"]).cpu()
            changed, total = changed + int((values != weight).sum()), total + weight.numel()
            weight.data.copy_(values)
    return changed / total


def distance(exact: list[torch.Tensor], other: list[torch.Tensor]) -> dict[str, float]:
    """Means over all positions."""
    kl, squares, same = torch.cat(
        [
            torch.stack(
                [(p.exp() * (p - q)).sum(-1), (p - q).square().mean(-1), p.argmax(-1) == q.argmax(-1)], 1
            )
            for p, q in zip(exact, other, strict=True)
        ]
    ).mean(0)
    return {"kl": float(kl), "logprob_rms": float(squares.sqrt()), "same_top_token": float(same)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--text", type=Path, help="a file to read instead")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="in each passage")
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

    folder = resolve_model(flags.model)
    text = flags.text.read_text(encoding="utf-8-sig") if flags.text else "\n".join(topics.values())
    tokens = Tokenizer(folder / "tokenizer.json").encode(text)
    step = len(tokens) // flags.passages
    if step < flags.tokens:
        parser.error(f"the text has only {len(tokens)} tokens")
    passages = [tokens[index * step :][: flags.tokens] for index in range(flags.passages)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = [log_probabilities(model, passage) for passage in passages]

    def report(name: str, other: list[torch.Tensor], **more: float) -> None:
        figures = {key: float(f"{value:.3g}") for key, value in (distance(exact, other) | more).items()}
        print(json.dumps({"weights": name, **figures}), flush=True)

    for option, kv in (("none", "auto"), ("packed12", "auto"), ("fp8", "auto"), ("none", "fp8")):
        engine = Engine(
            str(folder),
            device=flags.device,
            quantization=option,
            kv_cache_dtype=kv,
            max_model_len=flags.tokens + 1,
        )
        logits = [engine.logits([passage], flags.tokens)[0] for passage in passages]
        report(f"{option}, KV {kv}", [torch.from_numpy(rows).double().log_softmax(-1) for rows in logits])
        del engine
    changed = pack_in_place(model, flags.device)
    packed = [log_probabilities(model, passage) for passage in passages]
    report("packed12 in fp32 arithmetic", packed, weights_changed=changed)


if __name__ == "__main__":
    main()
