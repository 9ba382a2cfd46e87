# Llama 2 and 3, SmolLM, and other dense models with grouped-query attention and SwiGLU.
kogc: 1
model_type: [llama]
defaults:
  llama:
    {num_hidden_layers: 32, vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_attention_heads: 32,
     max_position_embeddings: 2048, rms_norm_eps: 1e-6, rope_theta: 10000}
require:
  - rotated == 1 or rope_type == "proportional" or refuse("this spec cannot take a partial RoPE of", rotated)
  - not from_gguf or (rope_channels ?? dim) == dim or refuse("this spec cannot take a partial RoPE of", rope_channels)
  - num_attention_heads % kv == 0
  - dim % 2 == 0
  - eps >= 0
params:
  layers: num_hidden_layers
  vocab: vocab_size
  hidden: hidden_size
  ffn: intermediate_size
  kv: num_key_value_heads ?? num_attention_heads
  group: num_attention_heads / kv
  dim: head_dim ?? hidden // num_attention_heads
  rotated: scaling.partial_rotary_factor ?? partial_rotary_factor ?? 1
  window: context
  eps: rms_norm_eps
  biased: attention_bias ?? false
  out_biased: biased
  mlp_biased: mlp_bias ?? false
  interleaved: from_gguf  # such a file has the rows of q and k in pairs
shard: [[kv, group], ffn, vocab]
formats: {"*_proj": quant, lm_head: "quant if quant.lm_head ?? false else null"}
ignore: ["*.rotary_emb.inv_freq"]
weights:
  embed: model.embed_tokens [vocab, hidden]
  norm: model.norm [hidden]
  lm_head: lm_head [vocab] <- [hidden] = embed if tie_word_embeddings ?? false
  model.layers.{layer}.:
    attn_norm: input_layernorm [hidden]
    wq: self_attn.q_proj [kv, group, dim] <- [hidden] + bias if biased
    wk, wv: self_attn.{k,v}_proj [kv, dim] <- [hidden] + bias if biased
    wo: self_attn.o_proj [hidden] <- [kv, group, dim] + bias if out_biased
    ffn_norm: post_attention_layernorm [hidden]
    gate, up: mlp.{gate,up}_proj [ffn] <- [hidden] + bias if mlp_biased
    down: mlp.down_proj [hidden] <- [ffn] + bias if mlp_biased
gguf:
  architecture: llama
  config: {attention_bias: has blk.0.attn_q.bias, mlp_bias: has blk.0.ffn_up.bias}
  weights:
    embed: token_embd
    norm: output_norm
    lm_head: output
    attn_norm: blk.{layer}.attn_norm
    wq: blk.{layer}.attn_q
    wk: blk.{layer}.attn_k
    wv: blk.{layer}.attn_v
    wo: blk.{layer}.attn_output
    ffn_norm: blk.{layer}.ffn_norm
    gate: blk.{layer}.ffn_gate
    up: blk.{layer}.ffn_up
    down: blk.{layer}.ffn_down
state:
  K, V: cache [window, kv, dim]
define: |
  def attention(h):
    K.append(rope(wk @ h, dim))
    V.append(wv @ h)
    return wo @ attend(rope(wq @ h, dim), K, V, over=dim)

  def mlp(h):
    check_silu()
    return swiglu(h, gate, up, down)
decode: |
  x = embed[token]
  for layer in layers:
    x += attention(attn_norm * rmsnorm(x, hidden))
    x += mlp(ffn_norm * rmsnorm(x, hidden))
  logits = lm_head @ (norm * rmsnorm(x, hidden))
