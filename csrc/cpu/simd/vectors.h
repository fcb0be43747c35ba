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

}  // namespace ortweld::cpu::ORTWELD_ISA
