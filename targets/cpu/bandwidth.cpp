// The machine's read bandwidth, which bounds decoding. `kogc bench` takes the best of several stream counts.

typedef unsigned long long Line __attribute__((vector_size(32)));

// Reads `streams` runs of `each` bytes in step. The result only keeps the reads alive.
extern "C" __attribute__((visibility("default"))) unsigned long long kog_scan(const char* start, long each,
                                                                              int streams) {
  Line mixed = {};
  for (long at = 0; at < each; at += 64)
    for (int stream = 0; stream < streams; ++stream) {
      const Line* line = (const Line*)(start + stream * each + at);
      __builtin_prefetch(line + 32);
      mixed += line[0] ^ line[1];
    }
  return mixed[0] + mixed[1] + mixed[2] + mixed[3];
}
