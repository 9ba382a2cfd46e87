# DFlash drafters, as z-lab publishes them: a few Qwen3 layers that draft a whole block in one step.
kogc: 1
marks: [DFlashDraftModel, dflash_config]
require:
  - hidden == target.hidden or refuse("this drafter is for a model of another width than", target.hidden, "; it takes", hidden)
  - vocab_size == vocab or refuse("this drafter has other tokens than the model, whose vocabulary has", vocab)
  - (num_target_layers ?? target.layers) == target.layers or refuse("this drafter is for a model of another depth than", target.layers)
  - ("sliding_attention" not in (layer_types ?? [])) and not (is_causal ?? dflash_config.causal ?? false) and dim % 2 == 0
params:
  layers: num_hidden_layers
  vocab: target.vocab
  hidden: hidden_size
  source: hidden
  ffn: intermediate_size
  kv: num_key_value_heads ?? num_attention_heads
  group: num_attention_heads / kv
  dim: head_dim ?? hidden // num_attention_heads
  eps: rms_norm_eps
  taps: dflash_config.target_layer_ids ?? target_layer_ids
  tap: size(taps)
  mask: dflash_config.mask_token_id ?? mask_token_id
  biased: attention_bias ?? false
shard: [[kv, group], ffn, vocab]
weights:
  fc: fc [hidden] <- [tap, source]
  carry_norm: hidden_norm [hidden]
  norm: norm [hidden]
  layers.{layer}.:
    attn_norm: input_layernorm [hidden]
    wq: self_attn.q_proj [kv, group, dim] <- [hidden] + bias if biased
    wk, wv: self_attn.{k,v}_proj [kv, dim] <- [hidden] + bias if biased
    wo: self_attn.o_proj [hidden] <- [kv, group, dim] + bias if biased
    q_norm, k_norm: self_attn.{q,k}_norm [dim]
    ffn_norm: post_attention_layernorm [hidden]
    gate, up: mlp.{gate,up}_proj [ffn] <- [hidden]
    down: mlp.down_proj [hidden] <- [ffn]
state:
  K, V: cache [context, kv, dim]
carry: |
  carry = 0
  for i in tap:
    carry += fc[tap=i] @ residual[taps[i] + 1][hidden -> source]
# A row with a carry only fills the caches. The block's rows are the last token, and then masks.
decode: |
  known = carry_norm * rmsnorm(carry, hidden)
  x = target.embed[vocab=mask] if guess > 1 else target.embed[token]
  x *= dflash_config.input_embedding_scale ?? input_embedding_scale ?? 1
  for layer in layers:
    h = attn_norm * rmsnorm(x, hidden) if guess else known
    K.append(rope(k_norm * rmsnorm(wk @ h, dim), dim))
    V.append(wv @ h)
    x += wo @ attend(rope(q_norm * rmsnorm(wq @ h, dim), dim), K, V, over=dim, ahead=true)
    x += swiglu(ffn_norm * rmsnorm(x, hidden), gate, up, down)
  logits = target.lm_head @ (norm * rmsnorm(x, hidden))
