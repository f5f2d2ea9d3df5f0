// Row kernels: one source for the CPU and CUDA. A file named kernel.cpp is compiled for both.
//
// A kernel is a struct with `KERNEL_INLINE void operator()(Group& group, int64_t row) const`, which
// `launch_rows` calls once for each row. The group is one CPU thread, whose loops are vectorized,
// or one CUDA block, all of whose threads run the call. So:
//   - Every thread must reach each reduction and `synchronize`, and all get a reduction's result.
//   - `for_each` and the reductions give index i to the same thread when `begin` is the same.
//   - Write per-row scalars under `is_leader()`, after a `synchronize()` if others have read them.
#pragma once

#include <bit>

#include "common/tensors.h"

#ifdef __CUDACC__
#include "common/cuda_launch.cuh"
#endif

namespace thundernna {

#ifdef __CUDACC__

constexpr int kMaxGroupSize = 512;

struct Group {
  KERNEL_INLINE bool is_leader() const { return threadIdx.x == 0; }
  KERNEL_INLINE void synchronize() const { __syncthreads(); }

  template <typename Body>
  KERNEL_INLINE void for_each(int64_t begin, int64_t end, const Body& body) const {
    NO_UNROLL
    for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) body(i);
  }

  template <typename R, typename Body>
  KERNEL_INLINE R sum(int64_t begin, int64_t end, const Body& body) const {
    return reduce(begin, end, R(0), body, [](R a, R b) { return a + b; });
  }

  template <typename R, typename Body>
  KERNEL_INLINE R max(int64_t begin, int64_t end, R initial, const Body& body) const {
    return reduce(begin, end, initial, body, [](R a, R b) { return b > a ? b : a; });
  }

 private:
  // The order is fixed, so that results repeat.
  template <typename R, typename Body, typename Combine>
  KERNEL_INLINE R reduce(int64_t begin, int64_t end, R value, const Body& body,
                         const Combine& combine) const {
    __shared__ R partials[kMaxGroupSize / kWarp];
    for_each(begin, end, [&](int64_t i) { value = combine(value, R(body(i))); });
    NO_UNROLL
    for (int gap = kWarp / 2; gap > 0; gap /= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, gap));
    if (threadIdx.x % kWarp == 0) partials[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partials[0];
    NO_UNROLL
    for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partials[warp]);
    __syncthreads();
    return value;
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(kMaxGroupSize) row_kernel(const __grid_constant__ Kernel kernel) {
  Group group;
  kernel(group, blockIdx.x);
}

// `row_size` is the number of elements that one row visits. It sets the size of a group.
template <typename Kernel>
void launch_rows(const Tensor& like, int64_t row_count, int64_t row_size, const Kernel& kernel) {
  const int64_t warp_count = std::clamp<int64_t>(row_size / (4 * kWarp), 1, kMaxGroupSize / kWarp);
  launch_grid(like, row_kernel<Kernel>, dim3(row_count), warp_count * kWarp, kernel);
}

#else

struct Group {
  KERNEL_INLINE bool is_leader() const { return true; }
  KERNEL_INLINE void synchronize() const {}

  // The iterations must be independent. `body` is a copy, so stores cannot alias its captures.
  template <typename Body>
  KERNEL_INLINE void for_each(int64_t begin, int64_t end, const Body body) const {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) body(i);
  }

  template <typename R, typename Body>
  KERNEL_INLINE R sum(int64_t begin, int64_t end, const Body body) const {
    R total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = begin; i < end; ++i) total += R(body(i));
    return total;
  }

  template <typename R, typename Body>
  KERNEL_INLINE R max(int64_t begin, int64_t end, R initial, const Body body) const {
    R largest = initial;
#pragma omp simd reduction(max : largest)
    for (int64_t i = begin; i < end; ++i) {
      const R value = body(i);
      largest = value > largest ? value : largest;
    }
    return largest;
  }
};

template <typename Kernel>
__attribute__((flatten)) void process_rows(const Kernel kernel, int64_t begin, int64_t end) {
  Group group;
  for (int64_t row = begin; row < end; ++row) kernel(group, row);
}

template <typename Kernel>
void launch_rows(const Tensor& like, int64_t row_count, int64_t row_size, const Kernel& kernel) {
  torch::stable::parallel_for(
      0, row_count, kGrain / std::max<int64_t>(row_size, 1) + 1,
      [&](int64_t begin, int64_t end) { process_rows(kernel, begin, end); });
}

#endif

// One float or double, as the `L` of element.h inside a row kernel.
template <typename R>
struct ScalarLanes {
  using Storage = R;
  using Bits = std::conditional_t<sizeof(R) == 8, int64_t, int32_t>;

#ifdef __CUDACC__
  static constexpr bool kDirectedRounding = std::is_same_v<R, float>;
  static __device__ float add_down(float a, float b) { return __fadd_rd(a, b); }
  static __device__ float add_up(float a, float b) { return __fadd_ru(a, b); }
#else
  static constexpr bool kDirectedRounding = false;
#endif

  static HOST_DEVICE_INLINE R fill(R value) { return value; }
  static HOST_DEVICE_INLINE Bits to_bits(R value) { return __builtin_bit_cast(Bits, value); }
  static HOST_DEVICE_INLINE R from_bits(Bits bits) { return __builtin_bit_cast(R, bits); }
  static HOST_DEVICE_INLINE R abs(R value) { return std::fabs(value); }
  static HOST_DEVICE_INLINE R copy_sign(R size, R sign) { return std::copysign(size, sign); }
  static HOST_DEVICE_INLINE bool any(bool) {
    return true;
  }  // A branch would prevent vectorization.
  template <int kDirection>
  static HOST_DEVICE_INLINE R round(R value) {
    return value;
  }
};

}  // namespace thundernna
