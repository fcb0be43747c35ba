// Moving registers around, for the products' packing.
#pragma once

#include <utility>

#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {

// Lane k of the result is lane Pick::at(k) of a and b, taken as one.
template <class Pick, class V, size_t... kLane>
ORTWELD_INLINE V shuffle(V a, V b, std::index_sequence<kLane...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(kLane)...});
#endif
}

template <class Pick, class V>
ORTWELD_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>());
}

// The even or the odd pieces of two registers, in turns.
template <int kPiece, int kOdd>
struct Pieces {
  static constexpr int at(int k) { return (k & kPiece ? kLanes + k - kPiece : k) + kOdd * kPiece; }
};

template <int kPiece = kLanes / 2, class V>
ORTWELD_INLINE void transpose(V (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int k = 0; k < kLanes; ++k) {
    if (k & kPiece) continue;
    const V a = rows[k], b = rows[k + kPiece];
    rows[k] = shuffle<Pieces<kPiece, 0>>(a, b);
    rows[k + kPiece] = shuffle<Pieces<kPiece, 1>>(a, b);
  }
  if constexpr (kPiece > 1) transpose<kPiece / 2>(rows);
}

// Two floats, in each two lanes.
ORTWELD_INLINE Vector splat_pair(const float* from) {
  using Pairs = uint64_t __attribute__((vector_size(kRegisterBytes)));
  uint64_t pair;
  memcpy(&pair, from, sizeof(pair));
  return Vector(Pairs{} + pair);
}

#ifdef __AVX512F__
// Adds the two products of bf16 in each lane. Only a processor with AVX512-BF16 may get here.
ORTWELD_INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

// As BFloat16::rounded_bits, for numbers.
ORTWELD_INLINE Words rounded_bits(Vector x) {
  const Words bits = Words(x), down = bits + 0x7fff;
#ifdef __AVX512F__
  const __mmask16 is_odd = _mm512_test_epi32_mask(__m512i(bits), _mm512_set1_epi32(0x10000));
  return Words(_mm512_mask_add_epi32(__m512i(down), is_odd, __m512i(down), _mm512_set1_epi32(1)));
#else
  return down + (bits >> 16 & 1);
#endif
}

using Halves = uint16_t __attribute__((vector_size(kRegisterBytes)));

ORTWELD_INLINE Halves upper_halves(Words a, Words b) {
  struct Odd {
    static constexpr int at(int k) { return 2 * k + 1; }
  };
  return shuffle<Odd>(Halves(a), Halves(b));
}

// The nearest bf16 of each number in two registers.
ORTWELD_INLINE Halves rounded_halves(Vector a, Vector b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Shifts would compete with the multiply-adds, so the halves are sorted first and carry in 16
  // bits.
  const __m256i sorting = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8(__m256i(a), sorting);
  const __m256i second = _mm256_shuffle_epi8(__m256i(b), sorting);
  const Halves lower = Halves(_mm256_unpacklo_epi64(first, second));
  const Halves upper = Halves(_mm256_unpackhi_epi64(first, second));
  // A tie loses its top bit where the upper half is even already.
  const Halves excess = Halves(_mm256_subs_epu16(__m256i(lower), __m256i(~upper & 1)));
  const Halves rounded = upper + (excess >> 15);
  return Halves(_mm256_permute4x64_epi64(__m256i(rounded), 0xd8));
#else
  return upper_halves(rounded_bits(a), rounded_bits(b));
#endif
}

// Up to kLength elements that lie `stride` apart, and then zeros.
template <int kLength, class T>
ORTWELD_INLINE void gather_padded(T* to, const T* from, int64_t count, int64_t stride) {
  memset(to, 0, kLength * sizeof(T));
  count = lesser<int64_t>(count, kLength);
  if (stride == 1 && count > 0) {
    memcpy(to, from, count * sizeof(T));
  } else {
    for (int64_t k = 0; k < count; ++k) to[k] = from[k * stride];
  }
}

}  // namespace ortweld::cpu::ORTWELD_ISA
