// The register tile of a float32 matrix product: up to 6 rows of two SIMD registers each.
#pragma once

#include <vector>

#include "common/cpu_lanes.h"

namespace thundernna {

using FloatVector = Lanes<float>::Value;
constexpr int kVectorWidth = Lanes<float>::kWidth;
constexpr int kTileRows = 6, kTileVectors = 2, kTileWidth = kTileVectors * kVectorWidth;

// The build disables contraction, so kernels that need no exact rounding request it here.
HOST_DEVICE_INLINE FloatVector multiply_add(FloatVector a, FloatVector b, FloatVector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

HOST_DEVICE_INLINE FloatVector load_vector(const float* from) {
  FloatVector value;
  Lanes<float>::load(from, &value);
  return value;
}

HOST_DEVICE_INLINE void store_vector(float* to, FloatVector value) {
  typedef float Unaligned __attribute__((vector_size(sizeof value), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = value;  // Unlike memcpy, it can alias only floats.
}

// Calls store(row, vector, sum) with the sum over k of
// a[row * row_stride + k * depth_stride] * get_b(k)[vector], for every row below kRows.
template <int kRows, typename GetB, typename Store>
HOST_DEVICE_INLINE void multiply_tile(int64_t depth, const float* a, int64_t row_stride,
                                      int64_t depth_stride, GetB& get_b, const Store& store) {
  FloatVector sums[kRows][kTileVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = FloatVector{};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a += depth_stride) {
    const float* b = get_b(k);
    const FloatVector low = load_vector(b), high = load_vector(b + kVectorWidth);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const FloatVector scalar = Lanes<float>::fill(a[row * row_stride]);
      sums[row][0] = multiply_add(scalar, low, sums[row][0]);
      sums[row][1] = multiply_add(scalar, high, sums[row][1]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) store(row, 0, sums[row][0]), store(row, 1, sums[row][1]);
}

// `multiply_tile` for any number of rows.
template <typename GetB, typename Store>
__attribute__((flatten, noinline)) void multiply_rows(int64_t row_count, int64_t depth,
                                                      const float* a, int64_t row_stride,
                                                      int64_t depth_stride, GetB get_b,
                                                      const Store store) {
  int64_t first = 0;
  auto run_tile = [&]<int kRows>() {
    multiply_tile<kRows>(
        depth, a + first * row_stride, row_stride, depth_stride, get_b,
        [&](int row, int vector, FloatVector sum) { store(first + row, vector, sum); });
    first += kRows;
  };
  // A tile of 4 rows still hides the latency of a multiply-add, so 8 rows run as 4 + 4.
  while (row_count - first >= kTileRows && row_count - first != 8) {
    run_tile.template operator()<kTileRows>();
  }
  while (row_count - first >= 4) run_tile.template operator()<4>();
  if (row_count - first >= 2) run_tile.template operator()<2>();
  if (row_count > first) run_tile.template operator()<1>();
}

// Uninitialized, aligned memory that the calling thread reuses. `Tag` names the buffer.
template <typename Tag>
float* get_scratch(int64_t float_count) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (int64_t(lines.size()) * 16 < float_count) lines = std::vector<Line>(float_count / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace thundernna
