// The arithmetic of one element, for every device.
//
// `L` is a device's Lanes type. L::Value is a float or double on CUDA and a SIMD vector of them on
// the CPU, so this code uses only what both offer: operators and `?:`. NaN fails every comparison,
// which is what keeps it from moving an element.
#pragma once

#include "common/formats.h"

namespace thundernna {

template <typename R>
struct Limits {
  R eps, step_size, scale, low, high;
};

template <typename V>
HOST_DEVICE_INLINE V clamp(V value, V low, V high) {
  value = low > value ? low : value;
  return high < value ? high : value;
}

// origin + eps for kDirection = 1 and origin - eps for -1, rounded toward the origin.
template <typename L, int kDirection, typename V>
HOST_DEVICE_INLINE V compute_budget_limit(V origin, V eps) {
  if constexpr (L::kDirectedRounding) {
    return kDirection > 0 ? L::add_down(origin, eps) + 0
                          : L::add_up(origin, -eps);  // + 0: never -0.
  } else {
    // Of the two subtractions in each test one is exact, so the pair is an exact comparison.
    V sum = kDirection > 0 ? origin + eps : origin - eps;
    auto exceeds_budget = kDirection > 0 ? (sum - origin > eps) | (sum - eps > origin)
                                         : (origin - sum > eps) | (sum + eps < origin);
    auto bits = L::to_bits(sum);
    auto rise = (bits >> (8 * sizeof(Real<typename L::Storage>) - 1)) | 1;
    return L::from_bits(exceeds_budget ? bits - kDirection * rise : bits);
  }
}

// Clamps to the budget, then to the bounds. All four limits are exact in the storage format, so
// rounding the result to it cannot cross them.
template <typename L, typename V, typename R>
HOST_DEVICE_INLINE V project_element(V value, V origin, V eps, const Limits<R>& limits) {
  V bottom = L::template round<1>(compute_budget_limit<L, -1>(origin, eps));
  V top = L::template round<-1>(compute_budget_limit<L, 1>(origin, eps));
  return clamp(clamp(value, bottom, top), L::fill(limits.low), L::fill(limits.high));
}

// The sign rule is scale = 0: the reciprocal is then infinite or NaN and loses to the step size.
template <typename L, typename V, typename R>
HOST_DEVICE_INLINE V step_linf(V x, V grad, V origin, const Limits<R>& limits) {
  V eps = L::fill(limits.eps), size = L::fill(limits.step_size), zero = L::fill(0);
  V slope = L::abs(grad) * limits.scale;
  if (L::any(slope * size > R(0.5))) {  // Rare on real gradients, and the division is slow.
    V reach = R(1) / slope;
    size = reach < size ? reach : size;
  }
  V move = L::abs(grad) > zero ? L::copy_sign(size, grad) : zero;
  return project_element<L>(x + move, origin, eps, limits);
}

// Under L2, NaN counts as zero and infinity as the largest finite value.
template <typename L, typename V>
HOST_DEVICE_INLINE V replace_nonfinite(V grad) {
  V max_value = L::fill(Format<Real<typename L::Storage>>::kMax);
  return grad == grad ? clamp(grad, -max_value, max_value) : L::fill(0);
}

// One sample's sums over its gradient g and its shift r = x - origin. They are kept in double,
// where no float's square underflows, and give |r + a g| for any a without another pass.
template <typename D>
struct Moments {
  D gg{}, gr{}, rr{};

  HOST_DEVICE_INLINE void add(D g, D r) { gg += g * g, gr += g * r, rr += r * r; }
  HOST_DEVICE_INLINE void operator+=(const Moments& other) {
    gg += other.gg, gr += other.gr, rr += other.rr;
  }
};

// The new shift is keep * r + (g * root) * gain. Two factors, since 1 / |g| can overflow a float.
template <typename R>
struct Blend {
  R keep, root, gain;
};

template <typename R>
HOST_DEVICE_INLINE Blend<R> compute_blend(const Moments<double>& sums, const Limits<R>& limits) {
  double length = sqrt(sums.gg), inverse = length > 0 ? 1 / length : 0;
  double size = length > 0 ? limits.step_size : 0, reach = sqrt(sums.rr) + size;
  double square = sums.rr + 2 * size * (sums.gr * inverse) + size * size;
  // The two small terms bound the rounding of the sums and of the elements.
  double distance = sqrt(square + 1e-12 * reach * reach) + 8 * Format<R>::kRoundoff * reach;
  double keep = distance > limits.eps ? limits.eps / distance : 1, root = sqrt(inverse);
  return {R(keep), R(root), R(root * size * keep)};
}

template <typename L, typename V, typename R>
HOST_DEVICE_INLINE V step_l2(V x, V grad, V origin, const Blend<R>& blend,
                             const Limits<R>& limits) {
  V shift = (x - origin) * blend.keep + (replace_nonfinite<L>(grad) * blend.root) * blend.gain;
  return project_element<L>(origin + shift, origin, L::abs(shift), limits);
}

}  // namespace thundernna
