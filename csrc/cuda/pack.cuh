// Adjacent elements that one thread moves in 16-byte accesses. NVRTC reads this file too.
#pragma once

#include "core/narrow.h"

template <>
struct ortweld::UnsignedOfSize<16> {
  using Type = uint4;
};

namespace ortweld::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;

template <class T, int kLength>
struct alignas(sizeof(T) * kLength < 16 ? sizeof(T) * kLength : 16) Pack {
  T values[kLength];

  __device__ __forceinline__ T& operator[](int k) { return values[k]; }
  __device__ __forceinline__ const T& operator[](int k) const { return values[k]; }

  static __device__ __forceinline__ Pack load(const void* base, int64_t offset) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(base) + offset);
  }

  static __device__ __forceinline__ Pack repeat(T value) {
    Pack pack;
#pragma unroll
    for (int k = 0; k < kLength; ++k) pack[k] = value;
    return pack;
  }

  __device__ __forceinline__ void store(void* base, int64_t offset) const {
    *reinterpret_cast<Pack*>(static_cast<T*>(base) + offset) = *this;
  }
};

}  // namespace ortweld::cuda
