// Who must see each kind of word.
#pragma once

#include "abi.h"

namespace kog {

KOG_DEVICE u64 load_word(const u64* word) {
  return load_relaxed<Scope::DEVICE>(word);  // fault: load-word
}
KOG_DEVICE void store_word(u64* word, u64 value) { store_relaxed<Scope::DEVICE>(word, value); }
KOG_DEVICE u64 load_word(const Packet* word) {
  return load_relaxed<Scope::SYSTEM>(&word->bits);  // fault: load-packet
}
KOG_DEVICE void store_word(Packet* word, u64 value) {
  store_relaxed<Scope::SYSTEM>(&word->bits, value);  // fault: store-packet
}
KOG_DEVICE u32 load_host(const u32* word) { return load_relaxed<Scope::SYSTEM>(word); }
KOG_DEVICE void store_host(u32* word, u32 value) { store_relaxed<Scope::SYSTEM>(word, value); }

}  // namespace kog
