// The top-k selection that every L0 operator ends in. A sample is viewed as [channels, positions].
#pragma once

#include "common/element.h"
#include "common/weighted_select.h"

namespace thundernna::l0 {

// The largest index before which the gains equal to `threshold` fit into `count`, beside those
// above it.
template <typename R>
KERNEL_INLINE int64_t find_tie_end(Group& group, const R* gains, int64_t size, R threshold,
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

// A new value for one element. One without a positive gain is ignored.
template <typename R>
struct Change {
  R value, gain;
};

// Applies get_change(element, position) at the `eps` positions with the largest sums of gains, and
// writes the origin elsewhere. `gains` is a workspace with one element for each position.
template <typename R, typename GetChange>
KERNEL_INLINE void apply_top_changes(Group& group, R* x, const R* origin, int64_t row_size,
                                     int64_t size, double eps, R* gains,
                                     const GetChange get_change) {
  group.for_each(0, size, [=](int64_t i) { gains[i] = 0; });
  for (int64_t first = 0; first < row_size; first += size) {
    group.for_each(0, size, [=](int64_t i) {
      const auto [value, gain] = get_change(first + i, i);
      const R center = origin[first + i];
      x[first + i] = gain > 0 ? value : center;
      gains[i] = clamp(gains[i] + (gain > 0 ? gain : R(0)), R(0), R(Format<R>::kMax));
    });
  }
  const int64_t count = eps < size ? int64_t(eps > 0 ? eps : 0) : size;
  const R max_gain = group.max<R>(0, size, 0, [=](int64_t i) { return gains[i]; });
  const Selection<R> selection =
      select_by_weight(group, size, gains, max_gain, R(count), [](int64_t) { return R(1); });
  const R threshold = selection.threshold;
  const int32_t tie_end =
      selection.tie_fraction > 0 ? find_tie_end(group, gains, size, threshold, count) : 0;
  for (int64_t first = 0; first < row_size; first += size) {
    group.for_each(0, size, [=](int64_t i) {
      const R moved = x[first + i], center = origin[first + i];
      const bool is_tied = (gains[i] == threshold) & (int32_t(i) < tie_end);
      x[first + i] = (gains[i] > threshold) | is_tied ? moved : center;
    });
  }
}

}  // namespace thundernna::l0
