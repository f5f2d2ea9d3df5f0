// The host side of `max_pool` and `max_pool_backward`. Tensors are contiguous [N, H, W, C].
#pragma once

#include <tuple>

#include "common/tensors.h"
#include "pool.h"

namespace thundernna {

// Each device's library defines this.
template <typename Pass>
void launch_pool(const Pool& pool, const Tensor& like);

inline Pool describe_pool(const Tensor& tensor, int64_t height, int64_t width, int64_t kernel,
                          int64_t stride, int64_t padding) {
  STD_TORCH_CHECK(tensor.dim() == 4 && tensor.is_contiguous() && tensor.size(3) % 16 == 0 &&
                      reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0,
                  "max_pool needs an aligned, contiguous [N, H, W, C] with C a multiple of 16");
  STD_TORCH_CHECK(kernel > 0 && kernel * kernel < kNoIndex && stride > 0 && padding >= 0 &&
                      2 * padding <= kernel && std::min(height, width) + 2 * padding >= kernel,
                  "max_pool cannot use kernel ", kernel, ", stride ", stride, ", padding ",
                  padding);
  auto get_output_size = [&](int64_t size) {
    return int((size + 2 * padding - kernel) / stride + 1);
  };
  return {nullptr,
          nullptr,
          nullptr,
          tensor.size(0),
          int(tensor.size(3)),
          int(height),
          int(width),
          get_output_size(height),
          get_output_size(width),
          int(kernel),
          int(stride),
          int(padding),
          false};
}

inline Tensor allocate_pixels(const Tensor& like, int64_t height, int64_t width, bool is_uint8) {
  const int64_t channels = like.size(3), sizes[] = {like.size(0), height, width, channels};
  const int64_t strides[] = {height * width * channels, width * channels, channels, 1};
  return allocate(like, 4, sizes, strides, is_uint8 ? aoti_torch_dtype_uint8() : -1);
}

inline std::tuple<Tensor, Tensor> max_pool(const Tensor& x, int64_t kernel, int64_t stride,
                                           int64_t padding, bool relu) {
  Pool pool = describe_pool(x, x.size(1), x.size(2), kernel, stride, padding);
  Tensor out = allocate_pixels(x, pool.rows, pool.columns, false);
  Tensor indices = allocate_pixels(x, pool.rows, pool.columns, true);
  pool.input = x.data_ptr(), pool.output = out.data_ptr(), pool.relu = relu;
  pool.indices = static_cast<uint8_t*>(indices.data_ptr());
  launch_pool<PoolForward>(pool, x);
  return {out, indices};
}

inline Tensor max_pool_backward(const Tensor& grad, const Tensor& indices, int64_t height,
                                int64_t width, int64_t kernel, int64_t stride, int64_t padding) {
  Pool pool = describe_pool(grad, height, width, kernel, stride, padding);
  check_device(indices, grad, "indices");
  STD_TORCH_CHECK(grad.size(1) == pool.rows && grad.size(2) == pool.columns &&
                      indices.sizes().equals(grad.sizes()) && indices.is_contiguous() &&
                      indices.scalar_type() == ScalarType::Byte,
                  "grad and indices must match the outputs of max_pool");
  Tensor out = allocate_pixels(grad, height, width, false);
  pool.input = out.data_ptr(), pool.output = grad.data_ptr();
  pool.indices = static_cast<uint8_t*>(indices.data_ptr());
  launch_pool<PoolBackward>(pool, grad);
  return out;
}

REGISTER_OPERATORS(
    {"max_pool(Tensor x, int kernel, int stride, int padding, bool relu) -> (Tensor, Tensor)",
     TORCH_BOX(&max_pool)},
    {"max_pool_backward(Tensor grad, Tensor indices, int height, int width, int kernel, int "
     "stride, "
     "int padding) -> Tensor",
     TORCH_BOX(&max_pool_backward)})

}  // namespace thundernna
