// What the emulated wrappers call. The kernel is built with -fsanitize=thread, only so that each of its plain loads and
// stores calls a hook; the machine is not, and defines those hooks itself.
#pragma once

namespace emu {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Scope { BLOCK, DEVICE, SYSTEM };

u32 thread_index();
u32 block_index();
char* shared_memory(u32 bytes);
u64 seconds();
void relax();

float half_to_float(u16 bits);
u16 float_to_half(float x);

u64 load_global(const void* word, u32 bytes, Scope scope);
void store_global(void* word, u32 bytes, u64 value, Scope scope);
void prefetch(const void* address);

u32 load_flag(const u32* flag);
void store_flag(u32* flag, u32 value);
void acquire();
void shared_add(u32* counter, u32 amount);

// One lane's registers in an instruction of the whole warp.
struct Registers {
  u32 a[4], b[2];
  float d[4];
  const void* address;
};
enum class Warpwide { SYNC, SHUFFLE, ANY, LDMATRIX, MMA_BF16, MMA_F16, MFMA_BF16, MFMA_F16 };
void warpwide(Warpwide instruction, Registers* registers);
void barrier(u32 id, u32 threads);  // 0 threads is the whole block

void mbarrier_init(u64* barrier, u32 arrivals);
void mbarrier_invalidate(u64* barrier);
void mbarrier_arrive(u64* barrier, u32 expected_bytes);
bool mbarrier_passed(u64* barrier, u32 parity);
void copy_bulk(void* to, const void* from, u32 bytes, u64* barrier);

}  // namespace emu
