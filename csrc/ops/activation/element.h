// activation(x * scale + shift) on channels-last data, and its input gradient.
#pragma once

#include "common/formats.h"

#ifndef __CUDACC__
#include "common/cpu_gemm.h"
#endif

namespace thundernna {

enum class Activation { kIdentity, kRelu, kSilu, kGelu, kGeluTanh, kCount };

#ifdef __CUDACC__
KERNEL_INLINE float multiply_add(float a, float b, float c) {
  return __fmaf_rn(a, b, c);
}
KERNEL_INLINE float compute_exp(float x) {
  return __expf(x);
}
KERNEL_INLINE float compute_reciprocal(float x) {
  return __fdividef(1, x);
}
#else
KERNEL_INLINE FloatVector compute_reciprocal(FloatVector x) {
  return 1 / x;
}

// 2^n * exp(r) with |r| <= ln(2) / 2. The clamp keeps products of the result out of the denormals.
KERNEL_INLINE FloatVector compute_exp(FloatVector x) {
  using L = Lanes<float>;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  x = x < -50 ? L::fill(-50) : x, x = x > 50 ? L::fill(50) : x;
  const FloatVector shifted = multiply_add(x, L::fill(1.44269504f), L::fill(kRounder));
  const FloatVector r = multiply_add(shifted - kRounder, L::fill(-0.693147181f), x);
  FloatVector sum = L::fill(1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    sum = multiply_add(sum, r, L::fill(coefficient));
  }
  return sum * L::from_bits((L::to_bits(shifted) + 127) << 23);
}
#endif

// The activation at `z`, or with kIsBackward the input gradient for the output gradient `grad`.
template <typename L, Activation kKind, bool kIsBackward, typename V = typename L::Value>
KERNEL_INLINE V activate(V z, V grad) {
  if constexpr (kKind == Activation::kIdentity) {
    return kIsBackward ? grad : z;
  } else if constexpr (kKind == Activation::kRelu) {
    return z <= 0 ? V{} : kIsBackward ? grad : z;
  } else if constexpr (kKind == Activation::kGelu) {
    // The normal distribution's tail by Abramowitz and Stegun's 26.2.17: error under 7.5e-8.
    const V density = compute_exp(z * z * -0.5f) * 0.398942280f;
    const V t = compute_reciprocal(multiply_add(L::abs(z), L::fill(0.2316419f), L::fill(1)));
    V tail = multiply_add(t, L::fill(1.330274429f), L::fill(-1.821255978f));
    tail = multiply_add(tail, t, L::fill(1.781477937f));
    tail = multiply_add(tail, t, L::fill(-0.356563782f));
    tail = multiply_add(tail, t, L::fill(0.319381530f)) * (t * density);
    const V cdf = z < 0 ? tail : 1 - tail;
    return kIsBackward ? grad * multiply_add(z, density, cdf) : z * cdf;
  } else {
    // z * sigmoid(u). GELU's 0.5 * (1 + tanh(v)) is sigmoid(2 * v).
    constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;
    constexpr bool kIsSilu = kKind == Activation::kSilu;
    const V u = kIsSilu ? z : z * (kLinear + kCubic * z * z);
    const V z_times_slope = kIsSilu ? z : z * (kLinear + 3 * kCubic * z * z);
    const V sigmoid = compute_reciprocal(1 + compute_exp(-u));
    return kIsBackward ? grad * sigmoid * multiply_add(z_times_slope, 1 - sigmoid, L::fill(1))
                       : z * sigmoid;
  }
}

struct ActivationArguments {
  const void *x, *grad;  // `grad` is null in the forward pass.
  const float* affine;   // [2, channel_count]: the scales and the shifts. Null for none.
  void* out;
  int64_t element_count, channel_count;
};

// Does L::kWidth elements from `index`, whose channel is `channel`. F loads as many floats.
template <typename L, typename F, Activation kKind, bool kIsBackward>
KERNEL_INLINE void activate_lanes(const ActivationArguments& arguments, int64_t index,
                                  int64_t channel) {
  using T = typename L::Storage;
  typename L::Value z[L::kCount], grad[L::kCount] = {}, scale[L::kCount], shift[L::kCount];
  L::load(static_cast<const T*>(arguments.x) + index, z);
  if constexpr (kIsBackward) L::load(static_cast<const T*>(arguments.grad) + index, grad);
  if (arguments.affine) {
    UNROLL
    for (int i = 0; i < L::kCount; i += F::kCount) {
      F::load(arguments.affine + channel + i, scale + i);
      F::load(arguments.affine + arguments.channel_count + channel + i, shift + i);
    }
    UNROLL
    for (int i = 0; i < L::kCount; ++i) {
      z[i] = multiply_add(z[i], scale[i], shift[i]), grad[i] *= scale[i];
    }
  }
  UNROLL
  for (int i = 0; i < L::kCount; ++i) z[i] = activate<L, kKind, kIsBackward>(z[i], grad[i]);
  L::store(static_cast<T*>(arguments.out) + index, z);
}

}  // namespace thundernna
