// The projection under L0, and the two steps that end in it. ops/l0.py documents the arguments and
// the constants.
#include "common/random.h"
#include "common/workspace.h"
#include "ops/l0/projection.h"

namespace thundernna::l0 {
namespace {

constexpr double kMomentum = 0.85, kGradientNoise = 0.35, kSaturatingScale = 1e4;
constexpr double kKeptScale = 1e9, kMinUniform = 1e-6;

template <typename R>
struct Rows {
  R* x;
  const R* origin;
  const double* eps;
  Box<R> box;
  int64_t size;  // The number of positions.
  Workspace<R> workspace;

  // The workspace of a row starts with its gains.
  template <typename GetTarget>
  KERNEL_INLINE void project(Group& group, int64_t row, const GetTarget get_target) const {
    const int64_t base = row * box.row_size;
    project_row(group, x + base, origin + base, box, size, eps[row], workspace.get_row(row),
                get_target);
  }
};

template <typename R>
struct ProjectKernel : Rows<R> {
  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const R* x = this->x + row * this->box.row_size;
    this->project(group, row, [=](int64_t element, int64_t) { return x[element]; });
  }
};

template <typename R>
struct AscendKernel : Rows<R> {
  R* averages;
  const R* grads;
  const bool* is_moving;
  const int64_t* keys;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    using L = ScalarLanes<R>;
    if (!is_moving[row]) return;
    const Box<R> box = this->box;
    R* average = averages + row * box.row_size;
    const R *grad = grads + row * box.row_size, *origin = this->origin + row * box.row_size;
    const auto get_grad = [=](int64_t i) { return replace_nonfinite<L>(grad[i]); };
    const R max_grad =
        group.max<R>(0, box.row_size, 0, [=](int64_t i) { return L::abs(get_grad(i)); });
    const R width =
        group.max<R>(0, box.row_size, 0, [=](int64_t i) { return box.high[i] - box.low[i]; });
    const R peak = max_grad > 0 ? max_grad : 1, noise = keys ? kGradientNoise : 0;
    const UniformStream stream(keys ? keys[row] : 0);
    this->project(group, row, [=](int64_t element, int64_t) {
      const R value = get_grad(element) / peak * (1 + noise * stream.draw(element));
      average[element] = R(kMomentum) * average[element] + R(1 - kMomentum) * value;
      return origin[element] + average[element] * (width * R(kSaturatingScale));
    });
  }
};

template <typename R>
struct SearchKernel : Rows<R> {
  R* accepted_points;
  const bool *is_accepted, *is_moving;
  const int64_t* keys;
  const double* fractions;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    using L = ScalarLanes<R>;
    if (!is_moving[row]) return;
    const Box<R> box = this->box;
    const int64_t size = this->size, base = row * box.row_size;
    const R *x = this->x + base, *origin = this->origin + base;
    R *accepted = accepted_points + base, *priorities = this->workspace.get_row(row) + size;
    R* moves = priorities + size;
    const R* source = is_accepted[row] ? x : accepted;
    const UniformStream stream(keys[row]);

    group.for_each(0, size, [=](int64_t i) { priorities[i] = 0; });
    for (int64_t first = 0; first < box.row_size; first += size) {
      group.for_each(0, size, [=](int64_t i) {
        const R value = accepted[first + i] = source[first + i], priority = priorities[i];
        priorities[i] = value != origin[first + i] ? L::abs(stream.draw(i)) : priority;
      });
    }
    group.for_each(0, box.row_size, [=](int64_t i) {
      const R uniform = stream.draw(i);
      const R divisor = L::copy_sign(clamp(L::abs(uniform), R(kMinUniform), R(1)), uniform);
      moves[i] = (box.high[i] - box.low[i]) / divisor;
    });
    box.apply_mask(group, row, moves);
    // This reduction also orders those writes before the reads by other threads.
    const R max_priority = group.max<R>(0, size, 0, [=](int64_t i) { return priorities[i]; });
    const R limit = clamp(R(1 - fractions[row]), R(0), max_priority);
    this->project(group, row, [=](int64_t element, int64_t i) {
      const R center = origin[element], delta = accepted[element] - center, move = moves[element];
      const R distance = (box.high[element] - box.low[element]) * R(kKeptScale);
      const R kept = delta != 0 ? L::copy_sign(distance, delta) : R(0);
      return center + ((priorities[i] > 0) & (priorities[i] < limit) ? kept : move);
    });
  }
};

// Calls `create(rows, zero of the dtype)` for the kernel.
template <typename Create>
void launch(const Tensor& x, const Tensor& origin, const Tensor& eps, const Tensor& low,
            const Tensor& high, const OptionalTensor& mask, int64_t channel_count,
            int64_t array_count, const Create& create) {
  dispatch_real(x.scalar_type(), [&]<typename R>(R zero) {
    const Box<R> box = create_box<R>(x, low, high, mask);
    STD_TORCH_CHECK(channel_count > 0 && box.row_size % channel_count == 0,
                    "channel_count must divide the ", box.row_size, " elements of a sample, got ",
                    channel_count);
    const int64_t row_count = x.size(0), count = row_count * box.row_size;
    const int64_t size = box.row_size / channel_count;
    // The selection counts in R.
    STD_TORCH_CHECK(size <= std::min(1 / Format<R>::kRoundoff, 0x1p30),
                    "a sample has too many positions for its dtype: ", size);
    const Rows<R> rows{get_data<R>(x, count, x, "x"), get_data<R>(origin, count, x, "origin"),
                       get_data<double>(eps, row_count, x, "eps"), box, size};
    launch_rows_with_workspace(x, row_count, size, array_count, create(rows, zero));
  });
}

#define IMAGES(name) get_data<R>(name, x.numel(), x, #name)
#define SCALARS(T, name) get_data<T>(name, x.size(0), x, #name)

void project(Tensor x, Tensor origin, Tensor eps, Tensor low, Tensor high, int64_t channel_count) {
  launch(x, origin, eps, low, high, std::nullopt, channel_count, 1,
         []<typename R>(const Rows<R>& rows, R) { return ProjectKernel<R>{rows}; });
}

void ascend(Tensor x, Tensor average, Tensor grad, Tensor is_moving, OptionalTensor keys,
            Tensor origin, Tensor eps, Tensor low, Tensor high, int64_t channel_count) {
  launch(x, origin, eps, low, high, std::nullopt, channel_count, 1,
         [&]<typename R>(const Rows<R>& rows, R) {
           return AscendKernel<R>{rows, IMAGES(average), IMAGES(grad), SCALARS(bool, is_moving),
                                  SCALARS(int64_t, keys)};
         });
}

void search(Tensor x, Tensor accepted, Tensor is_accepted, Tensor is_moving, Tensor keys,
            Tensor fractions, OptionalTensor mask, Tensor origin, Tensor eps, Tensor low,
            Tensor high, int64_t channel_count) {
  launch(x, origin, eps, low, high, mask, channel_count, 2 + channel_count,
         [&]<typename R>(const Rows<R>& rows, R) {
           return SearchKernel<R>{rows,
                                  IMAGES(accepted),
                                  SCALARS(bool, is_accepted),
                                  SCALARS(bool, is_moving),
                                  SCALARS(int64_t, keys),
                                  SCALARS(double, fractions)};
         });
}

#undef IMAGES
#undef SCALARS

}  // namespace

REGISTER_OPERATORS(
    {"project_l0_(Tensor(a!) x, Tensor origin, Tensor eps, Tensor low, Tensor high, "
     "int channel_count) -> ()",
     TORCH_BOX(&project)},
    {"ascend_l0_(Tensor(a!) x, Tensor(b!) average, Tensor grad, Tensor is_moving, Tensor? keys, "
     "Tensor origin, Tensor eps, Tensor low, Tensor high, int channel_count) -> ()",
     TORCH_BOX(&ascend)},
    {"search_l0_(Tensor(a!) x, Tensor(b!) accepted, Tensor is_accepted, Tensor is_moving, "
     "Tensor keys, Tensor fractions, Tensor? mask, Tensor origin, Tensor eps, Tensor low, "
     "Tensor high, int channel_count) -> ()",
     TORCH_BOX(&search)})

}  // namespace thundernna::l0
