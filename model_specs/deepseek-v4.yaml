# DeepSeek-V4: hyper-connections, attention over a window and compressed entries, and experts in FP4.
# As in transformers, activations and caches are not rounded to FP8 or FP4.
kogc: 1
model_type: [deepseek_v4]
defaults:
  deepseek_v4:
    num_hidden_layers: 43
    vocab_size: 129280
    hidden_size: 4096
    num_attention_heads: 64
    max_position_embeddings: 1048576
    rms_norm_eps: 1e-6
    rope_theta: 10000
    compress_rope_theta: 160000
    head_dim: 512
    q_lora_rank: 1024
    o_groups: 8
    o_lora_rank: 1024
    sliding_window: 128
    index_n_heads: 64
    index_head_dim: 128
    index_topk: 512
    hc_mult: 4
    hc_sinkhorn_iters: 20
    hc_eps: 1e-6
    moe_intermediate_size: 2048
    n_routed_experts: 256
    num_experts_per_tok: 6
    num_hash_layers: 3
    routed_scaling_factor: 1.5
    swiglu_limit: 10.0
require:
  - (num_key_value_heads ?? 1) == 1 and not (attention_bias ?? false) and (norm_topk_prob ?? true)
  - num_attention_heads % team == 0 and rot % 2 == 0 and eps >= 0
  - (n_shared_experts ?? 1) == 1
  - scoring == "sqrtsoftplus" or refuse("unknown scoring function", scoring)
  - (expert_dtype ?? "fp8") in ["fp4", "fp8"] or refuse("unknown quantisation of experts", expert_dtype)
params:
  layers: num_hidden_layers
  vocab: vocab_size
  hidden: hidden_size
  eps: rms_norm_eps
  stream: hc_mult
  mix: (2 + stream) * stream

  team: o_groups
  head: num_attention_heads / team  # in each team
  dim: head_dim
  rot: floor(dim * (rope_parameters.compress.partial_rotary_factor ?? partial_rotary_factor)) ?? qk_rope_head_dim ?? dim // 8
  q_latent: q_lora_rank
  o_latent: o_lora_rank
  window: sliding_window

  # A layer pools every `ratio` tokens into an entry. At a ratio of 4, pools overlap, and an indexer picks entries.
  layer_type: layer_types[layer]
  fine: compress_rate_csa ?? compress_rates.compressed_sparse_attention ?? 4
  coarse: compress_rate_hca ?? compress_rates.heavily_compressed_attention ?? 128
  listed: compress_ratios[layer] ?? (4 if layer > 2 and layer % 2 else 128)
  typed: 0 if layer_type == "sliding_attention" else coarse if layer_type == "heavily_compressed_attention" else fine
  ratio: typed ?? (fine if listed == 4 else coarse if listed == 128 else listed)
  indexed: (layer_type == "compressed_sparse_attention") ?? ratio == fine
  half: 2 if indexed else 1
  span: half * ratio
  entry: max(context // ratio, 1)
  index_head: index_n_heads
  index_dim: index_head_dim

  # RoPE's settings are given for each kind of layer. Or else they are the compressed layers', and scale no result.
  by_kind: rope_parameters.compress ?? null
  scaling: (by_kind if ratio else rope_parameters.main) if by_kind else (rope_scaling ?? null) or (rope_parameters ?? null) if ratio else null
  theta: (scaling.rope_theta ?? rope_theta) if by_kind else compress_rope_theta if ratio else rope_theta
  trained: scaling.original_max_position_embeddings ?? max_position_embeddings
  rope_gain: scaling.attention_factor ?? (longrope_gain() if rope_type == "longrope" else yarn_gain() if by_kind else 1) if rope_type in ["yarn", "longrope"] else 1
  interleaved: true

  expert: num_local_experts ?? n_routed_experts
  chosen: num_experts_per_tok
  moe: moe_intermediate_size
  scoring: scoring_func ?? "sqrtsoftplus"
  hashed: (mlp_layer_types[layer] == "hash_moe") ?? layer < num_hash_layers
shard: [[team, head], moe, vocab]
formats:
  "*.w[qo]_[ab]": quant
  "*.attn.wkv": quant
  "*.shared_experts.*": quant
  "*.experts.*": ("mxfp4" if quant and (expert_dtype ?? null) == "fp4" else quant)
  "*hc_*": ("f32")
ignore: ["mtp.*"]
weights:
  embed: embed [vocab, hidden]
  F_head: hc_head_fn [stream'] <- [stream, hidden]
  b_head: hc_head_base [stream]
  a_head: hc_head_scale [1]
  norm: norm [hidden]
  lm_head: head [vocab] <- [hidden] = embed if tie_word_embeddings ?? false
  layers.{layer}.:
    F: hc_{sublayer}_fn [mix] <- [stream, hidden]
    b_pre, b_post, b_mix: hc_{sublayer}_base [stream | stream | (stream', stream)]
    a_pre, a_post, a_mix: hc_{sublayer}_scale [1 | 1 | 1]
    in_norm: "{sublayer}_norm [hidden]"
  layers.{layer}.attn.:
    W_DQ: wq_a [q_latent] <- [hidden]
    q_norm: q_norm [q_latent]
    W_UQ: wq_b [team, head, dim] <- [q_latent]
    W_KV: wkv [dim] <- [hidden]
    kv_norm: kv_norm [dim]
    sinks: attn_sink [team, head]
    W_DO: wo_a [team, o_latent] <- [head, dim]
    W_UO: wo_b [hidden] <- [team, o_latent]
    W_IQ: indexer.wq_b [index_head, index_dim] <- [q_latent]
    W_IW: indexer.weights_proj [index_head] <- [hidden]
  layers.{layer}.{owner}.compressor.:
    W_C, W_Z: w{kv,gate} [half, d] <- [hidden]
    ape: ape [ratio, half, d]
    pool_norm: norm [d]
  layers.{layer}.ffn.:
    router: gate [expert] <- [hidden]
    balance: gate.bias [expert]
    by_token: gate.tid2eid [vocab, chosen] of expert
    e_gate, e_up: experts.{expert}.w{1,3} [expert, moe] <- [hidden]
    e_down: experts.{expert}.w2 [expert, hidden] <- [moe]
    s_gate, s_up: shared_experts.w{1,3} [moe] <- [hidden]
    s_down: shared_experts.w2 [hidden] <- [moe]
state:
  Recent: cache [window, dim]
  Pool: cache [entry, dim]
  Index: cache [entry, index_dim]
  C: ring(0) [span, half, d]
  Z: ring(-inf) [span, half, d]
define: |
  # A matrix on the normalised streams. The norm comes last, so that neither waits for the other.
  def project(W, X):
    return (W @ X) * rsqrt(mean(X * X, (stream, hidden)) + eps)

  # A sublayer f reads a blend of the streams. It adds to each, while a doubly stochastic matrix mixes them.
  def hyper(X, sublayer, f):
    pre, post, M = project(F, X)[mix -> stream | stream | (stream', stream)]
    pre = sigmoid(a_pre * pre + b_pre) + hc_eps
    post = 2 * sigmoid(a_post * post + b_post)
    M = softmax(a_mix * M + b_mix, stream) + hc_eps
    for n in hc_sinkhorn_iters:
      if n > 0:
        M /= sum(M, stream) + hc_eps
      M /= sum(M, stream') + hc_eps
    y = f(in_norm * rmsnorm(dot(pre, X, stream), hidden))
    return post * y + dot(M, X[stream -> stream'], stream')

  # The entry for the last `ratio` tokens. Where pools overlap, the tokens before those give their first halves.
  def compress(h, owner, d):
    C.append(W_C @ h)
    Z.append(W_Z @ h + ape[ratio=pos % ratio])
    side = index(span) // ratio
    pooled = dot(softmax(Z[half=side], span), C[half=side], span)
    return rope_last(pool_norm * rmsnorm(pooled, d), d, rot, at=pos + 1 - ratio)

  # One vector is both key and value, so the result is rotated back.
  def attention(h):
    c = q_norm * rmsnorm(W_DQ @ h, q_latent)
    Recent.append(rope_last(kv_norm * rmsnorm(W_KV @ h, dim), dim, rot))
    rows = [Recent]
    if ratio:
      Pool.append(compress(h, "attn", dim), every=ratio)
      rows = [Recent, Pool]
    if indexed:
      Index.append(compress(h, "attn.indexer", index_dim), every=ratio)
      w = W_IW @ h
      probe = rope_last(W_IQ @ c, index_dim, rot)
      score = sum(w * relu(dot(Index, probe, index_dim)), index_head)
      rows = [Recent, Pool[top_rows(score, index_topk)]]
    q = rope_last(rmsnorm(W_UQ @ c, dim), dim, rot)
    o = attend(q, rows, rows, over=dim, sink=sinks)
    return W_UO @ (W_DO @ rope_last(o, dim, rot, at=-pos))

  def gated(h, gate, up):
    return silu(min(gate @ h, swiglu_limit + 0)) * clip(up @ h, -swiglu_limit, swiglu_limit)

  def experts(h):
    check_silu()
    s = sqrt(softplus(router @ h))
    e = by_token[token] if hashed else topk(s + balance, expert -> chosen)[1]
    g = routed_scaling_factor * s[e] / (sum(s[e], chosen) + 1e-20)
    # Matrices stream in this order, so the shared expert covers the wait for each of the routed ones.
    common = gated(h, s_gate, s_up)
    routed = gated(h, e_gate[e], e_up[e])
    return s_down @ common + sum(g * (e_down[e] @ routed), chosen)
decode: |
  X = repeat(embed[token], stream)
  for layer in layers:
    X = hyper(X, "attn", attention)
    X = hyper(X, "ffn", experts)
  blend = sigmoid(a_head * project(F_head, X)[stream' -> stream] + b_head) + hc_eps
  logits = lm_head @ (norm * rmsnorm(dot(blend, X, stream), hidden))
mtp:  # it takes the streams before they are blended
  stored: mtp.0.e_proj.*
  require: (num_nextn_predict_layers ?? 1) > 0 or refuse("this model has no MTP head; its config counts", num_nextn_predict_layers)
  params:
    ratio: 0
    indexed: false
    hashed: false
    source: hidden
  shard: [[team, head], moe, source, vocab]
  formats:
    "*.w[qo]_[ab]": quant
    "*.attn.wkv": quant
    "*.[eh]_proj": quant
    "*.shared_experts.*": quant
    "*.experts.*": ("mxfp4" if quant and (expert_dtype ?? null) == "fp4" else quant)
    "*hc_*": ("f32")
  aliases: {"layers.{layers}.": mtp.0.}
  weights:
    mtp.0.:
      e_norm, h_norm: "{e,h}norm [source]"
      W_E, W_H: "{e,h}_proj [hidden] <- [source]"
      F_head: hc_head_fn [stream'] <- [stream, hidden]
      b_head: hc_head_base [stream]
      a_head: hc_head_scale [1]
      norm: norm [hidden]
  carry: |
    carry = residual[layers]
  decode: |
    def block(X, layer):
      return hyper(hyper(X, "attn", attention), "ffn", experts)

    e = e_norm * rmsnorm(target.embed[token], hidden)[hidden -> source]
    h = h_norm * rmsnorm(carry, hidden)[hidden -> source]
    carry = block(W_E @ e + W_H @ h, layers)
    blend = sigmoid(a_head * project(F_head, carry)[stream' -> stream] + b_head) + hc_eps
    logits = target.lm_head @ (norm * rmsnorm(dot(blend, carry, stream), hidden))
