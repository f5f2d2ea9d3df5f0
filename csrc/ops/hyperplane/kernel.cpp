// The move of least norm from x to the hyperplane <normal, move> = offset within a box (Croce and
// Hein, 2020). If the box and the hyperplane do not meet, the move ends at the nearest corner.
#include "common/box.h"
#include "common/enums.h"
#include "common/weighted_select.h"
#include "common/workspace.h"

namespace thundernna {
namespace {

// Each element moves by min(multiplier * rate, slack), where rate is 1 under L-infinity and the
// weight under L2. The gain is concave and piecewise linear in the multiplier, so Newton's method
// from zero increases monotonically and ends on the root. Overwrites `slack` with the sizes.
template <Norm kNorm, typename R>
KERNEL_INLINE void solve_dense(Group& group, int64_t size, const R* weight, R* slack, R target) {
  constexpr int kMaxIterations = 100;
  const auto get_rate = [=](int64_t i) { return kNorm == Norm::l2 ? weight[i] : R(1); };
  R multiplier = 0, previous_slope = 0;
  for (int iteration = 0; iteration < kMaxIterations; ++iteration) {
    const R slope = group.sum<R>(0, size, [=](int64_t i) {
      const R product = weight[i] * get_rate(i);
      return multiplier * get_rate(i) < slack[i] ? product : R(0);
    });
    if (slope == 0 || slope == previous_slope) break;
    const R saturated_gain = group.sum<R>(0, size, [=](int64_t i) {
      const R product = weight[i] * slack[i];
      return multiplier * get_rate(i) < slack[i] ? R(0) : product;
    });
    const R next = (target - saturated_gain) / slope;
    if (!(next > multiplier)) break;
    multiplier = clamp(next, R(0), R(Format<R>::kMax)), previous_slope = slope;
  }
  group.for_each(0, size, [=](int64_t i) {
    const R length = clamp(multiplier * get_rate(i), R(0), slack[i]);
    slack[i] = weight[i] > 0 ? length : R(0);
  });
}

// Under L1 the elements move to their bounds in order of weight. Overwrites `slack` with the sizes.
template <typename R>
KERNEL_INLINE void solve_sparse(Group& group, int64_t size, const R* weight, R* slack, R target) {
  // No element needs more than the move that alone reaches the target. This keeps the sums finite.
  group.for_each(0, size, [=](int64_t i) {
    const R sufficient = target / weight[i];
    slack[i] = sufficient < slack[i] ? sufficient : slack[i];
  });
  const Selection<R> selection = select_by_weight(group, size, weight, R(1), target,
                                                  [=](int64_t i) { return weight[i] * slack[i]; });
  group.for_each(0, size, [=](int64_t i) { slack[i] *= selection.get_fraction(weight[i]); });
}

template <typename R>
struct MoveToHyperplane {
  const R *x_data, *normal_data;
  const double* offset;
  R* move_data;
  Norm norm;
  Box<R> box;
  Workspace<R> workspace;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    using L = ScalarLanes<R>;
    const Box<R> box = this->box;
    const int64_t size = box.row_size;
    const R *x = x_data + row * size, *normal = normal_data + row * size;
    R *move = move_data + row * size, *weight = workspace.get_row(row);
    const R side = offset[row] < 0 ? -1 : 1;

    group.for_each(0, size, [=](int64_t i) {
      move[i] = box.compute_slack(i, x[i], side * normal[i]);
      const R magnitude = L::abs(replace_nonfinite<L>(normal[i]));
      weight[i] = move[i] > 0 ? magnitude : R(0);
    });
    box.apply_mask(group, row, weight);
    const R max_weight = group.max<R>(0, size, 0, [=](int64_t i) { return weight[i]; });
    const double scaled_offset = std::fabs(offset[row]) / max_weight;
    if (!(max_weight > 0 && scaled_offset > 0))
      return group.for_each(0, size, [=](int64_t i) { move[i] = 0; });
    const R target = R(clamp(scaled_offset, 0.0, Format<R>::kMax));
    group.for_each(0, size, [=](int64_t i) { weight[i] /= max_weight; });

    if (norm == Norm::linf) solve_dense<Norm::linf>(group, size, weight, move, target);
    if (norm == Norm::l2) solve_dense<Norm::l2>(group, size, weight, move, target);
    if (norm == Norm::l1) solve_sparse(group, size, weight, move, target);
    group.for_each(0, size, [=](int64_t i) { move[i] = side * L::copy_sign(move[i], normal[i]); });
  }
};

void move_to_hyperplane(Tensor x, Tensor normal, Tensor offset, Tensor low, Tensor high,
                        OptionalTensor mask, int64_t norm, Tensor out) {
  STD_TORCH_CHECK(Norm(norm) == Norm::linf || Norm(norm) == Norm::l2 || Norm(norm) == Norm::l1,
                  "norm must be a value of Norm, got ", norm);
  dispatch_real(x.scalar_type(), [&]<typename R>(R) {
    const Box<R> box = create_box<R>(x, low, high, mask);
    const int64_t row_count = x.size(0), count = row_count * box.row_size;
    const MoveToHyperplane<R> kernel{get_data<R>(x, count, x, "x"),
                                     get_data<R>(normal, count, x, "normal"),
                                     get_data<double>(offset, row_count, x, "offset"),
                                     get_data<R>(out, count, x, "out"),
                                     Norm(norm),
                                     box};
    STD_TORCH_CHECK(
        count == 0 || (kernel.move_data != kernel.x_data && kernel.move_data != kernel.normal_data),
        "out must not share memory with x or normal");
    launch_rows_with_workspace(x, row_count, box.row_size, 1, kernel);
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"move_to_hyperplane(Tensor x, Tensor normal, Tensor offset, Tensor low, "
     "Tensor high, Tensor? mask, int norm, Tensor(a!) out) -> ()",
     TORCH_BOX(&move_to_hyperplane)})

}  // namespace thundernna
