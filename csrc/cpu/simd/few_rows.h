// Products of a few rows, which stream their weights and pack nothing. Only matmul.cc includes
// this.
#pragma once

#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// A tile's sums fill three quarters of the registers.
constexpr int kTileRows = kLanes == 16 ? 12 : kProductRows, kTileColumns = 2 * kLanes;

// The floats in a packed panel of a right factor.
ORTWELD_INLINE int64_t panel_size(int64_t depth) {
  return ceil_div(depth, kLanes) * kLanes * kTileColumns;
}

// Memory delivers several distant runs at once about half as fast again as it does one. So the
// loops below take their rows of `b` from this many parts of their range.
constexpr int kRuns = 4;

// How far ahead they prefetch. The hardware's own prefetch stops at each page.
template <class T>
constexpr int kAhead = 2048 / sizeof(T);

// Calls step<kRuns>(first, spacing) to cover the range, and step<1> for what is left over.
template <class Step>
ORTWELD_INLINE void in_runs(Range range, Step step) {
  const int64_t spacing = (range.end - range.begin) / kRuns;
  for (int64_t k = 0; k < spacing; ++k) step.template operator()<kRuns>(range.begin + k, spacing);
  for (int64_t k = range.begin + kRuns * spacing; k < range.end; ++k)
    step.template operator()<1>(k, 0);
}

// Adds up the lanes of each of kCount vectors. Their sums lie evenly spread over the result. Two
// vectors share each step for as long as there are two.
template <int kCount, int kPiece = kLanes / 2>
ORTWELD_INLINE Vector sums_of(Vector* vectors) {
  constexpr int kHalf = kCount / 2, kLeft = greater(kHalf, 1);
#pragma GCC unroll 8
  for (int k = 0; k < kLeft; ++k) {
    const Vector a = vectors[k], b = vectors[k + kHalf];
    vectors[k] = shuffle<Pieces<kPiece, 0>>(a, b) + shuffle<Pieces<kPiece, 1>>(a, b);
  }
  if constexpr (kPiece > 1) return sums_of<kLeft, kPiece / 2>(vectors);
  return vectors[0];
}

// Calls step<kRows>(first) for groups of rows, which share the work of widening `b`.
template <int kRows, class Step>
ORTWELD_INLINE void in_groups(int64_t row, int64_t m, Step step) {
  // With AVX2, a last group of one or two rows costs nearly as much as one of four.
  constexpr bool kBalances = kLanes == 8;
  for (; row + kRows <= m; row += kRows) {
    if (kBalances && kRows > 4 && (m - row - kRows == 1 || m - row - kRows == 2)) break;
    step.template operator()<kRows>(row);
  }
  if constexpr (kRows > 1) in_groups<greater(kRows - (kBalances ? 1 : 2), 1)>(row, m, step);
}

constexpr float kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// What a loop prefetches in each run of weights: from this element on, by this many a step.
struct Ahead {
  int64_t first, step;
};

// kRows rows times kCount columns that lie `apart`. Their results lie `spacing` apart.
template <int kRows, int kCount, class T>
ORTWELD_INLINE void dot_some(const float* a, int64_t a_stride, const T* b, int64_t apart,
                             Ahead ahead, int64_t depth, float* out, int64_t out_stride,
                             int64_t spacing) {
  // One row alone has too few sums to keep the units busy.
  constexpr int kChains = kRows == 1 ? 2 : 1;
  Vector sums[kRows][kCount][kChains] = {};
  int64_t d = 0;
  for (; d + 2 * kLanes <= depth; d += 2 * kLanes, ahead.first += ahead.step) {
#pragma GCC unroll 8
    for (int k = 0; k < 2 * kCount; ++k) {
      const int r = k % kCount, half = k / kCount;
      if (half == 0) __builtin_prefetch(b + r * apart + ahead.first, 0, kRows > 2 ? 2 : 3);
      const Vector weights = load(b + r * apart + d + half * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row)
        sums[row][r][half % kChains] += load(a + row * a_stride + d + half * kLanes) * weights;
    }
  }
  // A last vector may overlap the one before, whose lanes it leaves out.
  for (; d < depth && depth >= kLanes; d += kLanes) {
    const int64_t first = lesser(d, depth - kLanes);
    const auto is_new = load(kLaneNumbers) >= float(d - first);
#pragma GCC unroll 4
    for (int r = 0; r < kCount; ++r) {
      const Vector weights = load(b + r * apart + first);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row)
        sums[row][r][0] += is_new ? load(a + row * a_stride + first) * weights : Vector{};
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    Vector columns[kCount];
#pragma GCC unroll 4
    for (int r = 0; r < kCount; ++r)
      columns[r] = kChains == 2 ? sums[row][r][0] + sums[row][r][kChains - 1] : sums[row][r][0];
    const Vector totals = sums_of<kCount>(columns);
#pragma GCC unroll 4
    for (int r = 0; r < kCount; ++r)
      out[row * out_stride + r * spacing] = totals[r * kLanes / kCount];
  }
  for (; d < depth; ++d) {
#pragma GCC unroll 1
    for (int k = 0; k < kRows * kCount; ++k) {
      const int row = k / kCount, r = k % kCount;
      out[row * out_stride + r * spacing] += a[row * a_stride + d] * element(b, r * apart + d);
    }
  }
}

// A register's worth of results. read(k, d) gives column k from the depth d on, and a last vector
// that overlaps the one before, or goes past the end, leaves those lanes out.
template <class Read>
ORTWELD_INLINE Vector dots_by_lane(const float* a, int64_t depth, Read read) {
  Vector sums[kLanes] = {};
  int64_t d = 0;
  for (; d + kLanes <= depth; d += kLanes) {
    const Vector x = load(a + d);
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) sums[k] += x * read(k, d);
  }
  if (d < depth) {
    const int64_t first = greater<int64_t>(depth - kLanes, 0);
    const Vector x = load(a + first), depths = load(kLaneNumbers) + float(first);
    const auto is_new = (depths >= float(d)) & (depths < float(depth));
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) sums[k] += is_new ? x * read(k, first) : Vector{};
  }
  return sums_of<kLanes>(sums);
}

// Up to this depth, adding up the lanes of one row's sums takes as long as making them.
constexpr int64_t kShortDepth = 64;

// Short columns, of which many share the steps that add up their lanes. The rows take turns.
template <class T>
void short_dots(const Block& block, const float* a, int64_t a_stride, int64_t m, float* out,
                int64_t out_stride) {
  const int64_t depth = block.rows, columns = block.columns, apart = block.column_stride;
  const T* b = reinterpret_cast<const T*>(block.data);
  float padded[kStreamedRows][kLanes];
  if (depth < kLanes) {
    for (int64_t row = 0; row < m; ++row)
      gather_padded<kLanes>(padded[row], a + row * a_stride, depth, 1);
    a = padded[0];
    a_stride = kLanes;
  }
  // A vector may reach into the next columns, but not past the last.
  const int64_t end = (columns - 1) * apart + depth, reach = greater<int64_t>(depth, kLanes);
  const int64_t share = ceil_div(kLanes * depth, m);
  int64_t first = 0;
  for (; first + kLanes <= columns && (first + kLanes - 1) * apart + reach <= end;
       first += kLanes) {
    const T* some = b + first * apart;
    const auto read = [&](int k, int64_t d) { return load(some + k * apart + d); };
    for (int64_t row = 0; row < m; ++row) {
      prefetch(some + 4 * kAhead<T> + row * share, int(share * sizeof(T)));
      store(out + row * out_stride + first, dots_by_lane(a + row * a_stride, depth, read));
    }
  }
  for (; first < columns; first += kLanes) {
    const int64_t count = lesser<int64_t>(columns - first, kLanes);
    const auto read = [&](int k, int64_t d) {
      const int64_t at = (first + k) * apart + d;
      if (k >= count) return Vector{};
      if (at + kLanes <= end) return load(b + at);
      Stored<T> some[kLanes];
      gather_padded<kLanes>(some, reinterpret_cast<const Stored<T>*>(b + at), depth, 1);
      return load(reinterpret_cast<const T*>(some));
    };
    for (int64_t row = 0; row < m; ++row) {
      const Vector sums = dots_by_lane(a + row * a_stride, depth, read);
      for (int64_t k = 0; k < count; ++k) out[row * out_stride + first + k] = sums[k];
    }
  }
}

template <class T>
void dots(const Block& given, const float* a, int64_t a_stride, int64_t m, float* out,
          int64_t out_stride) {
  const Block block = given;
  // Each row would widen narrow columns again.
  const bool has_few_rows = m <= (kSame<T, float> ? kStreamedRows : 1);
  if (has_few_rows && block.rows <= kShortDepth && block.column_stride > 0)
    return short_dots<T>(block, a, a_stride, m, out, out_stride);
  const int64_t depths_per_row = block.rows / m, step_per_row = ceil_div(2 * kLanes, m);
  in_runs({0, block.columns}, [&]<int kCount>(int64_t column, int64_t spacing) {
    const T* b = reinterpret_cast<const T*>(block.data) + column * block.column_stride;
    const int64_t apart = spacing * block.column_stride;
    in_groups<kLanes >= 8 ? kProductRows : 2>(0, m, [&]<int kRows>(int64_t row) {
      // Without AVX-512's registers, many rows take the columns in twos.
      constexpr int kAtOnce = kRows * kCount > 2 * kTileRows ? kCount / 2 : kCount;
      // Memory would lie idle after the first group, so each fetches its share of the next columns.
      const Ahead ahead =
          m == kRows ? Ahead{kAhead<T>, 2 * kLanes}
                     : Ahead{block.column_stride + row * depths_per_row, kRows * step_per_row};
      for (int k = 0; k < kCount; k += kAtOnce) {
        dot_some<kRows, kAtOnce>(a + row * a_stride, a_stride, b + k * apart, apart, ahead,
                                 block.rows, out + row * out_stride + column + k * spacing,
                                 out_stride, spacing);
      }
    });
  });
}

// Adds kCount rows of `b`, which lie `apart`, to each of kRows rows of sums.
template <int kRows, int kCount, class T>
ORTWELD_INLINE void add_some(const float (&x)[kRows][kCount], const T* b, int64_t apart,
                             int64_t ahead, int64_t end, float* out, int64_t out_stride) {
  // So many runs would push each other out of L1.
  constexpr int kLocality = kCount > kRuns ? 2 : 3;
  int64_t j = 0;
  for (; j + kTileColumns <= end; j += kTileColumns) {
    // All loads come before the stores. Intel's cores hold a load up behind a store 4 KB away.
    Vector left[kRows], right[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      left[r] = load(out + r * out_stride + j);
      right[r] = load(out + r * out_stride + j + kLanes);
    }
    const T* from = b + j;
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k, from += apart) {
      __builtin_prefetch(from + ahead, 0, kLocality);
      if (kCount > kRuns) __builtin_prefetch(from + kTileColumns);
      const Vector b0 = load(from), b1 = load(from + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        left[r] += x[r][k] * b0;
        right[r] += x[r][k] * b1;
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      store(out + r * out_stride + j, left[r]);
      store(out + r * out_stride + j + kLanes, right[r]);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int64_t at = j; at < end; ++at) {
      for (int k = 0; k < kCount; ++k)
        out[r * out_stride + at] += x[r][k] * element(b, k * apart + at);
    }
  }
}

// Where arithmetic is the limit, the sums stay in registers for this many neighbouring rows of `b`.
constexpr int kNeighbours = 16;

template <class T>
void stream(const Block& given, const float* a, int64_t a_stride, int64_t m, float* sums,
            int64_t out_stride) {
  const Block block = given;
  for (int64_t row = 0; row < m; ++row)
    memset(sums + row * out_stride, 0, block.columns * sizeof(float));
  const auto add = [&]<int kMostRows, int kCount>(int64_t depth, int64_t spacing, int64_t ahead) {
    const T* b = reinterpret_cast<const T*>(block.data) + depth * block.row_stride;
    in_groups<kMostRows>(0, m, [&]<int kRows>(int64_t first) {
      float x[kRows][kCount];
      for (int r = 0; r < kRows; ++r) {
        const float* row = a + (first + r) * a_stride + depth;
        for (int k = 0; k < kCount; ++k) x[r][k] = row[kCount == kNeighbours ? k : k * spacing];
      }
      add_some(x, b, spacing * block.row_stride, ahead, block.columns, sums + first * out_stride,
               out_stride);
    });
  };
  int64_t done = 0;
  // Short rows that follow one another are one long run, and their few sums would wait for memory.
  const bool are_short = block.row_stride <= 128;
  const int64_t far_ahead = greater<int64_t>(kNeighbours * block.row_stride, 4 * kAhead<T>);
  for (; (m > kMemoryBoundRows || are_short) && done + kNeighbours <= block.rows;
       done += kNeighbours)
    add.template operator()<kTileRows, kNeighbours>(done, 1, far_ahead);
  const int64_t rows_ahead = ceil_div(kAhead<T>, block.columns);
  in_runs({done, block.rows}, [&]<int kCount>(int64_t depth, int64_t spacing) {
    // Past its end, a run fetches the start of its like in the block below, which the next task
    // has.
    const bool is_near_end = kCount > 1 && depth + rows_ahead >= done + spacing;
    const int64_t ahead =
        (rows_ahead + (is_near_end ? block.rows - spacing : 0)) * block.row_stride;
    add.template operator()<kLanes >= 8 ? kMemoryBoundRows : 2, kCount>(depth, spacing, ahead);
  });
}

}  // namespace
}  // namespace ortweld::cpu::ORTWELD_ISA
