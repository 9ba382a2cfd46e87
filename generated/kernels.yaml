# `kogc regen` writes each of these into the folder of its name.
kogc: 1
kernels:
  deepseek-v3-mi300x: {model: deepseek-v3, target: mi300x}
  gpt-oss-120b-h200: {model: gpt-oss-120b, target: h200}
  gpt-oss-120b-mi300x: {model: gpt-oss-120b, target: mi300x}
  laneformer-2b-h200: {model: laneformer-2b, target: h200}
  laneformer-2b-mi300x: {model: laneformer-2b, target: mi300x}
  llama-3.2-1b-h100: {model: llama-3.2-1b, target: h100}
