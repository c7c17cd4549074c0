"""The programs that the benchmarks time, at their real sizes, against transformers."""

import shutil

import pytest
import torch

from checkpoints import Reference, heads, make_tokenizer, random_tokens, rope, write_adapter, write_checkpoint
from comparisons import check_against_solo, check_every_step_shape, greedy, load, random_sequences
from vdcores import LLM

pytestmark = pytest.mark.gpu

SMALL = {"hidden_size": 2048, "tie_word_embeddings": True}
# All layers have the same tasks, and the reference of a whole 8B would take minutes.
LARGE = {"hidden_size": 4096, "num_hidden_layers": 2} | heads(32, 8, 128)
FULL_SHAPES = {
    "llama-3.1-8b": ("llama", LARGE | {"vocab_size": 128256, "intermediate_size": 14336}),
    "qwen3-8b": ("qwen3", LARGE | {"vocab_size": 151936, "intermediate_size": 12288}),
    "qwen2.5-7b": (
        "qwen2",
        LARGE | {"hidden_size": 3584, "vocab_size": 152064, "intermediate_size": 18944} | heads(28, 4, 128),
    ),
    "mistral-small-24b": (
        "mistral",
        LARGE
        | {"hidden_size": 5120, "vocab_size": 131072, "intermediate_size": 32768, "sliding_window": None},
    ),
    "llama-3.2-1b": (
        "llama",
        SMALL
        | {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16}
        | heads(32, 8, 64)
        | rope(
            "llama3",
            rope_theta=5e5,
            factor=32.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=8192,
        ),
    ),
    "qwen3-1.7b": (
        "qwen3",
        SMALL
        | {"vocab_size": 151936, "intermediate_size": 6144, "num_hidden_layers": 28}
        | heads(16, 8, 128)
        | rope("default", rope_theta=1e6),
    ),
}
ABLATIONS = ["run_ahead=0", "polled_links=0", "local_links=0"]
OTHER_MACHINES = [
    "shared_kib=99",
    "cores=46",
    "cores=108",
    "bulk_copies=0",
    "cores=108,shared_kib=163,bulk_copies=0",
    "cores=108,shared_kib=99,bulk_copies=0",
]
LLAMAS = ["llama-3.2-1b", "llama-3.1-8b"]
UNEVEN = [16384] + [128] * 7
# For the workloads that change only the layers.
SHALLOW = {"num_hidden_layers": 2, "vocab_size": 509}


@pytest.fixture
def write_shape(tmp_path):
    def write(shape, **changes):
        family, sizes = FULL_SHAPES[shape]
        sizes = sizes | changes | {"max_position_embeddings": 65536}
        return write_checkpoint(tmp_path / "base", family, device="cuda", **sizes)

    yield write
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("shape", FULL_SHAPES)
def test_decoding_and_prefill(shape, write_shape):
    folder = write_shape(shape)
    reference = Reference(folder, random_sequences(folder), "cuda")
    torch.cuda.empty_cache()
    for schedule in ["", *ABLATIONS, *(OTHER_MACHINES if shape == "llama-3.1-8b" else [])]:
        print(schedule)
        engine = load(folder, "cuda", schedule=schedule)
        check_every_step_shape(engine, reference, decoded=20 if schedule else 70)
        for batch in (2, 4) if schedule else (2, 4, 9, 32, 128, 255):
            sequences = [tokens[:8] for tokens in reference.sequences[:4]] * 64
            logits = engine.logits(sequences[:batch], 1)
            reference.check(logits[:4])
            reference.check(logits[(batch - 1) // 4 * 4 :])


def test_deterministic_logits_in_any_batch(write_shape):
    engine = load(write_shape("llama-3.1-8b", **SHALLOW), "cuda", deterministic=True)
    tokens = random_tokens(300, 0)
    (whole,) = engine.logits([tokens], 300)
    assert (engine.logits([tokens], 61)[0] == whole).all()
    for batch in (1, 8, 9, 32, 255):
        others = [random_tokens(4, seed) for seed in range(1, batch)]
        assert (engine.logits([*others, tokens[:4]], 1)[-1] == whole[:4]).all(), batch


@pytest.mark.parametrize("shape", [*LLAMAS, "qwen3-8b"])
def test_decoding_with_adapters(shape, write_shape, tmp_path):
    base, sequences = write_shape(shape, **SHALLOW), [random_tokens(20, 0)]
    engine, plain = load(base, "cuda", max_lora_rank=64), Reference(base, sequences, "cuda")
    references = {}
    for name, (rank, alpha) in {
        "a": (8, 8),
        "b": (16, 16),
        "c": (32, 16),
        "d": (64, 32),
        "e": (16, 8),
    }.items():
        folder = write_adapter(tmp_path / name, base, r=rank, lora_alpha=alpha)
        engine.load_adapter(name, str(folder))
        references[name] = Reference(base, sequences, "cuda", folder)
        assert references[name].excess(plain.exact) > 8
    for names in map(list, ["b", "bebe", "bebebebe", "abcdabcd"]):
        for name, logits in zip(names, engine.logits(sequences * len(names), 1, names), strict=True):
            references[name].check([logits])


@pytest.mark.parametrize("shape", LLAMAS)
@pytest.mark.parametrize(
    ("contexts", "schedule"),
    [(UNEVEN, ""), (UNEVEN, "balance_attention=0"), ([4096] * 8, ""), ([32768], "")],
    ids=["uneven", "unbalanced", "even", "one"],
)
def test_long_contexts(shape, contexts, schedule, write_shape, monkeypatch):
    check_long_contexts(write_shape(shape, **SHALLOW), contexts, schedule, monkeypatch)


def test_a_sliding_window(write_shape, monkeypatch):
    folder = write_shape("mistral-small-24b", **SHALLOW, sliding_window=4096)
    check_long_contexts(folder, [9000, 4000, 128], "", monkeypatch)


def check_long_contexts(folder, contexts, schedule, monkeypatch):
    # With grouped heads in fp32, PyTorch would keep every score in memory.
    monkeypatch.setattr("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    llm = LLM(
        folder, device="cuda", poison_buffers=True, kv_cache_tokens=2 * sum(contexts), schedule=schedule
    )
    # Replies outlast the chunks of every prompt, so that all decode together.
    results = llm.generate([random_tokens(n, seed) for seed, n in enumerate(contexts)], greedy(300))
    check_against_solo(results, folder, "cuda")
