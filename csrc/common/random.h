// Random numbers that are hashes of a key and a counter, so they depend on no batch or device.
#pragma once

#include "common/formats.h"

namespace thundernna {

KERNEL_INLINE uint32_t mix_bits(uint32_t bits) {
  bits = (bits ^ (bits >> 15)) * 0x7FEB352Du;
  return (bits ^ (bits >> 15)) * 0x2C1B3C6Du;
}

// A key's low 32 bits select a stream, and its high 32 bits are an offset into that stream.
struct UniformStream {
  uint32_t hash, offset;

  KERNEL_INLINE explicit UniformStream(int64_t key) : hash(mix_bits(key)), offset(key >> 32) {}

  // A number in [-1, 1].
  KERNEL_INLINE float draw(uint32_t counter) const {
    const int32_t bits = (hash + mix_bits(counter + offset)) * 0x297A2D39u;
    return float(int32_t(uint32_t(bits ^ (bits >> 14)) * 0x2C1B3C6Du)) * 0x1p-31f;
  }
};

}  // namespace thundernna
