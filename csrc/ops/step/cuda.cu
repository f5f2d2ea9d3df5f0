#include "common/cuda_lanes.cuh"
#include "common/cuda_launch.cuh"
#include "operator.h"

namespace thundernna {
namespace {

// Calls body(Lanes, blocks that cover a row) with the widest loads that the plan allows.
template <typename Body>
void dispatch_lanes(const Plan& plan, const Body& body) {
  dispatch(plan.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    plan.is_vectorizable(Lanes<T>::kWidth)
        ? body(Lanes<T>{}, count_blocks(plan.inner / Lanes<T>::kWidth))
        : body(Lanes<T, 1>{}, count_blocks(plan.inner));
  });
}

template <typename L>
struct Elements {
  using T = typename L::Storage;
  typename L::Value x[L::kCount], grad[L::kCount], origin[L::kCount];

  static __device__ T* find(const Plan& plan, const Operand& operand, int64_t sample,
                            int64_t index) {
    return static_cast<T*>(operand.data) + plan.offset<(L::kCount > 1)>(operand, sample, index);
  }

  __device__ Elements(const Plan& plan, int64_t sample, int64_t index) {
    L::load(find(plan, plan.x, sample, index), x);
    L::load(find(plan, plan.origin, sample, index), origin);
    if constexpr (L::kCount > 1) {
      L::load(find(plan, plan.grad, sample, index), grad);
    } else {
      grad[0] = plan.masked_grad<typename L::Value>(sample, index);
    }
  }

  __device__ void store(const Plan& plan, int64_t sample, int64_t index) const {
    L::store(find(plan, plan.out, sample, index), x);
  }
};

template <typename L>
__global__ void linf_kernel(const __grid_constant__ Plan plan) {
  const int64_t threads = int64_t(gridDim.x) * kThreads;
  for (int64_t sample = blockIdx.y; sample < plan.samples; sample += gridDim.y) {
    const auto limits = plan.limits<typename L::Value>(sample);
    for (int64_t index = get_thread_index() * L::kCount; index < plan.inner;
         index += threads * L::kCount) {
      Elements<L> e(plan, sample, index);
      UNROLL
      for (int i = 0; i < L::kCount; ++i) {
        e.x[i] = step_linf<L>(e.x[i], e.grad[i], e.origin[i], limits);
      }
      e.store(plan, sample, index);
    }
  }
}

// Sums over a warp in a fixed order, so that results repeat. Every lane gets the total.
__device__ Moments<double> reduce_warp(Moments<double> sums) {
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    sums += {__shfl_xor_sync(~0u, sums.gg, gap), __shfl_xor_sync(~0u, sums.gr, gap),
             __shfl_xor_sync(~0u, sums.rr, gap)};
  }
  return sums;
}

// Each warp leaves one partial sum for each sample.
template <typename L>
__global__ void moments_kernel(const __grid_constant__ Plan plan, Moments<double>* partial) {
  const int64_t threads = int64_t(gridDim.x) * kThreads;
  for (int64_t sample = blockIdx.y; sample < plan.samples; sample += gridDim.y) {
    Moments<double> sums;
    for (int64_t index = get_thread_index() * L::kCount; index < plan.inner;
         index += threads * L::kCount) {
      const Elements<L> e(plan, sample, index);
      UNROLL
      for (int i = 0; i < L::kCount; ++i) {
        sums.add(replace_nonfinite<L>(e.grad[i]), e.x[i] - e.origin[i]);
      }
    }
    sums = reduce_warp(sums);
    if (threadIdx.x % kWarp == 0) partial[(sample * threads + get_thread_index()) / kWarp] = sums;
  }
}

template <typename L>
__global__ void l2_kernel(const __grid_constant__ Plan plan, const Moments<double>* partial) {
  const int64_t threads = int64_t(gridDim.x) * kThreads, warps = threads / kWarp;
  for (int64_t sample = blockIdx.y; sample < plan.samples; sample += gridDim.y) {
    Moments<double> sums;
    NO_UNROLL
    for (int i = threadIdx.x % kWarp; i < warps; i += kWarp) sums += partial[sample * warps + i];
    const auto limits = plan.limits<typename L::Value>(sample);
    const auto blend = compute_blend(reduce_warp(sums), limits);
    for (int64_t index = get_thread_index() * L::kCount; index < plan.inner;
         index += threads * L::kCount) {
      Elements<L> e(plan, sample, index);
      UNROLL
      for (int i = 0; i < L::kCount; ++i) {
        e.x[i] = step_l2<L>(e.x[i], e.grad[i], e.origin[i], blend, limits);
      }
      e.store(plan, sample, index);
    }
  }
}

}  // namespace

void launch_linf(const Plan& plan, const Tensor& x) {
  dispatch_lanes(plan, [&](auto lanes, int64_t blocks) {
    // Reading the limits takes a third of one pack's instructions. Only float32 is bound by memory.
    const bool is_large = blocks * plan.samples >= 8192;
    if (is_large && plan.x.dtype != ScalarType::Float) blocks = (blocks + 3) / 4;
    launch(x, linf_kernel<decltype(lanes)>, blocks, plan.samples, plan);
  });
}

void launch_l2(const Plan& plan, const Tensor& x) {
  dispatch_lanes(plan, [&](auto lanes, int64_t blocks) {
    blocks = std::min<int64_t>((blocks + 7) / 8,
                               128);  // More elements per thread amortize the reduction.
    const int64_t warps = plan.samples * blocks * (kThreads / kWarp);
    const int64_t bytes = warps * sizeof(Moments<double>), stride = 1;
    const Tensor scratch = allocate(x, 1, &bytes, &stride, aoti_torch_dtype_uint8());
    auto* partial = static_cast<Moments<double>*>(scratch.data_ptr());
    launch(x, moments_kernel<decltype(lanes)>, blocks, plan.samples, plan, partial);
    launch(x, l2_kernel<decltype(lanes)>, blocks, plan.samples, plan, partial);
  });
}

}  // namespace thundernna
