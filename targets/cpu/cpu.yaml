# Any 64-bit processor. A block is one thread, and its "shared memory" is private to it.
name: cpu
vendor: cpu
arch: native
blocks: cores
shared_bytes: 536870912
timeout_seconds: 120

# Each row of a tile has its own part of the stream. One core reads four such substreams about a third faster than one.
tile_rows: 4
substreams: 4
unit_bytes: 64
k_tile_columns: 32
quantised_columns: 64
panel_columns: 4096
flight_bytes: 3584
ring_bytes: 262144
step_tokens: 48
prompt_tokens: 512

attention_chunk: 32
attention_splits: 8
attention_queries: 24
attention_words: 1048576
poll_words: 16384

# Typical of one socket. `kogc explain` measures this machine's memory, its bandwidth, and its cost a byte in each format.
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
  instructions_per_us: 3000  # cycles
  warp_instructions_per_us: 3000  # unused
  op_instructions: 0.5
  attention_instructions: 0.1
  token_instructions: 0.09
  block_tflops: 0.19  # 32 products of 16-bit whole numbers a cycle
  link_gb_s: 32
