// The 16- and 8-bit floats. They are storage only: arithmetic widens them to float32.
#pragma once

#include "core/portable.h"

namespace ortweld {

struct BFloat16 {
  uint16_t bits;

  ORTWELD_INLINE float widen() const { return bit_cast<float>(uint32_t(bits) << 16); }

  static ORTWELD_INLINE BFloat16 narrow(float x, bool /*saturate*/ = false) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
    return {uint16_t(pair >> 16)};
#else
    return {uint16_t(rounded_bits(x) >> 16)};
#endif
  }

  // The upper half is the nearest bf16.
  static ORTWELD_INLINE uint32_t rounded_bits(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    return x != x ? wide | 0x400000 : wide + 0x7fff + ((wide >> 16) & 1);
  }
};

// A format with fewer exponent bits than float32. One without infinity has a single NaN, all ones.
template <class Bits, int kMantissa, bool kHasInfinity>
struct MiniFloat {
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kBias = (1 << (kWidth - kMantissa - 2)) - 1;
  static constexpr int kShift = 23 - kMantissa;
  static constexpr int32_t kNaN = (1 << (kWidth - 1)) - 1;
  static constexpr int32_t kOverflow = kHasInfinity ? kNaN >> kMantissa << kMantissa : kNaN;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  // The float32 whose last place is worth this format's smallest subnormal.
  static constexpr int32_t kSubnormalBase = (128 + kShift - kBias) << 23;

  Bits bits;

  ORTWELD_INLINE float widen() const {
#ifdef __CUDA_ARCH__
    if constexpr (kWidth == 16) {
      float wide;
      asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
      return wide;
    }
#endif
    const int32_t code = bits & kNaN;
    const float subnormal =
        bit_cast<float>(kSubnormalBase + code) - bit_cast<float>(int32_t(kSubnormalBase));
    int32_t wide = (code << kShift) + kRebias;
    wide = code < (1 << kMantissa) ? bit_cast<int32_t>(subnormal) : wide;
    wide = code >= kOverflow ? (code << kShift) | 0x7f800000 : wide;
    return bit_cast<float>(uint32_t(wide) | uint32_t(bits) >> (kWidth - 1) << 31);
  }

  static ORTWELD_INLINE MiniFloat narrow(float x, bool saturate = false) {
#ifdef __CUDA_ARCH__
    if constexpr (kWidth == 16) {
      MiniFloat half;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
      return half;
    }
#endif
    const int32_t wide = bit_cast<int32_t>(x) & 0x7fffffff;
    const int32_t normal =
        (wide - kRebias + (1 << (kShift - 1)) - 1 + ((wide >> kShift) & 1)) >> kShift;
    // The addition itself rounds to nearest even at the subnormals' spacing.
    const float aligned = bit_cast<float>(wide) + bit_cast<float>(int32_t(kSubnormalBase));
    int32_t code =
        wide < kRebias + (1 << 23) ? bit_cast<int32_t>(aligned) - kSubnormalBase : normal;
    code = lesser(code, kOverflow - (saturate && kWidth == 8));
    code = wide > 0x7f800000 ? kNaN : code;
    return {Bits(uint32_t(code) | bit_cast<uint32_t>(x) >> 31 << (kWidth - 1))};
  }
};

using Float16 = MiniFloat<uint16_t, 10, true>;
using Float8E4M3 = MiniFloat<uint8_t, 3, false>;
using Float8E5M2 = MiniFloat<uint8_t, 2, true>;

template <class T>
inline constexpr bool kNarrow =
    kSame<T, BFloat16> || kSame<T, Float16> || kSame<T, Float8E4M3> || kSame<T, Float8E5M2>;

template <class T>
ORTWELD_INLINE auto widen(T x) {
  if constexpr (kNarrow<T>) {
    return x.widen();
  } else {
    return x;
  }
}

// The type in which values stored as T are computed.
template <class T>
using Wide = decltype(widen(T{}));

template <class T>
ORTWELD_INLINE T narrow(Wide<T> x) {
  if constexpr (kNarrow<T>) {
    return T::narrow(x);
  } else {
    return x;
  }
}

// What a node of type T outputs for x, still wide.
template <class T>
ORTWELD_INLINE Wide<T> round_to(Wide<T> x) {
  return widen(narrow<T>(x));
}

}  // namespace ortweld
