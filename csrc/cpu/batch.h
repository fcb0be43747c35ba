// Positions are visited a batch at a time.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/simd.h"

namespace ortweld::cpu {

// The row numbers of rows that lie one after another.
inline constexpr auto kCounting = [] {
  std::array<int64_t, Batch::kCapacity + kLookAhead> numbers;
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}();

template <class Visit>
void for_each_batch(Range positions, Visit&& visit) {
  Batch batch;
  for (; positions.begin < positions.end; positions.begin += batch.size) {
    batch.size = int(lesser<int64_t>(Batch::kCapacity, positions.size()));
    batch.first_slot = positions.begin;
    visit(batch);
  }
}

template <class Visit>
void for_each_batch(const Plan& plan, Range rows, Visit&& visit) {
  Batch batch;
  for (int32_t slot = plan.begin(rows.begin), end = plan.begin(rows.end); slot < end;
       slot += batch.size) {
    batch.size = lesser(Batch::kCapacity, end - slot);
    batch.first_slot = slot;
    simd().scatters.list_slots(plan, rows, batch);
    rows.begin = batch.owners[batch.size - 1];
    visit(batch);
  }
}

// The rows that a checked index names for n of its entries, and kLookAhead more that are valid.
inline void look_up_run(const RowIndex& index, int64_t limit, int64_t first, int n, int64_t* rows) {
  n += kLookAhead;
  const int64_t end = index.length == 1 ? first + n : lesser(first + n, index.length);
  simd().scatters.find_rows(row_destinations(index, end, limit), {first, end}, rows);
  std::fill(rows + (end - first), rows + n, 0);
}

}  // namespace ortweld::cpu
