# Qwen2 and Qwen2.5: Llama with biases on q, k and v, and an optional sliding window on the later layers.
kogc: 1
extends: llama
model_type: [qwen2]
defaults:
  qwen2:
    num_hidden_layers: 32
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 22016
    num_attention_heads: 32
    max_position_embeddings: 32768
    rms_norm_eps: 1e-6
    rope_theta: 10000
    num_key_value_heads: 32
    sliding_window: 4096
    max_window_layers: 28
params:
  biased: true
  out_biased: false
  mlp_biased: false
  interleaved: false
  windowed: (use_sliding_window ?? false) and (sliding_window ?? 0) > 0
  layer_type: layer_types[layer] ?? ("sliding_attention" if windowed and layer >= max_window_layers else "full_attention")
  sliding: layer_type == "sliding_attention" or layer_type != "full_attention" and refuse("unknown layer type", layer_type)
  window: sliding_window if sliding and windowed else context
gguf: {architecture: qwen2}
