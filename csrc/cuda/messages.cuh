// Reading a scatter's messages on the GPU.
#pragma once

#include "cuda/index_check.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {

// The source row for a position, or -1 after reporting a bad index.
__device__ __forceinline__ int64_t source_row(const Messages& messages, int64_t position,
                                              Reporter report) {
  if (messages.index.data == nullptr) return position;
  const int64_t given = messages.index[position * messages.index_stride];
  const int64_t row = ortweld::normalize(given, messages.source_rows);
  if (row < 0) report(given, messages.source_rows);
  return row;
}

// kLength columns of one message. Loading and using are apart, so that loads can overlap.
template <class T, int kLength, bool kScaled>
struct Message {
  Pack<T, kLength> source;
  T scale;

  static __device__ __forceinline__ int64_t head_of(const Messages& messages, int64_t column) {
    return !kScaled || column < messages.head_width ? 0 : column / messages.head_width;
  }

  // With 32-bit numbers, each address costs one instruction.
  template <class Int>
  __device__ __forceinline__ void load(const Messages& messages, Int row, Int column, Int position,
                                       Int head) {
    source = source.load(static_cast<const T*>(messages.source) + column,
                         int64_t(row) * Int(messages.source_stride));
    if constexpr (kScaled) {
      scale = (static_cast<const T*>(messages.scale) +
               head)[int64_t(position) * Int(messages.scale_stride)];
    }
  }

  __device__ __forceinline__ Wide<T> at(int k) const {
    if constexpr (!kScaled) return widen(source[k]);
#if __CUDA_ARCH__ >= 800
    if constexpr (kSame<T, BFloat16> && kLength > 1) return product_in_pairs(k);
#endif
    return round_to<T>(widen(source[k]) * widen(scale));
  }

  // One instruction multiplies and rounds two columns, to the same bits as by way of float32.
  __device__ __forceinline__ float product_in_pairs(int k) const {
    constexpr uint32_t kNegativeZeros = 0x80008000;
    uint32_t products;
    asm("{ .reg .b32 a, b; mov.b32 a, {%1, %2}; mov.b32 b, {%3, %3}; fma.rn.bf16x2 %0, a, b, %4; }"
        : "=r"(products)
        : "h"(source[k & ~1].bits), "h"(source[k | 1].bits), "h"(scale.bits), "r"(kNegativeZeros));
    return bit_cast<float>(k & 1 ? products & 0xffff0000 : products << 16);
  }
};

// 16 bytes of totals. With 16-bit values, longer packs leave too few lanes to a row.
template <class T>
inline constexpr int kRowPack = 16 / sizeof(Wide<T>);

// Calls visitor.template operator()<kLength, kScaled>() with the widest access that the job allows.
template <class T, class Visitor>
void visit_access(const ScatterJob& job, Visitor&& visitor) {
  constexpr int kLength = kRowPack<T>;
  const bool packed = moves_in_packs(job, kLength);
  if constexpr (kFloating<Wide<T>>) {
    if (job.messages.scale != nullptr) {
      if (packed) return visitor.template operator()<kLength, true>();
      return visitor.template operator()<1, true>();
    }
  }
  if (packed) return visitor.template operator()<kLength, false>();
  visitor.template operator()<1, false>();
}

}  // namespace ortweld::cuda
