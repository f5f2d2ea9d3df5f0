// Decodes and validates the layer list that thundernna_ext/ops/sequential.py encodes.
#pragma once

#include <vector>

#include "common/tensors.h"

namespace thundernna::sequential {

enum class Kind { kConvolution, kLinear, kBatchNorm, kMaxPool, kAveragePool, kCount };

// [C, H, W] activations in scratch memory, with a border for the next layer's zero padding.
struct Layout {
  int channels, height, width, padding_y = 0, padding_x = 0;

  int get_row_stride() const { return width + 2 * padding_x; }
  // An odd stride spreads the channels over the cache's sets.
  int get_plane_stride() const { return (height + 2 * padding_y) * get_row_stride() | 1; }
  int get_padded_size() const { return channels * get_plane_stride(); }
  int get_pixel_count() const { return height * width; }
  int get_element_count() const { return channels * height * width; }
  int get_index(int channel, int y, int x) const {
    return channel * get_plane_stride() + (y + padding_y) * get_row_stride() + x + padding_x;
  }

  // Calls body(index without padding, channel, y, x).
  template <typename Body>
  HOST_DEVICE_INLINE void for_each(const Body& body) const {
    for (int channel = 0, element = 0; channel < channels; ++channel) {
      for (int y = 0; y < height; ++y) {
        for (int x = 0; x < width; ++x) body(element++, channel, y, x);
      }
    }
  }
};

struct Layer {
  Kind kind;
  Layout input, output;
  int stride_y, stride_x;
  bool relu;
  const float *weight = nullptr, *bias = nullptr;
  std::vector<int> offsets;           // Of each element of a window, from its first.
  std::vector<float> scales, shifts;  // Batch norm, for each element.
  int64_t relu_mask_offset = 0, pool_mask_offset = 0;

  int get_window_index(int y, int x) const {
    return y * stride_y * input.get_row_stride() + x * stride_x;
  }
};

struct Plan {
  static constexpr int kFieldCount = 11;
  static constexpr int64_t kMaxSize = 1 << 24;  // Keeps every index within an int.

  std::vector<Layer> layers;
  int64_t mask_count = 0, max_padded_size = 0, max_depth = 0, multiply_add_count = 0;

  Plan(const Tensor& x, const std::vector<int64_t>& program, const std::vector<double>& eps,
       const std::vector<Tensor>& tensors) {
    STD_TORCH_CHECK(x.dim() == 4, "x must be [N, C, H, W], got ", x.dim(), " dimensions");
    STD_TORCH_CHECK(!eps.empty() && program.size() == eps.size() * kFieldCount,
                    "program must have ", kFieldCount, " fields for each entry of eps");
    for (int64_t field : program) {
      STD_TORCH_CHECK(field >= 0 && field < kMaxSize, "program has an invalid field: ", field);
    }
    size_t tensor_index = 0;
    auto get_next_tensor = [&](int64_t count) {
      STD_TORCH_CHECK(tensor_index < tensors.size(), "program needs more tensors");
      return get_data<float>(tensors[tensor_index++], count, x, "each weight");
    };
    Layout layout = create_layout(x.size(1), x.size(2), x.size(3), 0, 0);
    for (size_t index = 0; index < eps.size(); ++index) {
      layers.push_back(decode(&program[index * kFieldCount], eps[index], layout, get_next_tensor));
      if (index > 0) layers[index - 1].output = layers[index].input;
      layout = layers[index].output;
    }
  }

 private:
  Layout create_layout(int64_t channels, int64_t height, int64_t width, int padding_y,
                       int padding_x) {
    const double size = double(channels) * (height + 2 * padding_y) * (width + 2 * padding_x);
    STD_TORCH_CHECK(channels > 0 && height > 0 && width > 0 && size < kMaxSize,
                    "unsupported activation shape [", channels, ", ", height, ", ", width, "]");
    const Layout layout{int(channels), int(height), int(width), padding_y, padding_x};
    max_padded_size = std::max<int64_t>(max_padded_size, layout.get_padded_size());
    return layout;
  }

  template <typename GetTensor>
  Layer decode(const int64_t* fields, double eps, Layout from, const GetTensor& get_next_tensor) {
    const Kind kind = Kind(fields[0]);
    const int channels = fields[1], kernel_y = fields[2], kernel_x = fields[3];
    const int stride_y = fields[4], stride_x = fields[5], padding_y = fields[6];
    const int padding_x = fields[7];
    const bool relu = fields[8], has_weight = fields[9], has_bias = fields[10];
    const bool is_product = kind <= Kind::kLinear;
    const int span_y = from.height + 2 * padding_y - kernel_y;
    const int span_x = from.width + 2 * padding_x - kernel_x;
    STD_TORCH_CHECK(kind < Kind::kCount && std::min({kernel_y, kernel_x, stride_y, stride_x}) > 0 &&
                        std::min(span_y, span_x) >= 0 && (is_product || !(padding_y + padding_x)),
                    "program has an invalid layer");
    const Layout input =
        create_layout(from.channels, from.height, from.width, padding_y, padding_x);
    const Layout output = create_layout(is_product ? channels : from.channels,
                                        span_y / stride_y + 1, span_x / stride_x + 1, 0, 0);
    Layer layer{kind, input, output, stride_y, stride_x, relu};
    const Layout window{is_product ? input.channels : 1, kernel_y, kernel_x};
    layer.offsets.resize(window.get_element_count());
    window.for_each([&](int element, int channel, int y, int x) {
      layer.offsets[element] = channel * input.get_plane_stride() + y * input.get_row_stride() + x;
    });
    const int64_t depth = layer.offsets.size(), element_count = output.get_element_count();
    if (is_product) {
      layer.weight = get_next_tensor(channels * depth);
      layer.bias = has_bias ? get_next_tensor(channels) : nullptr;
      max_depth = std::max<int64_t>({max_depth, depth, channels});
    } else if (kind == Kind::kBatchNorm) {
      STD_TORCH_CHECK(channels > 0 && element_count % channels == 0, "batch norm has ", channels,
                      " channels for ", element_count, " elements");
      const float *mean = get_next_tensor(channels), *variance = get_next_tensor(channels);
      const float* weight = has_weight ? get_next_tensor(channels) : nullptr;
      const float* bias = has_bias ? get_next_tensor(channels) : nullptr;
      for (int channel = 0; channel < channels; ++channel) {
        const double scale = (weight ? weight[channel] : 1) / std::sqrt(variance[channel] + eps);
        const double shift = (bias ? bias[channel] : 0) - mean[channel] * scale;
        layer.scales.insert(layer.scales.end(), element_count / channels, scale);
        layer.shifts.insert(layer.shifts.end(), element_count / channels, shift);
      }
    }
    multiply_add_count += element_count * depth;
    layer.relu_mask_offset = mask_count, mask_count += relu ? element_count : 0;
    layer.pool_mask_offset = mask_count;
    mask_count += kind == Kind::kMaxPool ? element_count * depth : 0;
    return layer;
  }
};

}  // namespace thundernna::sequential
