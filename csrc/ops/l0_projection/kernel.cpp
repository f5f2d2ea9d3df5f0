// The Euclidean projection on the inputs within a box that differ from the origin at no more than
// eps positions. ops/l0_projection.py documents the arguments.
#include "common/box.h"
#include "common/weighted_select.h"
#include "common/workspace.h"

namespace thundernna {
namespace {

template <typename R>
struct ProjectL0 {
  R* x_data;
  const R* origin_data;
  const double* eps;
  Box<R> box;
  int64_t channel_count;
  Workspace<R> workspace;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const int64_t size = box.row_size / channel_count;
    R *x = x_data + row * box.row_size, *gains = workspace.get_row(row);
    const R *origin = origin_data + row * box.row_size, *low = box.low, *high = box.high;

    // A position's gain is the squared distance to x that moving it saves.
    group.for_each(0, size, [=](int64_t i) { gains[i] = 0; });
    for (int64_t first = 0; first < box.row_size; first += size) {
      group.for_each(0, size, [=](int64_t i) {
        const R target = x[first + i], center = origin[first + i];
        const R clamped = clamp(target, low[first + i], high[first + i]), move = clamped - center;
        const R gain = move * (2 * (target - center) - move);
        x[first + i] = gain > 0 ? clamped : center;
        gains[i] = clamp(gains[i] + (gain > 0 ? gain : R(0)), R(0), R(Format<R>::kMax));
      });
    }
    const int64_t count = eps[row] < size ? int64_t(eps[row] > 0 ? eps[row] : 0) : size;
    const R max_gain = group.max<R>(0, size, 0, [=](int64_t i) { return gains[i]; });
    const Selection<R> selection =
        select_by_weight(group, size, gains, max_gain, R(count), [](int64_t) { return R(1); });
    const R threshold = selection.threshold;
    const int32_t tie_end =
        selection.tie_fraction > 0 ? find_tie_end(group, gains, size, threshold, count) : 0;
    for (int64_t first = 0; first < box.row_size; first += size) {
      group.for_each(0, size, [=](int64_t i) {
        const R moved = x[first + i], center = origin[first + i];
        const bool is_tied = (gains[i] == threshold) & (int32_t(i) < tie_end);
        x[first + i] = (gains[i] > threshold) | is_tied ? moved : center;
      });
    }
  }

  // The largest index before which the gains equal to `threshold` fit into `count`.
  static KERNEL_INLINE int64_t find_tie_end(Group& group, const R* gains, int64_t size, R threshold,
                                            int64_t count) {
    count -= group.sum<int>(0, size, [=](int64_t i) { return gains[i] > threshold; });
    int64_t low = 0, high = size;
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      const int tie_count =
          group.sum<int>(0, middle, [=](int64_t i) { return gains[i] == threshold; });
      tie_count <= count ? low = middle : high = middle - 1;
    }
    return low;
  }
};

void project_l0_(Tensor x, Tensor origin, Tensor eps, Tensor low, Tensor high,
                 int64_t channel_count) {
  dispatch_real(x.scalar_type(), [&]<typename R>(R) {
    const Box<R> box = create_box<R>(x, low, high, std::nullopt);
    STD_TORCH_CHECK(channel_count > 0 && box.row_size % channel_count == 0,
                    "channel_count must divide the ", box.row_size, " elements of a sample, got ",
                    channel_count);
    const int64_t row_count = x.size(0), count = row_count * box.row_size;
    const int64_t size = box.row_size / channel_count;
    // The selection counts in R.
    STD_TORCH_CHECK(size <= std::min(1 / Format<R>::kRoundoff, 0x1p30),
                    "a sample has too many positions for its dtype: ", size);
    const ProjectL0<R> kernel{get_data<R>(x, count, x, "x"),
                              get_data<R>(origin, count, x, "origin"),
                              get_data<double>(eps, row_count, x, "eps"), box, channel_count};
    launch_rows_with_workspace(x, row_count, size, 1, kernel);
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"project_l0_(Tensor(a!) x, Tensor origin, Tensor eps, Tensor low, Tensor high, "
     "int channel_count) -> ()",
     TORCH_BOX(&project_l0_)})

}  // namespace thundernna
