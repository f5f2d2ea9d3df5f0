// `pixel_score`: dense logits to each sample's segmentation loss, margin and output gradient.
// ops/pixel_score.py defines them. Every loop runs along the pixels, which are contiguous.
#include <tuple>

#include "common/rows.h"

namespace thundernna {
namespace {

// exp(-|x|), and 0 for NaN. On the CPU a libm call or a branch would prevent vectorization.
template <typename R>
KERNEL_INLINE R exp_negative_abs(R x) {
#ifndef __CUDACC__
  if constexpr (std::is_same_v<R, float>) {
    constexpr int32_t kLimit = __builtin_bit_cast(int32_t, 87.f);
    const int32_t excess = (__builtin_bit_cast(int32_t, x) & INT32_MAX) - kLimit;
    const int32_t in_range_mask = excess >> 31;
    const float clamped = -__builtin_bit_cast(float, kLimit + (excess & in_range_mask));
    const int32_t power = int32_t(clamped * 1.442695041f - 0.5f);
    const float r = clamped - power * 0.693359375f + power * 2.12194440e-4f;  // |r| <= ln(2) / 2
    const float series =
        1 + r * (1 + r * (1.f / 2 +
                          r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * __builtin_bit_cast(float, ((power + 127) << 23) & in_range_mask);
  }
#endif
  return x == x ? exp(-std::fabs(x)) : 0;
}

template <typename R>
struct PixelScoreKernel {
  const R* logits;
  const int64_t* labels;
  double *losses, *margins;
  R *grad_output, *workspace;  // `grad_output` may be null. `workspace` is [N, 4, P].
  int64_t class_count, pixel_count;
  R sign;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const int64_t size = pixel_count, classes = class_count;
    const int64_t* label = labels + row * size;
    const R direction = sign;
    // `own` holds the label as a number, or -1 for an ignored pixel.
    R *own = workspace + row * 4 * size, *highest = own + size, *margin = highest + size;
    group.for_each(0, size, [=](int64_t i) {
      own[i] = R(int32_t((label[i] >= 0) & (label[i] < classes) ? label[i] : -1));
      highest[i] = -INFINITY, margin[i] = 0;
    });
    R invalid_count = 0;
    for (int64_t c = 0; c < classes; ++c) {
      const R *z = logits + (row * classes + c) * size, index = c;
      invalid_count += group.sum<R>(0, size, [=](int64_t i) {
        const R value = z[i], previous = highest[i], label_logit = margin[i];
        highest[i] = (own[i] != index) & (value > previous) ? value : previous;
        margin[i] = own[i] == index ? value : label_logit;
        return value < INFINITY ? R(0) : R(1);
      });
    }
    const int labeled_count = group.sum<int>(0, size, [=](int64_t i) {
      margin[i] = direction * (highest[i] - margin[i]);
      return own[i] >= 0;
    });
    const int hit_count =
        group.sum<int>(0, size, [=](int64_t i) { return (own[i] >= 0) & (margin[i] >= 0); });
    const R count = labeled_count > 0 ? labeled_count : 1;
    const R magnitude = group.sum<R>(0, size, [=](int64_t i) {
      const R value = std::fabs(margin[i]);
      return (own[i] >= 0) & (value < INFINITY) ? value : R(0);
    });
    const R mean = magnitude / count;
    const R temperature = mean > 10 ? mean / 10 : mean > 1 ? 1 : mean > R(1e-30) ? mean : R(1e-30);
    const R scale = 1 / temperature, slope_scale = direction * scale / count;
    R* slope = margin;
    const R loss = group.sum<R>(0, size, [=](int64_t i) {
      const R value = margin[i], weight = R(own[i] >= 0), is_past = R(value >= 0);
      const R tail = exp_negative_abs((1 + is_past) * value * scale);
      const R sigmoid = 1 / (1 + tail);
      slope[i] = weight * slope_scale * tail * sigmoid * sigmoid;
      return weight * (R(1.5) * is_past - 1) * (sigmoid - R(0.5));
    });
    if (group.is_leader()) {
      losses[row] = invalid_count > 0 ? NAN : loss / count;
      margins[row] = invalid_count > 0 ? NAN : double(hit_count) / count - 0.5;
    }
    if (grad_output)
      write_gradient(group, row, own, highest, slope, slope + size, invalid_count > 0);
  }

  // Each pixel's slope times the gradient of its log-odds: the other classes' softmax, and -1.
  KERNEL_INLINE void write_gradient(Group& group, int64_t row, const R* own, const R* highest,
                                    const R* slope, R* total, bool is_invalid) const {
    const int64_t size = pixel_count, offset = row * class_count * size;
    R* first_grad = grad_output + offset;
    if (is_invalid)
      return group.for_each(0, class_count * size, [=](int64_t i) { first_grad[i] = 0; });
    group.for_each(0, size, [=](int64_t i) { total[i] = 0; });
    for (int64_t c = 0; c < class_count; ++c) {
      const R *z = logits + offset + c * size, index = c;
      R* grad = first_grad + c * size;
      group.for_each(0, size, [=](int64_t i) {
        const R power = exp_negative_abs(z[i] - highest[i]), weight = power * R(own[i] != index);
        grad[i] = weight, total[i] += weight;
      });
    }
    group.for_each(0, size,
                   [=](int64_t i) { total[i] = slope[i] / (total[i] > 1 ? total[i] : 1); });
    for (int64_t c = 0; c < class_count; ++c) {
      R *grad = first_grad + c * size, index = c;
      group.for_each(0, size, [=](int64_t i) {
        const R label_grad = -slope[i], other_grad = grad[i] * total[i];
        grad[i] = own[i] == index ? label_grad : other_grad;
      });
    }
  }
};

std::tuple<Tensor, Tensor, Tensor> pixel_score(const Tensor& logits, const Tensor& labels,
                                               bool targeted, bool with_gradient) {
  STD_TORCH_CHECK(logits.dim() == 3 && logits.size(1) > 1 && logits.size(1) <= 1 << 24 &&
                      logits.size(2) <= INT32_MAX,
                  "logits must be [N, C, P] with 2 to 2^24 classes");
  const int64_t count = logits.size(0), class_count = logits.size(1), pixel_count = logits.size(2);
  const int64_t row_size = class_count * pixel_count, workspace_size = count * 4 * pixel_count;
  const int64_t sizes[] = {with_gradient ? count : 0, class_count, pixel_count};
  const int64_t strides[] = {row_size, pixel_count, 1}, unit_stride = 1;
  const Tensor loss = allocate(logits, 1, &count, &unit_stride, aoti_torch_dtype_float64());
  const Tensor margin = allocate(logits, 1, &count, &unit_stride, aoti_torch_dtype_float64());
  const Tensor grad_output = allocate(logits, 3, sizes, strides);
  const Tensor workspace = allocate(logits, 1, &workspace_size, &unit_stride);
  dispatch_real(logits.scalar_type(), [&](auto zero) {
    using R = decltype(zero);
    const PixelScoreKernel<R> kernel{
        get_data<R>(logits, count * row_size, logits, "logits"),
        get_data<int64_t>(labels, count * pixel_count, logits, "labels"),
        static_cast<double*>(loss.data_ptr()),
        static_cast<double*>(margin.data_ptr()),
        with_gradient ? static_cast<R*>(grad_output.data_ptr()) : nullptr,
        static_cast<R*>(workspace.data_ptr()),
        class_count,
        pixel_count,
        R(targeted ? -1 : 1)};
    launch_rows(logits, count, 4 * row_size, kernel);
  });
  return {loss, margin, grad_output};
}

}  // namespace

REGISTER_OPERATORS(
    {"pixel_score(Tensor logits, Tensor labels, bool targeted, bool with_gradient) "
     "-> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&pixel_score)})

}  // namespace thundernna
