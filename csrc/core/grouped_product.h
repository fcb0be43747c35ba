// Rows times the matrix that an index chooses for each of them, as for experts or edge types.
#pragma once

#include "core/device.h"

namespace ortweld {

// output[p] = rows[row_of(p)] x matrices[group_of(p)], accumulated in float32.
struct GroupedProduct {
  int64_t count, depth, columns;  // none of them is 0
  void* output;
  DType output_type;  // f32, or that of the matrices

  const void* rows;
  DType row_type;
  int64_t row_count;
  IndexArray sources;   // of a gather before the product. Without data, the rows are in order
  int64_t row_repeats;  // how many positions in succession read one row

  const void* matrices;
  DType matrix_type;
  bool is_transposed;  // each is stored as [columns, depth]
  int64_t matrix_count;
  IndexArray groups;
  int64_t group_repeats;

  // On CUDA, whether to wait and learn of a bad index. One that is not reported gives zeros.
  bool checks_sources, checks_groups;
  Plan* grouping;  // shared by a run's products with these groups, and made by the first to sort

  // These two give -1 after calling on_bad(index, limit).
  template <class OnBad>
  ORTWELD_INLINE int64_t row_of(int64_t position, OnBad&& on_bad) const {
    const int64_t entry = row_repeats == 1 ? position : position / row_repeats;
    return sources.data == nullptr ? entry : checked(sources[entry], row_count, on_bad);
  }
  template <class OnBad>
  ORTWELD_INLINE int64_t group_of(int64_t position, OnBad&& on_bad) const {
    const int64_t entry = group_repeats == 1 ? position : position / group_repeats;
    return checked(groups[entry], matrix_count, on_bad);
  }

  const Plan& sort_by_group(Context& context, Device& device) const {
    if (grouping->offsets != nullptr) return *grouping;
    Destinations destinations = row_destinations({groups, count}, count, matrix_count);
    if (group_repeats > 1) {
      destinations.rank = 2;
      destinations.sizes[0] = count / group_repeats;
      destinations.sizes[1] = group_repeats;
    }
    return *grouping = make_plan(context, device, destinations, matrix_count, {checks_groups});
  }

 private:
  template <class OnBad>
  static ORTWELD_INLINE int64_t checked(int64_t index, int64_t limit, OnBad&& on_bad) {
    const int64_t normalized = normalize(index, limit);
    if (normalized < 0) on_bad(index, limit);
    return normalized;
  }
};

}  // namespace ortweld
