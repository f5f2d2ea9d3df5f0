// The Euclidean projection on the intersection of an L1 ball and a box (Croce and Hein, 2021).
//
// Each element keeps its sign and has the size clamp(magnitude - shrinkage, 0, slack). The sum of
// the sizes is piecewise linear in the shrinkage, so a safeguarded Newton iteration finds the
// shrinkage that meets the budget in about ten passes, without sorting.
#include "common/box.h"
#include "common/weighted_select.h"
#include "common/workspace.h"

namespace thundernna {
namespace {

// The solution is size(high) + weight * (size(low) - size(high)). The interpolation meets the
// budget even where no representable shrinkage does.
template <typename R>
struct Shrinkage {
  R low, high, weight;
};

template <typename R>
KERNEL_INLINE R compute_size(R magnitude, R slack, R shrinkage) {
  return clamp(magnitude - shrinkage, R(0), slack);
}

template <typename R>
KERNEL_INLINE Shrinkage<R> find_shrinkage(Group& group, int64_t size, const R* magnitude,
                                          const R* slack, double budget) {
  using L = ScalarLanes<R>;
  const auto sum_sizes = [&](R shrinkage) {
    return group.sum<double>(
        0, size, [=](int64_t i) { return compute_size(magnitude[i], slack[i], shrinkage); });
  };
  R low = 0, current = 0;
  double sum_low = sum_sizes(0), sum_current = sum_low, sum_high = 0;
  if (sum_low <= budget) return {0, 0, 0};
  R high = group.max<R>(0, size, 0, [=](int64_t i) { return magnitude[i]; });
  if (!(budget > 0)) return {high, high, 0};
  constexpr int kMaxNewtonIterations = 24;
  const double tolerance = 8 * Format<R>::kRoundoff * budget;
  for (int iteration = 0; L::to_bits(high) - L::to_bits(low) > 1; ++iteration) {
    const R slope = group.sum<R>(0, size, [=](int64_t i) {
      const R excess = magnitude[i] - current;
      return (excess > 0) & (excess <= slack[i]) ? R(1) : R(0);
    });
    const R newton = current + R((sum_current - budget) / slope);
    if (iteration >= kMaxNewtonIterations) {
      current = bisect_bits(low, high);
    } else {
      current = newton >= low && newton <= high ? newton : low + (high - low) / 2;
      current =
          clamp(current, L::from_bits(L::to_bits(low) + 1), L::from_bits(L::to_bits(high) - 1));
    }
    sum_current = sum_sizes(current);
    if (sum_current > budget) {
      low = current, sum_low = sum_current;
    } else {
      high = current, sum_high = sum_current;
    }
    // Interpolating toward a distant `low` would turn zeros into tiny values, which APGD counts.
    if (sum_current <= budget && budget - sum_current <= tolerance) return {high, high, 0};
    if (sum_current > budget && sum_current - budget <= tolerance) break;
  }
  return {low, high, R((budget - sum_high) / (sum_low - sum_high))};
}

template <typename R>
struct ProjectL1 {
  R* x_data;
  const R* origin_data;
  const double* eps;
  Box<R> box;
  Workspace<R> workspace;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    using L = ScalarLanes<R>;
    const Box<R> box = this->box;
    const int64_t size = box.row_size;
    R* x = x_data + row * size;
    const R* origin = origin_data + row * size;
    R *magnitude = workspace.get_row(row), *slack = magnitude + size, *center = slack + size;

    // An origin outside the box spends part of the budget on reaching the box.
    group.for_each(0, size,
                   [=](int64_t i) { center[i] = clamp(origin[i], box.low[i], box.high[i]); });
    if (box.mask) {
      const uint8_t* mask = box.mask + row * size;
      group.for_each(0, size, [=](int64_t i) {
        const R clamped = center[i], original = origin[i];
        center[i] = mask[i] ? clamped : original;
      });
    }
    const double box_distance =
        group.sum<double>(0, size, [=](int64_t i) { return L::abs(center[i] - origin[i]); });
    // The margin bounds the rounding of the sizes and of any float64 sum over them.
    const double margin = 8 * Format<R>::kRoundoff + 2 * size * Format<double>::kRoundoff;
    const double budget = eps[row] * (1 - margin) - box_distance;
    if (!(budget >= 0)) return group.for_each(0, size, [=](int64_t i) { x[i] = origin[i]; });

    group.for_each(0, size, [=](int64_t i) {
      const R delta = replace_nonfinite<L>(x[i] - center[i]);
      magnitude[i] = L::abs(delta), slack[i] = box.compute_slack(i, center[i], delta);
    });
    box.apply_mask(group, row, magnitude);
    const Shrinkage<R> shrinkage = find_shrinkage(group, size, magnitude, slack, budget);
    const bool is_inside = shrinkage.high == 0;
    group.for_each(0, size, [=](int64_t i) {
      const R value = x[i], base = center[i];
      const R min_size = compute_size(magnitude[i], slack[i], shrinkage.high);
      const R max_size = compute_size(magnitude[i], slack[i], shrinkage.low);
      const R length = min_size + shrinkage.weight * (max_size - min_size);
      const R above = compute_budget_limit<L, 1>(base, length);
      const R below = compute_budget_limit<L, -1>(base, length);
      const R shrunk = value > base ? above : below;
      const R bounded = clamp(is_inside ? value : shrunk, box.low[i], box.high[i]);
      x[i] = length > 0 ? bounded : base;
    });
  }
};

void project_l1_(Tensor x, Tensor origin, Tensor eps, Tensor low, Tensor high,
                 OptionalTensor mask) {
  dispatch_real(x.scalar_type(), [&]<typename R>(R) {
    const Box<R> box = create_box<R>(x, low, high, mask);
    const int64_t row_count = x.size(0), count = row_count * box.row_size;
    const ProjectL1<R> kernel{get_data<R>(x, count, x, "x"),
                              get_data<R>(origin, count, x, "origin"),
                              get_data<double>(eps, row_count, x, "eps"), box};
    launch_rows_with_workspace(x, row_count, box.row_size, 3, kernel);
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"project_l1_(Tensor(a!) x, Tensor origin, Tensor eps, Tensor low, Tensor high, "
     "Tensor? mask) -> ()",
     TORCH_BOX(&project_l1_)})

}  // namespace thundernna
