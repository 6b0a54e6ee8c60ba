#include "kernel.h"
#include <immintrin.h>
#include <cstring>
namespace kvpool {
__attribute__((target("sse4.2"))) static uint32_t checksum(uint32_t crc, const uint8_t* p, size_t n) {
  for (uint64_t w; n >= 8; n -= 8, p += 8) { memcpy(&w, p, 8); crc = _mm_crc32_u64(crc, w); }
  while (n--) crc = _mm_crc32_u8(crc, *p++);
  return crc;
}
static uint32_t copy(uint32_t crc, const Rows& r) {
  for (size_t i = 0; i < r.count; ++i) {
    memcpy(r.to + i * r.to_stride, r.from + i * r.from_stride, r.size);
    crc = checksum(crc, r.to + i * r.to_stride, r.size);
  }
  return crc;
}
const std::vector<Kernel>& kernels() { static const std::vector<Kernel> all{{"sse4.2", checksum, copy}}; return all; }
}
