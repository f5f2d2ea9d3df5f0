// Space-to-depth for a network's first convolution: normalizes, pads and casts an image, and puts
// each stride x stride patch into the channels of one output pixel, ordered (dy, dx, channel).
#pragma once

#include "common/formats.h"

namespace thundernna {

struct Patches {
  float* image;         // [N, C, H, W], or its gradient.
  const float* affine;  // Null, or [2, C]: each channel's scale, then its shift.
  void* packed;         // [N, rows, columns, patch_channels], or their gradient.
  int64_t sample_count;
  int channels, height, width, rows, columns, patch_channels, stride, padding;

  // The image line that fills one channel of one output row. Null for padding.
  struct Source {
    float* line;
    int left;
    float scale, shift;
  };

  HOST_DEVICE_INLINE Source get_source(int64_t sample, int row, int patch_channel) const {
    const int channel = patch_channel % channels, dy = patch_channel / channels / stride;
    const int y = row * stride + dy - padding;
    if (dy >= stride || y < 0 || y >= height) return {nullptr, 0, 0, 0};
    return {image + ((sample * channels + channel) * height + y) * width,
            patch_channel / channels % stride - padding, affine ? affine[channel] : 1,
            affine ? affine[channels + channel] : 0};
  }

  template <typename T>
  HOST_DEVICE_INLINE void gather(const Source& from, int column, T& element) const {
    const int x = column * stride + from.left;
    element = T(from.line && x >= 0 && x < width ? from.line[x] * from.scale + from.shift : 0.0f);
  }

  template <typename T>
  HOST_DEVICE_INLINE void scatter(const Source& to, int column, const T& element) const {
    const int x = column * stride + to.left;
    if (to.line && x >= 0 && x < width) to.line[x] = float(element) * to.scale;
  }
};

}  // namespace thundernna
