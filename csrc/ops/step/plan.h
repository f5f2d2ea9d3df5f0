// Where a step's operands lie in memory. A kernel visits `samples` rows of `inner` elements, in the
// output's memory order; without per-sample values the whole tensor is one row.
#pragma once

#include <array>

#include "common/element.h"

namespace thundernna {

constexpr int kMaxDims = 12;  // After neighbouring dimensions are merged.

struct Operand {
  void* data;
  ScalarType dtype;
  bool dense;  // Element i of a row is at offset i.
  int64_t sample_stride, strides[kMaxDims];
};

// A float, or a tensor with one for each sample.
struct PerSample {
  double value;
  const void* data;
  ScalarType dtype;
  int64_t stride;

  // Negative values and NaN read as zero: a CUDA tensor cannot be checked without a host sync.
  HOST_DEVICE_INLINE double at(int64_t sample) const {
    double found = data ? read_element<double>(data, dtype, sample * stride) : value;
    return found > 0 ? found : 0;
  }
};

struct Plan {
  Operand out, x, grad, origin, mask;  // mask.data may be null.
  PerSample eps, step_size, scale;
  double low, high;  // Exact in the dtype of x.
  int64_t samples, inner;
  int dims;  // Innermost first.
  int64_t sizes[kMaxDims];

  template <bool kKnownDense = false>
  HOST_DEVICE_INLINE int64_t offset(const Operand& operand, int64_t sample, int64_t index) const {
    int64_t element_offset = sample * operand.sample_stride;
    if (kKnownDense || operand.dense) return element_offset + index;
    NO_UNROLL
    for (int dim = 0; dim < dims - 1; ++dim) {
      int64_t rest = index / sizes[dim];
      element_offset += (index - rest * sizes[dim]) * operand.strides[dim];
      index = rest;
    }
    return element_offset + index * operand.strides[dims - 1];
  }

  template <typename R>
  HOST_DEVICE_INLINE R masked_grad(int64_t sample, int64_t index) const {
    if (mask.data && !static_cast<const bool*>(mask.data)[offset(mask, sample, index)]) return 0;
    return read_element<R>(grad.data, grad.dtype, offset(grad, sample, index));
  }

  // Whether every row splits into aligned 16-byte packs of `width` elements of one dtype.
  bool is_vectorizable(int width) const {
    return !mask.data && inner % width == 0 &&
           std::ranges::all_of(std::array{&out, &x, &grad, &origin}, [&](const Operand* operand) {
             return operand->dense && operand->dtype == x.dtype &&
                    operand->sample_stride % width == 0 &&
                    reinterpret_cast<uintptr_t>(operand->data) % 16 == 0;
           });
  }

  template <typename R>
  HOST_DEVICE_INLINE Limits<R> limits(int64_t sample) const {
    return {round_budget<R>(eps.at(sample)), R(step_size.at(sample)), R(scale.at(sample)), R(low),
            R(high)};
  }
};

}  // namespace thundernna
