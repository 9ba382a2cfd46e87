# EAGLE-3 drafters: one Llama layer on a few of the model's residuals, in the original layout or that of `speculators`.
kogc: 1
marks: [LlamaForCausalLMEagle3, Eagle3LlamaForCausalLM, Eagle3Speculator, Eagle3DraftModel, draft_vocab_size]
require:
  - (shape.num_hidden_layers ?? num_hidden_layers ?? 1) == 1 and (shape.model_type ?? model_type) == "llama"
  - (eagle_config.use_aux_hidden_state ?? true) and dim % 2 == 0
  - source == target.hidden or refuse("this drafter is for a model of another width than", target.hidden, "; it takes", source)
  - (shape.vocab_size ?? vocab_size) == vocab or refuse("this drafter has other tokens than the model, whose vocabulary has", vocab)
params:
  shape: transformer_layer_config ?? null
  vocab: target.vocab
  draft: draft_vocab_size ?? vocab
  hidden: shape.hidden_size ?? hidden_size
  source: target_hidden_size ?? hidden
  ffn: shape.intermediate_size ?? intermediate_size
  heads: shape.num_attention_heads ?? num_attention_heads
  kv: shape.num_key_value_heads ?? num_key_value_heads ?? heads
  group: heads / kv
  dim: shape.head_dim ?? head_dim ?? hidden // heads
  pair: 2
  eps: shape.rms_norm_eps ?? rms_norm_eps ?? 1e-6
  scaling: (shape.rope_scaling ?? rope_scaling ?? null) or (shape.rope_parameters ?? rope_parameters ?? null)
  theta: scaling.rope_theta ?? shape.rope_theta ?? rope_theta ?? 10000
  trained: scaling.original_max_position_embeddings ?? shape.max_position_embeddings ?? max_position_embeddings
  # Within `eagle_config` the numbers are of layers' outputs, and elsewhere of their inputs.
  nested: eagle_config.eagle_aux_hidden_state_layer_ids ?? null
  taps: eagle_aux_hidden_state_layer_ids ?? nested ?? [2, target.layers // 2, target.layers - 3]
  shift: 1 if nested and not (eagle_aux_hidden_state_layer_ids ?? null) else 0
  tap: size(taps)
shard: [[kv, group], ffn, draft]
ignore: [t2d, d2t]
aliases: {midlayer.: layers.0.}
weights:
  embed: embed_tokens [vocab, hidden] = target.embed
  fc: fc [hidden] <- [tap, source]
  joint_norm: input_norm [tap, source]
  tap_norm: fc_norm.{i} [source]
  norm: norm [hidden]
  lm_head: lm_head [draft] <- [hidden]
  d2t: d2t [draft] of vocab
  midlayer.:
    e_norm, h_norm: "{input_layernorm,hidden_norm} [hidden]"
    wq: self_attn.q_proj [kv, group, dim] <- [pair, hidden]
    wk, wv: self_attn.{k,v}_proj [kv, dim] <- [pair, hidden]
    wo: self_attn.o_proj [hidden] <- [kv, group, dim]
    ffn_norm: post_attention_layernorm [hidden]
    gate, up: mlp.{gate,up}_proj [ffn] <- [hidden]
    down: mlp.down_proj [hidden] <- [ffn]
state:
  K, V: cache [context, kv, dim]
carry: |
  joint = norm_before_fc ?? eagle_config.norm_before_fc ?? false
  carry = 0
  squares = 0
  for i in tap:
    r = residual[taps[i] + shift][target.hidden -> source]
    squares += mean(r * r, source) / tap
    if fc_norm ?? use_aux_norm ?? false:
      r = tap_norm * rmsnorm(r, source)
    carry += fc[tap=i] @ (joint_norm[tap=i] * r if joint else r)
  if joint:
    carry *= rsqrt(squares + eps)
decode: |
  h = h_norm * rmsnorm(carry, hidden)
  u = h if index(pair) else e_norm * rmsnorm(embed[token], hidden)
  K.append(rope(wk @ u, dim))
  V.append(wv @ u)
  y = (h if norm_before_residual ?? false else carry) + wo @ attend(rope(wq @ u, dim), K, V, over=dim)
  y += swiglu(ffn_norm * rmsnorm(y, hidden), gate, up, down)
  out = norm * rmsnorm(y, hidden)
  carry = out if norm_output ?? false else y
  if draft == vocab:
    logits = (lm_head @ out)[draft -> vocab]
  else:
    offsets = d2t
    logits = lm_head @ out
