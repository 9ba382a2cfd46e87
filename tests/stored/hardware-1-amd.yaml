name: mi300x
vendor: amd
arch: gfx942
blocks: 256
shared_bytes: 65536
warp_lanes: 64
timeout_seconds: 10
consumer_warps: 8
producer_warps: 4
tile_rows: 16
unit_bytes: 16
step_columns: 64
quantised_columns: 128
piece_bytes: 1024
panel_columns: 3072
slot_bytes: 4096
flight_bytes: 32768
ring_bytes: 49152
step_tokens: 8
wide_ring_bytes: 8192
attention_chunk: 64
attention_splits: 64
attention_queries: 4
attention_words: 4096
poll_words: 8192
costs:
  memory_gb: 192
  datasheet_gb_s: 5300
  read_gb_s: 4250
  memory_us: 0.69
  load_us: [0.45, 0.69]
  handoff_us: [0.9, 6.0]
  link_us: [1.0, 3.0]
  poll_gb_s: 4250
  block_poll_gb_s: 134
  words_per_trip: 4096
  phase_us: 0.4
  step_us: 0.07
  sync_us: 0.1
  instructions_per_us: 121000
  op_instructions: 2.5
  attention_instructions: 2.2
  bf16_instructions: 0.53
  f32_instructions: 0.6
  fp8_instructions: 2.15
  mxfp4_instructions: 4.59
  int4_instructions: 3.89
  wide_instructions: 0.3
