// A sparse ascent step of a given L1 length. Elements move along the gradient's sign in order of
// its magnitude, each by at most step_size / top_k and at most to its bound.
#include "common/box.h"
#include "common/weighted_select.h"
#include "common/workspace.h"

namespace thundernna {
namespace {

template <typename R>
struct StepL1 {
  R* x_data;
  const R* grad_data;
  const double *step_size, *top_k;
  Box<R> box;
  Workspace<R> workspace;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    using L = ScalarLanes<R>;
    const Box<R> box = this->box;
    const int64_t size = box.row_size;
    R* x = x_data + row * size;
    const R* grad = grad_data + row * size;
    R *magnitude = workspace.get_row(row), *capacity = magnitude + size;
    const double count = top_k && top_k[row] > 1 ? top_k[row] : 1;
    const R max_move = R(clamp(step_size[row] / count, 0.0, Format<R>::kMax));
    if (!(max_move > 0)) return;

    // Capacities are in units of max_move, so that their sums are exact away from the bounds.
    group.for_each(0, size, [=](int64_t i) {
      magnitude[i] = L::abs(replace_nonfinite<L>(grad[i]));
      capacity[i] = clamp(box.compute_slack(i, x[i], grad[i]) / max_move, R(0), R(1));
    });
    box.apply_mask(group, row, magnitude);
    const R max_magnitude = group.max<R>(0, size, 0, [=](int64_t i) { return magnitude[i]; });
    const Selection<R> selection = select_by_weight(group, size, magnitude, max_magnitude, R(count),
                                                    [=](int64_t i) { return capacity[i]; });
    group.for_each(0, size, [=](int64_t i) {
      x[i] += L::copy_sign(selection.get_fraction(magnitude[i]) * capacity[i] * max_move, grad[i]);
    });
  }
};

void step_l1_(Tensor x, Tensor grad, Tensor step_size, OptionalTensor top_k, Tensor low,
              Tensor high, OptionalTensor mask) {
  dispatch_real(x.scalar_type(), [&]<typename R>(R) {
    const Box<R> box = create_box<R>(x, low, high, mask);
    const int64_t row_count = x.size(0), count = row_count * box.row_size;
    const StepL1<R> kernel{get_data<R>(x, count, x, "x"), get_data<R>(grad, count, x, "grad"),
                           get_data<double>(step_size, row_count, x, "step_size"),
                           get_data<double>(top_k, row_count, x, "top_k"), box};
    launch_rows_with_workspace(x, row_count, box.row_size, 2, kernel);
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"step_l1_(Tensor(a!) x, Tensor grad, Tensor step_size, Tensor? top_k, "
     "Tensor low, Tensor high, Tensor? mask) -> ()",
     TORCH_BOX(&step_l1_)})

}  // namespace thundernna
