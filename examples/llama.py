"""Llama written out with no shared block, in place of the built-in one. It compiles to the same programs.

Usage: VDCORES_FAMILIES=llama.py vdcores generate --model FOLDER PROMPT
"""

from vdcores import graph as vg
from vdcores.family import Config, Module, Value, register


def attention(m: Module, c: Config, x: Value) -> Value:
    bias = c.flag("attention_bias")
    q = m["q_proj"].linear(x, c.heads * c.head_dim, bias)
    k = m["k_proj"].linear(x, c.kv_heads * c.head_dim, bias)
    v = m["v_proj"].linear(x, c.kv_heads * c.head_dim, bias)
    q, k = (vg.rope(heads, c.rope_frequencies, scale=c.rope_scale) for heads in (q, k))
    return m["o_proj"].linear(m.attend(q, k, v, head_dim=c.head_dim), c.hidden, bias)


def mlp(m: Module, c: Config, x: Value) -> Value:
    if c.text("hidden_act", "silu") != "silu":
        c.reject("hidden_act", "only silu is supported")
    bias = c.flag("mlp_bias")
    gate, up = m["gate_proj"].linear(x, c.inner, bias), m["up_proj"].linear(x, c.inner, bias)
    return m["down_proj"].linear(vg.map("silu", gate) * up, c.hidden, bias)


@register("llama", max_position_embeddings=2048)
def llama(root: Module, c: Config, tokens: Value) -> Value:
    embeddings = root["model.embed_tokens"]
    x = embeddings.embed(tokens, c.vocab, c.hidden)
    for index in range(c.layers):
        m = root["model.layers"][index]
        x = x + attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps))
        x = x + mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps))
    head = (embeddings if c.tied_embeddings else root["lm_head"]).matrix("weight", c.vocab, c.hidden)
    return vg.linear(root["model.norm"].rms_norm(x, c.eps), head, name="lm_head")
