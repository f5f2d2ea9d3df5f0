// The elements that one thread loads at once: 16 bytes of them where memory is aligned, else one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/formats.h"

namespace thundernna {

template <typename T, int kElements = 16 / sizeof(T)>
struct Lanes {
  using Storage = T;
  using Value = Real<T>;
  using Bits = std::conditional_t<sizeof(Value) == 8, int64_t, int32_t>;
  static constexpr int kWidth = kElements, kCount = kElements;

  static constexpr bool kDirectedRounding = std::is_same_v<Value, float>;

  static __device__ float add_down(float a, float b) { return __fadd_rd(a, b); }
  static __device__ float add_up(float a, float b) { return __fadd_ru(a, b); }
  static HOST_DEVICE_INLINE Value fill(Value value) { return value; }
  static HOST_DEVICE_INLINE Bits to_bits(Value value) { return __builtin_bit_cast(Bits, value); }
  static HOST_DEVICE_INLINE Value from_bits(Bits bits) { return __builtin_bit_cast(Value, bits); }
  static HOST_DEVICE_INLINE Value abs(Value value) { return fabs(value); }
  static HOST_DEVICE_INLINE Value copy_sign(Value size, Value sign) { return copysign(size, sign); }
  static HOST_DEVICE_INLINE bool any(bool flag) { return flag; }

  // The next value of the storage format: upward for kDirection = 1, downward for -1.
  template <int kDirection>
  static HOST_DEVICE_INLINE Value round(Value value) {
    if constexpr (std::is_same_v<T, Half>) {
      return kDirection > 0 ? __float2half_ru(value) : __float2half_rd(value);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return kDirection > 0 ? __float2bfloat16_ru(value) : __float2bfloat16_rd(value);
    } else {
      return value;
    }
  }

  static HOST_DEVICE_INLINE void load(const T* from, Value* to) { convert<Native>(from, to); }
  static HOST_DEVICE_INLINE void store(T* to, const Value* from) { convert_back<Native>(to, from); }
  static HOST_DEVICE_INLINE void load_bytes(const uint8_t* from, Value* to) {
    convert<uint8_t>(from, to);
  }
  static HOST_DEVICE_INLINE void store_bytes(uint8_t* to, const Value* from) {
    convert_back<uint8_t>(to, from);
  }

 private:
  using Native =
      std::conditional_t<std::is_same_v<T, Half>, __half,
                         std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat16, T>>;

  template <typename E>
  struct alignas(kCount * sizeof(E)) Pack {
    E elements[kCount];
  };

  template <typename E>
  static HOST_DEVICE_INLINE void convert(const void* from, Value* to) {
    const Pack<E> pack = *static_cast<const Pack<E>*>(from);
    UNROLL
    for (int i = 0; i < kCount; ++i) to[i] = Value(pack.elements[i]);
  }

  template <typename E>
  static HOST_DEVICE_INLINE void convert_back(void* to, const Value* from) {
    Pack<E> pack;
    UNROLL
    for (int i = 0; i < kCount; ++i) pack.elements[i] = E(from[i]);
    *static_cast<Pack<E>*>(to) = pack;
  }
};

}  // namespace thundernna
