#include "operator.h"

namespace thundernna {
namespace {

// 16 elements in as many registers as they need.
template <typename T>
struct WideLanes : Lanes<T> {
  static constexpr int kWidth = 16, kCount = kWidth / kVectorWidth;

  static HOST_DEVICE_INLINE void load(const T* from, FloatVector* to) {
    for (int i = 0; i < kCount; ++i) Lanes<T>::load(from + i * kVectorWidth, to + i);
  }
  static HOST_DEVICE_INLINE void store(T* to, const FloatVector* from) {
    for (int i = 0; i < kCount; ++i) Lanes<T>::store(to + i * kVectorWidth, from + i);
  }
};

}  // namespace

template <typename T, Activation kKind, bool kIsBackward>
void launch_activation(const ActivationArguments& shared, const Tensor&) {
  constexpr int kWidth = WideLanes<T>::kWidth;
  auto run_range = [&](int64_t begin, int64_t end) INTERLEAVED {
    const ActivationArguments arguments = shared;  // A copy that the stores cannot alias.
    int64_t channel = begin * kWidth % arguments.channel_count;
    for (int64_t index = begin * kWidth; index < end * kWidth; index += kWidth) {
      activate_lanes<WideLanes<T>, WideLanes<float>, kKind, kIsBackward>(arguments, index, channel);
      channel = channel + kWidth == arguments.channel_count ? 0 : channel + kWidth;
    }
  };
  torch::stable::parallel_for(0, shared.element_count / kWidth, kGrain / kWidth, run_range);
}

}  // namespace thundernna
