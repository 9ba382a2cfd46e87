# Qwen3-Next and Qwen3-Coder-Next: three layers in four use the gated delta rule, and the fourth gated attention.
kogc: 1
extends: qwen3-moe
model_type: [qwen3_next]
defaults:
  qwen3_next:
    num_hidden_layers: 48
    vocab_size: 151936
    hidden_size: 2048
    intermediate_size: 5632
    num_attention_heads: 16
    max_position_embeddings: 32768
    rms_norm_eps: 1e-6
    rope_theta: 10000
    num_key_value_heads: 2
    head_dim: 256
    partial_rotary_factor: 0.25
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    num_local_experts: 512
    num_experts_per_tok: 10
require:
  - num_attention_heads % kv == 0 and linear_num_value_heads % key_head == 0
  - rot % 2 == 0 and 0 < rot and rot <= dim and eps >= 0
params:
  rot: floor(dim * (scaling.partial_rotary_factor ?? partial_rotary_factor ?? 0.25))
  layer_type: layer_types[layer] ?? ("linear_attention" if (layer + 1) % (full_attention_interval ?? 4) else "full_attention")
  linear: layer_type == "linear_attention" or layer_type != "full_attention" and refuse("unknown layer type", layer_type)
  window: context
  key_head: linear_num_key_heads
  value_head: linear_num_value_heads / key_head  # for each key head
  dk: linear_key_head_dim
  dv: linear_value_head_dim
  tap: linear_conv_kernel_dim
  shared: shared_expert_intermediate_size
shard: [[kv, group], [key_head, value_head], ffn, moe, shared, vocab]
formats: {"*_proj": quant, "*.in_proj_qkvz": quant}
ignore: ["mtp.*"]
weights:
  model.layers.{layer}.linear_attn.:
    W_q, W_k, W_v, W_z: in_proj_qkvz [key_head, dk | dk | (value_head, dv) | (value_head, dv)] <- [hidden]
    W_b, W_a: in_proj_ba [key_head, value_head | value_head] <- [hidden]
    q_conv, k_conv, v_conv: conv1d [(key_head, dk) | (key_head, dk) | (key_head, value_head, dv), 1, tap]
    A_log, dt_bias: "{A_log,dt_bias} [key_head, value_head]"
    out_norm: norm [dv]
    W_o: out_proj [hidden] <- [key_head, value_head, dv]
  wq, wg: model.layers.{layer}.self_attn.q_proj [kv, group, dim | dim] <- [hidden] + bias if biased
  model.layers.{layer}.mlp.:
    s_gate, s_up: shared_expert.{gate,up}_proj [shared] <- [hidden]
    s_down: shared_expert.down_proj [hidden] <- [shared]
    s_weight: shared_expert_gate [1] <- [hidden]
state:
  Pq, Pk: ring(0) [tap, key_head, dk]
  Pv: ring(0) [tap, key_head, value_head, dv]
  S: array(0) [key_head, value_head, dk, dv]
define: |
  def unit(x):
    return x * rsqrt(sum(x * x, dk) + 1e-6)

  def delta_rule(h):
    Pq.append(W_q @ h)
    Pk.append(W_k @ h)
    Pv.append(W_v @ h)
    q = unit(silu(dot(q_conv, Pq, tap))) / sqrt(dk)
    k = unit(silu(dot(k_conv, Pk, tap)))
    v = silu(dot(v_conv, Pv, tap))
    beta = sigmoid(W_b @ h)
    S *= exp(-exp(A_log) * softplus(W_a @ h + dt_bias))
    S += k * (beta * (v - dot(S, k, dk)))
    return W_o @ (out_norm * rmsnorm(dot(S, q, dk), dv) * silu(W_z @ h))

  def attention(h):
    K.append(rope_first((1 + k_norm) * rmsnorm(wk @ h, dim), dim, rot))
    V.append(wv @ h)
    q = rope_first((1 + q_norm) * rmsnorm(wq @ h, dim), dim, rot)
    return wo @ (attend(q, K, V, over=dim) * sigmoid(wg @ h))

  def mlp(h):
    check_silu()
    if not sparse:
      return swiglu(h, gate, up, down)
    scores = router @ h
    weight = sigmoid(s_weight @ h)
    best, e = topk(scores, expert -> chosen)
    g = softmax(best, chosen) if norm_topk_prob ?? true else softmax(scores, expert)[e]
    # Matrices stream in this order, so the shared expert covers the wait for each of the routed ones.
    common = silu(s_gate @ h) * (s_up @ h)
    routed = silu(e_gate[e] @ h) * (e_up[e] @ h)
    return s_down @ (weight * common) + sum(g * (e_down[e] @ routed), chosen)
decode: |
  x = embed[token]
  for layer in layers:
    h = (1 + attn_norm) * rmsnorm(x, hidden)
    x += delta_rule(h) if linear else attention(h)
    x += mlp((1 + ffn_norm) * rmsnorm(x, hidden))
  logits = lm_head @ ((1 + norm) * rmsnorm(x, hidden))
mtp:
  stored: mtp.fc.*
  params:
    linear: false
    source: hidden
  shard: [[kv, group], ffn, moe, shared, source, vocab]
  aliases: {"model.layers.{layers}.": mtp.layers.0.}
  weights:
    e_norm, h_norm: mtp.pre_fc_norm_{embedding,hidden} [source]
    W_E, W_H: mtp.fc [hidden] <- [source | source]
    head_norm: mtp.norm [hidden]
  carry: |
    carry = (1 + target.norm) * rmsnorm(residual[layers], hidden)
  decode: |
    def block(x, layer):
      x += attention((1 + attn_norm) * rmsnorm(x, hidden))
      return x + mlp((1 + ffn_norm) * rmsnorm(x, hidden))

    e = (1 + e_norm) * rmsnorm(target.embed[token], hidden)[hidden -> source]
    h = (1 + h_norm) * rmsnorm(carry, hidden)[hidden -> source]
    carry = (1 + head_norm) * rmsnorm(block(W_E @ e + W_H @ h, layers), hidden)
    logits = target.lm_head @ carry
