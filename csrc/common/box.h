// The per-feature bounds and the mask of a batch of contiguous rows.
#pragma once

#include "common/element.h"
#include "common/rows.h"

namespace thundernna {

template <typename R>
struct Box {
  const R *low, *high;
  const uint8_t* mask;  // Null if every element may move. GCC does not vectorize loads of bool.
  int64_t row_size;

  // The distance from `value` to the bound on the side of `direction`: finite and not negative.
  KERNEL_INLINE R compute_slack(int64_t i, R value, R direction) const {
    const R to_high = high[i] - value, to_low = value - low[i];
    return clamp(direction > 0 ? to_high : to_low, R(0), R(Format<R>::kMax));
  }

  // Sets the masked elements of one row's `values` to zero.
  KERNEL_INLINE void apply_mask(Group& group, int64_t row, R* values) const {
    if (!mask) return;
    const uint8_t* row_mask = mask + row * row_size;
    group.for_each(0, row_size, [=](int64_t i) {
      const R value = values[i];
      values[i] = row_mask[i] ? value : R(0);
    });
  }
};

template <typename R>
Box<R> create_box(const Tensor& x, const Tensor& low, const Tensor& high,
                  const OptionalTensor& mask) {
  STD_TORCH_CHECK(x.dim() >= 1, "x must have shape [N, ...], got a scalar");
  const int64_t row_size = low.numel();
  return {get_data<R>(low, row_size, x, "low"), get_data<R>(high, row_size, x, "high"),
          reinterpret_cast<const uint8_t*>(get_data<bool>(mask, x.size(0) * row_size, x, "mask")),
          row_size};
}

}  // namespace thundernna
