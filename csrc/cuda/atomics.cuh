// Reducing into memory that other threads update. NVRTC reads this file too.
#pragma once

#include "core/segments.h"
#include "cuda/pack.cuh"

namespace ortweld::cuda {

// The types that CUDA's atomics take.
__device__ unsigned word_like(uint32_t);
__device__ unsigned long long word_like(uint64_t);

template <class T>
__device__ __forceinline__ void apply(Reduction reduction, T* target, T update) {
  using Word = decltype(word_like(BitsOf<T>()));
  Word* word = reinterpret_cast<Word*>(target);
  if (reduction == Reduction::add) {
    if constexpr (kFloating<T>) {
      atomicAdd(target, update);
    } else {
      atomicAdd(word, Word(update));
    }
    return;
  }
  // Most updates leave a maximum or minimum as it is, and then cost only a load.
  for (Word seen = __ldcg(word), expected;;) {
    expected = seen;
    const Word wanted = bit_cast<Word>(reduce(reduction, bit_cast<T>(seen), update));
    if (wanted == seen && reduction != Reduction::mul) return;
    seen = atomicCAS(word, expected, wanted);
    if (seen == expected) return;
  }
}

template <class T, int kLength>
__device__ __forceinline__ void apply(Reduction reduction, T* target,
                                      const Pack<T, kLength>& update) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kSame<T, float> && kLength == 4) {
    if (reduction == Reduction::add) {
      atomicAdd(reinterpret_cast<float4*>(target),
                float4{update[0], update[1], update[2], update[3]});
      return;
    }
  }
#endif
#pragma unroll
  for (int k = 0; k < kLength; ++k) apply(reduction, target + k, update[k]);
}

}  // namespace ortweld::cuda
