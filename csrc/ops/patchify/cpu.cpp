#include "common/cpu_lanes.h"
#include "operator.h"

namespace thundernna {

using torch::stable::parallel_for;

void launch_patchify(const Patches& shared, const Tensor& like, bool is_backward) {
  const int64_t grain = kGrain / std::max(shared.columns * shared.patch_channels, 1);
  dispatch(like.scalar_type(), [&]<typename T>(T) {
    parallel_for(0, shared.sample_count * shared.rows, grain, [&](int64_t begin, int64_t end) {
      const Patches patches = shared;
      for (int64_t line = begin; line < end; ++line) {
        const int64_t sample = line / patches.rows;
        const int row = line % patches.rows;
        for (int patch_channel = 0; patch_channel < patches.patch_channels; ++patch_channel) {
          const Patches::Source source = patches.get_source(sample, row, patch_channel);
          T* element = static_cast<T*>(patches.packed) +
                       line * patches.columns * patches.patch_channels + patch_channel;
          for (int column = 0; column < patches.columns;
               ++column, element += patches.patch_channels) {
            is_backward ? patches.scatter(source, column, *element)
                        : patches.gather(source, column, *element);
          }
        }
      }
    });
  });
}

}  // namespace thundernna
