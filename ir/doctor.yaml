# The small model that `kogc doctor` runs on a GPU, with random weights. It has routed experts, and each kind of codes.
kogc: 1
extends: qwen3-moe
formats:
  "*.q_proj": '"fp8"'
  "*.o_proj": '"q6_k"'
  "*.gate_proj": '"mxfp4"'
  "*.up_proj": '"mxfp4"'
  "*.down_proj": '"q4_k"'
  lm_head: '"zp8_g128"'
config:
  num_hidden_layers: 2
  vocab_size: 512
  hidden_size: 128
  moe_intermediate_size: 128
  num_experts: 4
  num_experts_per_tok: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  rms_norm_eps: 1e-5
  rope_theta: 10000
  max_position_embeddings: 256
