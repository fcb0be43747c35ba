// A block multiplies a tile: some of one group's rows, times some of its matrix's columns.
// The rows are gathered into shared memory, and the results go back to their positions.
#pragma once

#include <cuda_pipeline.h>

#include "core/grouped_product.h"
#include "cuda/findings.h"
#include "cuda/tensor_cores.cuh"

namespace ortweld::cuda {

// A block's tile of results, each warp's part of that, and how many steps along the depth lie in
// shared memory at once.
template <int kHeight, int kWidth, int kWarpHeight, int kWarpWidth, int kSteps>
struct TileShape {
  static constexpr int kRows = kHeight, kColumns = kWidth;
  static constexpr int kWarpRows = kWarpHeight, kWarpColumns = kWarpWidth;
  static constexpr int kStages = kSteps;
  static constexpr int kThreads = kRows / kWarpRows * (kColumns / kWarpColumns) * 32;
};

// nvcc merges plain stores on two sides of a branch, and cuts them into elements to do so.
template <class T, int kLength>
__device__ __forceinline__ void store_whole(const Pack<T, kLength>& pack, void* base,
                                            int64_t offset) {
  using Bits = BitsOf<Pack<T, lesser<int>(kLength, 16 / sizeof(T))>>;
  const auto pieces = bit_cast<Pack<Bits, sizeof(pack) / sizeof(Bits)>>(pack);
  auto* first = reinterpret_cast<Bits*>(static_cast<T*>(base) + offset);
#pragma unroll
  for (Bits piece : pieces.values) __stwb(first++, piece);
}

// `T` is the matrices' type.
template <class T, int kLength>
__device__ __forceinline__ void store_results(const GroupedProduct& product, int64_t offset,
                                              const Pack<float, kLength>& sums) {
  if (product.output_type == DType::f32) return store_whole(sums, product.output, offset);
  Pack<T, kLength> rounded;
#pragma unroll
  for (int k = 0; k < kLength; ++k) rounded[k] = narrow<T>(sums[k]);
  store_whole(rounded, product.output, offset);
}

// One step along the depth, in shared memory.
template <class T, bool kIsTransposed, class Tile>
struct alignas(16) TileStage {
  // L2 sets the pace, and it delivers whole lines of 128 bytes fastest.
  static constexpr int kPack = 16 / sizeof(T), kDepth = 8 * kPack;
  // The tensor cores take it in so many slices.
  static constexpr int kSlices = 4, kSliceDepth = kDepth / kSlices;
  static constexpr int kDown = Tile::kWarpRows / 16, kAcross = Tile::kWarpColumns / 16;
  // Of each 16 x 8 results, lane 4g + t has columns 2t and 2t + 1 of rows g and g + 8.
  using Sums = float[kDown][2 * kAcross][4];

  // A warp's factors for one slice.
  struct Slice {
    Fragment lefts[kDown], rights[kAcross];

    __device__ __forceinline__ void add_to(Sums& sums) {
#pragma unroll
      for (Fragment& right : rights) right = rounded<T>(right);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const Fragment left = rounded<T>(lefts[i]);
#pragma unroll
        for (int j = 0; j < 2 * kAcross; ++j)
          multiply_add<T>(sums[i][j], left, rights[j / 2][j % 2 * 2], rights[j / 2][j % 2 * 2 + 1]);
      }
    }
  };

  // The padding spreads what a warp reads over all banks.
  T rows[Tile::kRows][kDepth + kPack];
  T matrix[kIsTransposed ? Tile::kColumns : kDepth]
          [kIsTransposed ? kDepth + kPack : Tile::kColumns + 8];

  __device__ __forceinline__ Slice load_slice(int number, int top, int left) const {
    const int lane = threadIdx.x % 32, k = number * kSliceDepth;
    Slice slice;
#pragma unroll
    for (int j = 0; j < kAcross; ++j) slice.rights[j] = columns_at(k, left + 16 * j);
#pragma unroll
    for (int i = 0; i < kDown; ++i)
      slice.lefts[i] = load_fragment<false>(&rows[top + 16 * i + lane % 16][k + lane / 16 * kPack]);
    return slice;
  }

  __device__ __forceinline__ void multiply_in_float32(Sums& sums, int top, int left) const {
    top += threadIdx.x % 32 / 4;
    left += threadIdx.x % 4 * 2;
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
        for (int j = 0; j < 4 * kAcross; ++j) {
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

// A thread's part in filling the stages: one pack of every few lines, of the rows and of the
// matrix.
template <class T, bool kIsTransposed, class Tile>
class TileCopier {
  using Stage = TileStage<T, kIsTransposed, Tile>;
  static constexpr int kPack = Stage::kPack, kDepth = Stage::kDepth, kThreads = Tile::kThreads;
  static constexpr int kRowPacks = kDepth / kPack, kRowsAtOnce = kThreads / kRowPacks;
  static constexpr int kLinePacks = kIsTransposed ? kRowPacks : Tile::kColumns / kPack;
  static constexpr int kLinesAtOnce = kThreads / kLinePacks;
  static constexpr int kRowTurns = Tile::kRows / kRowsAtOnce;
  static constexpr int kLineTurns = (kIsTransposed ? Tile::kColumns : kDepth) / kLinesAtOnce;

 public:
  // `weights` is the tile's first, and it has so many columns.
  __device__ __forceinline__ TileCopier(const GroupedProduct& product, const T* const* sources,
                                        const T* weights, int columns)
      : line_stride_(kIsTransposed ? product.depth : product.columns),
        weights_(weights + line_ * line_stride_ + place_),
        columns_(columns) {
#pragma unroll
    for (int turn = 0; turn < kRowTurns; ++turn) rows_[turn] = sources[turn * kRowsAtOnce + row_];
  }

  // Starts one of kParts parts of the copies for `depth` depths from `first` on. What is absent
  // becomes zeros.
  template <int kParts>
  __device__ __forceinline__ void fill(int part, Stage& stage, int64_t first, int depth) const {
#pragma unroll
    for (int turn = 0; turn < kRowTurns + kLineTurns; ++turn) {
      if (turn * kParts / (kRowTurns + kLineTurns) != part) continue;
      if (turn < kRowTurns) {
        const bool is_inside = rows_[turn] != nullptr && k_ < depth;
        copy_pack(&stage.rows[turn * kRowsAtOnce + row_][k_], rows_[turn] + (first + k_),
                  is_inside);
        continue;
      }
      const int lines = (turn - kRowTurns) * kLinesAtOnce, line = lines + line_;
      const T* source = weights_ + first * (kIsTransposed ? 1 : line_stride_);
      const bool is_inside =
          kIsTransposed ? line < columns_ && place_ < depth : place_ < columns_ && line < depth;
      copy_pack(&stage.matrix[line][place_], source + lines * line_stride_, is_inside);
    }
  }

 private:
  const int row_ = threadIdx.x / kRowPacks, k_ = threadIdx.x % kRowPacks * kPack;
  const int line_ = threadIdx.x / kLinePacks, place_ = threadIdx.x % kLinePacks * kPack;
  const int64_t line_stride_;
  const T* const weights_;
  const int columns_;
  const T* rows_[kRowTurns];
};

// Adds up a warp's part of the tile, while later steps are copied. A warp without rows does so too,
// since a branch would keep the compiler from spreading the loads among the multiplications.
template <bool kUsesTensorCores, int kStages, class Stage, class Copier>
__device__ __forceinline__ void accumulate(typename Stage::Sums& sums, Stage* stages,
                                           const Copier& copier, int64_t depth, int top, int left) {
  constexpr int kDepth = Stage::kDepth, kSlices = Stage::kSlices;
  const auto depth_from = [&](int64_t first) {
    return int(lesser<int64_t>(depth - first, kDepth));
  };
  const auto after = [](int stage) { return stage + 1 == kStages ? 0 : stage + 1; };
  const auto await_next = [] {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) {
    copier.template fill<1>(0, stages[stage], stage * kDepth, depth_from(stage * kDepth));
    __pipeline_commit();
  }
  await_next();
  typename Stage::Slice slices[2];
  if constexpr (kUsesTensorCores) slices[0] = stages[0].load_slice(0, top, left);
  int current = 0, spent = kStages - 1;
  for (int64_t first = 0; first < depth; first += kDepth) {
    const int64_t ahead = first + (kStages - 1) * kDepth;
    if constexpr (!kUsesTensorCores) stages[current].multiply_in_float32(sums, top, left);
    // Each slice is loaded while the one before is multiplied, across the steps too.
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice + 1 == kSlices) {
        __pipeline_commit();
        await_next();
        spent = current;
        current = after(current);
      }
      if constexpr (kUsesTensorCores)
        slices[(slice + 1) % 2] = stages[current].load_slice((slice + 1) % kSlices, top, left);
      copier.template fill<kSlices - 1>(slice, stages[spent], ahead, depth_from(ahead));
      if constexpr (kUsesTensorCores) slices[slice % 2].add_to(sums);
    }
  }
  __pipeline_wait_prior(0);
  __syncthreads();
}

// Group g's tiles of rows start at number begin(g) / kRows + g, which leaves room for all of them
// and needs no sum over the groups. One more group, the last, has the rows whose index is bad.
template <int kRows>
__device__ __forceinline__ int32_t first_tile(const Plan& plan, int32_t group) {
  return plan.begin(group) / kRows + group;
}

// The lanes try 32 groups at once, since each try waits for memory.
template <int kRows>
__device__ __forceinline__ int32_t group_of_tile(const Plan& plan, int32_t tile) {
  int32_t group = 0;
  for (int64_t later = plan.rows; later > 0;) {
    const int64_t spacing = ceil_div(later, 32), tried = group + (threadIdx.x % 32 + 1) * spacing;
    const bool has_begun = tried <= plan.rows && first_tile<kRows>(plan, int32_t(tried)) <= tile;
    group += int32_t(__popc(__ballot_sync(kWholeWarp, has_begun)) * spacing);
    later = spacing - 1;
  }
  return group;
}

template <class T, bool kIsTransposed, class Tile, bool kMayUseTensorCores>
__global__ void __launch_bounds__(Tile::kThreads)
    multiply_group_tiles(const __grid_constant__ GroupedProduct product, Plan plan,
                         Reporter report) {
  using Stage = TileStage<T, kIsTransposed, Tile>;
  constexpr int kRows = Tile::kRows, kWarpsAcross = Tile::kColumns / Tile::kWarpColumns;
  extern __shared__ uint4 tile_memory[];
  __shared__ const T* sources[kRows];
  __shared__ int32_t positions[kRows];

  const int32_t across = int32_t(ceil_div(product.columns, Tile::kColumns));
  const int32_t tile = blockIdx.x / across, group = group_of_tile<kRows>(plan, tile);
  const int32_t slot = plan.begin(group) + (tile - first_tile<kRows>(plan, group)) * kRows;
  const int32_t rows = (group == plan.rows ? plan.count : plan.begin(group + 1)) - slot;
  if (rows <= 0) return;
  if (const int line = threadIdx.x; line < kRows) {
    positions[line] = line < rows ? plan.position(slot + line) : 0;
    const int64_t row = line < rows ? product.row_of(positions[line], report) : -1;
    sources[line] = row < 0 ? nullptr : static_cast<const T*>(product.rows) + row * product.depth;
  }
  __syncthreads();

  const int64_t column = int64_t(blockIdx.x % across) * Tile::kColumns;
  const int columns = int(lesser<int64_t>(product.columns - column, Tile::kColumns));
  const T* weights = static_cast<const T*>(product.matrices) +
                     group * product.depth * product.columns +
                     (kIsTransposed ? column * product.depth : column);
  const int warp = threadIdx.x / 32;
  const int top = warp / kWarpsAcross * Tile::kWarpRows;
  const int left = warp % kWarpsAcross * Tile::kWarpColumns;
  const TileCopier<T, kIsTransposed, Tile> copier(product, sources, weights, columns);
  typename Stage::Sums sums = {};
#if __CUDA_ARCH__ >= 800
  constexpr bool kUsesTensorCores = kMayUseTensorCores;
#else
  constexpr bool kUsesTensorCores = false;
#endif
  accumulate<kUsesTensorCores, Tile::kStages>(sums, reinterpret_cast<Stage*>(tile_memory), copier,
                                              group == plan.rows ? 0 : product.depth, top, left);

  // A warp's sums pass through the spent stages, 16 rows at a time, so that it stores whole lines.
  constexpr int kPack = Stage::kPack, kPacks = Tile::kWarpColumns / kPack;
  using Strip = float[16][Tile::kWarpColumns + 8];
  static_assert(Tile::kThreads / 32 * sizeof(Strip) <= sizeof(Stage));
  Strip& strip = reinterpret_cast<Strip*>(tile_memory)[warp];
  const int lane = threadIdx.x % 32, at = lane % kPacks * kPack;
#pragma unroll
  for (int i = 0; i < Stage::kDown; ++i) {
#pragma unroll
    for (int j = 0; j < 4 * Stage::kAcross; ++j) {
      const float* pair = &sums[i][j / 2][j % 2 * 2];
      Pack<float, 2>{pair[0], pair[1]}.store(strip[j % 2 * 8 + lane / 4], j / 2 * 8 + lane % 4 * 2);
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 16; first += 32 / kPacks) {
      const int row = first + lane / kPacks, line = top + 16 * i + row;
      auto results = Pack<float, kPack>::load(strip[row], at);
      if (sources[line] == nullptr) results = {};
      if (line < rows && left + at < columns)
        store_results<T>(product, positions[line] * product.columns + column + left + at, results);
    }
    __syncwarp();
  }
}

}  // namespace ortweld::cuda
