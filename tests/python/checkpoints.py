"""Random checkpoints, written by transformers, and its logits on them."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

transformers.logging.disable_progress_bar()

TINY = {
    "vocab_size": 509,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "image_size": 28,
    "patch_size": 14,
    "position_embedding_size": 16,
    "mm_embed_dim": 32,
    "mm_posemb_size": 16,
    "output_proj_dims": 32,
}
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TAGGED_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} in <tool_call>\n{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}<|start|>assistant\n{% if think %}<think>\n{% endif %}"
)
BARE_TEMPLATE = (
    '{% for tool in tools or [] %}{{ tool | tojson }} with "parameters"\n{% endfor %}'
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>"
)


def heads(count, kv, size):
    return {"num_attention_heads": count, "num_key_value_heads": kv, "head_dim": size}


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **options}}


def model_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def load_model(folder, *, text_only=False, **options):
    """In plain PyTorch: on a GPU, transformers would fetch kernels for some layers."""
    config = transformers.AutoConfig.from_pretrained(folder)
    loader = transformers.AutoModelForCausalLM if text_only else model_class(config)
    return loader.from_pretrained(folder, use_kernels=False, **options)


def _align_keys_with_queries(delta_net):
    """A first token's result is q . k times v, normed. Near q . k = 0, rounding would decide its sign."""
    for weight in (delta_net.in_proj_qkv.weight, delta_net.conv1d.weight):
        queries, keys = weight.data.split(delta_net.key_dim)[:2]
        keys.mul_(0.4).add_(queries, alpha=0.9)


def write_checkpoint(
    folder, family, *, dtype=torch.bfloat16, shard="20GB", device="cpu", seeing=None, **sizes
):
    """Weights are large enough for attention to be sharp, and no gain is 1 or bias 0.

    `seeing` is the `model_type` of a model with a vision tower, of which `family` is to be the text.
    """
    config = whole = transformers.AutoConfig.for_model(family, **(TINY | sizes))
    if seeing:
        tied = config.tie_word_embeddings
        whole = transformers.AutoConfig.for_model(
            seeing, text_config=config, vision_config=dict(VISION), tie_word_embeddings=tied
        )
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(whole).from_config(whole, dtype=dtype)
    # A deep stack of sharp attention is chaotic, and would leave no tolerance to fail.
    sharpness = 1.4 if config.num_hidden_layers <= 4 else 0.9
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.data.uniform_(0.5, 1.5).mul_(len(weight) ** -0.25)  # its scores have no other scale
        elif family.startswith(("gemma3", "qwen3_5")) and "norm" in name and "linear_attn" not in name:
            weight.data.uniform_(-0.5, 0.5)  # the gain is 1 + w
        elif name.endswith("A_log"):
            weight.data.copy_(torch.linspace(-5, 0, len(weight)))  # some heads remember a whole sequence
        elif "norm" in name or name.endswith(("scale", "scalar")):
            weight.data.uniform_(0.5, 1.5)
        elif name.endswith("bias") or weight.dim() == 1:
            weight.data.normal_(std=0.5)
        else:
            gain = sharpness if "q_proj" in name or "k_proj" in name else 1
            gain = 2 if "embed" in name or "lm_head" in name else gain
            weight.data.normal_(std=gain / weight.shape[1] ** 0.5)
    for name, module in model.named_modules():
        if name.endswith("linear_attn"):
            _align_keys_with_queries(module)
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def make_tokenizer():
    """Bytes and a few merges, so that most characters beyond ASCII take several tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|bos|>", "<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = 'the weather in the city is {"name": "weather", "arguments": {"city": "Zürich"}} true é'
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens(TAGS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", 0)]
    )
    return tokenizer


def write_chat_checkpoint(folder):
    write_checkpoint(folder, "qwen3")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"chat_template": TAGGED_TEMPLATE, "bos_token": "<|bos|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_adapter(folder, base, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(options["r"])
    config = peft.LoraConfig(**({"target_modules": "all-linear", "lora_alpha": 8} | options))
    model = peft.get_peft_model(load_model(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.15)
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(length, seed, vocab_size=300):
    return np.random.default_rng(seed).integers(3, vocab_size, length).tolist()


def load_adapted(folder, dtype, device="cpu", adapter=None):
    model = load_model(folder, dtype=dtype).to(device)
    if not adapter:
        return model
    peft = pytest.importorskip("peft")
    return peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False, torch_device=device)


def reference_logits(folder, sequences, dtype, device="cpu", adapter=None):
    model = load_adapted(folder, dtype, device, adapter)
    with torch.no_grad():
        outputs = (model(torch.tensor([tokens], device=device)).logits[0] for tokens in sequences)
        return [logits.float().cpu().numpy() for logits in outputs]


class Reference:
    """Transformers' fp32 logits, with twice the error of its bf16 as the tolerance."""

    def __init__(self, folder, sequences, device="cpu", adapter=None):
        self.sequences = sequences
        self.exact = reference_logits(folder, sequences, torch.float32, device, adapter)
        self.rounded = reference_logits(folder, sequences, torch.bfloat16, device, adapter)

    def excess(self, logits):
        """The error over that of bf16, for the first positions of the first sequences.

        It is the greater of two ratios: over all positions, and between the worst positions.
        """
        ours, theirs = [], []
        for got, exact, rounded in zip(logits, self.exact, self.rounded, strict=False):
            ours.append(np.square(got - exact[: len(got)]).mean(axis=1))
            theirs.append(np.square(rounded[: len(got)] - exact[: len(got)]).mean(axis=1))
        ours, theirs = np.concatenate(ours), np.concatenate(theirs)
        return float(np.sqrt(np.max([ours.mean() / theirs.mean(), ours.max() / theirs.max()])))

    def check(self, logits):
        excess = self.excess(logits)
        print(f"error: {excess:.2f} times that of transformers' bf16")
        assert excess <= 2
