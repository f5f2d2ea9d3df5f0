#include "cpu_row_iterator.h"
#include "operator.h"

namespace thundernna {

using torch::stable::parallel_for;

void launch_linf(const Plan& plan, const Tensor&) {
  dispatch(plan.x.dtype, [&]<typename T>(T) {
    using V = typename Lanes<T>::Value;
    parallel_for(0, plan.samples * plan.inner, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin / plan.inner; sample * plan.inner < end; ++sample) {
        const int64_t base = sample * plan.inner;
        RowIterator<T>{plan, sample}(
            std::max(begin, base) - base, std::min(end - base, plan.inner),
            [limits = plan.limits<Real<T>>(sample)](V x, V grad, V origin) {
              return step_linf<Lanes<T>>(x, grad, origin, limits);
            });
      }
    });
  });
}

// A sample stays on one thread, so its second pass reads from that core's cache.
void launch_l2(const Plan& plan, const Tensor&) {
  dispatch(plan.x.dtype, [&]<typename T>(T) {
    using L = Lanes<T>;
    using V = typename L::Value;
    using Doubles = typename Lanes<double>::Value;
    constexpr int kParts = L::kWidth / Lanes<double>::kWidth;
    auto parts = [](V value) {
      return std::bit_cast<std::array<Doubles, kParts>>(
          __builtin_convertvector(value, Vector<double, L::kWidth>));
    };
    parallel_for(0, plan.samples, kGrain / plan.inner + 1, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin; sample < end; ++sample) {
        const RowIterator<T> iterator{plan, sample};
        Moments<Doubles> lanes[kParts];
        iterator(0, plan.inner, [&](V x, V grad, V origin) {
          auto g = parts(replace_nonfinite<L>(grad)), r = parts(x - origin);
          for (int part = 0; part < kParts; ++part) lanes[part].add(g[part], r[part]);
        });
        Moments<double> sums;
        for (const auto& part : lanes) {
          for (int i = 0; i < Lanes<double>::kWidth; ++i) {
            sums += {part.gg[i], part.gr[i], part.rr[i]};
          }
        }
        const auto limits = plan.limits<Real<T>>(sample);
        iterator(0, plan.inner,
                 [limits, blend = compute_blend(sums, limits)](V x, V grad, V origin) {
                   return step_l2<L>(x, grad, origin, blend, limits);
                 });
      }
    });
  });
}

}  // namespace thundernna
