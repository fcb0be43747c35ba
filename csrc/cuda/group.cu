// Builds a Plan: find each position's row, sort stably by row, and find where each row begins.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ortweld::cuda {
namespace {

// Each block writes to the host at most once, so there must not be too many.
constexpr int64_t kMaxKeyThreads = 1024 * kBlockThreads;

__global__ void find_keys(const __grid_constant__ Destinations destinations, uint32_t rows,
                          uint32_t* keys, int32_t* positions, Reporter report) {
  const auto key_at = [&](int64_t position) {
    const int64_t row = destinations.row(destinations.locate(position), report);
    return row < 0 ? rows : uint32_t(row);
  };
  bool descends = false;
  for (int64_t k = thread_number(); k < destinations.count; k += int64_t(gridDim.x) * blockDim.x) {
    const uint32_t key = keys[k] = key_at(k);
    positions[k] = int32_t(k);
    if (report.findings != nullptr && !descends && k > 0) descends = key_at(k - 1) > key;
  }
  if (__syncthreads_or(descends) && threadIdx.x == 0) report.findings->unsorted = 1;
}

__global__ void find_offsets(const uint32_t* keys, int32_t count, int64_t rows, int32_t* offsets) {
  const int64_t row = thread_number();
  if (row > rows) return;
  int32_t low = 0, high = count;
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    if (keys[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  offsets[row] = low;
}

constexpr int kSlotsPerThread = 4;

__global__ void search_owners(Plan plan, int32_t* owners) {
  const int64_t first = thread_number() * kSlotsPerThread;
  if (first >= plan.count) return;
  const int32_t rows = int32_t(plan.rows);
  Pack<int32_t, kSlotsPerThread> found;
  int32_t row = 0;
#pragma unroll
  for (int k = 0; k < kSlotsPerThread; ++k) {
    // The first row that ends after the slot. Mostly it is the last slot's, or the next.
    const auto ends_after = [&](int32_t candidate) {
      return plan.begin(candidate + 1) > first + k;
    };
    int32_t high = row + 1 < rows && ends_after(row + 1) ? row + 1 : rows;
    while (row < high) {
      const int32_t middle = row + (high - row) / 2;
      if (ends_after(middle)) {
        high = middle;
      } else {
        row = middle + 1;
      }
    }
    found[k] = row < rows ? row : -1;
  }
  found.store(owners, first);
}

}  // namespace

const int32_t* find_owners(Context& context, const Plan& plan) {
  const int64_t threads = ceil_div(plan.count, kSlotsPerThread);
  int32_t* owners = context.scratch_array<int32_t>(threads * kSlotsPerThread);
  launch(search_owners, threads, stream_of(context), plan, owners);
  return owners;
}

void group(Context& context, const Destinations& destinations, int64_t rows, IndexPolicy policy,
           std::atomic<bool>& was_sorted, int32_t* offsets, int32_t* order) {
  require_plannable(destinations.count, rows);
  const cudaStream_t stream = stream_of(context);
  const int32_t count = int32_t(destinations.count);
  const int bits = greater(int(std::bit_width(uint64_t(rows))), 1);
  cub::DoubleBuffer<uint32_t> keys(context.scratch_array<uint32_t>(count), nullptr);
  cub::DoubleBuffer<int32_t> positions(order, context.scratch_array<int32_t>(count));
  // Each pass of 8 bits swaps the buffers, and ending in `order` saves a copy.
  positions.selector = int(ceil_div(bits, 8) % 2);
  IndexCheck index_check(stream, policy.check && count > 0, policy.skips_padding);
  launch(find_keys, lesser<int64_t>(count, kMaxKeyThreads), stream, destinations, uint32_t(rows),
         keys.Current(), positions.Current(), index_check.reporter());
  const bool waits_first = was_sorted;
  if (!waits_first) index_check.mark_end();

  keys.d_buffers[1] = context.scratch_array<uint32_t>(count);
  size_t bytes = 0;
  check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, keys, positions, count, 0, bits, stream));
  void* workspace = context.scratch(bytes);
  if (waits_first) index_check.finish();
  if (count > 0 && !index_check.known_sorted()) {
    check(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, positions, count, 0, bits, stream));
  }
  if (positions.Current() != order)
    copy(stream, DType::i32, positions.Current(), {{count}, {{1}}}, order);
  launch(find_offsets, rows + 1, stream, keys.Current(), count, rows, offsets);
  // With the sort queued, the GPU stays busy through this wait.
  index_check.finish();
  was_sorted = index_check.known_sorted();
}

}  // namespace ortweld::cuda
