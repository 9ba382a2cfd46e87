kogc: 1
extends: laneformer
checkpoint: kogai/laneformer-2b-it
tp: 8
config:
  model_type: laneformer
  max_position_embeddings: 4096
  eos_token_id: 2
# The released config has not been seen, so a checkpoint's own decides all that follows.
# These three are only inferred; docs/parallelism.md has the sources.
params:
  early: use_early_comm ?? false
  eps: norm_eps ?? rms_norm_eps ?? 1e-5
  theta: scaling.rope_theta ?? rope_theta ?? 10000
defaults:
  laneformer:
    num_hidden_layers: 15
    vocab_size: 32000
    hidden_size: 3072
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 16
    num_lanes: 8
    broadcast_delay: 2
    use_attention_comm: true
    use_mlp_comm: true
    lm_head_type: vocab_parallel
    pre_norm_lane_agg: false
    replicated_rmsn_scale: true
    tie_word_embeddings: false
    sliding_window: 2048
    swa_layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
