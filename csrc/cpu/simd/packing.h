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
