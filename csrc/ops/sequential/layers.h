// One layer's forward and backward pass on one block of samples.
//
// In a `Batched` block the SIMD lanes are samples. Weights are then only ever broadcast, so they
// are read in place with no packing, and a layer with one input channel is as efficient as a wide
// one. A `Single` block is one sample, whose lanes are pixels or features.
#pragma once

#include <array>

#include "common/cpu_gemm.h"
#include "plan.h"

namespace thundernna::sequential {

using Mask = uint16_t;  // One bit for each lane of a register. Only masks are saved for backward.

struct Single {
  using Value = float;
  static constexpr int kLaneCount = 1, kValueCount = 1;

  static HOST_DEVICE_INLINE Value load(const float* data, int index, int) { return data[index]; }
  static HOST_DEVICE_INLINE void store(float* data, int index, int, Value v) { data[index] = v; }
  static HOST_DEVICE_INLINE Mask to_mask(bool flag) { return flag; }
  static HOST_DEVICE_INLINE Value apply_mask(Mask mask, Value value) {
    return std::bit_cast<float>(std::bit_cast<int32_t>(value) & -int32_t(mask & 1));
  }
};

struct Batched {
  using Value = FloatVector;
  using Bits = Lanes<float>::Bits;
  static constexpr int kLaneCount = kTileWidth, kValueCount = kTileVectors;

  static HOST_DEVICE_INLINE Value load(const float* data, int64_t index, int vector) {
    return load_vector(data + index * kLaneCount + vector * kVectorWidth);
  }
  static HOST_DEVICE_INLINE void store(float* data, int64_t index, int vector, Value value) {
    store_vector(data + index * kLaneCount + vector * kVectorWidth, value);
  }
  static HOST_DEVICE_INLINE Mask to_mask(Bits flags) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(flags));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(__m256(flags));
#else
    return (flags[0] & 1) | (flags[1] & 2) | (flags[2] & 4) | (flags[3] & 8);
#endif
  }
  static HOST_DEVICE_INLINE Value apply_mask(Mask mask, Value value) {
    Bits lane_bits;
    for (int lane = 0; lane < kVectorWidth; ++lane) lane_bits[lane] = 1 << lane;
    return (lane_bits & int(mask)) != 0 ? value : Value{};
  }
};

// Applies the layer's ReLU, saves its mask if `masks` is not null, and stores the result.
template <typename Block>
struct Writer {
  float* output;
  Mask* masks;
  bool relu;

  HOST_DEVICE_INLINE void write(int element, int index, int vector,
                                typename Block::Value value) const {
    if (relu) {
      const Mask mask = ~Block::to_mask(value <= 0);
      if (masks) masks[element * Block::kValueCount + vector] = mask;
      if constexpr (Block::kLaneCount == 1) {
        value = Block::apply_mask(mask, value);  // A branch would be mispredicted.
      } else {
        value = value <= 0 ? typename Block::Value{} : value;
      }
    }
    Block::store(output, index, vector, value);
  }
};

// The windows of up to kTileWidth consecutive output pixels of a Single block.
struct PixelTile {
  int count;
  std::array<int, kTileWidth> windows{}, outputs{};

  PixelTile(const Layer& layer, int first)
      : count(std::min(kTileWidth, layer.output.get_pixel_count() - first)) {
    for (int lane = 0; lane < count; ++lane) {
      const int y = (first + lane) / layer.output.width, x = (first + lane) % layer.output.width;
      windows[lane] = layer.get_window_index(y, x), outputs[lane] = layer.output.get_index(0, y, x);
    }
  }
};

inline void multiply_forward(const Layer& layer, const float* input, Writer<Batched> writer,
                             float*) {
  const Layout output = layer.output;
  const int depth = layer.offsets.size(), pixel_count = output.get_pixel_count();
  const int plane_stride = output.get_plane_stride(), *offsets = layer.offsets.data();
  Layout{1, output.height, output.width}.for_each([&](int pixel, int, int y, int x) {
    const float* window = input + int64_t(layer.get_window_index(y, x)) * kTileWidth;
    multiply_rows(
        output.channels, depth, layer.weight, depth, 1,
        [=](int64_t k) { return window + int64_t(offsets[k]) * kTileWidth; },
        [=, bias = layer.bias, index = output.get_index(0, y, x)](int row, int vector, auto sum) {
          sum = bias ? sum + bias[row] : sum;
          writer.write(row * pixel_count + pixel, row * plane_stride + index, vector, sum);
        });
  });
}

inline void multiply_backward(Batched, const Layer& layer, const float* grad, float* grad_input,
                              float*) {
  const Layout output = layer.output;
  const int depth = layer.offsets.size(), *offsets = layer.offsets.data();
  const int64_t plane_stride = int64_t(output.get_plane_stride()) * kTileWidth;
  // A tile reads a column of the weight. Short columns keep a large weight's reads sequential.
  const int64_t step = int64_t(depth) * output.channels > 65536 ? 24 : output.channels;
  Layout{1, output.height, output.width}.for_each([&](int, int, int y, int x) {
    float* window = grad_input + int64_t(layer.get_window_index(y, x)) * kTileWidth;
    for (int64_t first = 0; first < output.channels; first += step) {
      const float* pixel = grad + int64_t(output.get_index(first, y, x)) * kTileWidth;
      multiply_rows(
          depth, std::min(step, output.channels - first), layer.weight + first * depth, 1, depth,
          [=](int64_t k) { return pixel + k * plane_stride; },
          [=](int row, int vector, auto sum) {
            const int offset = offsets[row];
            Batched::store(window, offset, vector, Batched::load(window, offset, vector) + sum);
          });
    }
  });
}

inline float compute_dot_product(const float* a, const float* b, int count) {
  FloatVector sums[4] = {};
  int i = 0;
  for (; i + 4 * kVectorWidth <= count; i += 4 * kVectorWidth) {
    for (int part = 0, j = i; part < 4; ++part, j += kVectorWidth) {
      sums[part] = multiply_add(load_vector(a + j), load_vector(b + j), sums[part]);
    }
  }
  const FloatVector total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float result = 0;
  for (int lane = 0; lane < kVectorWidth; ++lane) result += total[lane];
  for (; i < count; ++i) result += a[i] * b[i];
  return result;
}

// `columns` has room for two [max_depth, kTileWidth] matrices.
inline void multiply_forward(const Layer& layer, const float* input, Writer<Single> writer,
                             float* columns) {
  const Layout output = layer.output;
  const int depth = layer.offsets.size(), pixel_count = output.get_pixel_count();
  const int plane_stride = output.get_plane_stride(), *offsets = layer.offsets.data();
  auto get_bias = [&](int row) { return layer.bias ? layer.bias[row] : 0; };
  if (pixel_count == 1) {
    for (int k = 0; k < depth; ++k) columns[k] = input[offsets[k]];
    for (int row = 0; row < output.channels; ++row) {
      const float sum = compute_dot_product(layer.weight + int64_t(row) * depth, columns, depth);
      writer.write(row, output.get_index(row, 0, 0), 0, sum + get_bias(row));
    }
    return;
  }
  float* sums = columns + int64_t(depth) * kTileWidth;
  for (int first = 0; first < pixel_count; first += kTileWidth) {
    const PixelTile tile(layer, first);
    for (int64_t k = 0; k < depth; ++k) {
      const float* source = input + offsets[k];
      for (int lane = 0; lane < kTileWidth; ++lane) {
        columns[k * kTileWidth + lane] = source[tile.windows[lane]];
      }
    }
    multiply_rows(
        output.channels, depth, layer.weight, depth, 1,
        [=](int64_t k) { return columns + k * kTileWidth; },
        [=](int row, int vector, auto sum) { Batched::store(sums, row, vector, sum); });
    for (int row = 0; row < output.channels; ++row) {
      const float bias = get_bias(row), *row_sums = sums + int64_t(row) * kTileWidth;
      for (int lane = 0; lane < tile.count; ++lane) {
        writer.write(row * pixel_count + first + lane, row * plane_stride + tile.outputs[lane], 0,
                     row_sums[lane] + bias);
      }
    }
  }
}

inline void multiply_backward(Single, const Layer& layer, const float* grad, float* grad_input,
                              float* columns) {
  const Layout output = layer.output;
  const int depth = layer.offsets.size(), *offsets = layer.offsets.data();
  if (output.get_pixel_count() == 1) {
    std::fill_n(columns, depth, 0);
    for (int row = 0; row < output.channels; ++row) {
      const float scale = grad[output.get_index(row, 0, 0)];
      const float* weight = layer.weight + int64_t(row) * depth;
      if (scale == 0) continue;
#pragma omp simd
      for (int k = 0; k < depth; ++k) columns[k] += scale * weight[k];
    }
    for (int k = 0; k < depth; ++k) grad_input[offsets[k]] = columns[k];
    return;
  }
  float* sums = columns + int64_t(output.channels) * kTileWidth;
  for (int first = 0; first < output.get_pixel_count(); first += kTileWidth) {
    const PixelTile tile(layer, first);
    for (int64_t row = 0; row < output.channels; ++row) {
      const float* source = grad + row * output.get_plane_stride();
      for (int lane = 0; lane < kTileWidth; ++lane) {
        columns[row * kTileWidth + lane] = source[tile.outputs[std::min(lane, tile.count - 1)]];
      }
    }
    multiply_rows(
        depth, output.channels, layer.weight, 1, depth,
        [=](int64_t k) { return columns + k * kTileWidth; },
        [=](int row, int vector, auto sum) { Batched::store(sums, row, vector, sum); });
    for (int lane = 0; lane < tile.count; ++lane) {
      float* window = grad_input + tile.windows[lane];
      for (int64_t k = 0; k < depth; ++k) window[offsets[k]] += sums[k * kTileWidth + lane];
    }
  }
}

// Calls body(output element, output index, index of its window, vector).
template <typename Block, typename Body>
HOST_DEVICE_INLINE void for_each_window(const Layer& layer, const Body& body) {
  const Layout input = layer.input, output = layer.output;
  output.for_each([&](int element, int channel, int y, int x) {
    const int window = channel * input.get_plane_stride() + layer.get_window_index(y, x);
    for (int vector = 0; vector < Block::kValueCount; ++vector) {
      body(element, output.get_index(channel, y, x), window, vector);
    }
  });
}

template <typename Block>
void run_layer_forward(const Layer& layer, const float* input, float* output, Mask* masks,
                       float* columns) {
  constexpr int kValues = Block::kValueCount;
  const int64_t tap_count = layer.offsets.size();
  const Writer<Block> writer{output, masks ? masks + layer.relu_mask_offset * kValues : nullptr,
                             layer.relu};
  if (layer.weight) return multiply_forward(layer, input, writer, columns);
  if (layer.kind == Kind::kBatchNorm) {
    return for_each_window<Block>(layer, [&](int element, int index, int window, int vector) {
      const auto value = Block::load(input, window, vector);
      writer.write(element, index, vector, value * layer.scales[element] + layer.shifts[element]);
    });
  }
  const bool is_max = layer.kind == Kind::kMaxPool;
  for_each_window<Block>(layer, [&](int element, int index, int window, int vector) {
    auto result = Block::load(input, window, vector);
    for (int tap = 1; tap < tap_count; ++tap) {
      const auto value = Block::load(input, window + layer.offsets[tap], vector);
      const auto is_larger = (value > result) | (value != value);
      result = !is_max ? result + value : is_larger ? value : result;
      if (is_max && masks) {
        const int64_t position = layer.pool_mask_offset + element * tap_count + tap;
        masks[position * kValues + vector] = Block::to_mask(is_larger);
      }
    }
    writer.write(element, index, vector, is_max ? result : result / float(tap_count));
  });
}

// Overwrites `grad`. `grad_input` must be zero.
template <typename Block>
void run_layer_backward(const Layer& layer, float* grad, float* grad_input, const Mask* masks,
                        float* columns) {
  constexpr int kValues = Block::kValueCount;
  const int64_t tap_count = layer.offsets.size();
  if (layer.relu) {
    const Mask* relu_masks = masks + layer.relu_mask_offset * kValues;
    for_each_window<Block>(layer, [&](int element, int index, int, int vector) {
      const auto value = Block::load(grad, index, vector);
      Block::store(grad, index, vector,
                   Block::apply_mask(relu_masks[element * kValues + vector], value));
    });
  }
  if (layer.weight) return multiply_backward(Block{}, layer, grad, grad_input, columns);
  if (layer.kind == Kind::kBatchNorm) {
    return for_each_window<Block>(layer, [&](int element, int index, int window, int vector) {
      const auto value = Block::load(grad, index, vector);
      Block::store(grad_input, window, vector, value * layer.scales[element]);
    });
  }
  for_each_window<Block>(layer, [&](int element, int index, int window, int vector) {
    const auto value = Block::load(grad, index, vector);
    Mask unassigned = ~0;  // The maximum is the last tap that exceeded all before it.
    for (int tap = tap_count - 1; tap >= 0; --tap) {
      auto share = value / float(tap_count);
      if (layer.kind == Kind::kMaxPool) {
        const int64_t position = layer.pool_mask_offset + element * tap_count + tap;
        const Mask mask = tap ? unassigned & masks[position * kValues + vector] : unassigned;
        share = Block::apply_mask(mask, value), unassigned &= ~mask;
      }
      const int target = window + layer.offsets[tap];
      Block::store(grad_input, target, vector, Block::load(grad_input, target, vector) + share);
    }
  });
}

}  // namespace thundernna::sequential
