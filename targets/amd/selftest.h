// The wrappers that only AMD's base.h has, for templates/gpu/selftest.h.
#pragma once

#include "gpu/selftest.h"

namespace kog {

KOG_DEVICE u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

// Each wave hands words to the next through LDS, with fences and a flag but no barrier, as the ring does.
KOG_DEVICE void test_fences(const Probe& p) {
  constexpr u32 WAVES = THREADS / WARP_LANES;
  u32* const words = (u32*)p.shared;
  u32* const ready = words + THREADS;
  const u32 wave = p.thread / WARP_LANES;
  if (p.thread < WAVES) store_flag(ready + p.thread, 0);
  sync_block();
  words[p.thread] = p.input.word;
  release_to_block();
  store_flag(ready + wave, 1);
  wait_for([&] { return load_flag(ready + (wave + 1) % WAVES) != 0; });
  acquire_from_block();
  p.report(Check::release_to_block, 0, words[(p.thread + WARP_LANES) % THREADS]);
}

KOG_DEVICE void test_vendor(const Probe& p) {
  const Input& input = p.input;
  const Quad a = load_once(&input.bf16_a);
  keep_order();
  const float first = float(p.thread);
  const Floats4 start = {first, first + 100, first + 200, first + 300};
  const Floats4 with_bf16 = mfma_bf16(joined(a.word[0], a.word[1]), joined(input.bf16_b[0], input.bf16_b[1]), start);
  const Floats4 with_f16 =
      mfma_f16(joined(input.f16_a.word[0], input.f16_a.word[1]), joined(input.f16_b[0], input.f16_b[1]), start);
  KOG_UNROLL for (int i = 0; i < 4; ++i) {
    p.report(Check::load_once, i, u32(a.word[i]));
    p.report(Check::mfma_bf16, i, float(with_bf16[i]));
    p.report(Check::mfma_f16, i, float(with_f16[i]));
  }
  // Quantised codes rely on subnormal halves.
  const Floats4 tiny =
      mfma_f16(joined(input.word & 0x82008200, 0x02000200), joined(input.f16_b[0], input.f16_b[1]), Floats4{});
  KOG_UNROLL for (int i = 0; i < 4; ++i) p.report(Check::subnormals, i, tiny[i] + 0.f);
  p.report(Check::halve_shorts, 0, halve_shorts(input.word));
  test_fences(p);
}

}  // namespace kog
