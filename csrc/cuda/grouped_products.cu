// Few rows each read their own matrix, with no sort. Many are sorted by group, and share tiles.
#include <algorithm>
#include <bit>

#include "cuda/grouped_products.h"
#include "cuda/grouped_tiles.cuh"
#include "cuda/index_check.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

// The loads that a thread starts before it waits for the first.
constexpr int kInFlight = 8;

// An item is one result, or a pack of them where those lie side by side in the matrix. Its depth is
// shared among `slices` threads, which are neighbours only if they then read neighbouring weights.
template <class Row, class Weight, int kPack, bool kIsTransposed>
__global__ void __launch_bounds__(kBlockThreads)
    multiply_each_row(const __grid_constant__ GroupedProduct product, int slices, Reporter report) {
  constexpr int kResults = kIsTransposed ? 1 : kPack, kTaken = kIsTransposed ? kPack : 1;
  const int items = kBlockThreads / slices;
  const int slice = kIsTransposed ? threadIdx.x % slices : threadIdx.x / items;
  const int item = kIsTransposed ? threadIdx.x / slices : threadIdx.x % items;
  const int64_t result = (int64_t(blockIdx.x) * items + item) * kResults;
  const int64_t position = result / product.columns, column = result - position * product.columns;
  const bool is_inside = position < product.count;
  const int64_t group = is_inside ? product.group_of(position, report) : -1;
  const int64_t row = is_inside ? product.row_of(position, report) : -1;

  auto sums = Pack<float, kResults>::repeat(0);
  const int64_t depth = group < 0 || row < 0 ? 0 : product.depth;
  const int64_t first = group * depth * product.columns + column * (kIsTransposed ? depth : 1);
  const int64_t stride = kIsTransposed ? 1 : product.columns;
  const int step = slices * kTaken;
  for (int64_t k = slice * kTaken; k < depth; k += kInFlight * step) {
    Pack<Weight, kPack> weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = k + i * step;
      if (at < depth) weights[i] = Pack<Weight, kPack>::load(product.matrices, first + at * stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (k + i * step >= depth) continue;
      const auto x = Pack<Row, kTaken>::load(product.rows, row * depth + k + i * step);
#pragma unroll
      for (int j = 0; j < kPack; ++j)
        sums[j % kResults] = fmaf(widen(x[j % kTaken]), widen(weights[i][j]), sums[j % kResults]);
    }
  }

  if constexpr (kIsTransposed) {
    for (int apart = slices / 2; apart > 0; apart /= 2)
      sums[0] += __shfl_xor_sync(kWholeWarp, sums[0], apart);
  } else {
    __shared__ Pack<float, kResults> partials[kBlockThreads];
    for (int half = slices / 2; half > 0; half /= 2) {
      if (slice >= half && slice < 2 * half) partials[threadIdx.x] = sums;
      __syncthreads();
      if (slice >= half) continue;
#pragma unroll
      for (int j = 0; j < kResults; ++j) sums[j] += partials[threadIdx.x + half * items][j];
    }
  }
  if (is_inside && slice == 0) store_results<Weight>(product, result, sums);
}

template <class Row, class Weight, int kPack, bool kIsTransposed>
void launch_rows(cudaStream_t stream, const GroupedProduct& product, Reporter report) {
  constexpr int64_t kEnoughThreads = 1 << 18, kWarpSlices = 32, kBlockSlices = 64;
  const int64_t items = product.count * product.columns / (kIsTransposed ? 1 : kPack);
  const int64_t wanted =
      kIsTransposed ? lesser(product.depth / kPack, kWarpSlices)
                    : std::min({ceil_div(kEnoughThreads, items), kBlockSlices, product.depth});
  const int slices = int(std::bit_floor(uint64_t(wanted)));
  launch(multiply_each_row<Row, Weight, kPack, kIsTransposed>, items * slices, stream, product,
         slices, report);
}

using SmallTile = TileShape<64, 64, 32, 32, 3>;
using LargeTile = TileShape<128, 256, 64, 64, 3>;

template <class T, bool kIsTransposed, class Tile, bool kMayUseTensorCores>
void launch_tiles(cudaStream_t stream, const GroupedProduct& product, const Plan& plan,
                  Reporter report) {
  const auto kernel = multiply_group_tiles<T, kIsTransposed, Tile, kMayUseTensorCores>;
  constexpr int kBytes = Tile::kStages * sizeof(TileStage<T, kIsTransposed, Tile>);
  const int64_t blocks =
      (plan.count / Tile::kRows + plan.rows + 1) * ceil_div(product.columns, Tile::kColumns);
  require(blocks <= INT32_MAX, "the tensor is too large for one launch");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  kernel<<<unsigned(blocks), Tile::kThreads, kBytes, stream>>>(product, plan, report);
  check(cudaGetLastError());
}

// A sort takes as long as reading this much, and tiny matrices would leave a tile almost empty.
bool gains_by_sorting(const GroupedProduct& product) {
  constexpr int64_t kSortBytes = 32 << 20, kLeastElements = 1024;
  const int64_t elements = product.depth * product.columns;
  const int64_t repeated_reads = product.count - product.matrix_count;
  return elements >= kLeastElements &&
         repeated_reads > kSortBytes / (elements * size_of(product.matrix_type));
}

// Large tiles read a third as much from L2. They gain even if they are half empty, but each
// multiprocessor holds only one.
template <class T, bool kIsTransposed>
bool fills_large_tiles(const GroupedProduct& product) {
  constexpr int64_t kBytes = LargeTile::kStages * sizeof(TileStage<T, kIsTransposed, LargeTile>);
  constexpr int64_t kRowListBytes = LargeTile::kRows * (sizeof(void*) + sizeof(int32_t));
  const int64_t down = greater(product.count / LargeTile::kRows, product.matrix_count);
  const int64_t across = ceil_div(product.columns, LargeTile::kColumns);
  const bool has_rows = 2 * product.count >= LargeTile::kRows * product.matrix_count;
  const bool has_columns = 3 * product.columns >= 2 * across * LargeTile::kColumns;
  return has_rows && has_columns &&
         4 * down * across >= 3 * device_attribute(cudaDevAttrMultiProcessorCount) &&
         kBytes + kRowListBytes <= device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

template <class T, bool kIsTransposed>
void multiply_sorted(Context& context, const GroupedProduct& product, const Plan& plan) {
  const cudaStream_t stream = stream_of(context);
  IndexCheck index_check(stream, product.checks_sources);
  const Reporter report = index_check.reporter();
  if (kSame<T, float> && !context.allows_tf32()) {
    launch_tiles<float, kIsTransposed, SmallTile, false>(stream, product, plan, report);
  } else if (fills_large_tiles<T, kIsTransposed>(product)) {
    launch_tiles<T, kIsTransposed, LargeTile, true>(stream, product, plan, report);
  } else {
    launch_tiles<T, kIsTransposed, SmallTile, true>(stream, product, plan, report);
  }
  index_check.finish();
}

template <class Row, class Weight, bool kIsTransposed>
void multiply_as(Context& context, Device& device, const GroupedProduct& product) {
  constexpr int kPack = 16 / sizeof(Weight);
  const bool has_packs = product.depth % kPack == 0 && product.columns % kPack == 0 &&
                         is_aligned(product.rows) && is_aligned(product.matrices) &&
                         is_aligned(product.output);
  if (kSame<Row, Weight> && has_packs && gains_by_sorting(product)) {
    const Plan& plan = product.sort_by_group(context, device);
    return multiply_sorted<Weight, kIsTransposed>(context, product, plan);
  }
  const cudaStream_t stream = stream_of(context);
  IndexCheck index_check(stream, product.checks_groups || product.checks_sources);
  if (has_packs) {
    launch_rows<Row, Weight, kPack, kIsTransposed>(stream, product, index_check.reporter());
  } else {
    launch_rows<Row, Weight, 1, kIsTransposed>(stream, product, index_check.reporter());
  }
  index_check.finish();
}

template <class Row, class Weight>
void multiply_as(Context& context, Device& device, const GroupedProduct& product) {
  if (product.is_transposed) return multiply_as<Row, Weight, true>(context, device, product);
  multiply_as<Row, Weight, false>(context, device, product);
}

template <class Weight>
void multiply_by(Context& context, Device& device, const GroupedProduct& product) {
  for (DType type : {product.row_type, product.output_type}) {
    require(type == DType::f32 || type == product.matrix_type, "a product with matrices of ",
            product.matrix_type, " cannot take or give ", type);
  }
  if (product.row_type == DType::f32) return multiply_as<float, Weight>(context, device, product);
  multiply_as<Weight, Weight>(context, device, product);
}

}  // namespace

void multiply_groups(Context& context, Device& device, const GroupedProduct& product) {
  if (product.matrix_type == DType::f16) return multiply_by<Float16>(context, device, product);
  if (product.matrix_type == DType::bf16) return multiply_by<BFloat16>(context, device, product);
  multiply_by<float>(context, device, product);
}

}  // namespace ortweld::cuda
