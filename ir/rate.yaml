# Half a gigabyte of matrices in one format, which `kogc explain --target cpu` times for that format's cost a byte.
kogc: 1
formats: {"layers.*": format}
config: {format: bf16, bits: 16}
params:
  layers: 32
  vocab: 8
  hidden: 2048
  eps: 1e-5
  ffn: 128 // bits * 256
weights:
  embed: embed [vocab, hidden]
  head: head [vocab] <- [hidden]
  layers.{layer}.:
    up: up [ffn] <- [hidden]
    down: down [hidden] <- [ffn]
decode: |
  x = embed[token]
  for layer in layers:
    x = down @ (up @ rmsnorm(x, hidden))
  logits = head @ x
