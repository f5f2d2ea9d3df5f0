// Layer norm over the last dimension, and its input gradient. The parameters and the statistics
// are float32. On a GPU a narrow row takes one warp, where torch's own kernel takes several.
#include "common/rows.h"

namespace thundernna {
namespace {

template <typename T>
struct LayerNormForward {
  const T* x;
  const float *weight, *bias;
  float* statistics;  // [rows, 2]: the mean and the reciprocal standard deviation.
  T* out;
  int64_t size;
  float eps;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const T* from = x + row * size;
    const float *scales = weight, *shifts = bias;
    const float mean = group.sum<float>(0, size, [=](int64_t i) { return float(from[i]); }) / size;
    const float squares = group.sum<float>(
        0, size, [=](int64_t i) { return (float(from[i]) - mean) * (float(from[i]) - mean); });
    const float scale = 1 / std::sqrt(squares / size + eps);
    T* to = out + row * size;
    group.for_each(0, size, [=](int64_t i) {
      to[i] = T((float(from[i]) - mean) * scale * scales[i] + shifts[i]);
    });
    if (group.is_leader()) statistics[2 * row] = mean, statistics[2 * row + 1] = scale;
  }
};

template <typename T>
struct LayerNormBackward {
  const T *x, *grad;
  const float *weight, *statistics;
  T* out;
  int64_t size;

  KERNEL_INLINE void operator()(Group& group, int64_t row) const {
    const T *from = x + row * size, *grads = grad + row * size;
    const float mean = statistics[2 * row], scale = statistics[2 * row + 1], *scales = weight;
    const auto get_grad = [=](int64_t i) { return float(grads[i]) * scales[i]; };
    const auto get_normalized = [=](int64_t i) { return (float(from[i]) - mean) * scale; };
    const float mean_grad = group.sum<float>(0, size, get_grad) / size;
    const float projection = group.sum<float>(0, size, [=](int64_t i) {
      return get_grad(i) * get_normalized(i);
    }) / size;
    T* to = out + row * size;
    group.for_each(0, size, [=](int64_t i) {
      to[i] = T((get_grad(i) - mean_grad - get_normalized(i) * projection) * scale);
    });
  }
};

int64_t count_rows(const Tensor& x) {
  STD_TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "x must be [..., C] with C > 0");
  return x.numel() / x.size(-1);
}

void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps,
                const Tensor& statistics, const Tensor& out) {
  const int64_t row_count = count_rows(x), size = x.size(-1);
  dispatch(x.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    launch_rows(x, row_count, size,
                LayerNormForward<T>{get_data<T>(x, x.numel(), x, "x"),
                                    get_data<float>(weight, size, x, "weight"),
                                    get_data<float>(bias, size, x, "bias"),
                                    get_data<float>(statistics, 2 * row_count, x, "statistics"),
                                    get_data<T>(out, x.numel(), x, "out"), size, float(eps)});
  });
}

void layer_norm_backward(const Tensor& x, const Tensor& weight, const Tensor& statistics,
                         const Tensor& grad, const Tensor& out) {
  const int64_t row_count = count_rows(x), size = x.size(-1);
  dispatch(x.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    launch_rows(x, row_count, size,
                LayerNormBackward<T>{get_data<T>(x, x.numel(), x, "x"),
                                     get_data<T>(grad, x.numel(), x, "grad"),
                                     get_data<float>(weight, size, x, "weight"),
                                     get_data<float>(statistics, 2 * row_count, x, "statistics"),
                                     get_data<T>(out, x.numel(), x, "out"), size});
  });
}

}  // namespace

REGISTER_OPERATORS({"layer_norm(Tensor x, Tensor weight, Tensor bias, float eps, "
                    "Tensor(a!) statistics, Tensor(b!) out) -> ()",
                    TORCH_BOX(&layer_norm)},
                   {"layer_norm_backward(Tensor x, Tensor weight, Tensor statistics, Tensor grad, "
                    "Tensor(a!) out) -> ()",
                    TORCH_BOX(&layer_norm_backward)})

}  // namespace thundernna
