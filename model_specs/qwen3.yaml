# Qwen3: Qwen2 with a norm on each query and key head in place of the biases.
kogc: 1
extends: qwen2
model_type: [qwen3]
defaults:
  qwen3:
    num_hidden_layers: 32
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 22016
    num_attention_heads: 32
    max_position_embeddings: 32768
    rms_norm_eps: 1e-6
    rope_theta: 10000
    num_key_value_heads: 32
    sliding_window: 4096
    max_window_layers: 28
    head_dim: 128
params:
  dim: head_dim
  biased: attention_bias ?? false
  out_biased: biased
weights:
  q_norm, k_norm: model.layers.{layer}.self_attn.{q,k}_norm [dim]
gguf:
  architecture: qwen3
  weights:
    q_norm: blk.{layer}.attn_q_norm
    k_norm: blk.{layer}.attn_k_norm
define: |
  def attention(h):
    K.append(rope(k_norm * rmsnorm(wk @ h, dim), dim))
    V.append(wv @ h)
    q = rope(q_norm * rmsnorm(wq @ h, dim), dim)
    return wo @ attend(q, K, V, over=dim)
