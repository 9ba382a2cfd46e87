// Every access is checked: for bounds, for alignment, and for a race, whether or not this run's order lost it.

// This library's own image, which holds the kernel's tables.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

static void check_alignment(const void* address, u32 alignment) {
  if (u64(address) & (alignment - 1)) fail("misaligned access of %u bytes at an address ending in %#x", alignment, u32(u64(address) & 0xff));
}

static u32 shared_offset(const void* address, u64 bytes) {
  const u64 offset = (const char*)address - machine.current->warp->block->shared;
  if (offset > u64(machine.shared_bytes) || offset + bytes > u64(machine.shared_bytes)) fail("out-of-bounds access to shared memory, at offset %lld", (long long)offset);
  return u32(offset);
}

static bool is_over(u16 who, u32 when, const Thread& thread) {
  if (who == NOBODY) return true;
  if (who >= ENGINE) return who == ENGINE && when <= thread.warp->clock.of[COPY_ENGINE];
  const u32 other = (who & ~ATOMIC) - 1, warp = other / WARP_LANES;
  return other == thread.index || when + (warp == u32(thread.warp->index)) <= thread.warp->clock.of[warp];
}

__attribute__((cold)) static void race(const char* access, u32 offset, const char* earlier, u16 who) {
  if (who >= ENGINE) fail("%s shared memory at offset %u before waiting for the copy that fills it", access, offset);
  fail("%s shared memory at offset %u with no barrier since thread %d %s it", access, offset, (who & ~ATOMIC) - 1, earlier);
}

// `as` is who the cells will say wrote them; NOBODY for a read.
static void touch_shared(const Thread& thread, u32 offset, u32 bytes, u16 as) {
  const u32 now = thread.warp->clock.of[thread.warp->index];
  const char* access = as == NOBODY ? "reads" : as == IN_FLIGHT ? "copies over" : "writes";
  Cell *cell = thread.warp->block->cells + offset / 2, *end = cell + (bytes + 1) / 2, checked = {0, 0, NOBODY, NOBODY};
  for (; cell < end; ++cell) {
    if (cell->writer != checked.writer || cell->written != checked.written) {
      const bool both_atomic = as < ENGINE && cell->writer < ENGINE && as & cell->writer & ATOMIC;
      const bool refill = as == IN_FLIGHT && cell->writer == ENGINE;
      if (!both_atomic && !refill && !is_over(cell->writer, cell->written, thread)) race(access, offset, "wrote", cell->writer);
      checked.writer = cell->writer, checked.written = cell->written;
    }
    if (as == NOBODY) {
      cell->reader = thread.index + 1, cell->read = now;
      continue;
    }
    if (!is_over(cell->reader, cell->read, thread)) race(access, offset, "read", cell->reader);
    *cell = {now, 0, as, NOBODY};
  }
}

static Region& region_of(const void* address, u64 bytes) {
  const auto holds = [&](const Region& region) {
    const u64 offset = (const char*)address - region.start;
    return offset < region.bytes && offset + bytes <= region.bytes;
  };
  if (holds(*machine.recent)) return *machine.recent;
  for (Region* region = machine.regions;; ++region) {
    if (region == machine.regions + machine.region_count) fail("out-of-bounds access of %llu bytes to global memory", bytes);
    if (holds(*region)) return *(machine.recent = region);
  }
}

static void check_peer_access(const Region& region, u64 gpu, bool write, Scope scope) {
  if (region.kind == Region::HOST || !(region.guests >> gpu & 1)) fail("memory of GPU %llu is reached with no peer access enabled", region.gpu);
  if (!write) fail("a load crosses to GPU %llu; ranks must push, and poll their own memory", region.gpu);
  if (scope != Scope::SYSTEM) fail("too narrow a scope: a store to another GPU without system scope");
  if (WARP_LANES == 64 && region.kind != Region::UNCACHED) fail("a store to another GPU's cached memory, which its polls need never see");
}

static Region& touch_global(const void* address, u64 bytes, bool write, Scope scope) {
  Region& region = region_of(address, bytes);
  const Block& block = *machine.current->warp->block;
  if (region.gpu != block.start->gpu) check_peer_access(region, block.start->gpu, write, scope);
  if (region.kind == Region::HOST && scope != Scope::SYSTEM) fail("too narrow a scope: host memory is reached without system scope");
  if (write && !region.writers) region.writers = (u16*)calloc(region.bytes / 8 + 1, sizeof(u16));
  const u64 offset = (const char*)address - region.start;
  for (u64 word = offset / 8; region.writers && word * 8 < offset + bytes; ++word) {
    if (write) region.writers[word] = &block - machine.blocks + 1;
    const Block* writer = region.writers[word] ? machine.blocks + region.writers[word] - 1 : &block;
    if (scope != Scope::SYSTEM && writer->rank != block.rank)
      fail("too narrow a scope: a load without system scope of a word that rank %d wrote", writer->rank);
    if (scope == Scope::BLOCK && writer != &block) fail("too narrow a scope: a plain or block-scoped load of a word that block %d wrote", writer->index);
  }
  return region;
}

static void touch(const void* address, u64 bytes, u32 alignment, bool write) {
  const char* at = (const char*)address;
  if (u64(at - machine.stacks) < machine.stack_bytes) return;
  const Thread& thread = *machine.current;
  check_alignment(address, alignment);
  // A miss by a page below shared memory, or by its whole size above, is a shared-memory fault. Only the emulator's own state lies there.
  if (u64(at - thread.warp->block->shared + 4096) < 2 * u64(machine.shared_bytes) + 8192)
    touch_shared(thread, shared_offset(address, bytes), bytes, write ? thread.index + 1 : NOBODY);
  else if (write || at < __ehdr_start || at >= _end)
    touch_global(address, bytes, write, Scope::BLOCK);
}

#define HOOKS(n)                                                                            \
  extern "C" void __tsan_read##n(void* at) { touch(at, n, n, false); }                      \
  extern "C" void __tsan_write##n(void* at) { touch(at, n, n, true); }                      \
  extern "C" void __tsan_unaligned_read##n(void* at) { touch(at, n, n < 4 ? n : 4, false); } \
  extern "C" void __tsan_unaligned_write##n(void* at) { touch(at, n, n < 4 ? n : 4, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* at, u64 bytes) { touch(at, bytes, 1, false); }  // g++ calls these two
extern "C" void __tsan_write_range(void* at, u64 bytes) { touch(at, bytes, 1, true); }
extern "C" void __tsan_init() {}
extern "C" void* __tsan_memset(void* to, int byte, u64 bytes) { return touch(to, bytes, 1, true), memset(to, byte, bytes); }
extern "C" void* __tsan_memmove(void* to, const void* from, u64 bytes) {
  // Copying a Quad is one 16-byte access on a GPU. The kernel's own tables have other things of that size.
  const u32 alignment = bytes == 16 && (from < __ehdr_start || from >= _end) ? 16 : 1;
  return touch(from, bytes, alignment, false), touch(to, bytes, alignment, true), memmove(to, from, bytes);
}
extern "C" void* __tsan_memcpy(void* to, const void* from, u64 bytes) { return __tsan_memmove(to, from, bytes); }

// Global words. A store lands some time after it is made, and stores to different words land in any order.

static void land_store(int i) {
  const Store store = machine.stores[i];
  machine.stores[i] = machine.stores[--machine.stores_flying];
  if (store.number < *store.landed) return;
  *store.landed = store.number;
  if (store.bytes == 8) __atomic_store_n((u64*)store.word, store.value, __ATOMIC_RELEASE);
  else __atomic_store_n((u32*)store.word, u32(store.value), __ATOMIC_RELEASE);
}

u64 load_global(const void* word, u32 bytes, Scope scope) {
  check_alignment(word, bytes);
  touch_global(word, bytes, false, scope);
  if (bytes == 4) return __atomic_load_n((const u32*)word, __ATOMIC_ACQUIRE);
  machine.current->polled = (const u64*)word;
  return machine.current->polled_value = *(const u64*)word;
}

void store_global(void* word, u32 bytes, u64 value, Scope scope) {
  check_alignment(word, bytes);
  Region& region = touch_global(word, bytes, true, scope);
  if (scope == Scope::BLOCK) fail("too narrow a scope: a store that other blocks need never see");
  const Warp& warp = *machine.current->warp;
  for (u64 lanes = WARP_LANES == 64 ? warp.parked : 0; lanes; lanes &= lanes - 1)
    if (warp.lanes[__builtin_ctzll(lanes)].watched == word) fail("a lane of this wave spins on this store, but a wave's lanes move together");
  if (machine.stores_flying == MOST_STORES) land_store(random_below(MOST_STORES));
  if (!region.landed) region.landed = (u32*)calloc(region.bytes / 4 + 1, sizeof(u32));
  u32* landed = region.landed + ((char*)word - region.start) / 4;
  machine.stores[machine.stores_flying++] = {word, value, landed, bytes, ++machine.stores_made, region.gpu != warp.block->start->gpu};
}

void prefetch(const void* address) { region_of(address, 1); }

// Flags in shared memory. They pass on what their warp had done by its last warp-wide sync.

static SyncWord& sync_word(const void* address, u32 bytes) {
  check_alignment(address, bytes);
  return machine.current->warp->block->sync_words[shared_offset(address, bytes) / 4];
}

static void release_into(Clock& clock) {
  Warp& warp = *machine.current->warp;
  --warp.clock.of[warp.index];
  clock.join(warp.clock);
  ++warp.clock.of[warp.index];
}

// A warp that relaxes sleeps until one of the flags that it read has changed. True if the warp has not seen this value.
static bool watch(const u32* flag) {
  Warp& warp = *machine.current->warp;
  for (int i = 0; i < warp.watching && i < MOST_WATCHED; ++i)
    if (warp.watch[i].flag == flag) return warp.watch[i].value != *flag;
  if (warp.watching < MOST_WATCHED) warp.watch[warp.watching] = {flag, *flag};
  warp.watching += warp.watching <= MOST_WATCHED;
  return true;
}

u32 load_flag(const u32* flag) {
  const SyncWord& word = sync_word(flag, 4);
  Warp& warp = *machine.current->warp;
  if (watch(flag)) warp.offered.join(word.done), warp.has_offers = true;
  return *flag;
}

void acquire() {
  Warp& warp = *machine.current->warp;
  if (warp.has_offers) warp.clock.join(warp.offered), warp.has_offers = false;
}

void store_flag(u32* flag, u32 value) {
  SyncWord& word = sync_word(flag, 4);
  if (*flag != value) release_into(word.done);
  *flag = value;
}

void shared_add(u32* counter, u32 amount) {
  release_into(sync_word(counter, 4).done);
  touch_shared(*machine.current, shared_offset(counter, 4), 4, (machine.current->index + 1) | ATOMIC);
  *counter += amount;
}

// "mbarrier" in the PTX ISA: a phase completes when no arrival and no byte is missing. The word counts phases.

static void try_to_complete(SyncWord& word, u64* barrier) {
  if (word.missing || word.bytes) return;
  word.missing = word.arrivals, word.done = word.gathering, ++*barrier;
}

static SyncWord& mbarrier(u64* barrier) {
  SyncWord& word = sync_word(barrier, 8);
  if (!word.arrivals) fail("an mbarrier is used before it is initialised");
  return word;
}

void mbarrier_init(u64* barrier, u32 arrivals) {
  if (sync_word(barrier, 8).arrivals) fail("an mbarrier is initialised again before it is invalidated");
  sync_word(barrier, 8) = {{}, {}, int(arrivals), int(arrivals), 0};
  *barrier = 0;
}

void mbarrier_invalidate(u64* barrier) {
  if (mbarrier(barrier).bytes) fail("an mbarrier is invalidated with copies pending");
  mbarrier(barrier).arrivals = 0;
}

void mbarrier_arrive(u64* barrier, u32 expected_bytes) {
  SyncWord& word = mbarrier(barrier);
  if (word.missing-- == 0) fail("an mbarrier gets more arrivals than its phase expects");
  word.bytes += expected_bytes;
  release_into(word.gathering);
  try_to_complete(word, barrier);
}

bool mbarrier_passed(u64* barrier, u32 parity) {
  const SyncWord& word = mbarrier(barrier);
  if (*barrier % 2 == parity) return watch((const u32*)barrier), false;
  machine.current->warp->clock.join(word.done);
  return true;
}

// "cp.async.bulk": the bytes land at some later time, and only then count on the barrier.

void copy_bulk(void* to, const void* from, u32 bytes, u64* barrier) {
  Block& block = *machine.current->warp->block;
  check_alignment((void*)(u64(to) | u64(from) | bytes), 16);
  mbarrier(barrier);
  touch_global(from, bytes, false, Scope::BLOCK);
  touch_shared(*machine.current, shared_offset(to, bytes), bytes, IN_FLIGHT);
  if (block.copies_flying == sizeof block.copies / sizeof(Copy)) fail("too many copies in flight");
  block.copies[block.copies_flying++] = {(char*)to, from, bytes, ++block.copies_issued, barrier};
}

static void land_copy(Block& block, int i) {
  const Copy copy = block.copies[i];
  block.copies[i] = block.copies[--block.copies_flying];
  memcpy(copy.to, copy.from, copy.bytes);
  Cell* cells = block.cells + (copy.to - block.shared) / 2;
  for (u32 cell = 0; cell < copy.bytes / 2; ++cell) cells[cell] = {copy.number, 0, ENGINE, NOBODY};
  SyncWord& word = block.sync_words[((char*)copy.barrier - block.shared) / 4];
  u32& newest = word.gathering.of[COPY_ENGINE];
  word.bytes -= copy.bytes, newest = newest < copy.number ? copy.number : newest;
  try_to_complete(word, copy.barrier);
}
