// The host side of `patchify` and `patchify_backward`. The caller allocates both tensors.
#pragma once

#include "common/tensors.h"
#include "patches.h"

namespace thundernna {

// Each device's library defines this.
void launch_patchify(const Patches& patches, const Tensor& like, bool is_backward);

inline Patches describe_patches(const Tensor& x, const OptionalTensor& affine, int64_t stride,
                                int64_t padding, const Tensor& packed) {
  STD_TORCH_CHECK(x.dim() == 4 && x.is_contiguous() && x.scalar_type() == ScalarType::Float &&
                      x.size(1) > 0 && stride > 0 && padding >= 0,
                  "patchify needs a contiguous float32 [N, C, H, W] and a positive stride");
  check_device(packed, x, "patches");
  STD_TORCH_CHECK(packed.dim() == 4 && packed.is_contiguous() && packed.size(0) == x.size(0) &&
                      packed.size(3) >= stride * stride * x.size(1),
                  "patches must be a contiguous [N, rows, columns, at least stride * stride * C]");
  if (affine) {
    check_device(*affine, x, "affine");
    STD_TORCH_CHECK(affine->numel() == 2 * x.size(1) && affine->is_contiguous() &&
                        affine->scalar_type() == ScalarType::Float,
                    "affine must be a contiguous float32 [2, C]");
  }
  return {static_cast<float*>(x.data_ptr()),
          affine ? static_cast<const float*>(affine->data_ptr()) : nullptr,
          packed.data_ptr(),
          x.size(0),
          int(x.size(1)),
          int(x.size(2)),
          int(x.size(3)),
          int(packed.size(1)),
          int(packed.size(2)),
          int(packed.size(3)),
          int(stride),
          int(padding)};
}

inline void patchify(const Tensor& x, const OptionalTensor& affine, int64_t stride, int64_t padding,
                     const Tensor& packed) {
  launch_patchify(describe_patches(x, affine, stride, padding, packed), packed, false);
}

inline void patchify_backward(const Tensor& x, const OptionalTensor& affine, int64_t stride,
                              int64_t padding, const Tensor& packed) {
  launch_patchify(describe_patches(x, affine, stride, padding, packed), packed, true);
}

REGISTER_OPERATORS(
    {"patchify(Tensor x, Tensor? affine, int stride, int padding, Tensor(a!) patches) -> ()",
     TORCH_BOX(&patchify)},
    {"patchify_backward(Tensor(a!) x, Tensor? affine, int stride, int padding, Tensor patches) -> "
     "()",
     TORCH_BOX(&patchify_backward)})

}  // namespace thundernna
