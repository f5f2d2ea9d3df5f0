#include "common/cuda_launch.cuh"
#include "operator.h"

namespace thundernna {
namespace {

constexpr int kColumnThreads = 8;

// A thread keeps one channel of one row, so it divides once and then strides along the columns.
template <typename T, bool kBackward>
__global__ void patch_kernel(const Patches patches) {
  const unsigned index = get_thread_index(), patch_channel = index % patches.patch_channels,
                 rest = index / patches.patch_channels;
  const int row = rest / kColumnThreads;
  if (row >= patches.rows) return;
  for (int64_t sample = blockIdx.y; sample < patches.sample_count; sample += gridDim.y) {
    const Patches::Source source = patches.get_source(sample, row, patch_channel);
    T* line = static_cast<T*>(patches.packed) +
              (sample * patches.rows + row) * patches.columns * patches.patch_channels +
              patch_channel;
#pragma unroll 4
    for (int column = rest % kColumnThreads; column < patches.columns; column += kColumnThreads) {
      T& element = line[int64_t(column) * patches.patch_channels];
      kBackward ? patches.scatter(source, column, element)
                : patches.gather(source, column, element);
    }
  }
}

}  // namespace

void launch_patchify(const Patches& patches, const Tensor& like, bool is_backward) {
  dispatch(like.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const int64_t threads = int64_t(patches.rows) * patches.patch_channels * kColumnThreads;
    STD_TORCH_CHECK(threads <= INT32_MAX, "one sample is too large for patchify");
    launch(like, is_backward ? patch_kernel<T, true> : patch_kernel<T, false>,
           count_blocks(threads), patches.sample_count, patches);
  });
}

}  // namespace thundernna
