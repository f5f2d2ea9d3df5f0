#include "common/cpu_lanes.h"
#include "operator.h"

namespace thundernna {

using torch::stable::parallel_for;

template <typename Pass>
void launch_pool(const Pool& shared, const Tensor& like) {
  const int height = Pass::get_height(shared), width = Pass::get_width(shared);
  const int64_t grain = kGrain / std::max(width * shared.channels, 1);
  dispatch(like.scalar_type(), [&]<typename T>(T) {
    parallel_for(0, shared.sample_count * height, grain, [&](int64_t begin, int64_t end) {
      const Pool pool = shared;  // A copy that the stores cannot alias stays in registers.
      for (int64_t line = begin; line < end; ++line) {
        for (int x = 0; x < width; ++x) {
          for (int channel = 0; channel < pool.channels; channel += Lanes<T>::kWidth) {
            Pass::template process_pixel<Lanes<T>>(pool, line / height, line % height, x, channel);
          }
        }
      }
    });
  });
}

}  // namespace thundernna
