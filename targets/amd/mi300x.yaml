# AMD Instinct MI300X, on 256 of its 304 compute units.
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
k_tile_columns: 64
quantised_columns: 128
piece_bytes: 1024
panel_columns: 3072
slot_bytes: 4096
flight_bytes: 32768
ring_bytes: 49152
step_tokens: 8
least_ring_bytes: 8192  # the loaders' registers hold the rest
prompt_tokens: 4096

attention_chunk: 64
attention_splits: 128
attention_queries: 16
attention_words: 4096
attention_prefetch_bytes: 65536
poll_words: 8192

# None of these was measured by kogc. `kogc gpu-report` measures the bandwidth and the latencies.
costs:
  memory_gb: 192  # AMD's datasheet
  datasheet_gb_s: 5300
  read_gb_s: 4250  # ETX and Kog report 3,600 to 4,300
  memory_us: 0.69  # a dependent load under load, reported by ETX
  load_us: [0.45, 0.69]  # estimated as half a hand-off; and as above
  handoff_us: [0.9, 3.0]  # tagged data, reported by Kog and ETX; half of a round trip across XCDs while streaming, by fleet-mi300x
  link_us: [1.0, 3.0]  # a flag over xGMI, reported by ETX
  poll_gb_s: 34000  # estimated: every block's rate, since others found on MI355X that `sc1` loads hit L2
  block_poll_gb_s: 134  # estimated: 64 bytes a cycle
  words_per_trip: 8192  # 8 polls of two words in each consumer thread
  phase_us: 0.15  # counted: 45 instructions, and two waits for scalar loads
  step_us: 0.035  # counted
  sync_us: 0.08  # counted, through LDS
  instructions_per_us: 121000  # 64 lanes at 2.1 GHz, less the tenth that the loaders take
  warp_instructions_per_us: 310  # counted: 4 cycles each, and 2.8 for its share of waits and branches
  op_instructions: 1.7  # counted, with loads and indices
  attention_instructions: 0.15  # counted
  token_instructions: 0.3  # estimated for quantised tiles; 16-bit ones take less
  block_tflops: 4.3  # the datasheet's 1,307 in dense fp16, over 304 CUs
  link_gb_s: 315  # estimated: seven tenths of the datasheet's 7 links of 64 each way
