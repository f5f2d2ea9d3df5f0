// `score`: logits to each sample's loss, margin and output gradient, in one pass.
//
// The arithmetic is in double and each result is rounded once, so that devices and the reference
// agree in float32.
#include <tuple>

#include "common/enums.h"
#include "common/rows.h"

namespace thundernna {
namespace {

// DLR treats a class as ruled out if its logit is at most
// -kMaskRatio * max(|largest logit|, kMinLogitScale), as in ops/score.py.
constexpr double kMaskRatio = 100, kMinLogitScale = 50;

template <typename R>
struct ScoreKernel {
  const R* logits;
  const int64_t *labels, *target_classes;  // `target_classes` may be null.
  double *losses, *margins;
  R* grad_output;  // May be null.
  int class_count;
  Loss loss_kind;
  bool targeted;

  // The first index of the largest logit that is not in `excluded`.
  KERNEL_INLINE int find_largest(Group& group, const R* z, int a, int b = -1, int c = -1) const {
    const R largest = group.max<R>(0, class_count, -INFINITY, [=](int i) {
      return (i == a) | (i == b) | (i == c) ? R(-INFINITY) : z[i];
    });
    const int count = class_count;
    return count - group.max<int>(0, count, 1, [=](int i) {
      return (z[i] == largest) & (i != a) & (i != b) & (i != c) ? count - i : 1;
    });
  }

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const R* z = logits + row * class_count;
    R* grad = grad_output ? grad_output + row * class_count : nullptr;
    const int64_t label = labels[row], target = target_classes ? target_classes[row] : -1;
    const int invalid_count =
        group.sum<int>(0, class_count, [=](int i) { return !(z[i] < INFINITY); });
    double loss = NAN, margin = NAN;
    if (invalid_count || label < 0 || label >= class_count || target >= class_count) {
      if (grad) group.for_each(0, class_count, [=](int i) { grad[i] = 0; });
    } else {
      const int other = find_largest(group, z, label);
      margin = (targeted ? -1 : 1) * (double(z[other]) - z[label]);
      loss = loss_kind == Loss::ce || loss_kind == Loss::probability_margin
                 ? score_softmax(group, z, grad, label, other)
                 : score_difference(group, z, grad, label, other, target < 0 ? other : target);
    }
    if (group.is_leader()) losses[row] = R(loss), margins[row] = R(margin);
  }

  // The log-odds against `label`, or the probability of `other` minus that of `label`.
  KERNEL_INLINE double score_softmax(Group& group, const R* z, R* grad, int label,
                                     int other) const {
    const double shift = z[other], sign = targeted ? -1 : 1;
    const auto get_weight = [=](int i) {
      return i == label || z[i] == -INFINITY ? 0.0 : exp(z[i] - shift);
    };
    // The sum is under 1 only if every other logit is -inf.
    const double total = fmax(group.sum<double>(0, class_count, get_weight), 1.0);
    const double log_odds = shift + log(total) - z[label];
    if (loss_kind == Loss::ce) {
      if (grad) {
        group.for_each(0, class_count,
                       [=](int i) { grad[i] = sign * (i == label ? -1 : get_weight(i) / total); });
      }
      return sign * log_odds;
    }
    const double p_rest = 1 / (1 + exp(-log_odds)), p_label = 1 / (1 + exp(log_odds));
    const double gap = p_rest / total - p_label;
    if (grad) {
      // Divided by p_rest, so that it does not underflow on a confident model.
      group.for_each(0, class_count, [=](int i) {
        grad[i] = sign * (i == label ? -p_label * (1 + 1 / total)
                                     : get_weight(i) / total * ((i == other) - gap));
      });
    }
    return sign * gap;
  }

  // (z[target] - z[label]) / spread. The spread is 1 except under DLR, and there too if a class
  // that it requires is missing or ruled out.
  KERNEL_INLINE double score_difference(Group& group, const R* z, R* grad, int label, int other,
                                        int target) const {
    const bool has_target = targeted || target_classes;
    const double sign = targeted ? -1 : 1;
    int first = -1, third = -1, fourth = -1;
    double spread = 1;
    if (loss_kind == Loss::dlr) {
      first = find_largest(group, z, -1);
      const double mask_limit = -kMaskRatio * fmax(fabs(double(z[first])), kMinLogitScale);
      if (z[target] <= mask_limit) target = other;
      const int second = find_largest(group, z, first);
      third = find_largest(group, z, first, second);
      fourth = has_target ? find_largest(group, z, first, second, third) : third;
      if (class_count >= 3 + has_target && z[fourth] > mask_limit && z[label] > mask_limit) {
        spread = z[first] - (double(z[third]) + z[fourth]) / 2 + 1e-12;
      } else {
        first = third = fourth = -1;
      }
    }
    if (loss_kind == Loss::logit) target = -1;
    const double loss = sign * ((target < 0 ? 0.0 : z[target]) - z[label]) / spread;
    if (grad) {
      group.for_each(0, class_count, [=](int i) {
        const double spread_grad = (i == first) - 0.5 * ((i == third) + (i == fourth));
        grad[i] = (sign * ((i == target) - (i == label)) - (spread_grad ? loss * spread_grad : 0)) /
                  spread;
      });
    }
    return loss;
  }
};

std::tuple<Tensor, Tensor, Tensor> score(const Tensor& logits, const Tensor& labels,
                                         const OptionalTensor& target_classes, int64_t loss_kind,
                                         bool targeted, bool with_gradient) {
  STD_TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 1 && logits.size(1) <= INT32_MAX,
                  "logits must be [N, C] with at least 2 classes");
  const int64_t count = logits.size(0), class_count = logits.size(1), unit_stride = 1;
  const int64_t sizes[] = {with_gradient ? count : 0, class_count}, strides[] = {class_count, 1};
  const Tensor loss = allocate(logits, 1, &count, &unit_stride, aoti_torch_dtype_float64());
  const Tensor margin = allocate(logits, 1, &count, &unit_stride, aoti_torch_dtype_float64());
  const Tensor grad_output = allocate(logits, 2, sizes, strides);
  dispatch_real(logits.scalar_type(), [&](auto zero) {
    using R = decltype(zero);
    const ScoreKernel<R> kernel{get_data<R>(logits, count * class_count, logits, "logits"),
                                get_data<int64_t>(labels, count, logits, "labels"),
                                get_data<int64_t>(target_classes, count, logits, "target_classes"),
                                static_cast<double*>(loss.data_ptr()),
                                static_cast<double*>(margin.data_ptr()),
                                with_gradient ? static_cast<R*>(grad_output.data_ptr()) : nullptr,
                                int(class_count),
                                Loss(loss_kind),
                                targeted};
    launch_rows(logits, count, 8 * class_count, kernel);
  });
  return {loss, margin, grad_output};
}

}  // namespace

REGISTER_OPERATORS(
    {"score(Tensor logits, Tensor labels, Tensor? target_classes, int loss, bool targeted, "
     "bool with_gradient) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&score)})

}  // namespace thundernna
