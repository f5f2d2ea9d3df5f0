// One SIMD register of elements. The library is built once for each instruction set.
#pragma once

#include <bit>
#include <cstring>

#include "common/formats.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// For a function with a long dependency chain, such as GELU: interleaves those of two registers.
#ifdef __clang__
#define INTERLEAVED
#else
#define INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure", "fp-contract=off")))
#endif

namespace thundernna {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <typename E, int kLength>
struct VectorOf {
  typedef E Type __attribute__((vector_size(kLength * sizeof(E))));
};
template <typename E, int kLength>
using Vector = typename VectorOf<E, kLength>::Type;

template <typename T>
struct Lanes {
  using Storage = T;
  using R = Real<T>;
  static constexpr int kWidth = kRegisterBytes / sizeof(R), kCount = 1;
  using Value = Vector<R, kWidth>;
  using Integer = std::conditional_t<sizeof(R) == 8, int64_t, int32_t>;
  using Bits = Vector<Integer, kWidth>;
  using Shorts = Vector<uint16_t, kWidth>;
  using Bytes = Vector<uint8_t, kWidth>;
  using Packed = std::conditional_t<sizeof(T) == 2, Shorts, Value>;

  static HOST_DEVICE_INLINE Value fill(R value) { return value - Value{}; }
  static HOST_DEVICE_INLINE Bits to_bits(Value value) { return std::bit_cast<Bits>(value); }
  static HOST_DEVICE_INLINE Value from_bits(Bits bits) { return std::bit_cast<Value>(bits); }
  static HOST_DEVICE_INLINE Value abs(Value value) {
    return from_bits(to_bits(value) & ~to_bits(fill(-0.0)));
  }
  static HOST_DEVICE_INLINE Value copy_sign(Value size, Value sign) {
    return from_bits(to_bits(size) | (to_bits(sign) & to_bits(fill(-0.0))));
  }
  static HOST_DEVICE_INLINE bool any(Bits) {
    return true;
  }  // A SIMD division costs no more than the test.

#if defined(__AVX512F__)
  static constexpr bool kDirectedRounding = std::is_same_v<R, float>;
  static HOST_DEVICE_INLINE Value add_down(Value a, Value b) {
    return _mm512_maskz_add_round_ps(-1, a, b, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  static HOST_DEVICE_INLINE Value add_up(Value a, Value b) {
    return _mm512_maskz_add_round_ps(-1, a, b, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
  }
#else
  static constexpr bool kDirectedRounding = false;
#endif

  // The next value of the storage format: upward for kDirection = 1, downward for -1.
  template <int kDirection>
  static HOST_DEVICE_INLINE Value round(Value value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Bits bits = to_bits(value);
      return from_bits(((kDirection < 0 ? value < 0 : value > 0) ? bits + 0xffff : bits) &
                       -0x10000);
    } else {
      return unpack(pack<kDirection>(value));
    }
  }

  static HOST_DEVICE_INLINE void load(const T* from, Value* to) {
    *to = unpack(fetch<Packed>(from));
  }
  static HOST_DEVICE_INLINE void store(T* to, const Value* from) { put(to, pack(*from)); }

  static HOST_DEVICE_INLINE void load_bytes(const uint8_t* from, Value* to) {
    *to = __builtin_convertvector(widen(fetch<Bytes>(from)), Value);
  }
  static HOST_DEVICE_INLINE void store_bytes(uint8_t* to, const Value* from) {
    put(to, __builtin_convertvector(narrow(__builtin_convertvector(*from, Bits)), Bytes));
  }

 private:
  template <typename V>
  static HOST_DEVICE_INLINE V fetch(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  template <typename V>
  static HOST_DEVICE_INLINE void put(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
  }

  // gcc widens in halves when left to itself.
  template <typename V>
  static HOST_DEVICE_INLINE Bits widen(V narrow) {
#if defined(__AVX512F__)
    if constexpr (kWidth == 16 && sizeof narrow == 32)
      return Bits(_mm512_maskz_cvtepu16_epi32(-1, __m256i(narrow)));
    if constexpr (kWidth == 16 && sizeof narrow == 16)
      return Bits(_mm512_maskz_cvtepu8_epi32(-1, __m128i(narrow)));
#elif defined(__AVX2__)
    if constexpr (kWidth == 8 && sizeof narrow == 16)
      return Bits(_mm256_cvtepu16_epi32(__m128i(narrow)));
    if constexpr (kWidth == 8 && sizeof narrow == 8)
      return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(narrow))));
#endif
    return __builtin_convertvector(narrow, Bits);
  }

  // For values that fit in 16 bits.
  static HOST_DEVICE_INLINE Shorts narrow(Bits wide) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kWidth == 8) {
      return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(wide)),
                                     _mm256_extracti128_si256(__m256i(wide), 1)));
    }
#endif
    return __builtin_convertvector(wide, Shorts);
  }

  static HOST_DEVICE_INLINE Value unpack(Packed packed) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return from_bits(widen(packed) << 16);
    } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
      return _mm512_maskz_cvtph_ps(-1, __m256i(packed));
#elif defined(__AVX2__)
      return _mm256_cvtph_ps(__m128i(packed));
#else
      Value value{};
      for (int i = 0; i < kWidth; ++i) value[i] = Half(packed[i], Half::from_bits());
      return value;
#endif
    } else {
      return packed;
    }
  }

  // Rounds to nearest, ties to even, unless kDirection gives a direction.
  template <int kDirection = 0>
  static HOST_DEVICE_INLINE Packed pack(Value value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      auto bits = std::bit_cast<Vector<uint32_t, kWidth>>(value);
      return narrow(Bits((bits + 0x7fff + ((bits >> 16) & 1)) >> 16));
    } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX2__)
      constexpr int kMode = kDirection > 0   ? _MM_FROUND_TO_POS_INF
                            : kDirection < 0 ? _MM_FROUND_TO_NEG_INF
                                             : _MM_FROUND_TO_NEAREST_INT;
#endif
#if defined(__AVX512F__)
      return Shorts(_mm512_maskz_cvtps_ph(-1, value, kMode));
#elif defined(__AVX2__)
      return Shorts(_mm256_cvtps_ph(value, kMode));
#else
      Shorts packed{};
      for (int i = 0; i < kWidth; ++i) {
        const Half near(value[i]);
        const bool short_of = kDirection * float(near) < kDirection * value[i];
        packed[i] = near.x + short_of * (near.x >> 15 ? -kDirection : kDirection);
      }
      return packed;
#endif
    } else {
      return value;
    }
  }
};

}  // namespace thundernna
