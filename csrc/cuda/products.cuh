// Rows times a matrix, in registers. Only NVRTC compiles this file.
//
// Four lanes share a position and have two positions in flight, so a warp has the 16 rows of a
// tensor core's tile. Of each 16 elements of a row, lane t holds 4t to 4t + 3, in operands and
// results alike. The hardware has another order, which the matrix's layout makes up for.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/rows_abi.h"

namespace ortweld::cuda {

// A lane's part of 16 elements, for both of its positions.
struct Pair {
  Pack<float, 4> of[2];
};

extern __shared__ __align__(16) char shared_matrices[];

#ifdef ORTWELD_WITHOUT_TF32
inline constexpr bool kAllowsTf32 = false;
#else
inline constexpr bool kAllowsTf32 = true;
#endif

#if __CUDA_ARCH__ >= 800

inline constexpr bool kHasTensorCores = true;

ORTWELD_INLINE float to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bit_cast<float>(bits);
}

template <class T>
ORTWELD_INLINE uint32_t to_halves(float low, float high) {
  uint32_t bits;
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

#define ORTWELD_MMA(shape, type, a, b)                                          \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type          \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds the rows times a fragment to half a block of sums, for each half k of kCount blocks.
template <class T, int kCount, class FragmentOf>
ORTWELD_INLINE void multiply_tiles(Pair (&blocks)[kCount], const Pair& rows, FragmentOf fragment) {
  uint32_t operands[sizeof(T) / 2][4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float* row = rows.of[j % 2].values;
    if constexpr (kSame<T, float>) {
      operands[0][j] = __float_as_uint(to_tf32(row[j / 2]));
      operands[1][j] = __float_as_uint(to_tf32(row[j / 2 + 2]));
    } else {
      operands[0][j] = to_halves<T>(row[j / 2 * 2], row[j / 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int k = 0; k < 2 * kCount; ++k) {
    float* upper = blocks[k / 2].of[0].values + k % 2 * 2;
    float* lower = blocks[k / 2].of[1].values + k % 2 * 2;
    const auto matrix = bit_cast<Pack<uint32_t, sizeof(T)>>(fragment(k));
    if constexpr (kSame<T, float>) {
      ORTWELD_MMA("m16n8k8", "tf32", operands[0], matrix.values);
      ORTWELD_MMA("m16n8k8", "tf32", operands[1], (matrix.values + 2));
    } else if constexpr (kSame<T, Float16>) {
      ORTWELD_MMA("m16n8k16", "f16", operands[0], matrix.values);
    } else {
      ORTWELD_MMA("m16n8k16", "bf16", operands[0], matrix.values);
    }
  }
}

#undef ORTWELD_MMA

#else

inline constexpr bool kHasTensorCores = false;
ORTWELD_INLINE float to_tf32(float x) { return x; }
template <class T, int kCount, class FragmentOf>
void multiply_tiles(Pair (&blocks)[kCount], const Pair& rows, FragmentOf fragment);

#endif

// A [kDepth, kWidth] matrix of Stored, multiplied as T. Its fragments lie at kOffset in shared
// memory or, if that had no room for them, in the header's `overflow`.
template <class Stored, class T, int kDepth, int kWidth, bool kIsShared, int kOffset>
struct Matrix {
  // Four consecutive entries of one column. Each 16 x 16 block has two for each lane of a warp.
  using Fragment = Pack<T, 4>;
  static constexpr int kDepthBlocks = ceil_div(kDepth, kProductBlock), kPerBlock = 2 * kWarp;
  static constexpr int kFragments = kDepthBlocks * ceil_div(kWidth, kProductBlock) * kPerBlock;
  static constexpr bool kOnTensorCores = kHasTensorCores && (kAllowsTf32 || !kSame<T, float>);

  // All of a block's threads call it, and then wait for each other.
  static ORTWELD_INLINE void share(const StageHeader& header, const RowSource& source) {
#pragma unroll 4
    for (int k = threadIdx.x; k < kFragments; k += kThreads) fragments(header)[k] = read(source, k);
  }

  // The same for a matrix that overflows, by all threads of an earlier launch.
  static ORTWELD_INLINE void pack(const StageHeader& header, const RowSource& source) {
    const int first = blockIdx.x * blockDim.x + threadIdx.x;
    for (int k = first; k < kFragments; k += gridDim.x * blockDim.x)
      fragments(header)[k] = read(source, k);
  }

  // Adds one block of the rows' depth to kCount blocks of the result, from `first` on.
  template <int kCount>
  static ORTWELD_INLINE void multiply(const StageHeader& header, Pair (&sums)[kCount], int first,
                                      int depth, const Pair& rows) {
    const int lane = threadIdx.x % kWarp;
    const auto fragment = [&](int block, int half, int of_lane) {
      const int k = ((first + block) * kDepthBlocks + depth) * kPerBlock + half * kWarp + of_lane;
      return fragments(header)[k];
    };
    if constexpr (kOnTensorCores) {
      multiply_tiles<T>(sums, rows, [&](int k) { return fragment(k / 2, k % 2, lane); });
    } else {
      // Each lane takes its neighbours in an order of its own, which spreads reads over the banks.
#pragma unroll 1
      for (int turn = 0; turn < kProductLanes; ++turn) {
        Pair other;
#pragma unroll
        for (int k = 0; k < 8; ++k)
          other.of[k / 4][k % 4] = __shfl_xor_sync(kWholeWarp, rows.of[k / 4][k % 4], turn);
        const int own = lane % kProductLanes;
#pragma unroll
        for (int k = 0; k < 4 * kCount; ++k) {
          const Fragment column = fragment(k / 4, k % 4 / 2, 8 * own + 4 * (k % 2) + (own ^ turn));
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            float& sum = sums[k / 4].of[j / 4][k % 4];
            sum = fmaf(other.of[j / 4][j % 4], widen(column[j % 4]), sum);
          }
        }
      }
    }
  }

 private:
  static ORTWELD_INLINE Fragment* fragments(const StageHeader& header) {
    return reinterpret_cast<Fragment*>((kIsShared ? shared_matrices : header.overflow) + kOffset);
  }

  static ORTWELD_INLINE Fragment read(const RowSource& source, int number) {
    const int block = number / kPerBlock, half = number / kWarp % 2, lane = number % kWarp;
    const int first = block % kDepthBlocks * kProductBlock + lane % 4 * 4;
    const int column =
        block / kDepthBlocks * kProductBlock + lane / 8 * 4 + 2 * half + lane / 4 % 2;
    Fragment fragment;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const bool is_inside = first + k < kDepth && column < kWidth;
      const Stored entry =
          is_inside ? static_cast<const Stored*>(source.data)[(first + k) * kWidth + column]
                    : Stored{};
      if constexpr (kSame<T, float>) {
        fragment[k] = kOnTensorCores ? to_tf32(widen(entry)) : widen(entry);
      } else {
        fragment[k] = entry;
      }
    }
    return fragment;
  }
};

}  // namespace ortweld::cuda
