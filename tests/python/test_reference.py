"""Teacher-forced logits are no further from transformers' fp32 than twice its own bf16 error."""

import pytest
import torch

from checkpoints import (
    Reference,
    edit_json,
    heads,
    load_model,
    random_tokens,
    reference_logits,
    rope,
    write_adapter,
    write_checkpoint,
)
from comparisons import LENGTHS, check_every_step_shape, emulated_logits, load, random_sequences
from quantization_error import distance, log_probabilities, pack_in_place
from vdcores.tokenizer import Tokenizer

PASSAGE = (
    "The lighthouse stands on a rock two miles from the shore. Its keepers rowed out in 1871 with "
    "oil, flour and a clock, and wrote down the weather every four hours.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: what is 12 times 12? Answer: 144. Le café est fermé le lundi. "
)


SCALINGS = {
    "plain": rope("default"),
    "linear": rope("linear", factor=4.0),
    "llama3": rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "yarn": rope("yarn", factor=4.0, original_max_position_embeddings=256),
}
CASES = {
    "llama-hidden576-tied": ("llama", {"hidden_size": 576, "tie_word_embeddings": True}, 9, 3, 64),
    "llama-group1-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, 4, 4, 32),
    "llama-group16-f16": ("llama", {"dtype": torch.float16}, 16, 1, 32),
    "llama-head80-shards": ("llama", {"hidden_size": 320, "shard": "500KB"}, 4, 2, 80),
    "llama-head128-f32": ("llama", {"dtype": torch.float32, "vocab_size": 4099}, 8, 1, 128),
    "qwen3-head128-tied": ("qwen3", {"tie_word_embeddings": True}, 4, 2, 128),
    "qwen3-head96-group5-biases": ("qwen3", {"attention_bias": True}, 5, 1, 96),
    "qwen3-yarn": ("qwen3", SCALINGS["yarn"], 8, 2, 64),
    "qwen2-group7": ("qwen2", {"hidden_size": 448}, 7, 1, 64),
    "qwen2-window-in-one-layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
        *(4, 2, 32),
    ),
    "mistral-window": ("mistral", {"sliding_window": 21}, 4, 1, 64),
    "mistral-no-window": ("mistral", {"sliding_window": None}, 4, 2, 32),
}


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoint(case, device, tmp_path):
    family, options, *head_sizes = CASES[case]
    write_checkpoint(tmp_path, family, **options, **heads(*head_sizes))
    reference = Reference(tmp_path, random_sequences(tmp_path), device)
    check_every_step_shape(load(tmp_path, device), reference)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_in_both_spellings(scaling, device, tmp_path):
    write_checkpoint(tmp_path, "llama", **SCALINGS[scaling])
    reference = Reference(tmp_path, random_sequences(tmp_path), device)
    engine = load(tmp_path, device)
    check_every_step_shape(engine, reference)
    expected = engine.logits(reference.sequences, 64)

    older = dict(SCALINGS[scaling]["rope_parameters"])
    theta = older.pop("rope_theta")
    older = None if scaling == "plain" else older
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=older)
    logits = load(tmp_path, device).logits(reference.sequences, 64)
    assert all((got == want).all() for got, want in zip(logits, expected, strict=True))


@pytest.mark.parametrize(
    ("family", "options", "mistake"),
    [
        ("llama", SCALINGS["plain"], rope("default", rope_theta=1e4)),
        ("llama", SCALINGS["llama3"], SCALINGS["plain"]),
        ("qwen3", SCALINGS["yarn"], SCALINGS["plain"]),
        ("mistral", {"sliding_window": 21}, {"sliding_window": 22}),
    ],
)
def test_the_tolerance_catches_a_small_mistake(family, options, mistake, tmp_path):
    write_checkpoint(tmp_path, family, **options)
    reference = Reference(tmp_path, [random_tokens(70, 0)])
    edit_json(tmp_path / "config.json", **mistake)
    assert reference.excess(reference_logits(tmp_path, reference.sequences, torch.float32)) > 4


def test_real_model(real_model, device):
    tokens = Tokenizer(real_model / "tokenizer.json").encode(PASSAGE * 2)[:160]
    sequences = [tokens] + [tokens[9 * i :][:length] for i, length in enumerate(LENGTHS[1:], 1)]
    reference = Reference(real_model, sequences, device)
    check_every_step_shape(load(real_model, device), reference, decoded=40)


def test_packed12_hardly_moves_a_real_model(real_model, device):
    tokens = Tokenizer(real_model / "tokenizer.json").encode(PASSAGE)
    model = load_model(real_model, dtype=torch.float32)
    stored = log_probabilities(model, tokens)
    assert pack_in_place(model, device) > 0
    assert distance([stored], [log_probabilities(model, tokens)])["logprob_rms"] < 1e-4


def check_in_the_emulator(folder, sequences, decoded):
    """The GPU's kernel, on one row a step, on eight sequences' rows, and on eight rows of one."""
    reference = Reference(folder, sequences)
    first = sequences[0]
    for fed, rows in ([first[:decoded]], 1), ([tokens[:2] for tokens in sequences], 1), ([first], 8):
        reference.check(emulated_logits(folder, fed, rows))


@pytest.mark.parametrize("case", ["llama-hidden576-tied", "qwen3-head128-tied", "qwen3-head96-group5-biases"])
def test_random_checkpoint_in_the_emulator(case, tmp_path):
    family, options, *shape = CASES[case]
    write_checkpoint(tmp_path, family, **options, **heads(*shape))
    check_in_the_emulator(tmp_path, [random_tokens(24, seed) for seed in range(8)], decoded=18)


@pytest.mark.release
def test_real_model_in_the_emulator(real_model):
    tokens = Tokenizer(real_model / "tokenizer.json").encode(PASSAGE)
    check_in_the_emulator(real_model, [tokens[9 * i :][:8] for i in range(8)], decoded=4)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_row_of_a_batch_has_its_own_adapter(family, device, tmp_path):
    base = write_checkpoint(tmp_path / "base", family)
    options = {
        "all": {"r": 16},
        "rank-stabilised": {"r": 64, "use_rslora": True, "lora_alpha": 2},
        "subset": {"r": 5, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0]},
        "overlapping patterns": {"r": 8, "alpha_pattern": {"v_proj": 4, "self_attn.v_proj": 40}},
        "patterns": {"r": 8, "rank_pattern": {"q_proj": 32}, "alpha_pattern": {"down_proj": 24}},
    }
    engine = load(base, device, max_lora_rank=64)
    references = {"": Reference(base, [random_tokens(40, 0)], device)}
    for name, config in options.items():
        folder = write_adapter(tmp_path / name, base, **config)
        engine.load_adapter(name, str(folder))
        references[name] = Reference(base, references[""].sequences, device, folder)
        assert references[name].excess(references[""].exact) > 8
    for rows in (1, 40):
        logits = engine.logits(references[""].sequences * len(references), rows, list(references))
        for got, reference in zip(logits, references.values(), strict=True):
            reference.check([got])


@pytest.mark.parametrize("method", ["gaussian", "mica", "nora", "orthogonal"])
def test_ways_to_start_training_that_leave_the_base_weights_alone(method, tmp_path):
    base = write_checkpoint(tmp_path / "base", "llama")
    folder = write_adapter(tmp_path / method, base, r=8, init_lora_weights=method)
    reference, engine = Reference(base, [random_tokens(20, 0)], "cpu", folder), load(base, "cpu")
    engine.load_adapter(method, str(folder))
    reference.check(engine.logits(reference.sequences, 20, [method]))
