// One description for every scatter: each position sends a row of `width` values to an output row.
// A scatter of single elements is the case width = 1.
#pragma once

#include <compare>

#include "core/dtype.h"
#include "core/segments.h"

namespace ortweld {

// After collapsing, which leaves real scatters with two or three dimensions.
inline constexpr int kMaxScatterRank = 16;

// Plans number positions and rows in 32 bits.
inline constexpr int64_t kMaxPlanSize = 0x7fff0000;

inline bool is_plannable(int64_t count, int64_t rows) {
  return greater(count, rows) <= kMaxPlanSize;
}

inline void require_plannable(int64_t count, int64_t rows) {
  require(is_plannable(count, rows), "cannot group ", count, " indices into ", rows,
          " rows: the limit for each is ", kMaxPlanSize);
}

[[noreturn]] inline void fail_on_index(int64_t index, int64_t limit) {
  require(limit > 0, "index ", index, " is out of range: the dimension is empty");
  fail("index ", index, " is out of range [", -limit, ", ", limit - 1, "]");
}

// Maps positions to output rows.
struct Destinations {
  IndexArray index;
  int64_t count = 0;

  // Positions are row-major in `sizes`. A step moves through the index, and through the output's
  // rows in the dimensions that the index does not choose.
  int rank = 1;
  int64_t sizes[kMaxScatterRank] = {};
  int64_t index_strides[kMaxScatterRank] = {};
  int64_t row_strides[kMaxScatterRank] = {};

  // A position has this many adjacent indices, each with its range and its worth in rows.
  int components = 1;
  int64_t limits[kMaxScatterRank] = {};
  int64_t steps[kMaxScatterRank] = {};

  struct Place {
    int64_t index_offset, base_row;
  };

  ORTWELD_INLINE Place locate(int64_t position) const {
    Place place{0, 0};
    for (int d = rank - 1; d > 0; --d) {
      const int64_t outer = position / sizes[d], at = position - outer * sizes[d];
      place = {place.index_offset + at * index_strides[d], place.base_row + at * row_strides[d]};
      position = outer;
    }
    return {place.index_offset + position * index_strides[0],
            place.base_row + position * row_strides[0]};
  }

  // The place `distance` further along the last dimension.
  ORTWELD_INLINE Place advance(Place place, int64_t distance) const {
    return {place.index_offset + distance * index_strides[rank - 1],
            place.base_row + distance * row_strides[rank - 1]};
  }

  // The output row, or -1 after calling on_bad(index, limit).
  template <class OnBad>
  ORTWELD_INLINE int64_t row(Place place, OnBad&& on_bad) const {
    for (int c = 0; c < components; ++c) {
      const int64_t given = index[place.index_offset + c], at = normalize(given, limits[c]);
      if (at < 0) {
        on_bad(given, limits[c]);
        return -1;
      }
      place.base_row += at * steps[c];
    }
    return place.base_row;
  }
};

// Destinations for an index that holds a row number per position.
inline Destinations row_destinations(const RowIndex& index, int64_t count, int64_t rows) {
  Destinations destinations{.index = index.entries, .count = count};
  destinations.sizes[0] = count;
  destinations.index_strides[0] = index.length == 1 ? 0 : 1;
  destinations.limits[0] = rows;
  destinations.steps[0] = 1;
  return destinations;
}

// What a position sends: source[index[position]], times scale[position]. Anything more is a row
// program.
struct Messages {
  const void* source = nullptr;
  int64_t source_stride = 0;  // 0 if all positions share one row
  int64_t source_rows = 0;
  IndexArray index;  // without data, the position itself is the source row
  int64_t index_stride = 1;

  const void* scale = nullptr;  // only for sums of floats
  int64_t scale_stride = 0;
  int64_t head_width = 1;  // adjacent columns that share a scale
};

struct IndexPolicy {
  bool check = true;  // on CUDA, wait to learn of a bad index
  bool deterministic = false;
  bool skips_bad = false;      // in grouping one index on the CPU, as CUDA does without `check`
  bool skips_padding = false;  // on CUDA, an index comes from a padded compact

  auto operator<=>(const IndexPolicy&) const = default;
};

inline constexpr std::string_view kReductionNames[] = {"none", "add", "mul", "max", "min", "mean"};

// What decides whether a scatter should group its positions by row.
struct Workload {
  DType type;
  Reduction reduction;
  int64_t count, rows, width;
  bool has_plan, deterministic;
};

struct ScatterJob {
  DType type = DType::f32;
  Reduction reduction = Reduction::none;
  int64_t rows = 0, width = 1;
  void* output = nullptr;
  const void* data = nullptr;  // it may be the output
  bool data_is_scalar = false;
  Destinations destinations;
  Messages messages;
  Plan plan;  // optional
  IndexPolicy policy;

  // A row that receives anything first takes one `reset` step with this value (include_self=False).
  const void* reset_value = nullptr;
  Reduction reset = Reduction::none;
  bool divide_by_count = false;

  // Whether a row's result needs all of its updates in one hand.
  ORTWELD_INLINE bool needs_owner() const {
    return reduction != Reduction::none &&
           (type == DType::f16 || type == DType::bf16 || reduction == Reduction::mean ||
            reset_value != nullptr || divide_by_count);
  }

  Workload workload() const {
    return {type,
            reduction,
            destinations.count,
            rows,
            width,
            plan.offsets != nullptr,
            policy.deterministic};
  }

  // What a row's element holds before its `count` updates.
  template <class T>
  ORTWELD_INLINE Wide<T> start(Wide<T> datum, int64_t count) const {
    if (reset_value == nullptr || count == 0) return datum;
    return reduce(reset, datum, widen(*static_cast<const T*>(reset_value)));
  }

  template <class T>
  ORTWELD_INLINE Wide<T> datum(int64_t offset) const {
    return widen(static_cast<const T*>(data)[data_is_scalar ? 0 : offset]);
  }
};

// ONNX's mean counts the datum, must not overflow, and rounds integers down.
template <class T>
struct Mean {
  static ORTWELD_INLINE auto promote(Wide<T> x) {
    if constexpr (kNarrow<T>) {
      return x;
    } else if constexpr (kFloating<T>) {
      return double(x);
    } else {
      return static_cast<__int128_t>(x);
    }
  }
  using Total = decltype(promote(0));

  static ORTWELD_INLINE T finish(Total total, int64_t updates) {
    const Total count = Total(updates + 1);
    if constexpr (kFloating<Total>) {
      return narrow<T>(Wide<T>(total / count));
    } else {
      return T(total / count - (total % count < 0));
    }
  }
};

inline bool is_reducible(DType type) {
  return type == DType::f32 || type == DType::f64 || type == DType::i32 || type == DType::i64 ||
         type == DType::f16 || type == DType::bf16;
}

// Calls visitor(T{}) for a type that is_reducible.
template <class Visitor>
void visit_reducible(DType type, Visitor&& visitor) {
  visit_type(type, [&](auto tag) {
    if constexpr (sizeof(tag) > 1) visitor(tag);
  });
}

}  // namespace ortweld
