#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>
namespace kvpool {
struct Rows {
  uint8_t* to;
  const uint8_t* from;
  size_t size, count, to_stride, from_stride;
};
struct Kernel {
  const char* name;
  uint32_t (*checksum)(uint32_t crc, const uint8_t* data, size_t size);
  uint32_t (*copy)(uint32_t crc, const Rows& rows);
};
const std::vector<Kernel>& kernels();
}
