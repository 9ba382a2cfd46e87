name: tuned
vendor: nvidia
arch: sm_90a
blocks: 132
shared_bytes: 232448
warp_lanes: 32
timeout_seconds: 10
consumer_warps: 8
producer_warps: 1
tile_rows: 16
unit_bytes: 16
step_columns: 64
quantised_columns: 128
quarters_together: 4
panel_columns: 4096
slot_bytes: 16384
flight_bytes: 65536
ring_bytes: 196608
step_tokens: 8
wide_ring_bytes: 65536
attention_chunk: 64
attention_splits: 64
attention_queries: 4
attention_words: 4096
poll_words: 8192
costs:
  memory_gb: 80
  datasheet_gb_s: 3350
  read_gb_s: 3090
  memory_us: 0.6
  load_us: [0.15, 0.24]
  handoff_us: [0.6, 2.1]
  link_us: [0.6, 3.0]
  poll_gb_s: 5500
  block_poll_gb_s: 110
  words_per_trip: 4096
  phase_us: 0.3
  step_us: 0.05
  sync_us: 0.03
  instructions_per_us: 225000
  op_instructions: 2.5
  attention_instructions: 2.2
  bf16_instructions: 0.88
  f32_instructions: 0.6
  fp8_instructions: 1.31
  mxfp4_instructions: 4.65
  int4_instructions: 3.46
  wide_instructions: 0.25
