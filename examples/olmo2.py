"""OLMo 2, which is not built in.   Usage: VDCORES_FAMILIES=olmo2.py vdcores serve --model FOLDER"""

from vdcores.family import Config, Module, Value, decoder, gated_mlp, register, rope


def attention(m: Module, c: Config, x: Value) -> Value:
    bias = c.flag("attention_bias")
    q = m["q_proj"].linear(x, c.heads * c.head_dim, bias)
    k = m["k_proj"].linear(x, c.kv_heads * c.head_dim, bias)
    v = m["v_proj"].linear(x, c.kv_heads * c.head_dim, bias)
    q = rope(m["q_norm"].rms_norm(q, c.eps), c)  # one norm over all heads
    k = rope(m["k_norm"].rms_norm(k, c.eps), c)
    return m["o_proj"].linear(m.attend(q, k, v, head_dim=c.head_dim), c.hidden, bias)


@register("olmo2", rms_norm_eps=1e-5, max_position_embeddings=2048)
def olmo2(root: Module, c: Config, tokens: Value) -> Value:
    def layer(m: Module, index: int, x: Value) -> Value:
        x = x + m["post_attention_layernorm"].rms_norm(attention(m["self_attn"], c, x), c.eps)
        return x + m["post_feedforward_layernorm"].rms_norm(gated_mlp(m["mlp"], c, x), c.eps)

    return decoder(root, c, tokens, layer)
