# Laneformer: Llama's sublayers in several lanes, each with a residual of its own. A lane adds the other lanes' outputs
# `delay` layers late, so with a lane on each GPU no layer waits for the links: Delayed Tensor Parallelism.
kogc: 1
extends: llama
model_type: [laneformer]
require:
  - num_key_value_heads % lane == 0 and intermediate_size % lane == 0
  - delay >= 0
  - lm_head_type in ["vocab_parallel", "lane", "replicate"] or refuse("unknown kind of head", lm_head_type)
  - lm_head_type != "vocab_parallel" or vocab % lane == 0
  - lm_head_type == "replicate" or not pre_norm_lane_agg
  - not (tie_word_embeddings ?? false)
params:
  lane: num_lanes
  delay: broadcast_delay
  early: use_early_comm
  kv: num_key_value_heads / lane
  group: num_attention_heads / num_key_value_heads
  ffn: intermediate_size / lane
  words: vocab / lane
  window: sliding_window if layer in (swa_layers ?? []) and sliding_window != null else context
  eps: norm_eps ?? rms_norm_eps
  own_gains: not replicated_rmsn_scale
  own_last_gain: own_gains and not pre_norm_lane_agg
  gain: ("scale" if own_gains else "weight")
  last_gain: ("scale" if own_last_gain else "weight")
  interleaved: true
  stretch: scaling.scaling_factor ?? scaling.factor ?? implied_stretch()
  rope_type: scaling.rope_type ?? scaling.type ?? ("llama3" if (scaling.scaling_factor ?? null) else "default")
shard: [lane, vocab]
weights:
  embed: model.tok_embeddings [vocab, hidden]
  norm: model.norm.{last_gain} [lane if own_last_gain, hidden]
  lm_head: lm_head [vocab] <- [hidden]
  split_head: lm_head [lane, words] <- [hidden]
  wide_head: lm_head.linear [vocab] <- [lane, hidden]
  model.layers.{layer}.:
    attn_norm: attention_norm.{gain} [lane if own_gains, hidden]
    wq: attention.wq [lane, kv, group, dim] <- [hidden]
    wk, wv: attention.{wk,wv} [lane, kv, dim] <- [hidden]
    wo: attention.wo [lane, hidden] <- [kv, group, dim]
    ffn_norm: ffn_norm.{gain} [lane if own_gains, hidden]
    gate, up: feed_forward.{w1,w3} [lane, ffn] <- [hidden]
    down: feed_forward.w2 [lane, hidden] <- [ffn]
state:
  K, V: cache [window, lane, kv, dim]
decode: |
  # What a lane adds to its residual. With nothing from the others, sqrt(lane) stands in for the size of their sum.
  def mix(o, talks):
    if layer < delay and early:
      return sum(o[layer], lane)
    if layer < delay or not talks:
      return sqrt(lane) * o[layer]
    return o[layer] + sum(o[layer - delay], lane) - o[layer - delay]

  x = embed[token]
  for layer in layers:
    a[layer] = attention(attn_norm * rmsnorm(x, hidden))
    x += mix(a, use_attention_comm)
    m[layer] = mlp(ffn_norm * rmsnorm(x, hidden))
    x += mix(m, use_mlp_comm)
  h = norm * rmsnorm(sum(x, lane) if pre_norm_lane_agg else x, hidden)
  if lm_head_type == "vocab_parallel":
    logits = (split_head @ h)[(lane, words) -> vocab]
  elif lm_head_type == "lane":
    logits = wide_head @ h
  else:
    logits = lm_head @ (h if pre_norm_lane_agg else mean(h, lane))
