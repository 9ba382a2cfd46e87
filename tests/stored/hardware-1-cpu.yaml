name: cpu
vendor: cpu
arch: native
blocks: cores
shared_bytes: 536870912
timeout_seconds: 120
tile_rows: 4
strands: 4
unit_bytes: 64
step_columns: 32
quantised_columns: 64
panel_columns: 4096
flight_bytes: 3584
ring_bytes: 262144
step_tokens: 48
attention_chunk: 32
attention_splits: 8
attention_queries: 24
attention_words: 1048576
poll_words: 16384
costs:
  memory_gb: 32
  datasheet_gb_s: 32
  read_gb_s: 32
  memory_us: 0.1
  load_us: [0.05, 0.1]
  handoff_us: [0.2, 1.0]
  link_us: [0.2, 1.0]
  poll_gb_s: 100
  block_poll_gb_s: 8
  words_per_trip: 1048576
  phase_us: 0.05
  step_us: 0.01
  sync_us: 0.001
  instructions_per_us: 3000
  op_instructions: 0.5
  attention_instructions: 0.1
  bf16_instructions: 0.06
  f32_instructions: 0.04
  fp8_instructions: 0.3
  mxfp4_instructions: 0.18
  int4_instructions: 0.18
  wide_instructions: 0.09
