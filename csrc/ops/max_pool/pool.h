// Channels-last max-pooling that saves the index of each maximum in one byte, and can apply the
// preceding ReLU at no cost. Each function does one pixel's L::kWidth channels.
#pragma once

#include "common/formats.h"

namespace thundernna {

constexpr int kNoIndex = 255;  // ReLU zeroed the whole window, so no gradient flows back.

struct Pool {
  void *input, *output;  // The input and the output, or their gradients.
  uint8_t* indices;
  int64_t sample_count;
  int channels, height, width, rows, columns, kernel, stride, padding;
  bool relu;

  HOST_DEVICE_INLINE int64_t get_input_offset(int64_t sample, int y, int x, int channel) const {
    return ((sample * height + y) * width + x) * channels + channel;
  }
  HOST_DEVICE_INLINE int64_t get_output_offset(int64_t sample, int row, int column,
                                               int channel) const {
    return ((sample * rows + row) * columns + column) * channels + channel;
  }
};

struct PoolForward {
  static HOST_DEVICE_INLINE int get_height(const Pool& pool) { return pool.rows; }
  static HOST_DEVICE_INLINE int get_width(const Pool& pool) { return pool.columns; }

  template <typename L>
  static HOST_DEVICE_INLINE void process_pixel(const Pool& pool, int64_t sample, int row,
                                               int column, int channel) {
    using T = typename L::Storage;
    typename L::Value best[L::kCount], argmax[L::kCount], value[L::kCount];
    UNROLL
    for (int i = 0; i < L::kCount; ++i) {
      best[i] = L::fill(pool.relu ? 0 : -INFINITY), argmax[i] = L::fill(kNoIndex);
    }
    const int top = row * pool.stride - pool.padding, left = column * pool.stride - pool.padding;
    for (int y = std::max(top, 0); y < std::min(top + pool.kernel, pool.height); ++y) {
      for (int x = std::max(left, 0); x < std::min(left + pool.kernel, pool.width); ++x) {
        L::load(static_cast<const T*>(pool.input) + pool.get_input_offset(sample, y, x, channel),
                value);
        auto window_index = L::fill((y - top) * pool.kernel + x - left);
        UNROLL
        for (int i = 0; i < L::kCount; ++i) {
          auto is_larger = (value[i] > best[i]) | (value[i] != value[i]);
          best[i] = is_larger ? value[i] : best[i];
          argmax[i] = is_larger ? window_index : argmax[i];
        }
      }
    }
    const int64_t offset = pool.get_output_offset(sample, row, column, channel);
    L::store(static_cast<T*>(pool.output) + offset, best);
    L::store_bytes(pool.indices + offset, argmax);
  }
};

// A gather from the windows that cover the pixel: no atomics, and nothing to zero first.
struct PoolBackward {
  static HOST_DEVICE_INLINE int get_height(const Pool& pool) { return pool.height; }
  static HOST_DEVICE_INLINE int get_width(const Pool& pool) { return pool.width; }

  template <typename L>
  static HOST_DEVICE_INLINE void process_pixel(const Pool& pool, int64_t sample, int y, int x,
                                               int channel) {
    using T = typename L::Storage;
    typename L::Value sum[L::kCount] = {}, argmax[L::kCount], grad[L::kCount];
    const int last_row = std::min((y + pool.padding) / pool.stride, pool.rows - 1);
    const int last_column = std::min((x + pool.padding) / pool.stride, pool.columns - 1);
    for (int row = last_row, dy = y + pool.padding - row * pool.stride;
         row >= 0 && dy < pool.kernel; --row, dy += pool.stride) {
      for (int column = last_column, dx = x + pool.padding - column * pool.stride;
           column >= 0 && dx < pool.kernel; --column, dx += pool.stride) {
        const int64_t offset = pool.get_output_offset(sample, row, column, channel);
        L::load(static_cast<const T*>(pool.output) + offset, grad);
        L::load_bytes(pool.indices + offset, argmax);
        auto window_index = L::fill(dy * pool.kernel + dx);
        UNROLL
        for (int i = 0; i < L::kCount; ++i) {
          sum[i] = argmax[i] == window_index ? sum[i] + grad[i] : sum[i];
        }
      }
    }
    L::store(static_cast<T*>(pool.input) + pool.get_input_offset(sample, y, x, channel), sum);
  }
};

}  // namespace thundernna
