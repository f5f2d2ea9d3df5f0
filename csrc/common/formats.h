// The four floating-point formats: how each is stored, and the type that it is computed in.
#pragma once

#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_DEVICE_INLINE __host__ __device__ __forceinline__
#define KERNEL_INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")  // Where copies of a loop only add compilation time.
#else
#define HOST_DEVICE_INLINE inline __attribute__((always_inline))
#define KERNEL_INLINE HOST_DEVICE_INLINE
#define UNROLL
#define NO_UNROLL
#endif

namespace thundernna {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;
using torch::headeronly::ScalarType;

// The fewest elements for which a CPU kernel starts another thread.
constexpr int64_t kGrain = 32768;

template <typename T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
struct Format;

#define DEFINE_FORMAT(T, name, digits, min_value, max_value)             \
  template <>                                                            \
  struct Format<T> {                                                     \
    static constexpr ScalarType kDtype = ScalarType::name;               \
    static constexpr int kDigits = digits;                               \
    static constexpr double kMinSubnormal = min_value, kMax = max_value; \
    static constexpr double kRoundoff = 1.0 / (1LL << digits);           \
  }
DEFINE_FORMAT(Half, Half, 11, 0x1p-24, 65504.0);
DEFINE_FORMAT(BFloat16, BFloat16, 8, 0x1p-133, 0x1.fep127);
DEFINE_FORMAT(float, Float, 24, 0x1p-149, 0x1.fffffep127);
DEFINE_FORMAT(double, Double, 53, 0x1p-1074, 0x1.fffffffffffffp1023);
#undef DEFINE_FORMAT

// The largest finite T that does not exceed `value`.
template <typename T>
double round_down(double value) {
  value = std::clamp(value, -Format<T>::kMax, Format<T>::kMax);
  int exponent;
  std::frexp(value, &exponent);
  double spacing =
      std::max(std::ldexp(1.0, exponent - Format<T>::kDigits), Format<T>::kMinSubnormal);
  return std::floor(value / spacing) * spacing;
}

// Calls body(T{}) with the storage type of `dtype`.
template <typename Body>
void dispatch(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Float) return body(float{});
  if (dtype == ScalarType::BFloat16) return body(BFloat16{});
  if (dtype == ScalarType::Half) return body(Half{});
  STD_TORCH_CHECK(dtype == ScalarType::Double, "expected a floating-point tensor, got ", dtype);
  body(double{});
}

// Calls body(R{}) with float or double, the dtypes of an attack's state.
template <typename Body>
void dispatch_real(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Float) return body(float{});
  STD_TORCH_CHECK(dtype == ScalarType::Double, "expected float32 or float64, got ", dtype);
  body(double{});
}

// The largest R that does not exceed the non-negative `value`.
template <typename R>
HOST_DEVICE_INLINE R round_budget(double value) {
  const R nearest = R(value);
  return nearest > value ? std::nextafter(nearest, R(0)) : nearest;
}

// One element of a tensor whose dtype is known only at run time.
template <typename R>
HOST_DEVICE_INLINE R read_element(const void* data, ScalarType dtype, int64_t element_offset) {
  if (dtype == ScalarType::Float) return static_cast<const float*>(data)[element_offset];
  if (dtype == ScalarType::BFloat16)
    return float(static_cast<const BFloat16*>(data)[element_offset]);
  if (dtype == ScalarType::Half) return float(static_cast<const Half*>(data)[element_offset]);
  return static_cast<const double*>(data)[element_offset];
}

}  // namespace thundernna
