"""A checkpoint that calls the tool it is offered, and then says "It is sunny", with no option set.

Its layers add nothing, so each token follows from the one before, and the template picks the first.
"""

import json
from itertools import pairwise

import torch
import transformers

from checkpoints import TINY, make_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }} in <tool_call>\n{% endfor %}"
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>"
    "{% if enable_thinking %}<|muse|>"
    "{% elif tools and '22 degrees' not in messages[-1].content %}<|ask|>"
    "{% else %}<|tell|>{% endif %}{% endif %}"
)
CHAINS = [
    ["<|muse|>", "<think>", "Hm", "</think>", "It is", " sunny", "<|end|>"],
    ["<|tell|>", "It is"],
    ["<|ask|>", "<tool_call>"],
    ["</tool_call>", "<|end|>"],
    ["Oslo", '"'],
]
FALLBACKS = {"Oslo": 1.0, "}": 0.7, "<|end|>": 0.4}  # for where a grammar bars the chain


def write_forecaster(folder):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(["<|muse|>", "<|ask|>", "<|tell|>"])
    tokenizer.add_tokens(["Hm", "It is", " sunny", "Oslo"])
    sizes = TINY | {"num_hidden_layers": 1, "max_position_embeddings": 4096}
    config = transformers.AutoConfig.for_model("qwen3", **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        weight.data.fill_(1 if "norm" in name else 0)
    embedding, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    embedding[:, 0] = 1
    for text, weight in FALLBACKS.items():
        head[tokenizer.token_to_id(text)] = weight
    pairs = [pair for chain in CHAINS for pair in pairwise(chain)]
    for place, (token, following) in enumerate(pairs, 1):
        embedding[tokenizer.token_to_id(token)] = torch.eye(len(head[0]))[place]
        head[tokenizer.token_to_id(following), place] = 3
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": "<|bos|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
