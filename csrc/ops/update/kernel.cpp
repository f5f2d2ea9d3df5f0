// `update_`: one iteration's work on the images. For each sample it copies an improved point to
// x_best, records whether the gradient is usable, and steps with momentum and projection.
#include "common/element.h"
#include "common/enums.h"
#include "common/rows.h"

namespace thundernna {
namespace {

// Under L-infinity a sample is split into segments, whose passes stay in the cache.
constexpr int64_t kSegmentSize = 4096;

template <typename R>
struct UpdateKernel {
  using L = ScalarLanes<R>;

  R *x, *x_best;
  const R *grad, *origin, *low, *high;  // `grad` may be null: then only x_best is updated.
  const double *eps, *step_size, *multipliers, *log_odds;  // All but `eps` may be null.
  const int64_t* iteration;
  const bool *is_improved, *is_moving;
  bool *has_signal, *has_nonfinite_gradient;
  R *x_previous, *x_peak, *grad_peak;  // These five are null without momentum.
  const bool *is_peak, *should_restore;
  int64_t size, segment_size, segment_count, multiplier_count;
  Norm norm;

  // A span of one sample. The pointers are at the sample's first element.
  struct Span {
    int64_t begin, end;
    R* x;
    const R *source, *grad, *origin, *low, *high;
    R* previous;
  };

  static KERNEL_INLINE void copy(Group& group, const Span& span, R* destination, const R* source) {
    group.for_each(span.begin, span.end, [=](int64_t i) { destination[i] = source[i]; });
  }

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const int64_t sample = segment_count == 1 ? row : row / segment_count, base = sample * size;
    const int64_t begin = (row - sample * segment_count) * segment_size,
                  step = iteration[sample] - 1;
    Span span{begin,    begin + segment_size < size ? begin + segment_size : size,
              x + base, x + base,
              nullptr,  origin + base,
              low,      high,
              nullptr};
    if (is_improved[sample] && x_best != x) copy(group, span, x_best + base, span.x);
    if (!is_moving[sample] || !grad) return;
    span.grad = grad + base;
    inspect_gradient(group, span, sample);
    if (x_peak && is_peak[sample]) {
      copy(group, span, x_peak + base, span.x), copy(group, span, grad_peak + base, span.grad);
    }
    if (x_peak && should_restore[sample]) span.source = x_peak + base, span.grad = grad_peak + base;
    if (!step_size) return;
    if (x_previous && step == 0) copy(group, span, x_previous + base, span.x);
    if (x_previous && step > 0) span.previous = x_previous + base;
    const bool is_scheduled = multipliers && step >= 0 && step < multiplier_count;
    const Limits<R> limits{round_budget<R>(eps[sample]),
                           R(step_size[sample] * (is_scheduled ? multipliers[step] : 1)),
                           R(log_odds ? 1 / (1 + exp(-log_odds[sample])) : 0), 0, 0};
    norm == Norm::linf ? move_linf(group, span, limits) : move_l2(group, span, limits);
  }

  // Segments of one sample only ever write `true`, so their order does not matter.
  KERNEL_INLINE void inspect_gradient(Group& group, const Span span, int64_t sample) const {
    const auto get_size = [=](int64_t i) { return L::abs(span.grad[i]); };
    R total = group.sum<R>(span.begin, span.end, get_size);
    if (!(total < INFINITY)) {
      const auto count = [&](auto body) { return group.sum<int>(span.begin, span.end, body); };
      const int nonfinite_count = count([=](int64_t i) { return !(get_size(i) < INFINITY); });
      if (nonfinite_count && group.is_leader()) has_nonfinite_gradient[sample] = true;
      total = count([=](int64_t i) { return get_size(i) > 0; });
    }
    if (total > 0 && group.is_leader()) has_signal[sample] = true;
  }

  static KERNEL_INLINE Limits<R> bind_bounds(const Limits<R>& limits, const Span& span, int64_t i) {
    return {limits.eps, limits.step_size, limits.scale, span.low[i], span.high[i]};
  }

  // 0.75 of the step and 0.25 of the previous move. Stores `current` as the previous point.
  static KERNEL_INLINE R add_momentum(R stepped, R current, R& previous) {
    const R result = (stepped - current) * R(0.75) + (current + (current - previous) * R(0.25));
    previous = current;
    return result;
  }

  static KERNEL_INLINE void move_linf(Group& group, const Span span, const Limits<R> limits) {
    const auto take_step = [=](int64_t i) {
      return step_linf<L>(span.source[i], span.grad[i], span.origin[i],
                          bind_bounds(limits, span, i));
    };
    if (!span.previous) {
      return group.for_each(span.begin, span.end, [=](int64_t i) { span.x[i] = take_step(i); });
    }
    group.for_each(span.begin, span.end, [=](int64_t i) {
      const R moved = add_momentum(take_step(i), span.source[i], span.previous[i]);
      span.x[i] =
          project_element<L>(moved, span.origin[i], limits.eps, bind_bounds(limits, span, i));
    });
  }

  static KERNEL_INLINE void move_l2(Group& group, const Span span, const Limits<R> limits) {
    const auto sum = [&](auto body) { return group.sum<double>(span.begin, span.end, body); };
    const auto get_finite = [=](int64_t i) { return replace_nonfinite<L>(span.grad[i]); };
    R peak = 1;  // The sums are in double, where only a float64 gradient can underflow.
    if constexpr (std::is_same_v<R, double>) {
      peak = group.max<R>(span.begin, span.end, Format<R>::kMinSubnormal,
                          [=](int64_t i) { return L::abs(get_finite(i)); });
    }
    const auto get_grad = [=](int64_t i) {
      return std::is_same_v<R, double> ? get_finite(i) / peak : get_finite(i);
    };
    const auto get_delta = [=](int64_t i) { return double(span.source[i] - span.origin[i]); };
    const Blend<R> blend =
        compute_blend<R>({sum([=](int64_t i) { return double(get_grad(i)) * get_grad(i); }),
                          sum([=](int64_t i) { return get_grad(i) * get_delta(i); }),
                          sum([=](int64_t i) { return get_delta(i) * get_delta(i); })},
                         limits);
    const auto take_step = [=](int64_t i) {
      return step_l2<L>(span.source[i], get_grad(i), span.origin[i], blend,
                        bind_bounds(limits, span, i));
    };
    if (!span.previous) {
      return group.for_each(span.begin, span.end, [=](int64_t i) { span.x[i] = take_step(i); });
    }
    group.for_each(span.begin, span.end, [=](int64_t i) {
      span.x[i] = add_momentum(take_step(i), span.source[i], span.previous[i]);
    });
    const Blend<R> projection = compute_blend<R>({0, 0, sum([=](int64_t i) {
                                                    const double delta = span.x[i] - span.origin[i];
                                                    return delta * delta;
                                                  })},
                                                 limits);
    group.for_each(span.begin, span.end, [=](int64_t i) {
      span.x[i] =
          step_l2<L>(span.x[i], R(0), span.origin[i], projection, bind_bounds(limits, span, i));
    });
  }
};

void update(const Tensor& x, const Tensor& x_best, const OptionalTensor& grad, const Tensor& origin,
            const Tensor& low, const Tensor& high, const Tensor& eps,
            const OptionalTensor& step_size, const OptionalTensor& multipliers,
            const OptionalTensor& log_odds, const Tensor& iteration, const Tensor& is_improved,
            const Tensor& is_moving, const Tensor& has_signal, const Tensor& has_nonfinite_gradient,
            const OptionalTensor& x_previous, const OptionalTensor& x_peak,
            const OptionalTensor& grad_peak, const OptionalTensor& is_peak,
            const OptionalTensor& should_restore, int64_t norm) {
  const int64_t count = eps.numel(), size = low.numel();
  if (count == 0 || size == 0) return;
  STD_TORCH_CHECK(!x_peak || (grad_peak && is_peak && should_restore),
                  "x_peak requires grad_peak, is_peak and should_restore");
  STD_TORCH_CHECK(!step_size || Norm(norm) == Norm::linf || Norm(norm) == Norm::l2,
                  "step_size requires the norm linf or l2, got ", norm);
  const int64_t segment_size =
      step_size && Norm(norm) == Norm::l2 ? size : std::min(size, kSegmentSize);
  const int64_t segment_count = (size + segment_size - 1) / segment_size;
  const int64_t multiplier_count = multipliers ? multipliers->numel() : 0;
  dispatch_real(x.scalar_type(), [&](auto zero) {
    using R = decltype(zero);
#define IMAGES(name) get_data<R>(name, count * size, x, #name)
#define SCALARS(T, name) get_data<T>(name, count, x, #name)
    const UpdateKernel<R> kernel{IMAGES(x),
                                 IMAGES(x_best),
                                 IMAGES(grad),
                                 IMAGES(origin),
                                 get_data<R>(low, size, x, "low"),
                                 get_data<R>(high, size, x, "high"),
                                 SCALARS(double, eps),
                                 SCALARS(double, step_size),
                                 get_data<double>(multipliers, multiplier_count, x, "multipliers"),
                                 SCALARS(double, log_odds),
                                 SCALARS(int64_t, iteration),
                                 SCALARS(bool, is_improved),
                                 SCALARS(bool, is_moving),
                                 SCALARS(bool, has_signal),
                                 SCALARS(bool, has_nonfinite_gradient),
                                 IMAGES(x_previous),
                                 IMAGES(x_peak),
                                 IMAGES(grad_peak),
                                 SCALARS(bool, is_peak),
                                 SCALARS(bool, should_restore),
                                 size,
                                 segment_size,
                                 segment_count,
                                 multiplier_count,
                                 Norm(norm)};
#undef IMAGES
#undef SCALARS
    launch_rows(x, count * segment_count, segment_size, kernel);
  });
}

}  // namespace

REGISTER_OPERATORS(
    {"update_(Tensor(a!) x, Tensor(b!) x_best, Tensor? grad, Tensor origin, Tensor low, "
     "Tensor high, Tensor eps, Tensor? step_size, Tensor? multipliers, Tensor? log_odds, "
     "Tensor iteration, Tensor is_improved, Tensor is_moving, Tensor(c!) has_signal, "
     "Tensor(d!) has_nonfinite_gradient, Tensor(e!)? x_previous, Tensor(f!)? x_peak, "
     "Tensor(g!)? grad_peak, Tensor? is_peak, Tensor? should_restore, int norm) -> ()",
     TORCH_BOX(&update)})

}  // namespace thundernna
