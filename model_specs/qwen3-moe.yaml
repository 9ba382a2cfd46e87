# Qwen3-MoE: Qwen3 with routed experts in place of the MLP.
kogc: 1
extends: qwen3
model_type: [qwen3_moe]
defaults:
  qwen3_moe:
    num_hidden_layers: 24
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 6144
    num_attention_heads: 32
    max_position_embeddings: 32768
    rms_norm_eps: 1e-6
    rope_theta: 10000
    num_key_value_heads: 4
    sliding_window: 4096
    moe_intermediate_size: 768
    num_local_experts: 128
    num_experts_per_tok: 8
params:
  dim: head_dim ?? hidden // num_attention_heads
  expert: num_experts ?? num_local_experts
  chosen: num_experts_per_tok
  moe: moe_intermediate_size
  sparse: layer not in (mlp_only_layers ?? []) and (layer + 1) % (decoder_sparse_step ?? 1) == 0
  window: sliding_window if windowed else context
shard: [[kv, group], ffn, moe, vocab]
weights:
  model.layers.{layer}.mlp.:
    router: gate [expert] <- [hidden]
    e_gate, e_up: experts.{expert}.{gate,up}_proj [expert, moe] <- [hidden]
    e_down: experts.{expert}.down_proj [expert, hidden] <- [moe]
gguf:
  architecture: qwen3moe
  config: {moe_intermediate_size: expert_feed_forward_length, norm_topk_prob: true}
  weights:
    router: blk.{layer}.ffn_gate_inp
    e_gate: blk.{layer}.ffn_gate_exps
    e_up: blk.{layer}.ffn_up_exps
    e_down: blk.{layer}.ffn_down_exps
define: |
  def mlp(h):
    check_silu()
    if not sparse:
      return swiglu(h, gate, up, down)
    scores = router @ h
    best, e = topk(scores, expert -> chosen)
    g = softmax(best, chosen) if norm_topk_prob ?? false else softmax(scores, expert)[e]
    return sum(g * swiglu(h, e_gate[e], e_up[e], e_down[e]), chosen)
