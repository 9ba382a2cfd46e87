# AMD Instinct MI355X, with MI300X's tuning.
extends: mi300x
name: mi355x
arch: gfx950
shared_bytes: 163840
costs:
  memory_gb: 288  # AMD's datasheet
  datasheet_gb_s: 8000
  read_gb_s: 6400  # estimated: MI300X's share of its datasheet
