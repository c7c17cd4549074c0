"""Times the CPU back end beside llama.cpp, on the same bf16 weights and threads.

The two take turns, and each is judged by its best round, since other work on the host only ever slows them.
llama.cpp runs with and without flash attention, and keeps the better figure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from safetensors.torch import load_file


class Speed(NamedTuple):
    """In tokens a second."""

    decode: float
    prefill: float


def write_gguf(model: Path, path: Path) -> None:
    """Writes a Llama checkpoint for timing. It has no tokenizer, and RoPE's rows are not reordered."""
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama":
        sys.exit(f"{model}: only Llama models are converted here; give --gguf for a {config['model_type']}")
    layers = config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in sorted(model.glob("*.safetensors")):
        for key, tensor in load_file(shard).items():
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                sys.exit(f"{shard}: llama.cpp has no name for {key}")
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor.float().numpy())
            else:
                bits = tensor.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(program: str, flags: dict[str, object], *more: str) -> list[dict[str, Any]]:
    """The lines of JSON that a benchmark prints."""
    command = [program, *(str(word) for pair in flags.items() for word in pair), *more]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{program} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def time_vdcores(args: argparse.Namespace) -> Speed:
    flags = {"--model": args.model, "--device": "cpu", "--threads": args.threads, "--repeats": 1}
    case = {"--context": args.context, "--steps": args.steps, "--prefill": args.prefill}
    (result,) = run(args.vdcores_bench, flags | case, "--json")
    return Speed(1e3 / result["ms_per_step"], 1e3 * args.prefill / result["ttft_ms"])


def time_llama_cpp(args: argparse.Namespace, weights: Path) -> Speed:
    flags = {"-m": weights, "-t": args.threads, "-ngl": 0, "-fa": "0,1", "-r": 1, "-o": "jsonl"}
    decode = run(args.llama_bench, flags | {"-p": 0, "-n": args.steps, "-d": args.context})
    prefill = run(args.llama_bench, flags | {"-p": args.prefill, "-n": 0})
    return Speed(*(max(result["avg_ts"] for result in results) for results in (decode, prefill)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--gguf", type=Path, help="the same weights in bf16; by default they are converted")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--context", type=int, default=128, help="tokens before the timed decode steps")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--prefill", type=int, default=512, help="tokens of the timed prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--vdcores-bench", default="build/vdcores-bench")
    parser.add_argument("--llama-bench", default="llama-bench")
    args = parser.parse_args()
    for flag in ("threads", "context", "steps", "prefill", "rounds"):
        if getattr(args, flag) < 1:
            parser.error(f"--{flag} must be at least 1")
    if not (args.model / "config.json").is_file():
        parser.error(f"--model: {args.model} has no config.json")

    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        weights = args.gguf or Path(folder, "model.gguf")
        if args.gguf is None:
            write_gguf(args.model, weights)
        for _ in range(args.rounds):
            ours.append(time_vdcores(args))
            theirs.append(time_llama_cpp(args, weights))

    print(f"tokens/s on {args.threads} threads: best (worst) of {args.rounds} rounds")
    print(f"{'':8}{'VDCores':>18}{'llama.cpp':>18}{'ratio':>8}")
    for phase in Speed._fields:
        figures = [[getattr(speed, phase) for speed in rounds] for rounds in (ours, theirs)]
        cells = "".join(f"{max(each):.1f} ({min(each):.1f})".rjust(18) for each in figures)
        print(f"{phase:8}{cells}{max(figures[0]) / max(figures[1]):8.2f}")


if __name__ == "__main__":
    main()
