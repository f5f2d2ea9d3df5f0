#include "common/cuda_lanes.cuh"
#include "common/cuda_launch.cuh"
#include "operator.h"

namespace thundernna {
namespace {

template <typename Pass, typename L>
__global__ void pool_kernel(const Pool pool) {
  const unsigned packs = pool.channels / L::kWidth, width = Pass::get_width(pool);
  const unsigned index = get_thread_index(), pixel = index / packs;
  if (pixel >= Pass::get_height(pool) * width) return;
  for (int64_t sample = blockIdx.y; sample < pool.sample_count; sample += gridDim.y) {
    Pass::template process_pixel<L>(pool, sample, pixel / width, pixel % width,
                                    index % packs * L::kWidth);
  }
}

}  // namespace

template <typename Pass>
void launch_pool(const Pool& pool, const Tensor& like) {
  dispatch(like.scalar_type(), [&](auto zero) {
    using L = Lanes<decltype(zero)>;
    const int64_t threads =
        int64_t(Pass::get_height(pool)) * Pass::get_width(pool) * pool.channels / L::kWidth;
    STD_TORCH_CHECK(threads <= INT32_MAX, "one sample is too large for max_pool");
    launch(like, pool_kernel<Pass, L>, count_blocks(threads), pool.sample_count, pool);
  });
}

}  // namespace thundernna
