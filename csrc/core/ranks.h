// TopK's order, as that of integers. NVRTC reads this file too.
#pragma once

#include "core/portable.h"

namespace ortweld {

// A score's key, then its column inverted, then whether the score is -0. So the best rank is the
// largest, and among equal scores the first column wins. No rank is 0.
using Rank = uint64_t;

inline constexpr uint32_t kSignBit = 0x80000000;

// As in ONNX Runtime, NaN lies above infinity, and -0 equals 0.
ORTWELD_INLINE uint32_t key_of(float score, bool wants_largest) {
  const uint32_t bits = bit_cast<uint32_t>(score + 0.0f);
  const uint32_t ordered = bits ^ (uint32_t(int32_t(bits) >> 31) | kSignBit);
  const uint32_t key = score == score ? ordered : 0xffc00000;
  return wants_largest ? key : ~key;
}

ORTWELD_INLINE Rank rank_of(uint32_t key, float score, uint32_t column) {
  return Rank(key) << 32 | ~column << 1 | (bit_cast<uint32_t>(score) == kSignBit);
}

ORTWELD_INLINE int64_t column_of(Rank rank) { return ~uint32_t(rank) >> 1; }

ORTWELD_INLINE float score_of(Rank rank, bool wants_largest) {
  const uint32_t key = uint32_t((wants_largest ? rank : ~rank) >> 32);
  return rank & 1 ? -0.0f : bit_cast<float>(key & kSignBit ? key ^ kSignBit : ~key);
}

}  // namespace ortweld
