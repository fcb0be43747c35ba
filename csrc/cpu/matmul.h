// Products of matrices. The order of each sum depends on the shapes, not on the number of threads.
#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// Of a product of few rows.
inline int64_t weights_per_task(int64_t rows) { return (96 << 10) / ceil_div(rows, 2); }

inline int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// The `count` or fewer that come after a range, up to an end.
inline Range after(Range range, int64_t count, int64_t end) {
  return {range.end, lesser(end, range.end + count)};
}

// The shortest range that holds `added`, and all that `range` holds.
inline Range hull(Range range, Range added) {
  if (range.size() == 0) return added;
  return {lesser(range.begin, added.begin), greater(range.end, added.end)};
}

Prefetcher prefetcher_of(Block block);

// The fastest way to multiply bf16 that ORTWELD_BF16 allows.
class Bf16Choice {
 public:
  Bf16Choice();  // throws if the variable names no way
  const Microkernel& for_type(DType factors) const;
  auto operator<=>(const Bf16Choice&) const = default;

 private:
  size_t cap_;
};

// `out` is dense.
void widen(const Block& block, float* out);

// The same, and faster for a transposed block. `out` has room for it twice.
void widen_with_spare(const Block& block, float* out);

// A few rows times a matrix with dense rows, on all threads. `out` is dense.
void stream(Context& context, const Block& left, const Block& right, float* out);

}  // namespace ortweld::cpu
