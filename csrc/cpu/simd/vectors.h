// Pieces of loops, for the instruction set that is being compiled.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {

inline constexpr int kCacheLine = 64;

// Rows are short, so fixed pieces beat the loops that the compiler and the C library set up for
// long ones. Calls piece.operator()<kLength>(first) until `length` is covered.
template <int kLength, int kRatio = 4, class Size, class Piece>
ORTWELD_INLINE void in_pieces(Size length, Piece&& piece, Size first = 0) {
  for (; first + kLength <= length; first += kLength) piece.template operator()<kLength>(first);
  if constexpr (kLength > 1) {
    if (first < length) in_pieces<kLength / kRatio, kRatio>(length, piece, first);
  }
}

#if defined(__AVX512F__)
inline constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kRegisterBytes = 32;
#else
inline constexpr int kRegisterBytes = 16;
#endif

inline constexpr int kLanes = kRegisterBytes / sizeof(float);
using Vector = float __attribute__((vector_size(kRegisterBytes)));
using Words = uint32_t __attribute__((vector_size(kRegisterBytes)));

template <class T>
ORTWELD_INLINE Wide<T> element(const T* values, int64_t k) {
  if constexpr (kNarrow<T>) {
    return T{reinterpret_cast<const uint16_t*>(values)[k]}.widen();
  } else {
    return values[k];
  }
}

// The compiler does not find the instructions that widen by itself.
template <class T>
ORTWELD_INLINE Vector load(const T* values) {
  Vector vector;
  if constexpr (kSame<T, float>) {
    memcpy(&vector, values, sizeof(vector));
#if defined(__AVX512F__)
  } else if constexpr (kSame<T, BFloat16>) {
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
    vector = Vector(_mm512_maskz_slli_epi32(0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, bits), 16));
  } else if constexpr (kSame<T, Float16>) {
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
    vector = _mm512_maskz_cvtph_ps(0xffff, bits);
#elif defined(__AVX2__)
  } else if constexpr (kSame<T, Float16>) {
    vector = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values)));
  } else if constexpr (kSame<T, BFloat16>) {
    // One shuffle within the register's halves, where a widening and a shift would take two steps.
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
    const __m256i places = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                             -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    vector = Vector(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places));
#endif
  } else {
    float lanes[kLanes];
    for (int k = 0; k < kLanes; ++k) lanes[k] = element(values, k);
    memcpy(&vector, lanes, sizeof(vector));
  }
  return vector;
}

ORTWELD_INLINE void store(float* values, Vector vector) { memcpy(values, &vector, sizeof(vector)); }

// A few elements at any address. Left to itself, the compiler makes short loops into calls.
template <class T, int kLength>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLength), aligned(1), may_alias));
};

template <int kLength, class T>
ORTWELD_INLINE void copy(T* to, const T* from) {
  constexpr int kStep = lesser<int>(kLength, kRegisterBytes / sizeof(T));
  using Piece = typename VectorOf<T, kStep>::Type;
#pragma GCC unroll 16
  for (int k = 0; k < kLength; k += kStep) {
    *reinterpret_cast<Piece*>(to + k) = *reinterpret_cast<const Piece*>(from + k);
  }
}

ORTWELD_INLINE void prefetch(const void* row, int bytes) {
  for (int k = 0; k < bytes; k += kCacheLine) __builtin_prefetch(static_cast<const char*>(row) + k);
}

// A row that is not aligned ends in one more line.
template <int kBytes>
ORTWELD_INLINE void prefetch(const char* row) {
  prefetch(row, kBytes);
  if constexpr (kBytes >= 16) __builtin_prefetch(row + kBytes - 1);
}

using LaneNumbers = VectorOf<int32_t, kLanes>::Type;

// Lane k of the result is lane picks[k] of x, modulo their number.
ORTWELD_INLINE Vector permute(Vector x, const LaneNumbers& picks) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(picks), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, __m256i(picks));
#else
  const LaneNumbers k = picks & (kLanes - 1);
  return Vector{x[k[0]], x[k[1]], x[k[2]], x[k[3]]};
#endif
}

#ifdef __AVX2__
using VectorBits = VectorOf<uint32_t, kLanes>::Type;

// Subtracting zero keeps the sign of -0.
ORTWELD_INLINE Vector splat(float x) { return x - Vector{}; }

// Several registers of floats as one value, for the functions in elementary.h that are templates.
// Such a function is a chain of dependent steps, and one register at a time leaves the units idle.
template <int kRegisters>
struct Floats {
  Vector registers[kRegisters];

  Floats() = default;
  ORTWELD_INLINE Floats(float x) {
    for (Vector& r : registers) r = splat(x);
  }

  static ORTWELD_INLINE Floats load(const float* from) {
    return of([&](int k) { return ORTWELD_ISA::load(from + k * kLanes); });
  }
  ORTWELD_INLINE void store(float* to) const {
    for (int k = 0; k < kRegisters; ++k) ORTWELD_ISA::store(to + k * kLanes, registers[k]);
  }

  ORTWELD_INLINE Vector operator[](int k) const { return registers[k]; }

  template <class Function>
  static ORTWELD_INLINE Floats of(Function&& function) {
    Floats result;
#pragma GCC unroll 4
    for (int k = 0; k < kRegisters; ++k) result.registers[k] = Vector(function(k));
    return result;
  }

  // clang-format off
#define ORTWELD_LANEWISE(signature, ...) \
  friend ORTWELD_INLINE Floats signature { return of([&](int k) { return __VA_ARGS__; }); }

  ORTWELD_LANEWISE(operator-(Floats a), -a[k])
  ORTWELD_LANEWISE(operator+(Floats a, Floats b), a[k] + b[k])
  ORTWELD_LANEWISE(operator-(Floats a, Floats b), a[k] - b[k])
  ORTWELD_LANEWISE(operator*(Floats a, Floats b), a[k] * b[k])
  ORTWELD_LANEWISE(operator/(Floats a, Floats b), a[k] / b[k])
  ORTWELD_LANEWISE(magnitude(Floats a), VectorBits(a[k]) & 0x7fffffff)
  ORTWELD_LANEWISE(with_sign_of(Floats a, Floats b), VectorBits(a[k]) | (VectorBits(b[k]) & 0x80000000))
  ORTWELD_LANEWISE(low_bits_as_exponent(Floats a), VectorBits(a[k]) << 23)
  ORTWELD_LANEWISE(if_less(Floats a, Floats b, Floats c, Floats d), a[k] < b[k] ? c[k] : d[k])
#ifdef __AVX512F__
  ORTWELD_LANEWISE(mad(Floats a, Floats b, Floats c), _mm512_fmadd_ps(a[k], b[k], c[k]))
  // GCC 12 warns of an undefined value in the forms without a mask.
  ORTWELD_LANEWISE(lesser(Floats a, Floats b), _mm512_maskz_min_ps(0xffff, b[k], a[k]))
  ORTWELD_LANEWISE(greater(Floats a, Floats b), _mm512_maskz_max_ps(0xffff, b[k], a[k]))
#else
  ORTWELD_LANEWISE(mad(Floats a, Floats b, Floats c), _mm256_fmadd_ps(a[k], b[k], c[k]))
  ORTWELD_LANEWISE(lesser(Floats a, Floats b), _mm256_min_ps(b[k], a[k]))
  ORTWELD_LANEWISE(greater(Floats a, Floats b), _mm256_max_ps(b[k], a[k]))
#endif
  // clang-format on

#undef ORTWELD_LANEWISE
};

// The first `count` of a register's elements, and zeros. Nothing is read past them.
ORTWELD_INLINE Vector load_first(const float* from, int count) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps(__mmask16((1u << lesser(greater(count, 0), 16)) - 1), from);
#else
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
#endif
}

template <int kRegisters>
ORTWELD_INLINE Floats<kRegisters> exponential(Floats<kRegisters> x) {
#ifdef __AVX512F__
  // The bits of elementary::exp, with one instruction for its two powers of 2.
  using elementary::kRounder;
  x = lesser(greater(x, -120.0f), 90.0f);
  const auto n = mad(x, 1.442695f, kRounder) - kRounder;
  const auto mantissa = elementary::exp_mantissa(x, n);
  return x.of([&](int k) { return _mm512_maskz_scalef_ps(0xffff, mantissa[k], n[k]); });
#else
  return elementary::exp(x);
#endif
}

// As op::gelu, whose conditions a vector cannot take.
template <int kRegisters>
ORTWELD_INLINE Floats<kRegisters> gelu(Floats<kRegisters> a) {
  const auto tail = elementary::weighted_normal_tail(magnitude(a));
  return if_less(0.0f, a, a - tail, if_less(a, 0.0f, 0.0f * a - tail, a));
}
#endif

}  // namespace ortweld::cpu::ORTWELD_ISA
