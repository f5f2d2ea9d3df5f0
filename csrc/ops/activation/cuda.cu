#include "common/cuda_lanes.cuh"
#include "common/cuda_launch.cuh"
#include "operator.h"

namespace thundernna {
namespace {

template <typename L, Activation kKind, bool kIsBackward>
__global__ void activation_kernel(const ActivationArguments arguments) {
  const int64_t thread = get_thread_index(), index = thread * L::kWidth;
  if (index >= arguments.element_count) return;
  const unsigned pack = unsigned(thread) % unsigned(arguments.channel_count / L::kWidth);
  activate_lanes<L, Lanes<float>, kKind, kIsBackward>(arguments, index, pack * L::kWidth);
}

}  // namespace

template <typename T, Activation kKind, bool kIsBackward>
void launch_activation(const ActivationArguments& arguments, const Tensor& like) {
  const int64_t thread_count = arguments.element_count / Lanes<T>::kWidth;
  STD_TORCH_CHECK(thread_count <= UINT32_MAX, "x is too large for activate");
  launch(like, activation_kernel<Lanes<T>, kKind, kIsBackward>, count_blocks(thread_count), 1,
         arguments);
}

}  // namespace thundernna
