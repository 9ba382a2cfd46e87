# NVIDIA H200 SXM: an H100 with faster memory, which needs more bytes in flight.
extends: h100
name: h200
flight_bytes: 49152
costs:
  memory_gb: 141  # NVIDIA's datasheet
  datasheet_gb_s: 4800
  read_gb_s: 4300  # reported for a device copy
