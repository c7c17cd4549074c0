"""Ways to run the engine and compare it with transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import torch

from checkpoints import Reference, make_tokenizer, random_tokens
from vdcores import LLM, SamplingParams
from vdcores._core import Engine

LENGTHS = [300, 33, 17, 16, 15, 9, 2, 1]


def load(folder, device, **options):
    sizes = {"max_model_len": 512, "kv_cache_tokens": 4096, "max_num_batched_tokens": 512}
    return Engine(str(folder), device=device, poison_buffers=True, **sizes, **options)


def random_sequences(folder):
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    sequences = [random_tokens(length, length, vocab_size) for length in LENGTHS]
    sequences[0][1:3] = [0, vocab_size - 1]
    return sequences


def check_every_step_shape(engine, reference, decoded=70):
    """Narrow and wide steps alternate, so that one program's leftovers would show in the next."""
    whole, short = reference.sequences[0], reference.sequences[0][:decoded]
    steps = {
        "1 row": ([short], 1),
        "1 row of 8 sequences": ([short[:40], *reference.sequences[1:]], 1),
        "a long chunk": ([whole], len(whole)),
        "8 rows of one sequence": ([short], 8),
        "chunks of several sequences": (reference.sequences, 37),
        "1 row again": ([short[:20]], 1),
    }
    for name, (sequences, rows) in steps.items():
        print(name, end=": ")
        logits = engine.logits(sequences, rows)
        assert [len(rows) for rows in logits] == [len(tokens) for tokens in sequences]
        reference.check(logits)


def emulated_logits(folder, sequences, rows):
    """As `Engine.logits`, from the GPU's kernel in the emulator."""
    program = Path(__file__).parents[2] / "build" / "tests" / "emulated_logits"
    ids = [" ".join(map(str, tokens)) for tokens in sequences]
    raw = subprocess.run([program, folder, str(rows), *ids], stdout=subprocess.PIPE, check=True).stdout
    *ends, total = np.cumsum([len(tokens) for tokens in sequences])
    return np.split(np.frombuffer(raw, np.float32).reshape(total, -1), ends)


def greedy(max_tokens, **options):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **options)


def log_softmax(logits):
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def check_against_solo(results, folder, device, adapter=None):
    """Each token is greedy and has its logprob, as transformers finds them for the request alone."""
    sequences = [r.prompt_token_ids + r.outputs[0].token_ids[:-1] for r in results]
    reference = Reference(folder, sequences, device, adapter)
    drawable = make_tokenizer().get_vocab_size()
    for result, exact, rounded in zip(results, reference.exact, reference.rounded, strict=True):
        output = result.outputs[0]
        exact, rounded = (log_softmax(x[-len(output.token_ids) :]) for x in (exact, rounded))
        tolerance = 2 * np.abs(rounded - exact).max()
        chosen = exact[np.arange(len(exact)), output.token_ids]
        assert np.abs(output.logprobs - chosen).max() <= tolerance
        assert (exact[:, :drawable].max(axis=1) - chosen).max() <= tolerance


def check_prefix_reuse(folder, device):
    llm, shared = LLM(str(folder), device=device, max_model_len=256), random_tokens(150, 1)
    llm.generate(shared, greedy(1))
    results = llm.generate([[*shared, 7], [*shared, *random_tokens(17, 17)]], greedy(4))
    assert all(result.num_cached_tokens >= 128 for result in results)
    check_against_solo(results, folder, device)
