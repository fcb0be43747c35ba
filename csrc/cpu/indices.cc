#include "cpu/indices.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <numeric>

#include "cpu/batch.h"

namespace ortweld::cpu {
namespace {

constexpr int64_t kIndicesPerTask = 1 << 15;

// Whether test(range) holds throughout. Tasks that start after a failure do nothing.
template <class Test>
bool all_ranges(Context& context, int64_t count, int64_t grain, Test&& test) {
  std::atomic<bool> holds = true;
  parallel_ranges(context, count, grain, [&](Range range) {
    if (holds.load(std::memory_order_relaxed) && !test(range)) holds = false;
  });
  return holds;
}

// False if an index is out of range.
bool find_keys(const Destinations& destinations, Range positions, int32_t* keys) {
  bool valid = true;
  for_each_batch(positions, [&](const Batch& batch) {
    Batch::Numbers rows;
    const int64_t first = batch.first_slot;
    valid &= simd().scatters.find_rows(destinations, {first, first + batch.size}, rows);
    std::copy_n(rows, batch.size, keys + first);
  });
  return valid;
}

// False if the keys do not ascend. Bags and batches of graphs come so.
bool group_sorted(const int32_t* keys, int32_t count, int64_t rows, int32_t* offsets,
                  int32_t* order) {
  constexpr int32_t kPiece = 1024;  // long enough to vectorize, and short enough to stop soon
  for (int32_t first = 1; first < count; first += kPiece) {
    int32_t signs = 0;
    for (int32_t k = first; k < lesser(first + kPiece, count); ++k) signs |= keys[k] - keys[k - 1];
    if (signs < 0) return false;
  }
  if (rows > 8 * int64_t(count)) {
    int32_t* next = offsets;
    for (int32_t k = 0; k < count; ++k) next = std::fill_n(next, offsets + keys[k] + 1 - next, k);
    std::fill(next, offsets + rows + 1, count);
  } else {
    std::fill_n(offsets, rows + 1, 0);
    for (int32_t k = 0; k < count; ++k) offsets[keys[k] + 1] = k + 1;
    std::partial_sum(offsets, offsets + rows + 1, offsets, std::ranges::max);
  }
  std::iota(order, order + count, 0);
  return true;
}

// A counting sort in two parallel steps, in which no task writes near another. Each chunk of
// positions is dealt into bands of rows, and then each band sorts what the chunks hold for it.
// `offsets` starts as zeros.
void sort_in_bands(Context& context, const int32_t* keys, int32_t count, int64_t rows,
                   int32_t* offsets, int32_t* order) {
  constexpr int kBandsLog = 5, kBands = 1 << kBandsLog;
  struct Entry {
    int32_t key, position;
  };
  using Bounds = std::array<int32_t, kBands + 1>;
  const int shift = greater(int(std::bit_width(uint64_t(rows - 1))) - kBandsLog, 0);
  const int64_t grain = greater<int64_t>(4096, ceil_div(count, 64));
  Entry* dealt = context.scratch_array<Entry>(count);
  std::vector<Bounds> chunks(ceil_div(count, grain));
  parallel_ranges(context, count, grain, [&](Range range) {
    Bounds bounds{int32_t(range.begin)};
    for (int64_t k = range.begin; k < range.end; ++k) ++bounds[keys[k] >> shift];
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    for (int64_t k = range.end - 1; k >= range.begin; --k) {
      dealt[--bounds[keys[k] >> shift]] = {keys[k], int32_t(k)};
    }
    chunks[range.begin / grain] = bounds;
  });
  parallel_ranges(context, rows, int64_t(1) << shift, [&](Range span) {
    const int64_t band = span.begin >> shift;
    for (const Bounds& bounds : chunks) {
      offsets[span.begin] += bounds[band] - bounds[0];
      for (int32_t k = bounds[band], end = bounds[band + 1]; k < end; ++k) ++offsets[dealt[k].key];
    }
    std::partial_sum(offsets + span.begin, offsets + span.end, offsets + span.begin);
    for (auto bounds = chunks.rbegin(); bounds != chunks.rend(); ++bounds) {
      for (int32_t k = (*bounds)[band + 1] - 1, first = (*bounds)[band]; k >= first; --k) {
        order[--offsets[dealt[k].key]] = dealt[k].position;
      }
    }
  });
  offsets[rows] = count;
}

}  // namespace

void check_indices(Context& context, IndexArray index, int64_t count, int64_t limit) {
  const bool valid = all_ranges(context, count, kIndicesPerTask, [&](Range range) {
    return simd().scatters.are_in_range(index, range, limit);
  });
  for (int64_t k = 0; !valid && k < count; ++k) {
    if (normalize(index[k], limit) < 0) fail_on_index(index[k], limit);
  }
}

void check_indices(Context& context, const Destinations& destinations) {
  if (destinations.count == 0) return;
  if (destinations.components == 1) {
    const int64_t stored = destinations.locate(destinations.count - 1).index_offset + 1;
    return check_indices(context, destinations.index, stored, destinations.limits[0]);
  }
  const bool valid =
      all_ranges(context, destinations.count, 16 * Batch::kCapacity, [&](Range range) {
        int64_t rows[16 * Batch::kCapacity];
        return simd().scatters.find_rows(destinations, range, rows);
      });
  for (int64_t position = 0; !valid && position < destinations.count; ++position) {
    destinations.row(destinations.locate(position), fail_on_index);
  }
}

bool repeats_along_rows(Context& context, IndexArray index, int64_t rows, int64_t width) {
  return all_ranges(context, rows, ceil_div(kIndicesPerTask, width), [&](Range range) {
    return visit_index(index, [&](const auto* values) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const auto* first = values + row * width;
        if (!std::equal(first + 1, first + width, first)) return false;
      }
      return true;
    });
  });
}

bool group(Context& context, const Destinations& destinations, int64_t rows, int32_t* offsets,
           int32_t* order) {
  require_plannable(destinations.count, rows);
  const int32_t count = int32_t(destinations.count);
  int32_t* keys = context.scratch_array<int32_t>(count);
  const auto find = [&](Range range) { return find_keys(destinations, range, keys); };
  if (!all_ranges(context, count, kIndicesPerTask, find)) check_indices(context, destinations);

  if (group_sorted(keys, count, rows, offsets, order)) return true;
  std::fill_n(offsets, rows + 1, 0);
  if (count >= kIndicesPerTask) {
    sort_in_bands(context, keys, count, rows, offsets, order);
    return false;
  }
  // A counting sort. Filling each row from its end leaves the offsets at the rows' beginnings.
  for (int32_t k = 0; k < count; ++k) ++offsets[keys[k]];
  std::partial_sum(offsets, offsets + rows + 1, offsets);
  for (int32_t k = count - 1; k >= 0; --k) order[--offsets[keys[k]]] = k;
  return false;
}

std::vector<Range> split_rows(const Plan& plan, int64_t rows, int64_t grain) {
  const auto work_before = [&](int64_t row) { return plan.begin(row) + row; };
  const int64_t share = greater(grain, (plan.count + rows) / 512);
  std::vector<Range> ranges;
  for (int64_t row = 0; row < rows; row = ranges.back().end) {
    // A search for the last end at which the work since `row` is within the share.
    int64_t end = row + 1;
    for (int64_t high = lesser(rows, row + share); end < high;) {
      const int64_t middle = (end + high + 1) / 2;
      if (work_before(middle) - work_before(row) <= share) {
        end = middle;
      } else {
        high = middle - 1;
      }
    }
    ranges.push_back({row, end});
  }
  return ranges;
}

}  // namespace ortweld::cpu
