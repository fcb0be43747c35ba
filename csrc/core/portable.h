// Basics for headers that the host compiler, nvcc and NVRTC all read. NVRTC has no standard
// library.
#pragma once

#if defined(__CUDACC_RTC__)
#define ORTWELD_INLINE __device__ __forceinline__
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__CUDACC__)
#define ORTWELD_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no AVX copy of a shared function is left for the linker to pick.
#define ORTWELD_INLINE inline __attribute__((always_inline))
#endif
#endif

namespace ortweld {

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
inline constexpr bool kFloating = kSame<T, float> || kSame<T, double>;

template <int Bytes>
struct UnsignedOfSize;
template <>
struct UnsignedOfSize<1> {
  using Type = uint8_t;
};
template <>
struct UnsignedOfSize<2> {
  using Type = uint16_t;
};
template <>
struct UnsignedOfSize<4> {
  using Type = uint32_t;
};
template <>
struct UnsignedOfSize<8> {
  using Type = uint64_t;
};
template <class T>
using BitsOf = typename UnsignedOfSize<sizeof(T)>::Type;

// ONNX stores a bool as one byte.
using Bool = uint8_t;

template <class To, class From>
ORTWELD_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Picks by bit mask: no branch, and nothing of the other side leaks as it would through c*a + !c*b.
template <class T>
ORTWELD_INLINE T blend(bool condition, T if_true, T if_false) {
  using Bits = BitsOf<T>;
  const Bits mask = Bits(0) - Bits(condition);
  return bit_cast<T>(Bits((bit_cast<Bits>(if_true) & mask) | (bit_cast<Bits>(if_false) & ~mask)));
}

template <class T>
ORTWELD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ORTWELD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

ORTWELD_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace ortweld
