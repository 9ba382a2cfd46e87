# GPT-OSS: attention with sinks, every other layer in a window, and experts in MXFP4.
kogc: 1
extends: llama
model_type: [gpt_oss]
defaults:
  gpt_oss:
    num_hidden_layers: 36
    vocab_size: 201088
    hidden_size: 2880
    intermediate_size: 2880
    num_attention_heads: 64
    max_position_embeddings: 131072
    rms_norm_eps: 1e-5
    rope_theta: 150000
    rope_parameters: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, truncate: false}
    num_key_value_heads: 8
    head_dim: 64
    sliding_window: 128
    num_local_experts: 128
    num_experts_per_tok: 4
params:
  expert: num_experts ?? num_local_experts
  chosen: num_experts_per_tok
  biased: attention_bias ?? true
  layer_type: layer_types[layer] ?? ("sliding_attention" if layer % 2 == 0 else "full_attention")
  sliding: layer_type == "sliding_attention" or layer_type != "full_attention" and refuse("unknown layer type", layer_type)
  window: sliding_window if sliding else context
  limit: swiglu_limit ?? 7.0
  interleaved: false
formats: {"*.experts.*": quant}
weights:
  model.layers.{layer}.:
    sinks: self_attn.sinks [kv, group]
    router: mlp.router [expert] <- [hidden] + bias
    gate, up: mlp.experts.gate_up_proj [expert, ffn, 1 | 1] <- [hidden] + bias transposed if not quant
    down: mlp.experts.down_proj [expert, hidden] <- [ffn] + bias transposed if not quant
gguf:
  architecture: gpt-oss
  config:
    intermediate_size: [expert_feed_forward_length, feed_forward_length]
    sliding_window: attention.sliding_window
    swiglu_limit: 7.0
    rope_scaling: {truncate: [rope.scaling.yarn_truncate, false]}
  weights:
    ffn_norm: blk.{layer}.post_attention_norm
    sinks: blk.{layer}.attn_sinks
    router: blk.{layer}.ffn_gate_inp
    gate: blk.{layer}.ffn_gate_exps
    up: blk.{layer}.ffn_up_exps
    down: blk.{layer}.ffn_down_exps
define: |
  def attention(h):
    K.append(rope(wk @ h, dim))
    V.append(wv @ h)
    return wo @ attend(rope(wq @ h, dim), K, V, over=dim, sink=sinks)

  # The config says SiLU, but the model was trained with this.
  def mlp(h):
    score, e = topk(router @ h, expert -> chosen)
    g = min(gate[e] @ h, limit + 0)
    u = clip(up[e] @ h, -limit, limit)
    return sum(softmax(score, chosen) * (down[e] @ (g * sigmoid((swiglu_alpha ?? 1.702) * g) * (u + 1))), chosen)
