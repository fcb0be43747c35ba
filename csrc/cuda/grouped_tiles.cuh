// A block multiplies a square tile: some of one group's rows, times some of its matrix's columns.
// The rows are gathered into shared memory, and the results go back to their positions.
#pragma once

#include <cuda_pipeline.h>

#include "core/grouped_product.h"
#include "cuda/findings.h"
#include "cuda/pack.cuh"

namespace ortweld::cuda {

inline constexpr int kTileThreads = 128, kTileStages = 3;

// `T` is the matrices' type.
template <class T, int kLength>
__device__ __forceinline__ void store_results(const GroupedProduct& product, int64_t offset,
                                              const Pack<float, kLength>& sums) {
  if (product.output_type == DType::f32) return sums.store(product.output, offset);
  Pack<T, kLength> rounded;
#pragma unroll
  for (int k = 0; k < kLength; ++k) rounded[k] = narrow<T>(sums[k]);
  rounded.store(product.output, offset);
}

// Four 8 x 16-byte pieces of an operand, as the tensor cores take them.
using Fragment = Pack<uint32_t, 4>;

// With a branch, each copy would wait for the one before it.
__device__ __forceinline__ void copy_pack(void* shared, const void* source, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  const auto address = uint32_t(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(is_inside ? 16 : 0));
#else
  *static_cast<uint4*>(shared) = is_inside ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

// Each lane names one row of one piece.
template <bool kTransposes>
__device__ __forceinline__ Fragment load_fragment(const void* row) {
  Fragment f;
#define ORTWELD_LOAD(suffix)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])                          \
               : "r"(uint32_t(__cvta_generic_to_shared(row))))
  if constexpr (kTransposes) {
    ORTWELD_LOAD(".trans");
  } else {
    ORTWELD_LOAD("");
  }
#undef ORTWELD_LOAD
  return f;
}

// The tensor cores would cut a float32's last bits off, which biases every sum.
template <class T>
__device__ __forceinline__ Fragment rounded(Fragment fragment) {
  if constexpr (kSame<T, float>) {
#pragma unroll
    for (uint32_t& bits : fragment.values)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
  return fragment;
}

// Adds 16 rows times 8 columns, over 32 bytes of depth.
template <class T>
__device__ __forceinline__ void multiply_add(float (&c)[4], const Fragment& a, uint32_t b0,
                                             uint32_t b1) {
#define ORTWELD_MULTIPLY(shape, type)                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, float>) {
    ORTWELD_MULTIPLY("m16n8k8", "tf32");
  } else if constexpr (kSame<T, Float16>) {
    ORTWELD_MULTIPLY("m16n8k16", "f16");
  } else {
    ORTWELD_MULTIPLY("m16n8k16", "bf16");
  }
#undef ORTWELD_MULTIPLY
}

// One step along the depth, in shared memory. Each of four warps has a quarter of the tile's sums.
template <class T, bool kIsTransposed, int kSide>
struct alignas(16) TileStage {
  // L2 sets the pace, and it delivers whole lines of 128 bytes fastest.
  static constexpr int kPack = 16 / sizeof(T), kDepth = 8 * kPack, kHalf = kSide / 2;
  // Of each 16 x 8 results, lane 4g + t has columns 2t and 2t + 1 of rows g and g + 8.
  using Sums = float[kHalf / 16][kHalf / 8][4];

  // The padding spreads what a warp reads over all banks.
  T rows[kSide][kDepth + kPack];
  T matrix[kIsTransposed ? kSide : kDepth][kIsTransposed ? kDepth + kPack : kSide + 8];

  // Each thread copies one pack of every few lines, of the rows and of the matrix.
  static constexpr int kTurns = kSide * kDepth / kPack / kTileThreads;
  static __device__ __forceinline__ int line_of(int turn, int width = kDepth) {
    return (turn * kTileThreads + threadIdx.x) / (width / kPack);
  }

  // Starts to copy the depths from `first` on. What is absent becomes zeros.
  __device__ __forceinline__ void fill(const GroupedProduct& product, const T* (&sources)[kTurns],
                                       const T* weights, int columns, int64_t first) {
    const int depth = int(lesser<int64_t>(product.depth - first, kDepth));
    const int k = threadIdx.x * kPack % kDepth, column = threadIdx.x * kPack % kSide;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int line = line_of(turn), row = line_of(turn, kSide);
      copy_pack(&rows[line][k], sources[turn] + first + k, sources[turn] != nullptr && k < depth);
      if constexpr (kIsTransposed) {
        const T* source = weights + line * product.depth + k;
        copy_pack(&matrix[line][k], source + first, line < columns && k < depth);
      } else {
        const T* source = weights + row * product.columns + column;
        copy_pack(&matrix[row][column], source + first * product.columns,
                  column < columns && row < depth);
      }
    }
  }

  __device__ __forceinline__ void multiply_on_tensor_cores(Sums& sums, int top, int left) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kDepth; k += 2 * kPack) {
      Fragment right[kHalf / 16];
#pragma unroll
      for (int j = 0; j < kHalf / 16; ++j) right[j] = rounded<T>(columns_at(k, left + 16 * j));
#pragma unroll
      for (int i = 0; i < kHalf / 16; ++i) {
        const T* row = &rows[top + 16 * i + lane % 16][k + lane / 16 * kPack];
        const Fragment a = rounded<T>(load_fragment<false>(row));
#pragma unroll
        for (int j = 0; j < kHalf / 8; ++j)
          multiply_add<T>(sums[i][j], a, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  __device__ __forceinline__ void multiply_in_float32(Sums& sums, int top, int left) const {
    top += threadIdx.x % 32 / 4;
    left += threadIdx.x % 4 * 2;
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kHalf / 8; ++i) {
#pragma unroll
        for (int j = 0; j < kHalf / 4; ++j) {
          const int column = left + j / 2 * 8 + j % 2;
          const T weight = kIsTransposed ? matrix[column][k] : matrix[k][column];
          float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = fmaf(widen(rows[top + 8 * i][k]), widen(weight), sum);
        }
      }
    }
  }

 private:
  // 16 columns. The pieces are the lower and the higher depths of 8, and then of the next 8.
  __device__ __forceinline__ Fragment columns_at(int k, int column) const {
    const int lane = threadIdx.x % 32;
    if constexpr (kIsTransposed) {
      return load_fragment<false>(
          &matrix[column + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * kPack]);
    } else if constexpr (kSame<T, float>) {
      Fragment fragment;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        fragment[j] =
            __float_as_uint(matrix[k + j % 2 * 4 + lane % 4][column + j / 2 * 8 + lane / 4]);
      return fragment;
    } else {
      return load_fragment<true>(&matrix[k + lane % 16][column + lane / 16 * 8]);
    }
  }
};

// Group g's tiles of rows start at number begin(g) / kSide + g, which leaves room for all of them
// and needs no sum over the groups. One more group, the last, has the rows whose index is bad.
template <int kSide>
__device__ __forceinline__ int32_t first_tile(const Plan& plan, int32_t group) {
  return plan.begin(group) / kSide + group;
}

template <class T, bool kIsTransposed, int kSide, bool kMayUseTensorCores>
__global__ void __launch_bounds__(kTileThreads)
    multiply_group_tiles(const __grid_constant__ GroupedProduct product, Plan plan,
                         Reporter report) {
  using Stage = TileStage<T, kIsTransposed, kSide>;
  extern __shared__ uint4 tile_memory[];
  __shared__ const T* sources[kSide];
  __shared__ int32_t positions[kSide];
  Stage* stages = reinterpret_cast<Stage*>(tile_memory);

  const int32_t across = int32_t(ceil_div(product.columns, kSide)), tile = blockIdx.x / across;
  int32_t group = 0;
  for (int32_t last = int32_t(plan.rows); group < last;) {
    const int32_t middle = last - (last - group) / 2;
    if (first_tile<kSide>(plan, middle) <= tile) {
      group = middle;
    } else {
      last = middle - 1;
    }
  }
  const int32_t slot = plan.begin(group) + (tile - first_tile<kSide>(plan, group)) * kSide;
  const int32_t rows = (group == plan.rows ? plan.count : plan.begin(group + 1)) - slot;
  if (rows <= 0) return;
  if (const int line = threadIdx.x; line < kSide) {
    positions[line] = line < rows ? plan.position(slot + line) : 0;
    const int64_t row = line < rows ? product.row_of(positions[line], report) : -1;
    sources[line] = row < 0 ? nullptr : static_cast<const T*>(product.rows) + row * product.depth;
  }
  __syncthreads();

  const int64_t column = int64_t(blockIdx.x % across) * kSide;
  const int columns = int(lesser<int64_t>(product.columns - column, kSide));
  const T* weights = static_cast<const T*>(product.matrices) +
                     group * product.depth * product.columns +
                     (kIsTransposed ? column * product.depth : column);
  const int top = threadIdx.x / 64 * Stage::kHalf, left = threadIdx.x / 32 % 2 * Stage::kHalf;
  const int steps = group == plan.rows ? 0 : int(ceil_div(product.depth, Stage::kDepth));
  const T* own_sources[Stage::kTurns];
#pragma unroll
  for (int turn = 0; turn < Stage::kTurns; ++turn)
    own_sources[turn] = sources[Stage::line_of(turn)];
  const auto fill = [&](int step) {
    const int64_t first = int64_t(step) * Stage::kDepth;
    if (step < steps)
      stages[step % kTileStages].fill(product, own_sources, weights, columns, first);
    __pipeline_commit();
  };
  for (int step = 0; step < kTileStages - 1; ++step) fill(step);
  typename Stage::Sums sums = {};
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(kTileStages - 2);
    __syncthreads();
    fill(step + kTileStages - 1);
    if (top >= rows) continue;
#if __CUDA_ARCH__ >= 800
    if constexpr (kMayUseTensorCores) {
      stages[step % kTileStages].multiply_on_tensor_cores(sums, top, left);
      continue;
    }
#endif
    stages[step % kTileStages].multiply_in_float32(sums, top, left);
  }

  // Neighbouring lanes swap halves, so that each has four adjacent results and they fill sectors.
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < Stage::kHalf / 8; ++i) {
    const int line = top + 8 * i + threadIdx.x % 32 / 4;
    const int64_t first = positions[line] * product.columns + column;
#pragma unroll
    for (int j = 0; j < Stage::kHalf / 8; j += 2) {
      Pack<float, 4> results;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const float lower = sums[i / 2][j][i % 2 * 2 + k],
                    upper = sums[i / 2][j + 1][i % 2 * 2 + k];
        const float other = __shfl_xor_sync(kWholeWarp, is_odd ? lower : upper, 1);
        results[k] = is_odd ? other : lower;
        results[k + 2] = is_odd ? upper : other;
      }
      const int at = left + 8 * (j + is_odd) + threadIdx.x % 4 / 2 * 4;
      if (sources[line] == nullptr) results = {};
      if (line < rows && at < columns) store_results<T>(product, first + at, results);
    }
  }
}

}  // namespace ortweld::cuda
