// The projection under L0, a gradient step and a query. ops/l0.py documents the arguments and
// the constants.
#include "common/box.h"
#include "common/random.h"
#include "common/workspace.h"
#include "ops/l0/selection.h"

namespace thundernna::l0 {
namespace {

constexpr double kMomentum = 0.85, kGradientNoise = 0.35, kInteriorFraction = 0.125;
constexpr double kKeptGain = 1e12, kMinUniform = 1e-6;

template <typename R>
struct Rows {
  R* x;
  const R* origin;
  const double* eps;
  Box<R> box;
  int64_t size;  // The number of positions.
  Workspace<R> workspace;

  // The workspace of a row starts with its gains.
  template <typename GetChange>
  KERNEL_INLINE void apply_changes(Group& group, int64_t row, const GetChange get_change) const {
    const int64_t base = row * box.row_size;
    apply_top_changes(group, x + base, origin + base, box.row_size, size, eps[row],
                      workspace.get_row(row), get_change);
  }

  // The fraction of the distance to a bound that this step moves.
  KERNEL_INLINE R draw_reach(const UniformStream& stream) const {
    return clamp(std::fabs(stream.draw(box.row_size)) / R(kInteriorFraction), R(0), R(1));
  }
};

template <typename R>
KERNEL_INLINE R move_toward_bound(R center, R direction, R reach, R low, R high) {
  const R bound = direction > 0 ? high : low;
  return clamp(bound + (1 - reach) * (center - bound), low, high);
}

template <typename R>
struct ProjectKernel : Rows<R> {
  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const Box<R> box = this->box;
    const R *x = this->x + row * box.row_size, *origin = this->origin + row * box.row_size;
    this->apply_changes(group, row, [=](int64_t element, int64_t) {
      const R value = clamp(x[element], box.low[element], box.high[element]);
      const R move = value - origin[element];
      return Change<R>{value, move * (2 * (x[element] - origin[element]) - move)};
    });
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
    const R peak = max_grad > 0 ? max_grad : 1, noise = keys ? kGradientNoise : 0;
    const UniformStream stream(keys ? keys[row] : 0);
    const R reach = keys ? this->draw_reach(stream) : 1;
    this->apply_changes(group, row, [=](int64_t element, int64_t) {
      const R noisy = get_grad(element) / peak * (1 + noise * stream.draw(element));
      const R slope = average[element] = R(kMomentum) * average[element] + R(1 - kMomentum) * noisy;
      const R center = origin[element];
      const R value = move_toward_bound(center, slope, reach, box.low[element], box.high[element]);
      return Change<R>{value, slope * (value - center)};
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
    R* weights = priorities + size;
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
      const R uniform = stream.draw(i), width = box.high[i] - box.low[i];
      const R divisor = L::copy_sign(clamp(L::abs(uniform), R(kMinUniform), R(1)), uniform) * width;
      weights[i] = width > 0 ? 1 / divisor : R(0);
    });
    box.apply_mask(group, row, weights);
    // This reduction also orders those writes before the reads by other threads.
    const R max_priority = group.max<R>(0, size, 0, [=](int64_t i) { return priorities[i]; });
    const R limit = clamp(R(1 - fractions[row]), R(0), max_priority);
    const R reach = this->draw_reach(stream);
    if (reach < 1 && stream.draw(box.row_size) < 0) {
      this->apply_changes(group, row, [=](int64_t element, int64_t i) {
        const R weight = weights[element], kept = accepted[element];
        const R value =
            move_toward_bound(kept, weight, reach * reach, box.low[element], box.high[element]);
        const bool is_kept = (priorities[i] < limit) | (weight == 0);
        return Change<R>{is_kept ? kept : value, priorities[i] > 0 ? R(kKeptGain) : R(0)};
      });
      return;
    }
    this->apply_changes(group, row, [=](int64_t element, int64_t i) {
      const R center = origin[element], weight = weights[element], kept = accepted[element];
      const R value = move_toward_bound(center, weight, reach, box.low[element], box.high[element]);
      const bool is_kept = (priorities[i] > 0) & (priorities[i] < limit);
      return Change<R>{is_kept ? kept : value, is_kept ? R(kKeptGain) : weight * (value - center)};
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
