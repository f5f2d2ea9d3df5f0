// out = activation(scale * a @ b + bias) * factor in float32, for [M, K] and [K, N] matrices with
// any strides, or two batch dimensions of them. Each thread packs a few columns of `b` at a time
// into its L2 cache, so weights need no packed copy.
#include <array>

#include "common/cpu_gemm.h"
#include "common/tensors.h"
#include "ops/activation/element.h"

namespace thundernna {
namespace {

constexpr int64_t kPackedSize = 48 * 1024;  // Floats: under half of a 512 KiB cache.
constexpr int64_t kRowsPerTask = 2 * kTileRows;
constexpr int64_t kMinTaskSize = 500'000;  // Multiply-adds that amortize waking a thread.

int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

struct Matrices {
  float* data;
  int64_t sizes[4] = {1, 1, 1, 1}, strides[4] = {};

  Matrices(const Tensor& tensor, const char* name) : data(static_cast<float*>(tensor.data_ptr())) {
    const int64_t dim_count = tensor.dim();
    STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Float &&
                        dim_count >= 2 && dim_count <= 4,
                    name, " must be a float32 tensor on the CPU with 2 to 4 dimensions");
    std::copy_n(tensor.sizes().data(), dim_count, sizes + 4 - dim_count);
    std::copy_n(tensor.strides().data(), dim_count, strides + 4 - dim_count);
  }

  // In a transformer's last block, the gradient is zero in every row but the class token's.
  bool is_zero(const float* rows, int64_t row_count) const {
    for (int64_t row = 0; row < row_count; ++row) {
      for (int64_t k = 0; k < sizes[3]; ++k) {
        if (rows[row * strides[2] + k * strides[3]] != 0) return false;
      }
    }
    return true;
  }

  float* get_address(int64_t batch, int64_t row, int64_t column) const {
    return data + batch / sizes[1] * strides[0] + batch % sizes[1] * strides[1] + row * strides[2] +
           column * strides[3];
  }
};

// Copies `width` columns to a contiguous [depth, kTileWidth] panel.
void pack_panel(const float* from, int64_t depth, int64_t width, int64_t depth_stride,
                int64_t column_stride, float* panel) {
  if (width < kTileWidth) std::fill_n(panel, depth * kTileWidth, 0.0f);
  if (column_stride == 1 && width == kTileWidth) {
    for (int64_t k = 0; k < depth; ++k) {
      __builtin_prefetch(from + (k + 16) * depth_stride);
      std::memcpy(panel + k * kTileWidth, from + k * depth_stride, sizeof(float) * kTileWidth);
    }
    return;
  }
  int64_t first = 0;
#if defined(__AVX2__)
  // A weight's rows are transposed 4x4 at a time, one cache line of each row in turn.
  for (; depth_stride == 1 && width == kTileWidth && first + 16 <= depth; first += 16) {
    for (int column = 0; column < kTileWidth; column += 4) {
      const float* source = from + column * column_stride + first;
      for (int i = 0; i < 4; ++i) __builtin_prefetch(source + i * column_stride + 64);
      for (int k = 0; k < 16; k += 4) {
        __m128 rows[4];
        for (int i = 0; i < 4; ++i) rows[i] = _mm_loadu_ps(source + i * column_stride + k);
        _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
        for (int i = 0; i < 4; ++i)
          _mm_storeu_ps(panel + (first + k + i) * kTileWidth + column, rows[i]);
      }
    }
  }
#endif
  for (; first < depth; first += 64) {
    const int64_t end = std::min(first + 64, depth);
    for (int64_t column = 0; column < width; ++column) {
#pragma GCC unroll 8
      for (int64_t k = first; k < end; ++k) {
        panel[k * kTileWidth + column] = from[k * depth_stride + column * column_stride];
      }
    }
  }
}

// Applies a smooth activation to a tile that is still in the cache. Its derivative shares
// most of the arithmetic.
template <Activation kKind>
INTERLEAVED void activate_tile(float* values, float* derivatives, int64_t row_count,
                               int64_t stride) {
  using L = Lanes<float>;
  for (int64_t offset = 0; offset < row_count * stride; offset += stride) {
    const FloatVector low = load_vector(values + offset);
    const FloatVector high = load_vector(values + offset + kVectorWidth);
    store_vector(values + offset, activate<L, kKind, false>(low, low));
    store_vector(values + offset + kVectorWidth, activate<L, kKind, false>(high, high));
    if (!derivatives) continue;
    store_vector(derivatives + offset, activate<L, kKind, true>(low, L::fill(1)));
    store_vector(derivatives + offset + kVectorWidth, activate<L, kKind, true>(high, L::fill(1)));
  }
}

// `derivative` receives the derivative of a smooth activation. It and `factor` are like `out`.
void matmul(const Tensor& left, const Tensor& right, const OptionalTensor& bias_tensor,
            double scale, int64_t activation, const OptionalTensor& factor_tensor,
            const OptionalTensor& derivative_tensor, const Tensor& result) {
  const Matrices a(left, "a"), b(right, "b"), out(result, "out");
  const int64_t row_count = a.sizes[2], depth = a.sizes[3], column_count = b.sizes[3];
  STD_TORCH_CHECK(std::equal(a.sizes, a.sizes + 2, b.sizes) && b.sizes[2] == depth &&
                      std::equal(a.sizes, a.sizes + 3, out.sizes) && out.sizes[3] == column_count &&
                      (out.strides[3] == 1 || column_count <= 1),
                  "matmul needs a [..., M, K], b [..., K, N] and out [..., M, N] with dense rows");
  const float* bias = get_data<float>(bias_tensor, column_count, left, "bias");
  const float* factors = get_data<float>(factor_tensor, result.numel(), left, "factor");
  float* derivatives = get_data<float>(derivative_tensor, result.numel(), left, "derivative");
  STD_TORCH_CHECK(activation >= 0 && activation <= int(Activation::kGeluTanh), "unknown activation ",
                  activation);
  const bool relu = Activation(activation) == Activation::kRelu;
  const auto apply_activation = std::array<decltype(&activate_tile<Activation::kSilu>), 5>{
      nullptr, nullptr, activate_tile<Activation::kSilu>, activate_tile<Activation::kGelu>,
      activate_tile<Activation::kGeluTanh>}[activation];
  STD_TORCH_CHECK(apply_activation ? !factors : !derivatives,
                  "derivative needs a smooth activation, and factor excludes one");
  STD_TORCH_CHECK(
      !(apply_activation || factors) || (result.is_contiguous() && column_count % kTileWidth == 0),
      "a smooth activation or a factor needs a contiguous out with N a multiple of ", kTileWidth,
      ", got ", column_count);
  if (result.numel() == 0) return;
  if (derivative_tensor) prefer_huge_pages(*derivative_tensor);
  prefer_huge_pages(result);
  const int64_t panel_count = divide_up(column_count, kTileWidth), panel_size = depth * kTileWidth;
  const int64_t chunk_count =
      divide_up(panel_count, std::max<int64_t>(kPackedSize / std::max<int64_t>(panel_size, 1), 1));
  const int64_t chunk_width = divide_up(panel_count, chunk_count) * kTileWidth;
  // The prefetch of the next task's rows is spread over this task, if they fit in the cache too.
  const int64_t prefetch_step =
      depth > 2048 ? 0 : sizeof(float) * kTileRows * kTileWidth / chunk_width;
  const int64_t tasks_per_chunk = divide_up(row_count, kRowsPerTask);
  const int64_t task_count = a.sizes[0] * a.sizes[1] * chunk_count * tasks_per_chunk;
  const int64_t grain = kMinTaskSize / (kRowsPerTask * chunk_width * (depth + 1)) + 1;
  torch::stable::parallel_for(0, task_count, grain, [&](int64_t begin, int64_t end) {
    float* packed = get_scratch<Matrices>(chunk_width * depth);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / tasks_per_chunk / chunk_count;
      const int64_t first_column = task / tasks_per_chunk % chunk_count * chunk_width;
      const int64_t first_row = task % tasks_per_chunk * kRowsPerTask;
      const int64_t end_column = std::min(first_column + chunk_width, column_count);
      const float* rows = a.get_address(batch, first_row, 0);
      const int64_t height = std::min(kRowsPerTask, row_count - first_row);
      const int64_t nonzero_depth = a.is_zero(rows, height) ? 0 : depth;
      uintptr_t next_rows =
          reinterpret_cast<uintptr_t>(rows) + sizeof(float) * height * a.strides[2];
      float* out_rows = out.get_address(batch, first_row, 0);
      for (int64_t column = first_column; column < end_column; column += kTileWidth) {
        const int64_t width = std::min<int64_t>(kTileWidth, end_column - column);
        float* panel = packed + (column - first_column) * depth;
        if (task == begin || first_row == 0) {
          pack_panel(b.get_address(batch, 0, column), depth, width, b.strides[2], b.strides[3],
                     panel);
        }
        // A partial panel is computed in `tail` and then copied.
        float tail[kRowsPerTask * kTileWidth], tail_shifts[kTileWidth] = {};
        const bool is_full = width == kTileWidth;
        if (bias && !is_full) std::copy_n(bias + column, width, tail_shifts);
        const float* shifts = bias && is_full ? bias + column : tail_shifts;
        float* to = is_full ? out_rows + column : tail;
        const int64_t stride = is_full ? out.strides[2] : kTileWidth;
        for (int64_t row = 0; row < height; ++row)
          __builtin_prefetch(to + row * stride + 2 * kTileWidth - 1, 1);
        const int64_t offset = out_rows - out.data + column;
        if (const float* other = factors ? factors : derivatives) {
          for (int64_t row = 0; row < height; ++row)
            __builtin_prefetch(other + offset + row * stride);
        }
        multiply_rows(
            height, nonzero_depth, rows, a.strides[2], a.strides[3],
            [=, address = next_rows](int64_t k) mutable {
              __builtin_prefetch(reinterpret_cast<const void*>(address += prefetch_step), 0, 2);
              return panel + k * kTileWidth;
            },
            [=, scales = Lanes<float>::fill(scale)](int64_t row, int vector, FloatVector sum) {
              sum = multiply_add(sum, scales, load_vector(shifts + vector * kVectorWidth));
              if (relu) sum = sum < 0 ? FloatVector{} : sum;
              if (factors)
                sum *= load_vector(factors + offset + row * stride + vector * kVectorWidth);
              store_vector(to + row * stride + vector * kVectorWidth, sum);
            });
        if (apply_activation)
          apply_activation(to, derivatives ? derivatives + offset : nullptr, height, stride);
        next_rows += prefetch_step * depth * height / kTileRows;
        for (int64_t row = 0; !is_full && row < height; ++row) {
          std::copy_n(tail + row * kTileWidth, width, out_rows + row * out.strides[2] + column);
        }
      }
    }
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"matmul(Tensor a, Tensor b, Tensor? bias, float scale, int activation, Tensor? factor, "
     "Tensor(a!)? derivative, Tensor(b!) out) -> ()",
     TORCH_BOX(&matmul)})

}  // namespace thundernna
