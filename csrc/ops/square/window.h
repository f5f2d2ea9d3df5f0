// The geometry and the random draws of Square Attack. ops/square.py has the eager equivalents.
#pragma once

#include "common/formats.h"

namespace thundernna::square {

constexpr int kMaxChannels = 4;   // Each channel has its own sign and its own sums.
constexpr int kMaxAttempts = 16;  // Draws of a proposal that changes at least one element.

enum Stream { kWindow, kSigns, kDonorWindow, kStreamCount };

// SplitMix64 at a position that depends on the iteration, the attempt and the stream.
HOST_DEVICE_INLINE uint64_t draw_bits(int64_t key, int64_t iteration, int attempt, Stream stream) {
  const uint64_t counter = (uint64_t(iteration) * kMaxAttempts + attempt) * kStreamCount + stream;
  uint64_t bits = uint64_t(key) + (counter + 1) * 0x9E3779B97F4A7C15u;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
  return bits ^ (bits >> 31);
}

struct Window {
  int32_t top, left, height, width;

  HOST_DEVICE_INLINE int32_t get_area() const { return height * width; }
  HOST_DEVICE_INLINE bool contains(int32_t y, int32_t x) const {
    return y >= top && y < top + height && x >= left && x < left + width;
  }
};

struct Shape {
  int32_t channels, height, width;

  HOST_DEVICE_INLINE int32_t get_size() const { return channels * height * width; }

  // `size` is {height, width}. It is clamped, so that no table can address memory outside a sample.
  HOST_DEVICE_INLINE Window draw_window(const int32_t* size, uint64_t bits) const {
    const int32_t rows = std::clamp(size[0], 1, height), columns = std::clamp(size[1], 1, width);
    return {int32_t((bits & 0x7FFFFFFF) * (height - rows + 1) >> 31),
            int32_t((bits >> 33) * (width - columns + 1) >> 31), rows, columns};
  }

  // The offset in a sample of element `index` of `window`, counted through all channels.
  HOST_DEVICE_INLINE int32_t get_offset(const Window& window, int32_t index) const {
    const int32_t line = index / window.width, channel = line / window.height;
    const int32_t y = window.top + line % window.height, x = window.left + index % window.width;
    return (channel * height + y) * width + x;
  }
};

// Two halves of opposite sign, each a sum of concentric rectangles.
struct Bump {
  const double* ring_sums;  // ring_sums[k] is the total weight of the k innermost rectangles.
  Window window;
  bool is_transposed;

  HOST_DEVICE_INLINE double get_value(int32_t index) const {
    const int32_t y = index / window.width, x = index % window.width;
    const int32_t length = is_transposed ? window.width : window.height;
    const int32_t breadth = is_transposed ? window.height : window.width;
    const int32_t along = is_transposed ? x : y, across = is_transposed ? y : x;
    const bool is_first_half = along < length / 2;
    const int32_t half = is_first_half ? length / 2 : length - length / 2;
    const int32_t offset = is_first_half ? along : along - length / 2;
    const int32_t ring = std::max(abs(offset - half / 2), abs(across - breadth / 2));
    const double value = ring_sums[std::max(half, breadth) / 2 + 1] - ring_sums[ring];
    return is_first_half ? value : -value;
  }
};

}  // namespace thundernna::square
