# Granite 3 MoE: Llama with routed experts, and a multiplier on the embedding, the scores, each update and the logits.
kogc: 1
extends: llama
model_type: [granitemoe]
params:
  expert: num_local_experts
  chosen: num_experts_per_tok
weights:
  model.layers.{layer}.block_sparse_moe.:
    router: router.layer [expert] <- [hidden] = new_router
    gate, up: input_linear [expert, ffn | ffn] <- [hidden] = new_gate_up
    down: output_linear [expert, hidden] <- [ffn] = new_down
    # The same tensors, as transformers 5 names them.
    new_router: router [expert] <- [hidden]
    new_gate_up: experts.gate_up_proj [expert, ffn | ffn] <- [hidden]
    new_down: experts.down_proj [expert, hidden] <- [ffn]
state:
  K, V: cache [window, kv, dim] precise  # rounding to 16 bits would change which experts are chosen
define: |
  def attention(h):
    K.append(rope(wk @ h, dim))
    V.append(wv @ h)
    return wo @ attend(rope(wq @ h, dim), K, V, over=dim, scale=attention_multiplier)

  def mlp(h):
    check_silu()
    score, e = topk(router @ h, expert -> chosen)
    return sum(softmax(score, chosen) * swiglu(h, gate[e], up[e], down[e]), chosen)
decode: |
  x = embedding_multiplier * embed[token]
  for layer in layers:
    x += residual_multiplier * attention(attn_norm * rmsnorm(x, hidden))
    x += residual_multiplier * mlp(ffn_norm * rmsnorm(x, hidden))
  logits = lm_head @ (norm * rmsnorm(x, hidden)) / logits_scaling
defaults:
  granitemoe:
    num_hidden_layers: 32
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 11008
    num_attention_heads: 32
    max_position_embeddings: 2048
    rms_norm_eps: 1e-6
    rope_theta: 10000
    num_local_experts: 8
    num_experts_per_tok: 2
    embedding_multiplier: 1.0
    attention_multiplier: 1.0
    residual_multiplier: 1.0
    logits_scaling: 1.0
gguf:
  architecture: granitemoe
  config:
    embedding_multiplier: embedding_scale
    attention_multiplier: attention.scale
    residual_multiplier: residual_scale
    logits_scaling: logit_scale
  weights:
    router: blk.{layer}.ffn_gate_inp
    gate: blk.{layer}.ffn_gate_exps
    up: blk.{layer}.ffn_up_exps
    down: blk.{layer}.ffn_down_exps
