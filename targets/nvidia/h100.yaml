# NVIDIA H100 SXM.
name: h100
vendor: nvidia
arch: sm_90a
blocks: 132
shared_bytes: 232448
warp_lanes: 32
timeout_seconds: 10

consumer_warps: 8
producer_warps: 1
tile_rows: 32
unit_bytes: 16
k_tile_columns: 64
quantised_columns: 128
quarters_together: 4
panel_columns: 4096
slot_bytes: 16384
flight_bytes: 32768
ring_bytes: 196608
step_tokens: 8
least_ring_bytes: 49152
prompt_tokens: 4096

attention_chunk: 64
attention_splits: 128
attention_queries: 16
attention_words: 9216
attention_prefetch_bytes: 163840
poll_words: 8192

# None of these was measured by kogc. `kogc gpu-report` measures the bandwidth and the latencies.
costs:
  memory_gb: 80  # NVIDIA's datasheet
  datasheet_gb_s: 3350
  read_gb_s: 3090  # reported by AutoMegaKernel
  memory_us: 0.6  # estimated
  load_us: [0.15, 0.24]  # near and far L2 hits, 258 and 414 cycles, quoted by ETX
  handoff_us: [0.6, 2.1]  # SM to SM, quoted by ETX; no loaded figure is published, so the unhidden cost of a phase in Hazy's kernel
  link_us: [0.6, 3.0]  # an LL hop in NCCL's tuning table; Kog's bound on its all-reduce
  poll_gb_s: 5500  # estimated: L2
  block_poll_gb_s: 110  # estimated: 64 bytes a cycle
  words_per_trip: 8192  # 16 polls of two words in each consumer thread
  phase_us: 0.2  # counted: 30 instructions, and a load of its addresses from L2
  step_us: 0.02  # counted
  sync_us: 0.03  # estimated
  instructions_per_us: 225000  # 128 lanes at 1.755 GHz
  warp_instructions_per_us: 600  # counted: 2.9 cycles each, by the stalls that the compiler encodes, with waits for shared memory
  op_instructions: 1.7  # counted, with loads and indices
  attention_instructions: 0.15  # counted
  token_instructions: 0.25  # estimated for quantised tiles; 16-bit ones take less
  block_tflops: 7.5  # the datasheet's 989 in dense fp16, over 132 SMs
  link_gb_s: 360  # estimated: four fifths of the datasheet's 450 each way
