// Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), which needs a quarter of the
// multiplications. Images are contiguous float32 [N, H, W, C], padded by one pixel. Each 6x6 input
// tile is transformed, multiplied by 36 weight matrices and transformed back to 4x4 outputs.
#include <array>

#include "common/cpu_gemm.h"
#include "common/tensors.h"

namespace thundernna {
namespace {

using torch::stable::parallel_for;
using V = FloatVector;
template <int kSize>
using Line = std::array<V, kSize>;

constexpr int kMatrixCount = 36;
constexpr int64_t kChannelAlignment = 16;

#define UNROLLED _Pragma("GCC unroll 6")

HOST_DEVICE_INLINE V scale_add(float factor, V a, V b) {
  return multiply_add(Lanes<float>::fill(factor), a, b);
}

HOST_DEVICE_INLINE Line<6> transform_kernel_line(const Line<3>& g) {
  const V a = (g[0] + g[2]) * (-1.0f / 6), b = g[1] * (-1.0f / 6);
  const V c = g[0] * (1.0f / 24) + g[2] * (1.0f / 6), d = g[1] * (1.0f / 12);
  return {g[0] * 0.25f, a + b, a - b, c + d, c - d, g[2]};
}

HOST_DEVICE_INLINE Line<6> transform_input_line(const Line<6>& d) {
  const V a = scale_add(-4, d[2], d[4]), b = scale_add(-4, d[1], d[3]);
  const V c = d[4] - d[2], e = d[3] - d[1];
  return {scale_add(4, d[0] - d[2], c), a + b, a - b, scale_add(2, e, c), scale_add(-2, e, c),
          scale_add(-4, e, d[5] - d[3])};
}

HOST_DEVICE_INLINE Line<4> transform_output_line(const Line<6>& m) {
  const V a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
  return {m[0] + a + c, scale_add(2, e, b), scale_add(4, c, a), scale_add(8, e, b + m[5])};
}

// Applies `transform` to the rows and then the columns of a square of load(y, x).
template <int kInput, int kOutput, auto transform, typename Load, typename Store>
HOST_DEVICE_INLINE void transform_square(const Load& load, const Store& store) {
  Line<kInput> columns[kOutput];
  UNROLLED for (int y = 0; y < kInput; ++y) {
    Line<kInput> row;
    UNROLLED for (int x = 0; x < kInput; ++x) row[x] = load(y, x);
    const Line<kOutput> result = transform(row);
    UNROLLED for (int x = 0; x < kOutput; ++x) columns[x][y] = result[x];
  }
  UNROLLED for (int x = 0; x < kOutput; ++x) {
    const Line<kOutput> result = transform(columns[x]);
    UNROLLED for (int y = 0; y < kOutput; ++y) store(y, x, result[y]);
  }
}

int64_t count_panels(int64_t channel_count) {
  return (channel_count + kTileWidth - 1) / kTileWidth;
}

// `weight` is a contiguous [O, I, 3, 3]. `packed` becomes [36, panels, input channels, kTileWidth].
// The backward pass convolves with the mirrored kernel, from O channels to I.
void pack_weight(const Tensor& weight, bool is_backward, const Tensor& packed) {
  STD_TORCH_CHECK(weight.dim() == 4 && weight.size(0) % kChannelAlignment == 0 &&
                      weight.size(1) % kChannelAlignment == 0,
                  "weight must be [O, I, 3, 3] with O and I multiples of ", kChannelAlignment);
  const int64_t depth = weight.size(!is_backward), width = weight.size(is_backward);
  const int64_t padded_width = (width + 31) / 32 * 32, panel_count = count_panels(width);
  const float* from = get_data<float>(weight, depth * width * 9, weight, "weight");
  float* to = get_data<float>(packed, kMatrixCount * depth * padded_width, weight, "packed");
  const int64_t depth_stride = is_backward ? 9 * width : 9;
  const int64_t column_stride = is_backward ? 9 : 9 * depth;
  prefer_huge_pages(packed);
  constexpr int64_t kBatch = kChannelAlignment;  // Rows for each contiguous write.
  parallel_for(0, panel_count * depth / kBatch, 8, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBatch; first < end * kBatch; first += kBatch) {
      float taps[kBatch][9][kTileWidth] = {}, rows[kMatrixCount][kBatch + 1][kTileWidth];
      const int64_t first_column = first / depth * kTileWidth;
      for (int lane = 0; lane < std::min<int64_t>(kTileWidth, width - first_column); ++lane) {
        const float* source =
            from + first % depth * depth_stride + (first_column + lane) * column_stride;
        for (int k = 0; k < kBatch; ++k) {
          for (int tap = 0; tap < 9; ++tap) taps[k][tap][lane] = source[k * depth_stride + tap];
        }
      }
      for (int k = 0; k < kBatch; ++k) {
        for (int lane = 0; lane < kTileWidth; lane += kVectorWidth) {
          transform_square<3, 6, transform_kernel_line>(
              [&](int y, int x) {
                return load_vector(&taps[k][is_backward ? 8 - 3 * y - x : 3 * y + x][lane]);
              },
              [&](int y, int x, V value) { store_vector(&rows[6 * y + x][k][lane], value); });
        }
      }
      for (int matrix = 0; matrix < kMatrixCount; ++matrix) {
        std::memcpy(to + (matrix * panel_count * depth + first) * kTileWidth, rows[matrix],
                    sizeof(float) * kBatch * kTileWidth);
      }
    }
  });
}

struct Convolution {
  const float *x, *weight, *bias, *residual, *zeros;
  float* out;
  bool relu;
  int64_t height, width, depth, channel_count, tile_rows, tile_columns;

  // The index of the pixel at (y, x) from the tile's first output, or -1 in the padding.
  auto get_pixel_locator(int64_t tile) const {
    const int64_t sample = tile / (tile_rows * tile_columns);
    const int64_t top = tile / tile_columns % tile_rows * 4, left = tile % tile_columns * 4;
    return [=, this](int64_t y, int64_t x) -> int64_t {
      y += top, x += left;
      return y >= 0 && y < height && x >= 0 && x < width ? (sample * height + y) * width + x : -1;
    };
  }

  __attribute__((flatten)) void transform_input(int64_t tile, float* to,
                                                int64_t matrix_stride) const {
    const auto locate = get_pixel_locator(tile);
    const float* pixels[36];
    for (int i = 0; i < 36; ++i) {
      const int64_t pixel = locate(i / 6 - 1, i % 6 - 1);
      pixels[i] = pixel < 0 ? zeros : x + pixel * depth;
    }
    for (int64_t channel = 0; channel < depth; channel += kVectorWidth) {
      transform_square<6, 6, transform_input_line>(
          [&](int y, int x) { return load_vector(pixels[6 * y + x] + channel); },
          [&](int y, int x, V value) {
            store_vector(to + (6 * y + x) * matrix_stride + channel, value);
          });
    }
  }

  void multiply(int matrix, const float* tiles, int64_t tile_count, float* products) const {
    const int64_t panel_count = count_panels(channel_count), panel_size = depth * kTileWidth;
    const int64_t row_size = panel_count * kTileWidth;
    // The next panel may be in main memory, so its prefetch is spread over this one's rows.
    const int64_t prefetch_step =
        sizeof(float) * kTileWidth / std::max<int64_t>(tile_count / kTileRows, 1);
    for (int64_t index = 0; index < panel_count; ++index) {
      const float* panel = weight + (matrix * panel_count + index) * panel_size;
      multiply_rows(
          tile_count, depth, tiles, depth, 1,
          [=, next = reinterpret_cast<uintptr_t>(panel + panel_size)](int64_t k) mutable {
            __builtin_prefetch(reinterpret_cast<const void*>(next += prefetch_step), 0, 2);
            return panel + k * kTileWidth;
          },
          [=, to = products + index * kTileWidth](int64_t row, int vector, V sum) {
            store_vector(to + row * row_size + vector * kVectorWidth, sum);
          });
    }
  }

  __attribute__((flatten)) void transform_output(int64_t tile, const float* from,
                                                 int64_t matrix_stride) const {
    const auto locate = get_pixel_locator(tile);
    int64_t offsets[16];
    for (int i = 0; i < 16; ++i) offsets[i] = locate(i / 4, i % 4) * channel_count;
    const V lowest = Lanes<float>::fill(relu ? 0 : -INFINITY);
    for (int64_t channel = 0; channel < channel_count; channel += kVectorWidth) {
      const V shift = load_vector(bias + channel);
      transform_square<6, 4, transform_output_line>(
          [&](int y, int x) { return load_vector(from + (6 * y + x) * matrix_stride + channel); },
          [&](int y, int x, V value) {
            const int64_t offset = offsets[4 * y + x];
            if (offset < 0) return;
            value += shift;
            if (residual) value += load_vector(residual + offset + channel);
            store_vector(out + offset + channel, value < lowest ? lowest : value);
          });
    }
  }

  // run_loop(count, body) calls body(index) for each index, on one thread or on all.
  template <typename RunLoop>
  void run(int64_t begin, int64_t end, int64_t max_block_size, const RunLoop& run_loop) const {
    const int64_t block_count = (end - begin + max_block_size - 1) / max_block_size;
    const int64_t row_groups =
        (end - begin + block_count * kTileRows - 1) / block_count / kTileRows;
    const int64_t block_size = row_groups * kTileRows;
    const int64_t row_size = count_panels(channel_count) * kTileWidth;
    // An odd number of cache lines spreads the 36 matrices over the cache's sets.
    const int64_t matrix_stride = block_size * std::max(depth, row_size) | 16;
    // On one thread, each product can overwrite the input of the previous matrix.
    const int64_t tiles_offset = (RunLoop::kIsSerial ? 1 : kMatrixCount) * matrix_stride;
    float* products = get_scratch<Convolution>(tiles_offset + kMatrixCount * matrix_stride);
    float* tiles = products + tiles_offset;
    for (int64_t first = begin; first < end; first += block_size) {
      const int64_t count = std::min(block_size, end - first);
      run_loop(count,
               [&](int64_t i) { transform_input(first + i, tiles + i * depth, matrix_stride); });
      run_loop(kMatrixCount, [&](int64_t i) {
        multiply(i, tiles + i * matrix_stride, count, products + i * matrix_stride);
      });
      run_loop(count, [&](int64_t i) {
        transform_output(first + i, products + i * row_size, matrix_stride);
      });
    }
  }
};

template <bool kSerial>
struct Loop {
  static constexpr bool kIsSerial = kSerial;

  template <typename Body>
  void operator()(int64_t count, const Body& body) const {
    auto run_range = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    };
    kSerial ? run_range(0, count) : parallel_for(0, count, 1, run_range);
  }
};

void convolve_winograd(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                       const OptionalTensor& residual, bool relu, const Tensor& out) {
  STD_TORCH_CHECK(x.dim() == 4 && out.dim() == 4 &&
                      std::equal(x.sizes().begin(), x.sizes().end() - 1, out.sizes().begin()),
                  "x and out must be [N, H, W, C] with equal N, H and W");
  const int64_t depth = x.size(3), channel_count = out.size(3);
  STD_TORCH_CHECK(
      depth > 0 && channel_count > 0 && (depth | channel_count) % kChannelAlignment == 0,
      "channels must be multiples of ", kChannelAlignment, ", got ", depth, " and ", channel_count);
  const int64_t weight_size = kMatrixCount * depth * ((channel_count + 31) / 32 * 32);
  const std::vector<float> zeros(std::max(depth, channel_count));
  const Convolution convolution{
      get_data<float>(x, x.numel(), x, "x"),
      get_data<float>(packed, weight_size, x, "packed"),
      bias ? get_data<float>(*bias, channel_count, x, "bias") : zeros.data(),
      get_data<float>(residual, out.numel(), x, "residual"),
      zeros.data(),
      get_data<float>(out, out.numel(), x, "out"),
      relu,
      x.size(1),
      x.size(2),
      depth,
      channel_count,
      (x.size(1) + 3) / 4,
      (x.size(2) + 3) / 4};
  const int64_t tile_count = x.size(0) * convolution.tile_rows * convolution.tile_columns;
  if (tile_count == 0) return;
  prefer_huge_pages(out);
  // Small weights stay in the cache. Reading large ones from memory needs more tiles to amortize.
  const int64_t block_size = weight_size <= 1'000'000 ? 24 : 96;
  if (tile_count >= block_size * torch::stable::get_num_threads()) {
    parallel_for(0, tile_count, block_size, [&](int64_t begin, int64_t end) {
      convolution.run(begin, end, block_size, Loop<true>{});
    });
  } else {
    convolution.run(0, tile_count, 96, Loop<false>{});
  }
}

}  // namespace

REGISTER_OPERATORS(
    {"winograd_pack(Tensor weight, bool is_backward, Tensor(a!) packed) -> ()",
     TORCH_BOX(&pack_weight)},
    {"winograd(Tensor x, Tensor packed, Tensor? bias, Tensor? residual, bool relu, Tensor(a!) out) "
     "-> ()",
     TORCH_BOX(&convolve_winograd)})

}  // namespace thundernna
