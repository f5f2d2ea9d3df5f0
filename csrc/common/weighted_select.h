// Selection of the largest keys by total weight, without sorting.
#pragma once

#include "common/rows.h"

namespace thundernna {

// The float halfway between the non-negative `low` and `high` by count of representable values, so
// that a bisection ends within 64 iterations at any scale.
template <typename R>
KERNEL_INLINE R bisect_bits(R low, R high) {
  using L = ScalarLanes<R>;
  return L::from_bits(L::to_bits(low) + (L::to_bits(high) - L::to_bits(low)) / 2);
}

// Keys above `threshold` are selected in full, and keys equal to it by `tie_fraction` each.
template <typename R>
struct Selection {
  R threshold, tie_fraction;

  KERNEL_INLINE R get_fraction(R key) const {
    return key > threshold ? R(1) : key == threshold ? tie_fraction : R(0);
  }
};

// Selects the largest positive keys whose `get_weight(i)` sum to `target`, or all positive keys if
// they weigh less. Keys are finite and at most `max_key`; weights are finite and not negative.
template <typename R, typename GetWeight>
KERNEL_INLINE Selection<R> select_by_weight(Group& group, int64_t size, const R* keys, R max_key,
                                            R target, const GetWeight get_weight) {
  using L = ScalarLanes<R>;
  if (!(target > 0)) return {max_key, 0};
  const auto sum_above = [&](R threshold) {
    return group.sum<R>(0, size, [=](int64_t i) {
      const R weight = get_weight(i);
      return keys[i] > threshold ? weight : R(0);
    });
  };
  // The threshold is in (low, high], and weight_low >= target > weight_high.
  R low = 0, high = max_key, weight_low = sum_above(0), weight_high = 0;
  if (weight_low <= target) return {0, 0};
  // About six arithmetic bisections isolate the threshold of a sparse selection from a gradient.
  constexpr int kArithmeticCount = 6;
  for (int iteration = 0;; ++iteration) {
    if (iteration >= kArithmeticCount && iteration % 3 == 0) {  // Tighten to the enclosed keys.
      high = group.max<R>(0, size, 0, [=](int64_t i) { return keys[i] <= high ? keys[i] : R(0); });
      const R min_key = -group.max<R>(0, size, -high,
                                      [=](int64_t i) { return keys[i] > low ? -keys[i] : -high; });
      if (min_key == high) return {high, (target - weight_high) / (weight_low - weight_high)};
      low = L::from_bits(L::to_bits(min_key) - 1);
    }
    const R middle = iteration < kArithmeticCount ? low + (high - low) / 2 : bisect_bits(low, high);
    const R weight = sum_above(middle);
    if (weight == target) return {middle, 0};
    if (weight > target) {
      low = middle, weight_low = weight;
    } else {
      high = middle, weight_high = weight;
    }
  }
}

}  // namespace thundernna
